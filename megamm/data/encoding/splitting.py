"""Cuts a long document into segments, so that each of its supervised tokens is predicted once.

A segment ends at a supervised token, so media stays whole and with the text after it. The next one reads that token
again without a loss, after the document's BOS token if it has one.
"""

from dataclasses import replace

import numpy as np
import torch

from megamm.data.encoding.encoder import EncodedSample
from megamm.data.encoding.group import Group
from megamm.data.encoding.whole_sample import WholeSample


class CannotSplit(Exception):
    """Its argument says why."""


def split_document(whole: Group, most: int, bos: int | None) -> tuple[list[Group], int]:
    """Returns segments of at most `most` tokens, and how many tokens are in none. Those carry no loss."""
    document, sample = whole.sequences[0], whole.samples[0]
    if not sample.is_document:
        raise CannotSplit("only a document is split, not a conversation")
    if isinstance(document, WholeSample) and sample.media:
        raise CannotSplit("it has media, whose tokens only this model's processor can tell apart")
    targets = document.supervised.nonzero()[:, 0].numpy()
    opening = _opening(document, bos)
    if most < opening + 2:
        raise CannotSplit("no segment has room for a token to predict")
    segments, left_out, start, done = [], 0, opening, 0
    while done < len(targets):
        room = most - opening
        if targets[done] >= start + room:  # More than a segment of media or masked text comes before the next target.
            later = _start_before(document, int(targets[done]), room)
            left_out, start = left_out + later - start - bool(done), later
        stop = int(np.searchsorted(targets, start + room))
        segments.append(_segment(whole, opening, start, int(targets[stop - 1]) + 1, range(done, stop)))
        start, done = int(targets[stop - 1]), stop
    return segments, left_out


def same_segment(whole: Group, targets: range, bos: int | None) -> Group:
    """Returns the segment that predicts those `targets`, of the document as another model encodes it."""
    places, opening = whole.sequences[0].supervised.nonzero()[:, 0], _opening(whole.sequences[0], bos)
    start = int(places[targets.start - 1]) if targets.start else opening
    return _segment(whole, opening, start, int(places[targets.stop - 1]) + 1, targets)


def _opening(document: EncodedSample, bos: int | None) -> int:
    """Returns how many tokens begin every segment. A model that has always seen a BOS token fails without one."""
    return int(int(document.input_ids[0]) == bos)


def _start_before(document: EncodedSample, target: int, room: int) -> int:
    """Returns the earliest start, outside of any media, from which the target fits."""
    start, before = target + 1 - room, [item for item in document.media if item.extent.start < target]
    if before and before[-1].extent.start < start:
        raise CannotSplit(f"{before[-1].media} does not fit into one segment with the text after it")
    return max([start, *(item.extent.stop for item in before if item.extent.start < start)])


def _segment(whole: Group, opening: int, start: int, stop: int, targets: range) -> Group:
    document = whole.sequences[0]
    input_ids = torch.cat([document.input_ids[:opening], document.input_ids[start:stop]])
    supervised = torch.cat([document.supervised[:opening], document.supervised[start:stop]])
    if targets.start:
        supervised[opening] = False  # The segment before has predicted it.
    numbers = [number for number, item in enumerate(document.media) if start <= item.tokens[0] < stop]
    shift, media = opening - start, []
    for item in (document.media[number] for number in numbers):
        extent = range(item.extent.start + shift, item.extent.stop + shift)
        media.append(replace(item, tokens=item.tokens + shift, extent=extent))
    sample = replace(document, input_ids=input_ids, supervised=supervised, media=tuple(media))
    return Group((sample,), whole.samples, min(numbers, default=0), targets)
