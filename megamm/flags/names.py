"""What to say of a flag that megamm does not take: the remedy for one of Megatron's, and a guess for a slip."""

import argparse
import difflib
import re
from collections.abc import Collection, Mapping

from megamm.config import Config
from megamm.errors import UserError

_FROM_CONFIG = "The model's config.json sets this. Remove it."
_FROM_PROCESSOR = "The model's processor sizes the media. Remove it, or use --max-pixels or --processor-kwargs."
_OWN_TOKENIZER = "The tokenizer is the model's own. Remove it."
_GONE = "Megatron has dropped it, and nothing takes its place. Remove it."
_OWN_LAYERS = "It is for Megatron's own layers, and megamm runs Hugging Face's. Remove it."
_OTHER_JOB = "megamm does supervised training only. Remove it."
_RESTARTS = "Remove it. With torchrun --max-restarts, a run that loads from where it saves goes on by itself."
_OWN_DATA = "megamm reads, tokenises and packs the rows itself (docs/data.md). Remove it."

# The first pattern that is found in the flag's name wins. Failing those, its group in Megatron's parser decides.
_BY_NAME = {
    r"^fp16$": "Use --bf16, which needs no loss scaling, or remove it to train in fp32.",
    r"loss-scale|^hysteresis": "The loss is never scaled. Remove it.",
    r"^(max-steps|train-full-dataset)$": "Use --train-iters or --train-epochs.",
    r"^phase-transition": "Use --train-stages.",
    r"^warmup$": "Use --lr-warmup-iters or --lr-warmup-fraction.",
    r"^freeze-": "Use --freeze.",
    r"^head-lr": "Use --component-lr.",
    r"megatron-fsdp|fsdp-|hsdp|sharding-strategy": "Use --use-torch-fsdp2.",
    r"^use-checkpoint-|checkpoint-args$": "A run takes its settings from its flags and its model. Remove it.",
    r"^ckpt-convert": "Use `megamm export` or `megamm import`.",
    r"^exit-signal-handler-": "The data workers leave signals to their rank, which saves and stops. Remove it.",
    r"^non-persistent-|^replication": "Remove it. --keep-last-checkpoints limits the room that checkpoints take.",
    r"^per-split-data-args|^data-args-path": "Give the paths as --train-data-path, or in a mixture file.",
    r"^encoder-seq-length$": "The model's processor decides an image's tokens. Remove it.",
    r"^moe-(expert-capacity|pad-expert|token-drop)": "No token is dropped, and no expert is padded. Remove it.",
    r"deepep|hybridep|flex-dispatcher": "Tokens reach their experts by all-to-all. Remove it.",
    r"^moe-per-layer-logging$|^log-num-zeros": "docs/watching.md lists what is reported. Remove it.",
    r"cuda-graph": "megamm captures no CUDA graphs. Remove it.",
    r"mamba|hybrid-(layer|override|model)|^rotary-|^apply-residual|^qk-l2|latent-size": _FROM_CONFIG,
    r"^yaml-cfg$": "Use --config.",
    r"validation-set": "Give several paths in --valid-data-path: each gets a loss of its own.",
    r"^batch-size$": "Use --micro-batch-size.",
    r"^rampup-": "Use --step-batch-size-schedule in place of it and of --global-batch-size, or remove it.",
    r"batch-size": "A batch has the size that is given for it. Remove it.",
    r"^model-parallel-size$": "Use --tensor-model-parallel-size.",
    r"^local-rank$": "Start the ranks with torchrun.",
    r"^checkpoint-activations$|layer-recompute$|-saved-act": "Use --recompute-granularity.",
    r"offload(ing|ed|-modules)|activation-offload": "Remove it. --cpu-offloading-num-layers offloads.",
    r"tp-comm-": "Tensor parallelism's overlap has no further settings. Remove it.",
    r"cpu-offload$|^no-pin-cpu": "The optimizer's offload has no such setting. Remove it.",
    r"^muon-.*split": "Muon orthogonalises each of Hugging Face's matrices whole, and joins none. Remove it.",
    r"^muon-": "megamm batches Muon's matrices itself, on torch's kernels. Remove it.",
    r"^lion-": "Use --optimizer adam, muon or sgd.",
    r"weight-decay|-wd-": "Norms and biases never decay. Name more parameters with --no-weight-decay.",
    r"^log-(progress|memory|device-memory)": "The metrics always have speed and memory (docs/watching.md). Remove it.",
    r"straggler": "Remove it. --log-straggler works alone (docs/clusters.md).",
    r"spiky-loss|check-for-large-grads": "Use --max-rollbacks and --grad-norm-skip-factor (docs/clusters.md).",
    r"timing-|timers|chakra|workload-insp": "Remove it. A profile shows where time goes (docs/watching.md).",
    r"check-for-|^rerun-": "Every step's loss and gradient norm are checked. Remove it.",
    r"flight-recorder-": "Set torch's TORCH_NCCL_* environment variables instead.",
    r"init-method": "The model's own class draws fresh weights, by its config.json. Remove it.",
    r"hidden-size$|-heads$": _FROM_CONFIG,
    r"-fusion$": "Remove it. --fused-kernels decides what is fused.",
    r"^fp8-param-gather$": "Weights are kept and gathered in bf16, and only the matmuls run in FP8. Remove it.",
    r"fp8|fp4|-in-bf16$|layers-bf16$": "Below bf16, only a format and a recipe are set (docs/kernels.md). Remove it.",
}
_BY_GROUP = {
    "network size|wide residual|mla|moe|experimental_attention_variant|heterogeneous architecture": _FROM_CONFIG,
    "transformer configuration|Triton autotune policy|Transformer-Engine|mixed precision|experimental": _OWN_LAYERS,
    "tokenizer": _OWN_TOKENIZER,
    "data and dataloader|dataloader|sft|varlen dataset|msc": _OWN_DATA,
    "vision": _FROM_PROCESSOR,
    "rl|inference": _OTHER_JOB,
    "checkpointing": "megamm writes and verifies checkpoints itself, in one way (docs/checkpoints.md). Remove it.",
    "logging|regularization": "docs/watching.md lists what is reported. Remove it, or add more with --callbacks.",
    "offline distillation.*": "Use `megamm label`, then --teacher-logits.",
    "In-process restart|fault tolerance|rerun engine|fault injector": _RESTARTS,
    "distributed init": "docs/scaling.md lists the layouts and their settings. Remove it.",
    "RNG and initialization": "The seed alone decides fresh weights, alike in every layout. Remove it.",
}
# Of earlier versions, of Megatron-LM's multimodal examples, and of MindSpeed and Pai-Megatron-Patch. Matched whole.
_OF_OTHER_VERSIONS = {
    "virtual-pipeline-model-parallel-size": "Use --num-virtual-stages-per-pipeline-rank.",
    "encoder-(pipeline|tensor)-model-parallel-size": "Towers stay whole (docs/scaling.md). Remove it.",
    "fp8-(hybrid|e4m3)": "Use --fp8-format.",
    "ddp-impl|no-contiguous-buffers-in-local-ddp|no-async-tensor-model-parallel-allreduce": _GONE,
    "data-impl|log-(batch-size|learning-rate)-to-tensorboard|no-query-key-layer-scaling|use-legacy-models": _GONE,
    "use-te|transformer-type|use-fused-.*|enable-parallel-output": "megamm chooses the kernels itself. Remove it.",
    "freeze-vit": "Use --freeze vision.",
    "freeze-lm": "Use --freeze language.",
    "recompute-vision": "--recompute-granularity full covers the towers too. Remove it.",
    "allow-missing-vision-projection-checkpoint": "Use --allow-missing-tensors.",
    "(language|vision)-model-type|disable-vision-class-token|pixel-shuffle|model-provider|mm-model": _FROM_CONFIG,
    "intermediate-size|extra-vocab-size|patch-size|rotary-scale-factor|attention-head-type": _FROM_CONFIG,
    "geglu|use-alibi-mask|disable-bias-(attn|linear)-fc|enable-gpt-oss|mm-projector-type|vision-tower": _FROM_CONFIG,
    "enable-shared-expert|shared-moe-ffn-hidden-size|use-llama2-rotary-position-embeddings": _FROM_CONFIG,
    "use-tiling|use-thumbnail|max-num-tiles|use-tile-tags|use-area-weighted-aspect-ratio|num-frames": _FROM_PROCESSOR,
    "tokenizer-prompt-format|image-tag-type|force-system-message": "The chat template is the model's own. Remove it.",
    "patch-tokenizer-type": _OWN_TOKENIZER,
    "special-tokens": "Remove it. --add-tokens adds any that the model's tokenizer lacks.",
    "prompt-path": "Remove it. Rows hold their questions, and --prompt gives one to those that have none.",
    "dataloader-save": "Every checkpoint holds the place in the data. Remove it.",
    "dataset|dataset-provider|mm-data|train-mode|variable-seq-lengths|packing-(buffer-size|seq-length)": _OWN_DATA,
    "max-padding-length|dataloader-seq-length|attention-mask-type": _OWN_DATA,
    "use-loss-scaling": "Use --loss-normalization sqrt.",
    "calculate-per-sample-loss": "Use --loss-normalization sample.",
    "context-parallel-algo": "Use --cp-comm-type: a2a for Ulysses, p2p for a ring.",
    "cpu-offloading": "Remove it. --cpu-offloading-num-layers offloads activations.",
    "lora-r": "Use --lora-rank.",
    "lora-target-modules": "Use --lora-targets, with Hugging Face's names.",
    "log-tps|mm-tool": "The metrics always have speed and memory (docs/watching.md). Remove it.",
}
# Names from Hugging Face's Trainer and from everyday speech, which no spelling would lead to.
_ALSO_KNOWN_AS = {
    "--hf-model": "model model-name-or-path model-path pretrained-model-path",
    "--lr": "learning-rate",
    "--train-epochs": "num-train-epochs epochs",
    "--micro-batch-size": "per-device-train-batch-size mbs",
    "--global-batch-size": "gradient-accumulation-steps gbs",
    "--seq-length": "max-length max-seq-length cutoff-len",
    "--clip-grad": "max-grad-norm",
    "--lr-decay-style": "lr-scheduler-type",
    "--lr-warmup-iters": "warmup-steps",
    "--lr-warmup-fraction": "warmup-ratio",
    "--recompute-granularity": "gradient-checkpointing enable-gradient-checkpointing",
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


def check_name(accepted: Collection[str], refused: Mapping[str, str], flag: str, taken: Collection[str] = ()) -> None:
    """`taken` are those of the `refused` that only restate, and whose values are checked later."""
    if flag in accepted or flag in taken:
        return
    meant = "--" + flag.lstrip("-\N{EN DASH}\N{EM DASH}").lower().replace("_", "-")
    if meant in taken:
        raise UserError(f"{flag} is not a flag. Did you mean {meant}?")
    if remedy := refused.get(flag) or refused.get(meant):
        raise UserError(f"{flag} is a Megatron flag that megamm does not honour. {remedy}")
    if meant.startswith("--draft-") and "--draft-layers" not in accepted:
        raise UserError(f"{flag} is not a flag here. Drafts are trained by pretrain_draft.py.")
    remedies = (text for pattern, text in _OF_OTHER_VERSIONS.items() if re.fullmatch(pattern, meant[2:]))
    if meant not in accepted and (remedy := next(remedies, None)):
        raise UserError(f"{flag} is not a flag of this Megatron, but of another version or of a script. {remedy}")
    guesses = _guesses(meant, accepted) or difflib.get_close_matches(meant, taken, 1, cutoff=0.85)
    advice = f"Did you mean {' or '.join(guesses)}? If not, remove it." if guesses else "Remove it. See --help-all."
    raise UserError(f"{flag} is not a flag. {advice}")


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
