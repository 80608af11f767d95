"""`--deterministic-mode`. Megatron sets the same, but only once the kernels' trials have started cuBLAS."""

import os

import torch

from megamm.config import Config
from megamm.errors import UserError

from megatron.training.determinism import apply_determinism_env


def set_determinism(config: Config) -> None:
    """The choice of kernels, flash-attn's backward pass and the loss's slices all follow torch's switch."""
    if not config.kernels.deterministic:
        return
    try:
        apply_determinism_env(os.environ)
    except AssertionError as error:
        raise UserError(f"--deterministic-mode: {error} Unset that variable, or remove the flag.") from None
    torch.use_deterministic_algorithms(True)
