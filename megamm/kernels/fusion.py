"""Runs a few element-wise operations as one kernel, by `torch.compile`, where the run asks for that."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from megamm.kernels.choice import active

_VARIANTS = 64  # of one function: by width, rank, and what needs a gradient. torch stops compiling after 8.
GROWTH = 4  # Compiled code serves inputs up to this many times the size that it was compiled for.

Varying = int | slice | None  # the dimensions of one argument whose sizes change from call to call


def fused[F: Callable[..., Any]](*varying: Varying, padded: bool = False, tiled: bool = False) -> Callable[[F], F]:
    """A decorator. `varying` names the token dimensions of each positional argument in turn.

    All other sizes are constants in the kernel, which is what lets it load vectors and avoid divisions. A change in
    one of them compiles the function again. `padded` says that --fixed-shapes makes the tokens a constant too.
    `tiled` is for rows of varying length: the kernel then walks rows and columns, and need not divide to find its row.
    """

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not active().compiled:
                return function(*args, **kwargs)
            if not (padded and active().fixed_shapes):
                marks = _varying_dimensions(args, varying)
                # torch would compile once more for no token, and once more for a single one.
                if marks and all(math.prod(tensor.shape[d] for d in dimensions) < 2 for tensor, dimensions in marks):
                    return function(*args, **kwargs)
                for tensor, dimensions in marks:
                    torch._dynamo.maybe_mark_dynamic(tensor, dimensions)
            return _compiled(function, tiled)(*args, **kwargs)

        return run  # type: ignore[return-value]

    return decorate


def _varying_dimensions(args: Sequence[Any], varying: Sequence[Varying]) -> list[tuple[torch.Tensor, list[int]]]:
    found = []
    for argument, named in zip(args, varying, strict=False):
        if named is not None and isinstance(argument, torch.Tensor):
            dimensions = range(argument.ndim)[named]
            found.append((argument, [dimensions] if isinstance(dimensions, int) else list(dimensions)))
    return found


@functools.cache
def _compiled(function: Callable[..., Any], tiled: bool) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _VARIANTS)
    # The oldest graph that fits runs, not the one used last. So a recomputation gets the graph of its forward pass.
    torch._C._dynamo.eval_frame._set_lru_cache(False)
    options: dict[str, Any] = {
        # Or a norm's backward pass would be compiled once for fewer than 4,096 rows, and once for more.
        "triton.mix_order_reduction_non_strict_mode": True,
        "triton.prefer_nd_tiling": tiled,
    }
    return torch.compile(function, dynamic=False, backend=inductor_for_similar_sizes, options=options)


def inductor_for_similar_sizes(
    graph: torch.fx.GraphModule, example_inputs: list[Any], options: dict[str, Any] | None = None
) -> Any:
    """Inductor, with a guard that sends a much larger input to a compilation of its own.

    Inductor splits reductions, and a GPU times tilings, for the first input alone. What suits a small one leaves most
    of a GPU idle on a large one. The guard is stored with the code on disk, so it protects later runs too.
    """
    inputs = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    sizes = [x.numel() for x in inputs if isinstance(x, torch.Tensor)]
    varying: list[Any] = [size for size in sizes if isinstance(size, torch.SymInt)]
    if varying:
        largest = max(varying, key=lambda size: size.node.hint)
        bool(largest <= GROWTH * largest.node.hint)  # To decide a condition on a symbol is to guard on it.
    return torch._inductor.compile(graph, example_inputs, options)
