"""Turns the speed flags, and what this machine has, into the run's kernels."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from megamm.compat.adam import use_adam_of
from megamm.config import Config
from megamm.errors import UserError
from megamm.flags.review import Review
from megamm.kernels.attention import NAMES, keep_sdpa_off_cudnn, takes_many
from megamm.kernels.choice import Kernels, active
from megamm.kernels.cpu_library import fastest_on_cpu, has_onednn, mkl_is_held_back
from megamm.kernels.engine import FP8_MULTIPLE
from megamm.kernels.machine import PACKAGES
from megamm.kernels.trial.comparison import TrialInputs
from megamm.models.architecture import Architecture
from megamm.models.attention_shapes import attention_shapes, changes_scores
from megamm.parallel.agreement import errors_shared
from megamm.training.kernels.choices import kernel_choices
from megamm.training.kernels.fallback import settle
from megamm.training.kernels.mixer_choices import without_fla
from megamm.training.setup.model import compute_dtype

_MATMULS = {"blas": "torch", "onednn": "oneDNN", "mixed": "oneDNN forward, BLAS backward"}
_NARROW = 256  # Below this width the matmuls are too small for their library to matter.


def set_up_kernels(
    config: Config, device: torch.device, models: Sequence[Architecture], group: dist.ProcessGroup
) -> None:
    """Chooses kernels for `models`: the one that trains, then its reference. Every rank must call it."""

    def notice(text: str) -> None:
        if group.rank() == 0:
            print(f"notice: {text}", flush=True)

    keep_sdpa_off_cudnn()
    with errors_shared(group):
        review = Review(config)
        choices = review.required(lambda config: kernel_choices(config, device, models))
        settings = review.required(lambda config: kernel_settings(config, device, models[0].sizes.hidden))
        review.passed()
    settle(settings, choices, TrialInputs(device, compute_dtype(config.bf16)), group, notice)
    use_adam_of(active().adam)
    for text in (*_left_to_sdpa(models), *without_fla(config, device, models)):
        notice(text)


def kernel_settings(config: Config, device: torch.device, hidden: int) -> Kernels:
    """Returns the fields that need no trial."""
    on_gpu, asked = device.type == "cuda", config.kernels.cpu_matmul
    if asked and (on_gpu or (asked != "blas" and not has_onednn())):
        raise UserError(f"--cpu-matmul {asked} needs a run on a CPU whose torch has it. Remove the flag.")
    chooses = not (asked or on_gpu or config.kernels.deterministic) and hidden >= _NARROW and has_onednn()
    may_replace_sdpa = (chooses or asked == "onednn") and config.kernels.attention != "unfused"
    return Kernels(
        cpu_matmul=fastest_on_cpu() if chooses and not config.bf16 else asked or "blas",
        cpu_attention=may_replace_sdpa and mkl_is_held_back(),
        fixed_shapes=config.kernels.fixed_shapes,
        loss_memory=config.kernels.loss_memory * 2**20 if config.kernels.loss_memory else None,
    )


def _left_to_sdpa(models: Sequence[Architecture]) -> list[str]:
    """Returns a sentence for each kind of layer that the run's flash kernel cannot take."""
    if active().attention == "sdpa":
        return []
    refused = {
        "attention dropout" if takes_many(shape.head_dim, 0.0) else f"heads of size {shape.head_dim}"
        for shape in attention_shapes(models, tensor_ranks=1)
        if not takes_many(shape.head_dim, shape.dropout)
    }
    kernel = f"{NAMES[active().attention]} attention"
    sentences = [f"{kernel} takes no {what}. Such layers use SDPA." for what in sorted(refused)]
    if any(map(changes_scores, models)):
        sentences.append(f"{kernel} is given no cap on scores and no sinks. Such layers use plain matmuls.")
    return sentences


def padding_multiple(config: Config) -> int:
    """Returns the multiple to which a context-parallel rank's tokens of a micro-batch are padded."""
    multiple = FP8_MULTIPLE * config.parallel.tp if config.kernels.fp8 else 1  # A shared expert sees 1 / TP of them.
    if not config.kernels.fixed_shapes:
        return multiple
    multiple = math.lcm(multiple, config.parallel.tp)
    return -(-config.data.seq_length * config.steps.micro_batch_size // (config.parallel.cp * multiple)) * multiple


def describe_kernels(kernels: Kernels, config: Config) -> str:
    is_sdpa = kernels.attention == "sdpa"
    attention = "SDPA per sample" if is_sdpa else f"{NAMES[kernels.attention]} variable-length flash"
    if kernels.cpu_attention:
        attention = "oneDNN per sample"
    if kernels.attention == "cudnn":
        attention += " (torch's in towers and sliding windows)"
    if kernels.flex:
        attention += ", FlexAttention where a mask is not causal"
    linear = "Transformer Engine" if kernels.engine_linear else _MATMULS[kernels.cpu_matmul]
    if kernels.fp8:
        linear += f" in FP8 ({kernels.fp8.format}, {kernels.fp8.recipe})"
    optimizer = PACKAGES[kernels.adam].name if kernels.adam in PACKAGES else kernels.adam
    if config.kernels.offload:
        optimizer += f", {config.kernels.offload_fraction:.0%} on the host"
    parts = [
        "bf16" if config.bf16 else "fp32",
        f"attention: {attention}",
        f"linear: {linear}",
        "norms, RoPE, gating and loss: " + ("compiled" if kernels.compiled else "eager"),
    ]
    if kernels.delta_rule == "fla":
        parts.append("linear attention: fla")
    if kernels.grouped_matmul:
        parts.append("experts: grouped matmul")
    if kernels.fixed_shapes:
        parts.append("fixed shapes")
    if config.moments.are_narrow:
        optimizer += f", moments in {' and '.join(dict.fromkeys(config.moments.dtypes))}"
    name = "muon, and adam" if config.optimizer.name == "muon" else config.optimizer.name
    return "; ".join([*parts, f"{name}: {optimizer}"])
