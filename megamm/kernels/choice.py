"""The kernels that this process runs. Like torch's own backends they are set once, before the model is built."""

from dataclasses import dataclass
from typing import Literal

Attention = Literal["sdpa", "torch", "cudnn", "flash_attn", "flash_attn_3", "transformer_engine"]


@dataclass(frozen=True)
class Fp8:
    format: str  # e4m3; or hybrid, which has e5m2 for gradients
    recipe: str = "tensorwise"


@dataclass(frozen=True)
class Kernels:
    """The defaults run anywhere."""

    attention: Attention = "sdpa"  # one call a sample; the others take a whole pack
    engine_linear: bool = False  # Transformer Engine's, in the decoder
    flex: bool = False  # FlexAttention in place of SDPA, where a mask is not causal
    cpu_matmul: str = "blas"  # or onednn; or mixed, where that takes only operands that it need not copy
    cpu_attention: bool = False  # oneDNN's matmuls under SDPA's work
    fp8: Fp8 | None = None
    delta_rule: str = "torch"  # or fla, for linear attention
    grouped_matmul: bool = False  # a rank's experts in one call, or else one by one
    compiled: bool = False
    fixed_shapes: bool = False
    adam: str = "torch"
    loss_memory: int | None = None  # bytes; None follows what is free


_active = Kernels()


def use_kernels(kernels: Kernels) -> None:
    global _active
    _active = kernels


def active() -> Kernels:
    return _active
