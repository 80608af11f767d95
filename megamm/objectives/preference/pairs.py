"""Reads a row as two samples, in which only the replies that are compared carry loss."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from megamm.data.encoding.encoder import Encoder
from megamm.data.sample import Sample, Turn
from megamm.data.sources.dataset import Dataset
from megamm.data.sources.formats.columns import Columns
from megamm.data.sources.formats.locate import Locator
from megamm.errors import BadSample
from megamm.objectives.preference.rows import SIDES, parse_sides


class PairEncoder(Encoder):
    def read(self, dataset: Dataset, row: int) -> tuple[Sample, ...]:
        return parse_pair(*dataset.unparsed(row))

    def notices(self, sample: Sample) -> list[str]:
        notices = super().notices(sample)
        if sample.is_document:  # It may as well be a row that has lost its prompt.
            notices.append("a pair without a `prompt` is read as two plain texts, with no chat template")
        return notices


def parse_pair(row: Any, locator: Locator, columns: Columns) -> tuple[Sample, ...]:
    """Returns the chosen sample and the rejected one. The replies that both begin with are part of the prompt."""
    chosen, rejected = samples = parse_sides(row, locator, columns)
    first, second = _replies(chosen), _replies(rejected)
    shared = 0
    while shared + 1 < min(len(first), len(second)) and first[shared] == second[shared]:
        shared += 1
    for side, replies in zip(SIDES, (first, second), strict=True):
        if all(map(_is_empty, replies[shared:])):
            raise BadSample(f"has an empty {side} reply. Write one, or remove the row.")
    if chosen == rejected:
        raise BadSample("has the same reply as chosen and as rejected, which teaches nothing. Remove the row.")
    return tuple(_without_loss(sample, shared) for sample in samples)


def _replies(sample: Sample) -> Sequence[Turn]:
    return [turn for turn in sample.turns if turn.role in ("assistant", "document")]


def _is_empty(reply: Turn) -> bool:
    has_text = any(isinstance(part, str) and part.strip() for part in reply.parts)
    return not (has_text or reply.tool_calls or "reasoning_content" in dict(reply.extras))


def _without_loss(sample: Sample, replies: int) -> Sample:
    """Returns the sample with no loss on that many of its first replies."""
    places = [place for place, turn in enumerate(sample.turns) if turn.role == "assistant"]
    turns = list(sample.turns)
    for place in places[:replies]:
        turns[place] = dataclasses.replace(turns[place], trained=False)
    return dataclasses.replace(sample, turns=tuple(turns))
