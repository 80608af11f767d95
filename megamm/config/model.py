"""The flags for the model that a run starts from, its processor and its adapters."""

from typing import Any

from megamm.config.rules import (
    ANY_MODEL,
    CHECKED,
    FRACTION,
    IGNORED,
    POSITIVE,
    UNCHECKED,
    Condition,
    excludes,
    needs,
)
from megamm.config.section import Section, flag, megatron

# The LoRA targets of an EasyDistill job, in every component. One pattern, as a model need not have all six.
JOB_TARGETS = r".*\.(q|k|v|o|gate|up)_proj"


def _whole_or_not(text: str) -> float:
    """Readers of an adapter's config expect an integer."""
    return int(number) if (number := float(text)).is_integer() else number


# fmt: off
class ModelFlags(Section, topic="model", reach=ANY_MODEL):
    name: str | None = flag("--hf-model NAME_OR_DIR", "The model to start from: a Hub name or a folder.")
    revision: str | None = flag("--hf-revision REV",
        "Its branch, tag or commit on the Hub. Checkpoints store the commit.", needs("--hf-model"))
    add_tokens: tuple[str, ...] | None = flag("--add-tokens TOKEN", "Grow the tokenizer, embedding and head.",
        Condition("needs new rows to train, which --freeze language stops",
            lambda c: "language" not in c.optimizer.freeze),
        excludes("--teacher-logits",
            "cannot be combined with --teacher-logits, which were stored without them. Use --teacher-model"),
        extend=True)
    own_forward: bool = flag("--own-forward", "Train through the model's own forward, even if it has a family.",
        CHECKED)
    random_init: bool = flag("--random-init", "Take only the config and the processor from --hf-model.",
        excludes("--pretrained-checkpoint", "contradicts --pretrained-checkpoint. Remove one"))
    allow_missing_tensors: bool = flag("--allow-missing-tensors", "Initialise tensors that the weights lack.")
    allow_unexpected_tensors: bool = flag("--allow-unexpected-tensors", "Carry along tensors that the model lacks.")
    broadcast_weights: bool = flag("--broadcast-weights", "Only rank 0 reads the weights, and sends them on.")


class ProcessorFlags(Section, topic="model", reach=ANY_MODEL):
    kwargs: dict[str, Any] | None = flag("--processor-kwargs JSON", "Processor settings; exported too.")
    max_pixels: int | None = flag("--max-pixels N", "Scale images and frames down to at most N pixels.", POSITIVE)
    trust_remote_code: bool = megatron("--trust-remote-code", "Run code that comes with the model or its processor.",
        CHECKED)
    chat_template: str | None = megatron("--chat-template FILE_OR_TEXT",
        "A Jinja template in place of the processor's.")


class LoraFlags(Section, topic="LoRA", check=CHECKED, reach=ANY_MODEL):
    rank: int | None = flag("--lora-rank R", "Train adapters of this rank, and freeze the model.", POSITIVE)
    alpha: float | None = flag("--lora-alpha X", "Adapters are scaled by X / R. Default: 2 R.", POSITIVE,
        parse=_whole_or_not)
    dropout: float | None = flag("--lora-dropout P", "On the adapters' input. Default: 0.", FRACTION, UNCHECKED)
    targets: tuple[str, ...] | None = flag("--lora-targets TARGET",
        "Components, module names or regular expressions. Default: language.")
    modules_to_save: tuple[str, ...] | None = flag("--lora-modules-to-save NAME",
        "Components or modules that train in full.")
    load: str | None = flag("--lora-load NAME_OR_DIR", "A PEFT adapter to start from. It sets the flags above.")
    merge: bool = flag("--merge-lora", "Export a plain model in place of the adapter.", needs("--export-hf"), IGNORED)
