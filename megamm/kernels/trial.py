"""Tries the chosen kernels on a few numbers before a run relies on them: builds and drivers differ."""

import functools
from collections.abc import Callable

import torch

from megamm.errors import UserError
from megamm.kernels.attention import Sequences, attend_many, sdpa
from megamm.kernels.choice import active
from megamm.kernels.engine import EngineLinear
from megamm.kernels.fusion import fused
from megamm.kernels.linear import linear

_BF16_ERROR, _FP8_ERROR = 0.03, 0.15  # relative; a wrong mask or layout is off by about 1
_KEYS = [17, 31]


def try_kernels(device: torch.device, dtype: torch.dtype, context_parallel: bool) -> None:
    kernels, generator = active(), torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    if kernels.compiled:
        needs = "Triton, a C compiler and Python's headers" if device.type == "cuda" else "a C++ compiler"
        remedy = f"torch.compile needs {needs}. Install what is missing, or use --fused-kernels off."
        _compare("the compiled kernel", remedy, fused(0)(_doubled), _doubled, [draw(8, 8)], _BF16_ERROR)
    if kernels.attention != "sdpa":
        _try_attention(_KEYS, draw)
        if context_parallel:
            _try_attention([5, 9], draw)  # Such a rank has fewer queries than keys.
    if kernels.engine_linear or kernels.fp8:
        engine = EngineLinear(False, kernels.fp8)

        def multiply(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            return engine(x, weight, None) if kernels.engine_linear else linear(x, weight, None, fp8=kernels.fp8)

        remedy = "Use --transformer-impl local." if kernels.engine_linear else "Remove --fp8-format."
        if kernels.fp8 and kernels.fp8.recipe != "tensorwise":
            remedy = "Use --fp8-recipe tensorwise."
        inputs, limit = [draw(128, 128), draw(256, 128)], _FP8_ERROR if kernels.fp8 else _BF16_ERROR
        _compare("the linear layer", remedy, multiply, torch.nn.functional.linear, inputs, limit)


def _doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def _try_attention(queries: list[int], draw: Callable[..., torch.Tensor]) -> None:
    inputs = [draw(sum(queries), 4, 64), draw(sum(_KEYS), 2, 64), draw(sum(_KEYS), 2, 64)]
    at_once, in_turn = functools.partial(_attend_at_once, queries), functools.partial(_attend_in_turn, queries)
    remedy = "Choose another --attention-backend; unfused always works."
    _compare(f"the attention of {active().attention}", remedy, at_once, in_turn, inputs, _BF16_ERROR)


def _attend_at_once(queries: list[int], query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return attend_many(query, key, value, Sequences.of(queries, _KEYS, query.device), causal=True)


def _attend_in_turn(queries: list[int], query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return sdpa(q, k, v, attn_mask=q.new_ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q)))

    return torch.cat(list(map(attend, query.split(queries), key.split(_KEYS), value.split(_KEYS))))


def _compare(
    what: str, remedy: str, chosen: Callable, plain: Callable, inputs: list[torch.Tensor], limit: float
) -> None:
    def results(function: Callable) -> list[torch.Tensor]:
        leaves = [torch.nn.Parameter(x) for x in inputs]
        output = function(*leaves)
        return [x.detach().float() for x in (output, *torch.autograd.grad(output.square().sum(), leaves))]

    try:
        found = results(chosen)
    except Exception as error:
        raise UserError(f"{what} fails here ({type(error).__name__}: {str(error)[:300]}). {remedy}") from None
    for ours, wanted in zip(found, results(plain), strict=True):
        if not (ours - wanted).norm() <= limit * wanted.norm():
            raise UserError(f"{what} gives wrong numbers here. {remedy}")
