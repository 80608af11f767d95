"""The decoder's attention. It owns the whole mask: samples of a pack never see each other."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from megamm.kernels.attention import Sequences, attend_many, sdpa, takes_many
from megamm.kernels.flex import RangeMask, attend_ranges, takes_ranges
from megamm.kernels.scores import ScoreRule, attend_by_scores
from megamm.kernels.upload import upload
from megamm.models.packing import Packing
from megamm.parallel import context
from megamm.parallel.ring import RingMask, attend_in_ring
from megamm.parallel.token_split import Span

_NAME = "megamm_packed"
_QUERY_BLOCK = 512  # where a mask is needed, it has this many rows at most
_ACROSS_RANKS = {"a2a": context.attend_with_all_to_all, "all_gather": context.attend_with_all_gather}


def use_packed_attention(decoder: Any) -> None:
    """Makes the decoder call this attention. No mask function has its name, so Hugging Face builds no mask."""
    AttentionInterface.register(_NAME, _packed_attention)
    decoder.config._attn_implementation = _NAME
    for module in decoder.modules() if isinstance(decoder, torch.nn.Module) else ():
        # Its own code would take a token's row in the pack for its position.
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            vars(module).update(attn_temperature_tuning=False, sharpens_with_position=True)


def _packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, S, head_dim]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    packing: Packing,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    head_dim, value_dim, rule = query.shape[-1], value.shape[-1], None
    if hasattr(module, "sharpens_with_position"):
        query = _sharpened(module, query, packing)
    if value_dim < head_dim:  # as in latent attention. The fast kernels take one width.
        value = F.pad(value, (0, head_dim - value_dim))
    in_ring = packing.across_ranks and packing.cp_comm_type == "p2p"
    if softcap is not None or s_aux is not None or in_ring:
        rule = ScoreRule(head_dim**-0.5 if scaling is None else scaling, softcap, _own_sinks(s_aux, packing), dropout)
    if s_aux is not None and not packing.split.spans:  # A rank that holds only padding must reduce a gradient too.
        query = query + 0 * s_aux.sum().to(query.dtype)

    attention = _Attention(packing, sliding_window, scaling, dropout, rule, _chunk_of(module))
    assert attention.chunk is None or not packing.two_way, "media that attend both ways would reach across chunks"
    run = attention.in_ring if in_ring else _over_samples(attention, head_dim, value_dim)
    if packing.cache is not None:
        rule = rule or ScoreRule(head_dim**-0.5 if scaling is None else scaling, None, None, dropout)
        run = functools.partial(packing.cache.attend, run, rule, sliding_window, attention.chunk)
    inputs = [x.squeeze(0).transpose(0, 1) for x in (query, key, value)]
    output = checkpoint(run, *inputs, use_reentrant=False) if packing.recompute else run(*inputs)
    return (output[..., :value_dim] if value_dim < head_dim else output)[None], None  # [1, S, heads, value_dim]


def _over_samples(attention: "_Attention", head_dim: int, value_dim: int) -> Callable[..., torch.Tensor]:
    """Returns a function of the query, the key and the value whose kernel gets whole samples' keys."""
    packing, dropout = attention.packing, attention.dropout
    # A flash kernel has one rule for all its queries, and media that attend both ways need two.
    attend: context.Attend
    if attention.rule is not None or value_dim > head_dim:
        attend = attention.by_sdpa
    elif packing.two_way and takes_ranges(head_dim, dropout):
        attend = attention.by_flex
    elif not packing.two_way and takes_many(head_dim, dropout):
        attend = attention.by_flash
    else:
        attend = attention.by_sdpa
    if attention.chunk is not None:
        attend = functools.partial(_in_chunks, attend, attention.chunk)
    if packing.cp_group is not None and packing.across_ranks:
        across_ranks = _ACROSS_RANKS[packing.cp_comm_type]
        return functools.partial(across_ranks, attend, split=packing.split, group=packing.cp_group)
    return functools.partial(context.attend_per_sample, attend, lengths=packing.lengths_with_padding)


def _sharpened(module: Any, query: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Scales up the queries of a layer without RoPE, in steps that grow with their place in the sample."""
    if packing.cache is not None:
        packing.masks["places"] = packing.cache.places.float()
    elif "places" not in packing.masks:
        places = packing.split.local([torch.arange(length) for length in packing.split.lengths])
        packing.masks["places"] = upload(places, query.device, torch.float32)
    steps = ((packing.masks["places"] + 1) / module.floor_scale).floor()
    return (query * (steps.log1p() * module.attn_scale + 1)[:, None]).to(query.dtype)


def _own_sinks(sinks: torch.Tensor | None, packing: Packing) -> torch.Tensor | None:
    """Returns those of the heads that this rank attends with."""
    group = packing.cp_group
    if sinks is None or group is None or packing.cp_comm_type != "a2a":
        return sinks
    return F.pad(sinks, (0, -len(sinks) % group.size())).chunk(group.size())[group.rank()]


def _chunk_of(module: Any) -> int | None:
    """Returns the size of the chunks that the layer attends within, which stock code tells only its mask."""
    config = getattr(module, "config", None)
    size = getattr(config, "attention_chunk_size", None)
    return size if size and module.config.layer_types[module.layer_idx] == "chunked_attention" else None


def _in_chunks(
    attend: context.Attend, size: int, spans: Sequence[Span], lengths: Sequence[int], *heads: torch.Tensor
) -> torch.Tensor:
    """Attends as if each chunk were a sample of its own."""
    chunks = [[min(size, length - start) for start in range(0, length, size)] for length in lengths]
    firsts = [*itertools.accumulate(map(len, chunks), initial=0)]
    parts = [
        Span(firsts[span.sample] + chunk, max(span.start - chunk * size, 0), min(span.stop - chunk * size, size))
        for span in spans
        for chunk in range(span.start // size, -(-span.stop // size))
    ]
    return attend(parts, [length for sample in chunks for length in sample], *heads)


@dataclass(frozen=True)
class _Attention:
    """One layer's attention over one micro-batch. Each `by_` method is a `context.Attend` on another kernel."""

    packing: Packing
    window: int | None
    scale: float | None
    dropout: float
    rule: ScoreRule | None = None  # where the scores are more than SDPA's
    chunk: int | None = None

    def in_ring(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        packing, split, group = self.packing, self.packing.split, self.packing.cp_group
        assert group is not None and self.rule is not None
        if (name := ("ring", self.window, self.chunk)) not in packing.masks:
            visible = _visible_keys(packing.two_way, self.window, split.spans, split.lengths, self.chunk)
            packing.masks[name] = RingMask.of(visible, split, group.size(), query.device)
        return attend_in_ring(query, key, value, packing.masks[name], self.rule, group)

    def by_flash(
        self, spans: Sequence[Span], lengths: Sequence[int], query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        """Takes each span as a sequence of its own, whose keys are its sample's up to its end."""
        masks, seen = self.packing.masks, [span.stop for span in spans]
        if (name := ("sequences", self.chunk)) not in masks:
            masks[name] = Sequences.of([span.stop - span.start for span in spans], seen, query.device)
        if [(span.sample, span.stop) for span in spans] != list(enumerate(lengths)):
            samples = torch.stack([key, value], 1).split(list(lengths))
            key, value = torch.cat([samples[span.sample][: span.stop] for span in spans]).unbind(1)
        sequences, window, scale = masks[name], self.window, self.scale
        return attend_many(query, key, value, sequences, causal=True, window=window, scale=scale, dropout=self.dropout)

    def by_flex(
        self, spans: Sequence[Span], lengths: Sequence[int], query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        masks = self.packing.masks
        if ("ranges", self.window) not in masks:
            ranges = _visible_keys(self.packing.two_way, self.window, spans, lengths)
            masks["ranges", self.window] = RangeMask.of(ranges[:, None], len(key), query.device)
        return attend_ranges(query, key, value, masks["ranges", self.window], self.scale)

    def by_sdpa(
        self, spans: Sequence[Span], lengths: Sequence[int], query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        keys, values = key.split(list(lengths)), value.split(list(lengths))
        outputs = [
            self._attend_span(span, part, keys[span.sample], values[span.sample])
            for span, part in zip(spans, query.split([span.stop - span.start for span in spans]), strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _attend_span(self, span: Span, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Cuts the span's queries into runs that are all causal or all two-way. The keys are the whole sample's."""
        two_way = [other for other in self.packing.two_way if other.sample == span.sample]
        inside = (edge for other in two_way for edge in (other.start, other.stop) if span.start < edge < span.stop)
        runs = list(itertools.pairwise(sorted({span.start, span.stop, *inside})))
        parts = query.split([stop - start for start, stop in runs]) if len(runs) > 1 else [query]
        outputs = []
        for (start, stop), part in zip(runs, parts, strict=True):
            reach = next((other.stop for other in two_way if other.start <= start < other.stop), None)
            visible = stop if reach is None else reach
            seen = [x if visible == len(x) else x[:visible] for x in (key, value)]
            outputs.append(self._attend_run(start, reach is None, part, *seen))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _attend_run(
        self, first: int, causal: bool, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        """Attends with queries of which the first stands at place `first` among the keys."""
        if self.rule is not None:
            return attend_by_scores(query, key, value, self.rule, first, causal, self.window)
        queries, keys, window, masks = len(query), len(key), self.window, self.packing.masks
        attend = functools.partial(sdpa, scale=self.scale, dropout_p=self.dropout)
        if window is None or window >= first + queries:
            if first == 0 or not causal:
                return attend(query, key, value, is_causal=causal)
            if query.is_cuda:  # CUDA's kernels take this alignment without a mask
                return attend(query, key, value, attn_mask=causal_lower_right(queries, keys))
        outputs = []
        for block in query.split(_QUERY_BLOCK):
            start, stop = max(0, first + 1 - (window or keys)), first + len(block) if causal else keys
            shape = (first - start, len(block), stop - start, window, causal)
            if shape not in masks:
                masks[shape] = _band_mask(*shape, like=query)
            outputs.append(attend(block, key[start:stop], value[start:stop], attn_mask=masks[shape]))
            first += len(block)
        return torch.cat(outputs)


def _visible_keys(
    two_way: Sequence[Span], window: int | None, spans: Sequence[Span], lengths: Sequence[int], chunk: int | None = None
) -> torch.Tensor:
    """Returns [the spans' tokens, 2], on the host: where the keys that each sees start and stop among all samples'."""
    firsts, ranges = [*itertools.accumulate(lengths, initial=0)], [torch.empty(0, 2, dtype=torch.long)]
    for span in spans:
        places = torch.arange(span.start, span.stop)
        stops = places + 1
        starts = (stops - (window or span.stop)).clamp_(min=0)
        if chunk is not None:
            starts = starts.maximum(places // chunk * chunk)
        for other in two_way:
            if other.sample == span.sample and other.stop > span.start:
                stops[max(other.start - span.start, 0) : other.stop - span.start] = other.stop
        ranges.append(torch.stack([starts, stops], 1) + firsts[span.sample])
    return torch.cat(ranges)


def _band_mask(
    first: int, queries: int, keys: int, window: int | None, causal: bool, like: torch.Tensor
) -> torch.Tensor:
    places = torch.arange(keys, device=like.device)
    distance = places[first : first + queries, None] - places
    hidden = ((distance < 0) & causal) | (distance >= (window or keys))
    return like.new_zeros(queries, keys).masked_fill_(hidden, -torch.inf)
