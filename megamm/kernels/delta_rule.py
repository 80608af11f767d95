"""The gated delta rule over a pack, by `fla` or by torch. The state starts at zero with each sample.

For each token and value head, S = exp(decay) * S, then S += beta * k (v - S^T k)^T, and the output is S^T q. Queries
and keys are scaled to length 1 first, and queries divided by the root of their width.
"""

import functools
import importlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from megamm.kernels.choice import active
from megamm.kernels.upload import upload

CHUNK = 64  # tokens that are solved together; the state is carried from one chunk to the next
_EPSILON = 1e-6  # under the root of a length, in fla and in transformers


class Samples:
    """The samples of a pack, in the forms that kernels take. Each is made on the host, once for all layers."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.device = list(lengths), device
        self.chunk_counts = [-(-length // CHUNK) for length in lengths]
        self.chunks_on_host = [(sample, n) for sample, count in enumerate(self.chunk_counts) for n in range(count)]

    @functools.cached_property
    def places(self) -> torch.Tensor:
        """Returns [T]: how many tokens of its sample precede each token."""
        return upload(torch.cat([torch.arange(length, dtype=torch.int32) for length in self.lengths]), self.device)

    @functools.cached_property
    def starts_on_host(self) -> torch.Tensor:
        """Returns [samples + 1]: where each sample starts, and where the last ends."""
        return torch.tensor([*itertools.accumulate(self.lengths, initial=0)])

    @functools.cached_property
    def starts(self) -> torch.Tensor:
        return upload(self.starts_on_host, self.device)

    @functools.cached_property
    def chunks(self) -> torch.Tensor:
        """Returns [chunks, 2]: each chunk's sample, and its number within that."""
        return upload(torch.tensor(self.chunks_on_host), self.device)

    @functools.cached_property
    def padded_rows(self) -> torch.Tensor:
        """Returns [T]: each token's row, if every sample is padded to whole chunks."""
        firsts = itertools.accumulate(self.chunk_counts[:-1], initial=0)
        rows = [first * CHUNK + torch.arange(length) for first, length in zip(firsts, self.lengths, strict=True)]
        return upload(torch.cat(rows), self.device)


def delta_rule(
    query: torch.Tensor,  # [T, key heads, key width]
    key: torch.Tensor,
    value: torch.Tensor,  # [T, value heads, value width]; each key head serves a run of value heads
    decay: torch.Tensor,  # [T, value heads], a logarithm, in fp32
    beta: torch.Tensor,  # [T, value heads]
    samples: Samples,
) -> torch.Tensor:
    """Returns the outputs, in the shape and dtype of `value`."""
    if active().delta_rule != "fla":
        return by_torch(query, key, value, decay, beta, samples)
    output, _ = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule(
        *(x[None] for x in (query, key, value, decay, beta)),
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=samples.starts,
        cu_seqlens_cpu=samples.starts_on_host,
        chunk_indices=samples.chunks,  # fla would copy its own to the device, and wait for that.
        chunk_size=CHUNK,
    )
    return output.squeeze(0)


def by_torch(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    beta: torch.Tensor,
    samples: Samples,
) -> torch.Tensor:
    """Runs the rule in fp32, on all chunks at once. Only the state goes from chunk to chunk, by one matmul each."""
    return _in_torch((query, key, value, decay, beta), samples)[0]


def with_last_states(inputs: Sequence[torch.Tensor], samples: Samples) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the outputs for `delta_rule`'s inputs, and each sample's last state [value heads, key width, width]."""
    output, *of_chunks = _in_torch(inputs, samples)
    last = upload(torch.tensor(samples.chunk_counts).cumsum(0) - 1, output.device)
    kept, states, added = (x.index_select(0, last) for x in of_chunks)
    return output, kept @ states + added


def one_step(inputs: Sequence[torch.Tensor], states: torch.Tensor) -> torch.Tensor:
    """Returns the outputs for one more token of each sample, and moves the samples' states on in place."""
    query, key, value, decay, beta = inputs
    q, k = (_unit(x.float()).repeat_interleave(value.shape[1] // key.shape[1], 1)[:, :, None] for x in (query, key))
    states.mul_(decay.exp()[..., None, None])
    states.addcmul_(k.mT, (value[:, :, None] - k @ states) * beta[..., None, None])
    return ((q @ states).squeeze(2) * key.shape[2] ** -0.5).to(value.dtype)


def _in_torch(inputs: Sequence[torch.Tensor], samples: Samples) -> tuple[torch.Tensor, ...]:
    """Returns the outputs, and for each chunk the three terms of the next one's state: `kept @ states + added`."""
    query, key, value, decay, beta = inputs
    width, per_key = key.shape[2], value.shape[1] // key.shape[1]
    q, k = (_unit(_in_chunks(x, samples)).repeat_interleave(per_key, 1) for x in (query, key))  # [N, heads, C, width]
    v, beta = _in_chunks(value, samples), _in_chunks(beta[..., None], samples)
    decayed = _in_chunks(decay[..., None], samples).cumsum(2)  # since the chunk began
    ahead = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=key.device).triu(1)
    between = (decayed - decayed.mT).masked_fill(ahead, -torch.inf).exp()  # what token i still sees of token j
    since_start, until_end = decayed.exp(), (decayed[:, :, -1:] - decayed).exp()

    # With the state S at the chunk's start, its tokens write `fresh - recalled @ S`. Each write depends on the earlier.
    alone = torch.cat([k * (beta * since_start), v * beta], 3)
    solved = torch.linalg.solve_triangular(k @ k.mT * (between * beta), alone, upper=False, unitriangular=True)
    recalled, fresh = solved.split([width, v.shape[3]], 3)
    erased, added = ((k * until_end).mT @ solved).split([width, v.shape[3]], 3)
    kept = since_start[:, :, -1:] * torch.eye(width, device=key.device) - erased
    states = _Carry.apply(kept, added, samples)

    output = (q @ states) * since_start + (q @ k.mT * between) @ (fresh - recalled @ states)
    output = (output * width**-0.5).to(value.dtype).transpose(1, 2).flatten(0, 1).index_select(0, samples.padded_rows)
    return output, kept, states, added


def _in_chunks(x: torch.Tensor, samples: Samples) -> torch.Tensor:
    """Turns [T, heads, width] into [chunks, heads, CHUNK, width] in fp32. A token of zeros leaves the state alone."""
    padded = x.new_zeros(sum(samples.chunk_counts) * CHUNK, *x.shape[1:]).index_copy(0, samples.padded_rows, x)
    return padded.unflatten(0, (-1, CHUNK)).transpose(1, 2).contiguous().float()


def _unit(x: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + _EPSILON)


class _Carry(torch.autograd.Function):
    """The state at each chunk's start, where a chunk turns S into `kept @ S + added`.

    autograd would keep each state twice, and launch four times as much.
    """

    @staticmethod
    def forward(ctx: Any, kept: torch.Tensor, added: torch.Tensor, samples: Samples) -> torch.Tensor:
        ctx.later_chunks = [chunk for chunk, (_, number) in enumerate(samples.chunks_on_host) if number]
        is_first = samples.chunks[:, 1, None, None, None] == 0
        states = added.roll(1, 0).masked_fill_(is_first, 0)
        for chunk in ctx.later_chunks:
            states[chunk].baddbmm_(kept[chunk - 1], states[chunk - 1])
        ctx.save_for_backward(kept, states, is_first)
        return states

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        kept, states, is_first = ctx.saved_tensors
        of_states = grad.clone(memory_format=torch.contiguous_format)
        for chunk in reversed(ctx.later_chunks):
            of_states[chunk - 1].baddbmm_(kept[chunk - 1].mT, of_states[chunk])
        of_added = of_states.masked_fill_(is_first, 0).roll(-1, 0)
        return of_added @ states.mT, of_added, None
