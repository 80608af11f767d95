"""Which attention kernels the flags allow, in the order of their expected speed on this card."""

import functools
from collections.abc import Sequence

import torch

from megamm.config import Config
from megamm.errors import UserError
from megamm.kernels import machine
from megamm.kernels.attention import NAMES, AttentionShape
from megamm.kernels.choice import Attention
from megamm.kernels.flex import fits_flex
from megamm.kernels.machine import PACKAGES
from megamm.kernels.trial.attention import try_attention
from megamm.kernels.trial.comparison import TrialInputs
from megamm.kernels.trial.flex import try_flex
from megamm.kernels.trial.partial_attention import try_partial_attention
from megamm.training.kernels.fallback import Choice

# Best first. FlashAttention-3 and cuDNN use Hopper's asynchronous instructions, and FlashAttention-2 does not.
_BY_BACKEND: dict[str, list[Attention]] = {
    "auto": ["flash_attn_3", "transformer_engine", "cudnn", "flash_attn", "torch", "sdpa"],
    "fused": ["transformer_engine"],
    "flash": ["flash_attn_3", "flash_attn"],
    "local": ["cudnn", "torch"],
    "unfused": ["sdpa"],
}
_BY_VERSION = {2: ("flash_attn", "torch"), 3: ("flash_attn_3",)}
_WIDEST_CUDNN_HEAD = 128


def attention_choice(config: Config, device: torch.device, shapes: Sequence[AttentionShape]) -> Choice:
    backend, version = config.kernels.attention, config.kernels.flash_version
    flags = [] if backend == "auto" else [f"--attention-backend {backend}"]
    allowed = _BY_BACKEND[backend]
    if version:
        flags.append(f"--flash-attention-version {version}")
        allowed = [kind for kind in allowed if kind in _BY_VERSION[version]]
    flag = " ".join(flags)
    if config.parallel.has_ring:
        allowed = [kind for kind in allowed if kind != "transformer_engine"]
        if not allowed:
            raise UserError(
                f"{flag} cannot run with --cp-comm-type p2p: Transformer Engine does not give the log-sum-exp that "
                "a ring needs. Remove one."
            )

    kinds = [kind for kind in allowed if _fits(kind, config, device, shapes)]
    if not kinds and backend == "local" and not version:
        kinds = ["sdpa"]
    elif not kinds:  # The flag has named it, so it is tried even on a card that it is not made for.
        if allowed[-1] not in PACKAGES:
            raise UserError(f"{flag} needs a GPU of compute capability 8.0 or more, such as an A100. Remove it.")
        PACKAGES[allowed[-1]].require(flag, device)
        kinds = allowed[-1:]

    gathers_keys = config.parallel.cp > 1 and config.parallel.cp_comm_type == "all_gather"

    def trial(inputs: TrialInputs) -> None:
        try_attention(shapes, gathers_keys, inputs)
        if config.parallel.has_ring:
            try_partial_attention(shapes, inputs)

    return Choice(
        "attention",
        {kind: f"{NAMES[kind]} attention" for kind in kinds},
        trial,
        "Choose another --attention-backend; unfused always works.",
        flag or None,
    )


def flex_choice(config: Config, device: torch.device, shapes: Sequence[AttentionShape]) -> Choice:
    """Lists the kernels for these `shapes`, whose masks are not causal."""
    served = [shape for shape in shapes if fits_flex(shape.head_dim, shape.dropout)]
    allowed = config.kernels.attention != "unfused" and config.kernels.fused != "off"
    candidates = {False: "SDPA for masks that are not causal"}
    if served and allowed and config.bf16 and machine.capability(device) >= (8, 0) and machine.has_triton():
        candidates = {True: "FlexAttention"} | candidates
    return Choice("flex", candidates, functools.partial(try_flex, served), "Use --attention-backend unfused.")


def _fits(kind: Attention, config: Config, device: torch.device, shapes: Sequence[AttentionShape]) -> bool:
    if kind == "sdpa":
        return True
    if not config.bf16 or machine.capability(device) < (8, 0):
        return False
    if kind in PACKAGES and not PACKAGES[kind].usable_on(device):
        return False
    if kind in ("flash_attn_3", "cudnn") and any(shape.dropout for shape in shapes):
        return False  # They have none, and a later candidate may.
    if kind == "cudnn" and config.kernels.deterministic:
        return False
    if kind == "flash_attn_3":
        return machine.capability(device)[0] == 9
    if kind == "cudnn":
        # It builds a plan for each number of tokens, which takes longer than a micro-batch's attention.
        same_tokens = config.kernels.fixed_shapes and config.parallel.cp == 1
        serves = any(x.causal and not x.sliding and x.head_dim <= _WIDEST_CUDNN_HEAD for x in shapes)
        return same_tokens and serves and machine.has_cudnn_attention(device)
    return True
