"""The command line of `megamm predict`. A flag that training has too means the same here."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from megamm.commands.shared_flags import SHARED_HELP, SKIPS, new_parser
from megamm.config import Config
from megamm.config.checkpoints import Step, step_or_best
from megamm.config.data import RowFlags
from megamm.config.model import ProcessorFlags
from megamm.config.rules import FRACTION, NOT_NEGATIVE, POSITIVE, needs
from megamm.config.section import Changes, Section, flag
from megamm.errors import UserError
from megamm.flags.config_file import flags_in
from megamm.flags.parsing import parse_command
from megamm.flags.rules import check_rules

_PAGE = needs("--html")


# fmt: off
class ModelFlags(ProcessorFlags, topic="model"):
    name: str | None = flag("--hf-model NAME_OR_DIR", "A model, a PEFT adapter, a --save folder or one checkpoint.")
    revision: str | None = flag("--hf-revision REV", "Its branch, tag or commit on the Hub.", needs("--hf-model"))
    load: str | None = flag("--load DIR", "A checkpoint, also by URL. --hf-model is then a base that has moved.")
    step: Step | None = flag("--ckpt-step N|best", "Default: the latest.", parse=step_or_best)
    adapter: str | None = flag("--lora-load NAME_OR_DIR", "An adapter for --hf-model, whichever base it names.")
    bf16: bool = flag("--bf16", "Default: fp32.")
    own_forward: bool = flag("--own-forward", "Reply through transformers' generate, a row at a time.")
    allow_unexpected_tensors: bool = flag("--allow-unexpected-tensors", "Leave out tensors that the model lacks.")


class InputFlags(RowFlags, topic="data, as in training"):
    paths: tuple[str, ...] = flag("--data-path PATH", "Files, folders, globs, URLs or Hub names.", required=True)
    split: str | None = flag("--split A,B,C", "The shares of train, valid and test that the run had.")
    subset: Literal["train", "valid", "test"] | None = flag("--subset",
        "Of --split, or of a set's own splits. Default: valid under --split, and else train.")
    task: Literal["causal-lm", "preference"] = flag("--task", "With preference, the chosen reply is the reference.",
        default="causal-lm")
    max_samples: int | None = flag("--max-samples N", "Only the first N rows.", POSITIVE)
    seq_length: int | None = flag("--seq-length N", "The most tokens of a prompt. Default: the model's context.",
        POSITIVE)
    num_workers: int = flag("--num-workers N", "Processes that read and decode, for each rank. Default: 2.",
        NOT_NEGATIVE, default=2)
    on_bad_sample: Literal["error", "skip"] = flag("--on-bad-sample", "For a row that cannot be read.", default="error")
    on_long_sample: Literal["error", "skip"] = flag("--on-long-sample", "For a longer prompt.", default="error")
    max_skipped_fraction: float = flag("--max-skipped-fraction X", "Stop when more is skipped.", FRACTION, SKIPS,
        default=0.1)


class ReplyFlags(Section, topic="replies"):
    metrics: tuple[str, ...] = flag("--eval-generate METRIC",
        "exact-match, cer, wer, anls, iou or module:function. Default: cer wer exact-match anls.",
        default=("cer", "wer", "exact-match", "anls"))
    max_new_tokens: int = flag("--eval-max-new-tokens N", "The longest reply. Default: 256.", POSITIVE, default=256)
    rows: int = flag("--eval-generate-rows N", "Replies that a replica writes at once. Default: 32.", POSITIVE,
        default=32)


class PageFlags(Section, topic="the page"):
    file: Path | None = flag("--html FILE", "Write a page of the replies, the worst by the first metric first.")
    rows: int = flag("--html-rows N", "The most rows on it. Default: 500.", POSITIVE, _PAGE, default=500)
    worst: Literal["lowest", "highest"] | None = flag("--html-worst",
        "Which scores are the worst. Default: highest for cer and wer, and else lowest.", _PAGE)
    other: Path | None = flag("--compare FILE", "Another model's --output for these rows, to show beside them.", _PAGE)


class LayoutFlags(Section, topic="layout and kernels; further ranks of torchrun share the rows"):
    tp: int = flag("--tensor-model-parallel-size N", "Split each layer over N ranks.", POSITIVE, default=1)
    pp: int = flag("--pipeline-model-parallel-size N", "Split the layers into N stages.", POSITIVE, default=1)
    ep: int = flag("--expert-model-parallel-size N", "Split the experts over N ranks.", POSITIVE, default=1)
    fused: Literal["auto", "on", "off"] = flag("--fused-kernels", "auto: on a GPU.", default="auto")
    attention: Literal["auto", "fused", "flash", "local", "unfused"] = flag("--attention-backend",
        "Default: the fastest that passes its trial.", default="auto")


class PredictFlags(Section):
    CHANGES = Changes(
        help=SHARED_HELP,
        usage="%(prog)s --hf-model M --data-path F --output FILE [--eval-generate METRIC ...] [--html FILE] [flags]",
        description="Writes a model's greedy replies, and scores them. The same command resumes.",
    )

    output: Path = flag("--output FILE", "One JSON line a row. A new file, or one to resume.", required=True)
    json: bool = flag("--json", "Print the figures as one JSON object.")
    model: ModelFlags = ModelFlags()
    data: InputFlags = InputFlags()
    replies: ReplyFlags = ReplyFlags()
    page: PageFlags = PageFlags()
    layout: LayoutFlags = LayoutFlags()
# fmt: on


def parse_flags(argv: Sequence[str]) -> PredictFlags:
    flags = parse_command(PredictFlags(), new_parser("predict"), argv)
    check_rules(flags, flags_in(argv))
    if not (flags.model.name or flags.model.load):
        raise UserError("--hf-model is required. Give a model, an adapter or a checkpoint.")
    if flags.layout.attention in ("flash", "fused") and not flags.model.bf16:
        raise UserError(f"--attention-backend {flags.layout.attention} needs --bf16. Add that, or remove this flag.")
    return flags


def as_config(flags: PredictFlags, rank: int, world_size: int) -> Config:
    """Returns the configuration of a run that has these flags, from which training's code builds the model."""
    return Config(rank=rank, world_size=world_size).read({one.dest: value for one, value in flags.settings()})
