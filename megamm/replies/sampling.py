"""Draws tokens at random, so that a reply depends on neither the batch, the layout nor a resume."""

import weakref
from collections.abc import Callable, Sequence

import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from megamm.data.cache import name_for
from megamm.replies.engine import Reply


def row_seed(seed: int, key: int) -> int:
    return int(name_for(seed, key), 16) % 2**31


class Sampler:
    """A `Choose`. Each reply has a random stream of its own, from the seed and its key, and draws once a token."""

    def __init__(
        self,
        seed: int,
        temperature: float,
        top_k: int | None = None,
        top_p: float | None = None,
        penalized: Callable[[torch.Tensor, Sequence[Reply]], torch.Tensor] = lambda logits, replies: logits,
    ) -> None:
        """`penalized` changes the logits first, as `Greedy.penalized` does for the model's own settings."""
        self._seed, self._penalized = seed, penalized
        self._streams: dict[int, torch.Generator] = {}  # by the `id` of a reply, for as long as that lives
        self._warpers = [TemperatureLogitsWarper(float(temperature))]
        if top_k:
            self._warpers.append(TopKLogitsWarper(top_k))
        if top_p:
            self._warpers.append(TopPLogitsWarper(top_p))

    def __call__(self, logits: torch.Tensor, replies: Sequence[Reply]) -> torch.Tensor:
        return self.draw(self._penalized(logits, replies), [self._stream(reply, logits.device) for reply in replies])

    def new_stream(self, key: int, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(row_seed(self._seed, key))

    def draw(self, logits: torch.Tensor, streams: Sequence[torch.Generator]) -> torch.Tensor:
        """Returns a token for each row of the logits, drawn from that row's stream."""
        for warper in self._warpers:
            logits = warper(None, logits)
        # This is `torch.multinomial`, with one launch a row. Unlike a search of the summed chances, it lets rounding
        # change a draw only at a near tie.
        waits = torch.empty_like(logits, memory_format=torch.contiguous_format)
        for row, stream in zip(waits, streams, strict=True):
            row.exponential_(generator=stream)
        return (logits.softmax(1) / waits).argmax(1)

    def _stream(self, reply: Reply, device: torch.device) -> torch.Generator:
        if id(reply) not in self._streams:
            self._streams[id(reply)] = self.new_stream(reply.key, device)
            weakref.finalize(reply, self._streams.pop, id(reply))
        return self._streams[id(reply)]
