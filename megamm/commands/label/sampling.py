"""The flags' way to draw a token, for the engine and for transformers' `generate` alike."""

import math
from collections.abc import Sequence

import torch

from megamm.commands.label.flags import ReplyFlags
from megamm.replies.engine import Choose, Reply
from megamm.replies.greedy import Greedy
from megamm.replies.sampling import Sampler


def choice_for(flags: ReplyFlags, greedy: Greedy) -> Choose:
    if not flags.temperature:
        return greedy
    return Sampler(flags.seed, flags.temperature, flags.top_k, flags.top_p, greedy.penalized)


class RowSampler:
    """A logits processor that draws each row's token itself, and leaves greedy decoding only that one."""

    def __init__(self, flags: ReplyFlags, rows: Sequence[int]) -> None:
        self._draw = Sampler(flags.seed, flags.temperature, flags.top_k, flags.top_p)
        self._replies = [Reply(row, torch.empty(0), torch.empty(0)) for row in rows]  # Only their keys are read.

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.full_like(scores, -math.inf).scatter_(1, self._draw(scores, self._replies)[:, None], 0)
