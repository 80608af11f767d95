"""The flags' way to draw a token, for the engine and for transformers' `generate` alike."""

import math
from collections.abc import Sequence

import torch

from megamm.commands.label.flags import ReplyFlags
from megamm.replies.engine import Choose
from megamm.replies.greedy import Greedy
from megamm.replies.sampling import Sampler


def choice_for(flags: ReplyFlags, greedy: Greedy) -> Choose:
    if not flags.temperature:
        return greedy
    return Sampler(flags.seed, flags.temperature, flags.top_k, flags.top_p, greedy.penalized)


class RowSampler:
    """A logits processor that draws each row's token itself, and leaves greedy decoding only that one."""

    def __init__(self, flags: ReplyFlags, rows: Sequence[int], device: torch.device) -> None:
        self._sampler = Sampler(flags.seed, flags.temperature, flags.top_k, flags.top_p)
        self._streams = [self._sampler.new_stream(row, device) for row in rows]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.full_like(scores, -math.inf).scatter_(1, self._sampler.draw(scores, self._streams)[:, None], 0)
