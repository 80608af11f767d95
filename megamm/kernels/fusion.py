"""Runs a few element-wise operations as one kernel, by `torch.compile`, where the run asks for that."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from megamm.kernels.choice import active

_VARIANTS = 64  # of one function: by width, rank, and what needs a gradient. torch stops compiling after 8.

Varying = int | slice | None  # the dimensions of one argument whose sizes change from call to call


def fused[F: Callable[..., Any]](*varying: Varying) -> Callable[[F], F]:
    """A decorator. `varying` names the token dimensions of each positional argument in turn.

    All other sizes are constants in the kernel, which is what lets it load vectors and avoid divisions. A change in
    one of them compiles the function again.
    """

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not active().compiled:
                return function(*args, **kwargs)
            _mark_varying(args, varying)
            return _compiled(function)(*args, **kwargs)

        return run  # type: ignore[return-value]

    return decorate


def _mark_varying(args: Sequence[Any], varying: Sequence[Varying]) -> None:
    for argument, dimensions in zip(args, varying, strict=False):
        if dimensions is not None and isinstance(argument, torch.Tensor):
            torch._dynamo.maybe_mark_dynamic(argument, list(range(argument.ndim))[dimensions])


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _VARIANTS)
    return torch.compile(function, dynamic=False)
