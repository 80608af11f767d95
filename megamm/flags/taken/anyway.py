"""Megatron's flags that ask for what megamm does anyway, each with the values and the runs for which that is true."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megamm.config import Config


class Anyway(NamedTuple):
    """`holds` is given the flag's value. Where it does not, `instead` says what megamm does, and the remedy."""

    instead: str = ""
    holds: Callable[[Any, Config], object] = lambda value, config: True


def _only(wanted: object, instead: str) -> Anyway:
    return Anyway(f"{instead}. Use {wanted}, or remove it", lambda value, config: value == wanted)


def _unless(instead: str, differs: Callable[[Config], object]) -> Anyway:
    return Anyway(f"{instead}. Remove it", lambda value, config: not differs(config))


def _is_the_model(name: str, config: Config) -> bool:
    return config.model.name is not None and Path(name).expanduser().resolve() == Path(config.model.name).resolve()


def _may_start_afresh(config: Config) -> bool:
    flags = config.checkpoints
    return bool(flags.pretrained or (flags.load and flags.save and Path(flags.load) == Path(flags.save)))


def _is_strict(level: str, config: Config) -> bool:
    is_lenient = config.model.allow_missing_tensors or config.model.allow_unexpected_tensors
    return level in ("assume_ok_unexpected", "raise_unexpected", "raise_all") and not is_lenient


_ALWAYS = Anyway()
_ONE_LENGTH = Anyway(
    "megamm has one length, the language model's. Give it as --seq-length, and remove this flag",
    lambda length, config: length == config.data.seq_length,
)
_FRESH_SCALES = "FP8 takes each scale from the tensor at hand, with no history"
_SAME_BATCHES = "validation has training's batch sizes. Remove it"

ANYWAY = {
    # Megatron's loop runs the model, and none of its own fused kernels runs.
    "--use-mcore-models": _ALWAYS,
    "--no-masked-softmax-fusion": _ALWAYS,
    "--no-bias-gelu-fusion": _ALWAYS,
    "--no-bias-swiglu-fusion": _ALWAYS,
    "--no-bias-dropout-fusion": _ALWAYS,
    "--no-rope-fusion": _ALWAYS,
    "--no-gradient-accumulation-fusion": _ALWAYS,
    "--no-persist-layer-norm": _ALWAYS,
    "--cuda-graph-impl": _only("none", "megamm captures no CUDA graphs"),
    # Kernels and precision
    "--use-flash-attn": _unless(
        "the attention backend that is given is another", lambda c: c.kernels.attention == "unfused"
    ),
    "--attention-softmax-in-fp32": _ALWAYS,
    "--cross-entropy-loss-fusion": _ALWAYS,
    "--cross-entropy-fusion-impl": _only("native", "megamm runs a fused cross-entropy of its own"),
    "--moe-permute-fusion": _unless("fused kernels are turned off", lambda c: c.kernels.fused == "off"),
    "--fp8-amax-history-len": _only(1, _FRESH_SCALES),
    "--fp8-amax-compute-algo": _only("most_recent", _FRESH_SCALES),
    "--fp8-margin": _only(0, "FP8's scales leave no margin"),
    "--main-params-dtype": _only("fp32", "master weights are in fp32"),
    "--main-grads-dtype": Anyway(
        "gradients are in fp32, and with --grad-reduce-in-bf16 in bf16. Remove it",
        lambda dtype, c: dtype == ("bf16" if c.sharding.reduce_in_bf16 else "fp32"),
    ),
    # A model is built without memory, and fresh weights are drawn on the host.
    "--init-model-with-meta-device": _ALWAYS,
    "--use-cpu-initialization": _ALWAYS,
    "--no-initialization": _unless("this run draws fresh weights", lambda c: c.model.random_init),
    "--no-pad-vocab-size": _ALWAYS,
    # The samples of a pack are kept apart, and none predicts the next one's first token.
    "--reset-position-ids": _ALWAYS,
    "--reset-attention-mask": _ALWAYS,
    "--dataloader-inter-document-masking": _ALWAYS,
    "--eod-mask-loss": _ALWAYS,
    "--no-create-attention-mask-in-dataloader": _ALWAYS,
    "--no-mmap-bin-files": _ALWAYS,
    "--dataloader-type": _only("external", "megamm has a loader of its own"),
    "--decoder-seq-length": _ONE_LENGTH,
    "--sft": _unless("this run also trains on prompts", lambda c: c.loss.train_on_prompt),
    "--tokenizer-type": _only("HuggingFaceTokenizer", "the tokenizer is the model's own"),
    "--tokenizer-model": Anyway("the tokenizer is the model's own. Remove it", _is_the_model),
    "--vocab-extra-ids": _only(0, "tokens are added by name, with --add-tokens"),
    # Validation
    "--full-validation": _unless("this run limits validation's steps", lambda c: c.steps.eval_iters is not None),
    "--multiple-validation-sets": _ALWAYS,
    "--eval-micro-batch-size": Anyway(_SAME_BATCHES, lambda size, c: size == c.steps.micro_batch_size),
    "--eval-global-batch-size": Anyway(_SAME_BATCHES, lambda size, c: size == c.global_batch_size),
    # Checkpoints. Each rank writes and reads its own part, and what is read is held to checksums.
    "--auto-detect-ckpt-format": _ALWAYS,
    "--use-dist-ckpt": _ALWAYS,
    "--dist-ckpt-format": _only("torch_dist", "there is one format"),
    "--ckpt-fully-parallel-save": _ALWAYS,
    "--ckpt-fully-parallel-load": _unless("only rank 0 reads this run's weights", lambda c: c.model.broadcast_weights),
    "--verify-integrity": _ALWAYS,
    "--dist-ckpt-strictness": Anyway(
        "only --allow-missing-tensors and --allow-unexpected-tensors decide which mismatch is an error. Remove it",
        _is_strict,
    ),
    "--exit-on-missing-checkpoint": _unless("this run starts afresh if it finds no checkpoint", _may_start_afresh),
    # The metrics always have speed, time and memory.
    "--log-throughput": _ALWAYS,
    "--log-memory-to-tensorboard": _ALWAYS,
    "--log-timers-to-tensorboard": _ALWAYS,
    "--timing-log-level": _only(0, "the metrics have a step's time and its wait for data, and a profile has the rest"),
    "--no-one-logger": _ALWAYS,
    "--rerun-mode": _only("disabled", "no step is run a second time"),
}


def not_what_megamm_does(config: Config) -> Iterator[str]:
    for flag, value in config.taken.items():
        if flag in ANYWAY and not ANYWAY[flag].holds(value, config):
            asked = flag if value is True else f"{flag} {value}"
            yield f"{asked} is not what megamm does: {ANYWAY[flag].instead}."
