"""RoPE that turns each place in a head's first half with the same place in its second half."""

from typing import Any

import torch


def rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """The tables broadcast to the heads, have their dtype, and need no gradient."""
    return _Rotate.apply(heads, cos, sin)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        return _turned(heads, cos, -first, second)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        return _turned(grad, cos, second, -first), None, None


def _turned(
    heads: torch.Tensor, cos: torch.Tensor, into_first: torch.Tensor, into_second: torch.Tensor
) -> torch.Tensor:
    turned, half = heads * cos, heads.shape[-1] // 2
    turned[..., :half].addcmul_(heads[..., half:], into_first)
    turned[..., half:].addcmul_(heads[..., :half], into_second)
    return turned
