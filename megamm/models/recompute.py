"""Activation recomputation by Megatron's flags, on stock layers."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from megamm.models.layers.residual import summed


def recompute_elementwise(
    function: Callable[..., Any], *args: Any, preserve_rng_state: bool = False, **kwargs: Any
) -> Any:
    """Only element-wise work is repeated: recomputation stops at the last saved tensor, before any matmul."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state, **kwargs)


def recompute_together(modules: Sequence[nn.Module]) -> None:
    """Checkpoints the modules as one. The stock loop still calls each, but only the last call runs them all."""
    waiting: list[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]] = []

    def forward(stock: Any, is_last: bool, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return stock(hidden_states, *args, **kwargs)
        waiting.append((stock, args, kwargs))
        if not is_last:
            return hidden_states
        calls = waiting.copy()
        waiting.clear()
        context = contextvars.copy_context()  # in which the routers find this micro-batch
        return checkpoint(
            lambda hidden: context.run(_run_in_turn, calls, hidden), summed(hidden_states), use_reentrant=False
        )

    for module in modules:
        module.forward = functools.partial(forward, module.forward, module is modules[-1])


def _run_in_turn(calls: list[Any], hidden_states: Any) -> Any:
    for stock, args, kwargs in calls:
        hidden_states = stock(hidden_states, *args, **kwargs)
    return hidden_states
