"""The trial of a flash kernel as ring attention calls it: over parts of the keys, merged by their log-sum-exp."""

from collections.abc import Iterable

import torch

from megamm.kernels.attention import AttentionShape, takes_many
from megamm.kernels.attention_tiles import cut_into_tiles
from megamm.kernels.partial_attention import Merged, Part, attend_part, part_gradients
from megamm.kernels.trial.attention import attend_plainly
from megamm.kernels.trial.comparison import TrialInputs, expect_close

_LENGTHS = [17, 290, 141]  # of the samples
_CUT = 150  # between the two parts' keys, inside the second sample
_WINDOW = 40


def try_partial_attention(shapes: Iterable[AttentionShape], inputs: TrialInputs) -> None:
    for shape in shapes:
        if shape.causal and takes_many(shape.head_dim, dropout=0.0):
            _try_shape(shape, inputs)


def _try_shape(shape: AttentionShape, inputs: TrialInputs) -> None:
    lengths, tokens = torch.tensor(_LENGTHS), sum(_LENGTHS)
    places = torch.arange(tokens)
    starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    if shape.sliding:
        starts = starts.maximum(places + 1 - _WINDOW)
    seen = ((starts[:, None] <= places) & (places <= places[:, None])).to(inputs.device)
    query, gradient = (inputs.draw(tokens, shape.heads, shape.head_dim) for _ in range(2))
    key, value = inputs.draw(tokens, shape.kv_heads, 2 * shape.head_dim).chunk(2, 2)
    ranges = torch.stack([starts, places + 1], 1)
    parts = [
        Part(tiles, query[tiles.queries], key[tiles.keys], value[tiles.keys], shape.head_dim**-0.5)
        for half in (ranges.clamp(max=_CUT), ranges.clamp(min=_CUT))
        for tiles in cut_into_tiles(half, inputs.device)
    ]

    # The scores are small, so their exponentials can be added as they are.
    sums, weighted = query.new_zeros(tokens, shape.heads, dtype=torch.float32), torch.zeros_like(query).float()
    for part in parts:
        output, log_sums = attend_part(part)
        sums[part.tiles.queries] += log_sums.exp()
        weighted[part.tiles.queries] += log_sums.exp()[..., None] * output
    whole = Merged((weighted / sums[..., None]).to(query.dtype), sums.log(), gradient)
    found = [torch.zeros_like(x).float() for x in (query, key, value)]
    for part in parts:
        shares = part_gradients(part, Merged(*(x[part.tiles.queries] for x in whole)))
        rows = part.tiles.queries, part.tiles.keys, part.tiles.keys
        for total, own, share in zip(found, rows, shares, strict=True):
            total[own] += share

    leaves = [torch.nn.Parameter(x.clone()) for x in (query, key, value)]
    plain = attend_plainly(seen, *leaves)
    wanted = plain, *torch.autograd.grad(plain, leaves, gradient.float())
    for one, other in zip((whole.output, *found), wanted, strict=True):
        expect_close(one, other)
