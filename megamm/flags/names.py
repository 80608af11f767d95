"""What to say of a flag that megamm does not take: the remedy for one of Megatron's, and a guess for a slip."""

import argparse
import difflib
import re
from collections.abc import Collection, Mapping

from megamm.config import Config
from megamm.errors import UserError

_FROM_CONFIG = "The model's config.json sets this."
_OWN_LAYERS = "It is for Megatron's own layers, and megamm runs Hugging Face's. Remove it."
_OTHER_JOB = "megamm does supervised training only. Remove it."
_RESTARTS = "Restart with torchrun --max-restarts or your scheduler: with --load the same as --save, the run resumes."
_OWN_DATA = "megamm reads, tokenises and packs the rows itself (docs/data.md). Remove it."

# The first pattern that is found in the flag's name wins. Failing those, its group in Megatron's parser decides.
_BY_NAME = {
    r"^fp16$|^(initial-|min-)?loss-scale|^hysteresis": "Use --bf16, which needs no loss scaling.",
    r"^(max-steps|train-full-dataset)$": "Use --train-iters or --train-epochs.",
    r"^phase-transition": "Use --train-stages.",
    r"^warmup$": "Use --lr-warmup-iters or --lr-warmup-fraction.",
    r"^freeze-": "Use --freeze.",
    r"^decoupled-|^head-lr": "Use --component-lr.",
    r"megatron-fsdp|fsdp-|hsdp|sharding-strategy": "Use --use-torch-fsdp2.",
    r"^save-retain-interval$": "Use --keep-last-checkpoints.",
    r"^use-checkpoint-|checkpoint-args$": "A run takes its settings from its flags. Give them, or use --config.",
    r"^ckpt-convert": "Use `megamm export` or `megamm import`.",
    r"^exit-on-missing": "An empty --load is already an error, unless it is also --save. Remove it.",
    r"^exit-signal": "Use --exit-signal-handler, which answers SIGTERM.",
    r"^yaml-cfg$": "Use --config.",
    r"^full-validation$": "The whole validation set is the default.",
    r"validation-set": "Give several paths in --valid-data-path: each gets a loss of its own.",
    r"^batch-size$": "Use --micro-batch-size.",
    r"^rampup-": "Use --step-batch-size-schedule.",
    r"batch-size": "Only --step-batch-size-schedule changes a batch size, and validation uses training's. Remove it.",
    r"^model-parallel-size$": "Use --tensor-model-parallel-size.",
    r"^local-rank$": "Start the ranks with torchrun.",
    r"^checkpoint-activations$|layer-recompute$|-saved-act": "Use --recompute-granularity.",
    r"offload(ing|ed|-modules)|activation-offload": "Use --cpu-offloading-num-layers alone.",
    r"tp-comm-": "Use --tp-comm-overlap alone.",
    r"cpu-offload$|^no-pin-cpu": "Use --optimizer-cpu-offload alone.",
    r"^muon-.*split": "Muon orthogonalises each of Hugging Face's matrices whole, and joins none. Remove it.",
    r"^muon-": "megamm batches Muon's matrices itself, on torch's kernels (docs/optimizers.md). Remove it.",
    r"^lion-": "Use --optimizer adam, muon or sgd.",
    r"weight-decay|-wd-": "Norms and biases never decay. Name more parameters with --no-weight-decay.",
    r"^log-(throughput|progress|memory|device-memory)": "The metrics always have speed and memory (docs/watching.md).",
    r"timing-|timers|straggler|chakra|workload-insp": "Use --profile.",
    r"check-for-|^rerun-": "Every step's loss and gradient norm are checked. Remove it.",
    r"flight-recorder-": "Set torch's TORCH_NCCL_* environment variables instead.",
    r"init-method": "The model's own class draws fresh weights, by its config.json.",
    r"^(num-layers|num-experts|num-query-groups|kv-channels|normalization|norm-epsilon|mrope-section)$": _FROM_CONFIG,
    r"hidden-size$|-heads$|-dropout$|vocab-size|-bias-linear$|qkv-bias$|^qk-layernorm$|router-topk$": _FROM_CONFIG,
    r"-fusion$|^no-persist-layer-norm$": "Use --fused-kernels.",
    r"flash-att": "Use --attention-backend.",
    r"fp8|fp4": "--fp8-format and --fp8-recipe are the settings below bf16 (docs/kernels.md). Remove it.",
}
_BY_GROUP = {
    "network size|wide residual|mla|moe|experimental_attention_variant|heterogeneous architecture": _FROM_CONFIG,
    "transformer configuration|Triton autotune policy|Transformer-Engine|mixed precision|experimental": _OWN_LAYERS,
    "tokenizer": "The tokenizer comes from --hf-model.",
    "data and dataloader|dataloader|sft|varlen dataset|msc": _OWN_DATA,
    "vision": "The tower comes from --hf-model. Size its images with --max-pixels or --processor-kwargs.",
    "rl|inference": _OTHER_JOB,
    "checkpointing": "megamm writes and verifies checkpoints itself, in one way (docs/checkpoints.md). Remove it.",
    "logging|regularization": "docs/watching.md lists what is reported. Add more with --callbacks.",
    "offline distillation.*": "Use `megamm label`, then --teacher-logits.",
    "In-process restart|fault tolerance|rerun engine|fault injector": _RESTARTS,
    "distributed init": "docs/parallelism.md lists the layouts and their settings. Remove it.",
    "RNG and initialization": "--seed alone decides fresh weights, alike in every layout. Remove it.",
}
# Names from Hugging Face's Trainer and from everyday speech, which no spelling would lead to.
_ALSO_KNOWN_AS = {
    "--hf-model": "model model-name-or-path model-path",
    "--lr": "learning-rate",
    "--train-epochs": "num-train-epochs epochs",
    "--micro-batch-size": "per-device-train-batch-size mbs",
    "--global-batch-size": "gradient-accumulation-steps gbs",
    "--seq-length": "max-length max-seq-length cutoff-len",
    "--clip-grad": "max-grad-norm",
    "--lr-decay-style": "lr-scheduler-type",
    "--lr-warmup-iters": "warmup-steps",
    "--lr-warmup-fraction": "warmup-ratio",
    "--recompute-granularity": "gradient-checkpointing",
    "--export-hf": "output-dir",
    "--load": "resume resume-from-checkpoint",
    "--tensor-model-parallel-size": "tp",
    "--pipeline-model-parallel-size": "pp",
    "--context-parallel-size": "cp",
    "--expert-model-parallel-size": "ep",
}


def refused_flags(parser: argparse.ArgumentParser, config: Config) -> dict[str, str]:
    """Returns the flags of Megatron's parser that no section declares, each with its remedy."""
    honoured = {flag.name for flag, _ in config.settings() if flag.is_megatrons}
    return {
        flag: _remedy(action.option_strings[0][2:], group.title or "")
        for group in parser._action_groups
        for action in group._group_actions
        if action.dest != "help" and honoured.isdisjoint(action.option_strings)
        for flag in action.option_strings
    }


def check_name(accepted: Collection[str], refused: Mapping[str, str], flag: str) -> None:
    if flag in accepted:
        return
    meant = "--" + flag.lstrip("-\N{EN DASH}\N{EM DASH}").lower().replace("_", "-")
    if remedy := refused.get(flag) or refused.get(meant):
        raise UserError(f"{flag} is a Megatron flag that megamm does not honour. {remedy}")
    if meant.startswith("--draft-") and "--draft-layers" not in accepted:
        raise UserError(f"{flag} is not a flag here. Drafts are trained by pretrain_draft.py.")
    guesses = _guesses(meant, accepted)
    raise UserError(
        f"{flag} is not a flag. " + (f"Did you mean {' or '.join(guesses)}?" if guesses else "See --help-all.")
    )


def _remedy(name: str, group: str) -> str:
    remedies = [text for pattern, text in _BY_NAME.items() if re.search(pattern, name)]
    remedies += [text for titles, text in _BY_GROUP.items() if re.fullmatch(titles, group)]
    return next(iter(remedies), "Remove it; --help-all lists the flags that work.")


def _guesses(meant: str, accepted: Collection[str]) -> list[str]:
    if meant in accepted:
        return [meant]
    known = [flag for flag, names in _ALSO_KNOWN_AS.items() if meant[2:] in names.split()]
    completed = sorted((flag for flag in accepted if flag.startswith(meant)), key=lambda flag: (len(flag), flag))
    return known or completed[:3] or difflib.get_close_matches(meant, accepted, 1, cutoff=0.7)
