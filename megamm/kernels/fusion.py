"""Runs a few element-wise operations as one kernel, by `torch.compile`, where the run asks for that."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental import _config as shape_config

from megamm.kernels.choice import active

_VARIANTS = 64  # of one function: by width, rank, and what needs a gradient. torch stops compiling after 8.


def fused[F: Callable[..., Any]](function: F, static: bool = False) -> F:
    """`static` compiles for each shape anew, which pays only if there are few."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        return (_compiled(function, static) if active().compiled else function)(*args, **kwargs)

    return run  # type: ignore[return-value]


@functools.cache
def _compiled(function: Callable[..., Any], static: bool) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _VARIANTS)
    shape_config.use_duck_shape = False  # or sizes that happen to be equal in the first call must stay so
    return torch.compile(function, dynamic=not static)
