"""SDPA's work on oneDNN, for the CPUs on which MKL leaves AVX-512 unused. Tensors are [tokens, heads, dim].

It computes in fp32 whatever it is given, as scores that are rounded to bf16 would be worse than SDPA's.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from megamm.kernels.cpu_library import fp32_on_onednn

_LONG = 768  # keys. From there on torch's flash kernel makes blocks that are large enough for oneDNN.
_QUERY_BLOCK = 128
_MULTIPLE = 16  # of tokens. oneDNN takes a millisecond to make each new shape's kernel.
_aten = torch.ops.aten


def attend_on_cpu(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, causal: bool, scale: float | None
) -> torch.Tensor:
    """If `causal`, there must be as many queries as keys."""
    function = _ByFlash if len(key) >= _LONG else _ByMatmuls
    return function.apply(query, key, value, causal, query.shape[2] ** -0.5 if scale is None else scale)


def _on_onednn(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(*args: Any) -> Any:
        with fp32_on_onednn():
            return function(*args)

    return run


class _ByFlash(torch.autograd.Function):
    @staticmethod
    @_on_onednn
    def forward(ctx: Any, query: Any, key: Any, value: Any, causal: bool, scale: float) -> torch.Tensor:
        ctx.options = {"dropout_p": 0.0, "is_causal": causal, "scale": scale}
        output, log_sums = _aten._scaled_dot_product_flash_attention_for_cpu(
            *_by_head(query, key, value), **ctx.options
        )
        output = output[0].transpose(0, 1).to(query.dtype)
        ctx.save_for_backward(query, key, value, output, log_sums)
        return output

    @staticmethod
    @_on_onednn
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *tensors, log_sums = ctx.saved_tensors
        kernel = _aten._scaled_dot_product_flash_attention_for_cpu_backward
        gradients = kernel(*_by_head(grad, *tensors), log_sums, **ctx.options)
        return *(x[0].transpose(0, 1).to(grad.dtype) for x in gradients), None, None


def _by_head(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [x.float().transpose(0, 1)[None] for x in tensors]


class _ByMatmuls(torch.autograd.Function):
    """Takes a block of queries at a time, and computes their shares again in the backward pass."""

    @staticmethod
    @_on_onednn
    def forward(ctx: Any, query: Any, key: Any, value: Any, causal: bool, scale: float) -> torch.Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.causal, ctx.scale = causal, scale
        groups, output = key.shape[1], query.new_empty(query.shape)
        keys, values = _grouped(key, groups).mul_(scale), _grouped(value, groups)
        for block in _blocks(len(query), len(key), causal):
            shares = _shares(_grouped(query[block.rows], groups), keys[:, block.seen], block)
            _write(output[block.rows], shares.bmm(values[:, block.seen]))
        return output

    @staticmethod
    @_on_onednn
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        groups, (to_query, to_key, to_value) = key.shape[1], (x.new_empty(x.shape) for x in (query, key, value))
        keys, values = _grouped(key, groups).mul_(ctx.scale), _grouped(value, groups)
        to_keys, to_values = torch.zeros_like(keys), torch.zeros_like(values)
        for block in _blocks(len(query), len(key), ctx.causal):
            queries, to_outputs, seen = (
                _grouped(query[block.rows], groups),
                _grouped(grad[block.rows], groups),
                block.seen,
            )
            shares = _shares(queries, keys[:, seen], block)
            to_scores = torch._softmax_backward_data(to_outputs.bmm(values[:, seen].mT), shares, 2, torch.float32)
            _write(to_query[block.rows], to_scores.bmm(keys[:, seen]))
            to_keys[:, seen].add_(to_scores.mT.bmm(queries), alpha=ctx.scale)
            to_values[:, seen].add_(shares.mT.bmm(to_outputs))
        _write(to_key, to_keys)
        _write(to_value, to_values)
        return to_query, to_key, to_value, None, None


class _Block(NamedTuple):
    rows: slice  # of the queries, with their padding
    seen: slice  # the keys that any of them sees, with theirs
    keys: int  # without padding
    causal: bool


def _blocks(queries: int, keys: int, causal: bool) -> Iterator[_Block]:
    for start in range(0, queries, _QUERY_BLOCK):
        stop = min(start + _QUERY_BLOCK, _padded(queries))
        yield _Block(slice(start, stop), slice(stop if causal else _padded(keys)), keys, causal)


def _shares(queries: torch.Tensor, keys: torch.Tensor, block: _Block) -> torch.Tensor:
    scores, count = queries.bmm(keys.mT), block.rows.stop - block.rows.start
    if block.causal:  # which hides the padding too
        scores.view(-1, count, block.rows.stop)[:, :, block.rows].add_(_future()[:count, :count])
    else:
        scores[:, :, block.keys :] = -torch.inf
    return torch.softmax(scores, 2, out=scores)


@functools.cache
def _future() -> torch.Tensor:
    return torch.full((_QUERY_BLOCK, _QUERY_BLOCK), -torch.inf, dtype=torch.float32, device="cpu").triu(1)


def _padded(tokens: int) -> int:
    return -(-tokens // _MULTIPLE) * _MULTIPLE


def _grouped(heads: torch.Tensor, groups: int) -> torch.Tensor:
    """Returns a padded copy in fp32, [groups, heads of each * tokens, dim], in which a KV head's queries are rows."""
    tokens, count, width = heads.shape
    copy = heads.new_zeros(count, _padded(tokens), width, dtype=torch.float32)
    copy[:, :tokens] = heads.transpose(0, 1)
    return copy.view(groups, -1, width)


def _write(heads: torch.Tensor, grouped: torch.Tensor) -> None:
    tokens, count, width = heads.shape
    heads.copy_(grouped.view(count, -1, width)[:, :tokens].transpose(0, 1))
