"""Attention over a part of each query's keys, outside autograd. Tensors are [tokens, heads, dim].

A part's output comes with its log-sum-exp, [tokens, heads] in fp32, by which parts are merged. Its backward pass takes
the merged output and log-sum-exp, and so gives that part's share of the whole attention's gradients.
"""

import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from megamm.kernels.attention import takes_many, torch_flash
from megamm.kernels.attention_tiles import Tiles
from megamm.kernels.choice import active

_SCORES_AT_ONCE = 2**24
_FEWEST_QUERIES = 128
_aten = torch.ops.aten

Gradients = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # of the query, the key and the value


class Part(NamedTuple):
    """The queries and keys of some tiles, one tile after another."""

    tiles: Tiles
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    scale: float
    cap: float | None = None

    @property
    def is_plain(self) -> bool:
        """Whether a fused kernel can compute these scores."""
        return self.cap is None and self.query.shape[2] == self.value.shape[2]


class Merged(NamedTuple):
    """The whole attention's results for a part's queries."""

    output: torch.Tensor
    log_sums: torch.Tensor
    gradient: torch.Tensor  # of the output


def attend_part(part: Part) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the output and the log-sum-exp."""
    if part.is_plain and takes_many(part.query.shape[2], dropout=0.0):
        return _flash_forward(part)
    attend = _cpu_forward if _runs_on_cpu_kernel(part) else _matmul_forward
    results = [attend(block) for block in _blocks(part)]
    if len(results) == 1:
        return results[0]
    return torch.cat([output for output, _ in results]), torch.cat([log_sums for _, log_sums in results])


def part_gradients(part: Part, merged: Merged) -> Gradients:
    if part.is_plain and takes_many(part.query.shape[2], dropout=0.0):
        return _flash_backward(part, merged)
    backward = _cpu_backward if _runs_on_cpu_kernel(part) else _matmul_backward
    to_query, to_key, to_value = (x.new_zeros(x.shape, dtype=torch.float32) for x in (part.query, part.key, part.value))
    for block in _blocks(part):
        found = backward(block, Merged(*(x[block.queries] for x in merged)))
        to_query[block.queries].add_(found[0])
        to_key[block.keys].add_(found[1])
        to_value[block.keys].add_(found[2])
    return to_query, to_key, to_value


def _sides(tiles: Tiles) -> tuple[int, int]:
    """Returns how far a query sees back and ahead, where -1 is no limit."""
    return -1 if tiles.window is None else tiles.window - 1, 0 if tiles.causal else -1


def _flash_forward(part: Part) -> tuple[torch.Tensor, torch.Tensor]:
    tiles, kind, (left, right) = part.tiles, active().attention, _sides(part.tiles)
    if kind == "torch":
        results = torch_flash(part.query, part.key, part.value, tiles.sequences, (left, right), part.scale)
    else:
        operands = part.query, part.key, part.value, *tiles.sequences
        package = importlib.import_module({"flash_attn": "flash_attn", "flash_attn_3": "flash_attn_interface"}[kind])
        results = package.flash_attn_varlen_func(
            *operands, softmax_scale=part.scale, causal=tiles.causal, window_size=(left, right), return_attn_probs=True
        )
    return results[0], results[1].T


def _flash_backward(part: Part, merged: Merged) -> Gradients:
    """Calls the kernel's own backward function. Through autograd it would get the part's output, not the merged one."""
    tiles, kind, (left, right) = part.tiles, active().attention, _sides(part.tiles)
    inputs, sequences = (part.query, part.key, part.value), tiles.sequences
    operands = merged.gradient.contiguous(), *inputs, merged.output.contiguous(), merged.log_sums.T.contiguous()
    options: dict[str, Any] = {"window_size_left": left, "window_size_right": right}
    if kind == "torch":
        no_dropout = part.query.new_zeros(2, dtype=torch.uint64), part.query.new_empty(0, dtype=torch.float32)
        return _aten._flash_attention_backward(
            *operands, *sequences, 0.0, (left, right) == (-1, 0), *no_dropout, scale=part.scale, **options
        )
    to_query, to_key, to_value = (x.new_empty(x.shape) for x in inputs)
    options |= {"dq": to_query, "dk": to_key, "dv": to_value, "softmax_scale": part.scale, "softcap": 0.0}
    options |= zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), sequences, strict=True)
    options["deterministic"] = torch.are_deterministic_algorithms_enabled()
    if kind == "flash_attn":
        backward = importlib.import_module("flash_attn.flash_attn_interface")._flash_attn_varlen_backward
        backward(*operands, dropout_p=0.0, causal=tiles.causal, alibi_slopes=None, **options)
    else:
        backward = importlib.import_module("flash_attn_interface")._flash_attn_backward
        backward(*operands, is_causal=tiles.causal, **options)
    return to_query, to_key, to_value


class _Block(NamedTuple):
    """Some queries of one tile, and the keys that any of them sees."""

    part: Part
    queries: slice
    keys: slice

    @property
    def operands(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.part.query[self.queries], self.part.key[self.keys], self.part.value[self.keys]

    def hidden(self) -> torch.Tensor:
        """Returns [queries, keys] of a causal block: the scores that do not count."""
        query, key, _ = self.operands
        places = torch.arange(len(key), device=key.device)
        own = places[len(key) - len(query) :, None]
        return (places > own) | (places <= own - (self.part.tiles.window or len(key)))


def _runs_on_cpu_kernel(part: Part) -> bool:
    return part.is_plain and not part.query.is_cuda


def _needs_mask(tiles: Tiles, queries: int, keys: int) -> bool:
    """The CPU's kernel has a causal mask of its own, in which the first query stands at the first key."""
    return tiles.causal and (tiles.window is not None or queries != keys)


def _blocks(part: Part) -> Iterator[_Block]:
    """Yields blocks so small that neither their scores nor their mask matter. The CPU's kernel holds no scores."""
    tiles, query_start, key_start = part.tiles, 0, 0
    for queries, keys in zip(tiles.query_counts, tiles.key_counts, strict=True):
        size = max(_FEWEST_QUERIES, _SCORES_AT_ONCE // (part.query.shape[1] * keys))
        if _runs_on_cpu_kernel(part) and not _needs_mask(tiles, queries, keys):
            size = queries
        for first in range(0, queries, size):
            stop = min(first + size, queries)
            earliest = first + keys - queries + 1 - tiles.window if tiles.window else 0
            seen = slice(key_start + earliest, key_start + (stop + keys - queries if tiles.causal else keys))
            yield _Block(part, slice(query_start + first, query_start + stop), seen)
        query_start, key_start = query_start + queries, key_start + keys


def _by_head(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [x.transpose(0, 1)[None] for x in tensors]


def _cpu_options(block: _Block) -> dict[str, Any]:
    (query, key, _), tiles = block.operands, block.part.tiles
    options = {"dropout_p": 0.0, "scale": block.part.scale}
    if not _needs_mask(tiles, len(query), len(key)):
        return options | {"is_causal": tiles.causal}
    mask = query.new_zeros(len(query), len(key)).masked_fill_(block.hidden(), -torch.inf)
    return options | {"is_causal": False, "attn_mask": mask}


def _cpu_forward(block: _Block) -> tuple[torch.Tensor, torch.Tensor]:
    operands = _by_head(*block.operands)
    output, log_sums = _aten._scaled_dot_product_flash_attention_for_cpu(*operands, **_cpu_options(block))
    return output[0].transpose(0, 1), log_sums[0].T


def _cpu_backward(block: _Block, merged: Merged) -> Gradients:
    operands = _by_head(merged.gradient, *block.operands, merged.output, merged.log_sums)
    found = _aten._scaled_dot_product_flash_attention_for_cpu_backward(*operands, **_cpu_options(block))
    to_query, to_key, to_value = (x[0].transpose(0, 1) for x in found)
    return to_query, to_key, to_value


def _scores(block: _Block) -> torch.Tensor:
    """Returns [KV heads, heads of each, queries, keys] in fp32, before the mask."""
    (query, key, _), cap = block.operands, block.part.cap
    scores = torch.einsum("qhgd,khd->hgqk", query.unflatten(1, (key.shape[1], -1)), key).float() * block.part.scale
    return scores if cap is None else (scores / cap).tanh() * cap


def _masked(block: _Block, scores: torch.Tensor) -> torch.Tensor:
    return scores.masked_fill(block.hidden(), -torch.inf) if block.part.tiles.causal else scores


def _matmul_forward(block: _Block) -> tuple[torch.Tensor, torch.Tensor]:
    scores, value = _masked(block, _scores(block)), block.operands[2]
    output = torch.einsum("hgqk,khd->qhgd", scores.softmax(3).to(value.dtype), value)
    return output.flatten(1, 2), scores.logsumexp(3).flatten(0, 1).T


def _matmul_backward(block: _Block, merged: Merged) -> Gradients:
    (query, key, value), cap, scores = block.operands, block.part.cap, _scores(block)
    groups = (key.shape[1], -1)
    gradient = merged.gradient.unflatten(1, groups)
    log_sums, mean = (
        x.T.unflatten(0, groups)[..., None]
        for x in (merged.log_sums, (merged.gradient.float() * merged.output.float()).sum(2))
    )
    shares = (_masked(block, scores) - log_sums).exp_()
    to_scores = shares * (torch.einsum("qhgd,khd->hgqk", gradient, value) - mean) * block.part.scale
    if cap is not None:
        to_scores *= 1 - (scores / cap).square()
    shares, to_scores = shares.to(query.dtype), to_scores.to(query.dtype)
    return (
        torch.einsum("hgqk,khd->qhgd", to_scores, key).flatten(1, 2),
        torch.einsum("hgqk,qhgd->khd", to_scores, query.unflatten(1, groups)),
        torch.einsum("hgqk,qhgd->khd", shares, gradient),
    )
