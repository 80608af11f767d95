"""Sampling whose outcome for a row depends on neither the batch, the ranks nor a resume."""

import math
from argparse import Namespace
from collections.abc import Sequence

import torch
import transformers as tf

from megamm.data.cache import name_for


def row_seed(seed: int, row: int) -> int:
    return int(name_for(seed, row), 16) % 2**31


class RowSampler:
    """A logits processor that draws each row's token itself, and leaves greedy decoding only that one."""

    def __init__(self, args: Namespace, rows: Sequence[int], device: torch.device) -> None:
        self._streams = [torch.Generator(device).manual_seed(row_seed(args.seed, row)) for row in rows]
        self._warpers = [tf.TemperatureLogitsWarper(args.temperature)]
        if args.sample_top_k:
            self._warpers.append(tf.TopKLogitsWarper(args.sample_top_k))
        if args.top_p:
            self._warpers.append(tf.TopPLogitsWarper(args.top_p))

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        for warper in self._warpers:
            scores = warper(input_ids, scores)
        chances = zip(scores.softmax(1), self._streams, strict=True)
        drawn = torch.stack([torch.multinomial(row, 1, generator=stream) for row, stream in chances])
        return torch.full_like(scores, -math.inf).scatter_(1, drawn, 0)
