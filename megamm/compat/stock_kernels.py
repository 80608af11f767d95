"""Keeps transformers from giving a CPU's tensors to `fla` and `causal-conv1d`, whose kernels need a GPU.

Some releases, such as 5.17, use those packages whenever they import, wherever the tensors are.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_REPLACEABLE = (  # in the file of a model with linear attention
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)


def use_torch_off_the_gpu[M: nn.Module](model: M) -> M:
    """Returns `model`. The change is to the files of its classes, so it holds for all their instances."""
    for name in {type(module).__module__ for module in model.modules()} & sys.modules.keys():
        functions = vars(sys.modules[name])
        for function in functions.keys() & _REPLACEABLE:
            if not isinstance(functions[function], functools.partial):
                functions[function] = functools.partial(_by_device, functions[function])
    return model


def _by_device(stock: Callable[..., Any], first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return (stock if first.is_cuda else _in_torch(stock))(first, *args, **kwargs)


def _in_torch(stock: Any) -> Callable[..., Any]:
    """The function as the model's file has it, without its decorators."""
    if isinstance(stock, nn.Module):  # Where the `kernels` package is installed, it puts the function in a module.
        stock = inspect.getclosurevars(type(stock).forward).nonlocals["func"]
    return inspect.unwrap(stock)
