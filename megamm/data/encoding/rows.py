"""A worker's job of encoding rows: each becomes a `Group`, in a form that can be sent to other ranks."""

import pickle
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from megamm.data.encoding.encoder import Encoder
from megamm.data.encoding.group import Group
from megamm.data.encoding.reference import encode_for_reference
from megamm.data.findings import Finding, Measure, without_repeats
from megamm.data.loader.shared_memory import pickled
from megamm.data.media.identity import content_name
from megamm.data.sample import KINDS, Media
from megamm.data.setup import DataSetup, tower_work
from megamm.data.towers.media_assignment import Item, cache_key, fingerprint
from megamm.data.towers.video_parts import VideoSharing
from megamm.errors import BadSample


class EncodedRow(NamedTuple):
    items: list[Item]
    content: bytes  # The training thread only passes it on.

    def groups(self) -> list[Group]:
        """Returns the row's group for each of the setup's encoders."""
        return pickle.loads(zlib.decompress(self.content))


type EncodedRows = dict[int, EncodedRow | Finding]  # A finding is why a row cannot train in its step.


def measure_rows(
    setup: DataSetup, name: str, rows: Iterable[int], longest_kept: int = 0
) -> tuple[list[Measure], list[Finding], EncodedRows]:
    """Returns the rows' measures and findings, and the rows themselves that have at most `longest_kept` tokens."""
    measures, findings, kept = [], [], {}
    for row in rows:
        group, found = encode_group(setup, name, row)
        findings += found
        if group is None:
            measures.append(Measure())
            continue
        kinds = sum({1 << KINDS.index(item.media.kind) for item in group.media})
        measures.append(Measure(len(group), setup.replica_cost(setup.work(group)), kinds))
        if len(group) <= longest_kept:
            kept[row] = _encoded_row(setup, name, row, group)
    return measures, without_repeats(findings), kept


def encode_rows(setup: DataSetup, name: str, lengths: dict[int, int]) -> EncodedRows:
    """Encodes rows that were measured earlier, and must still have those `lengths`."""
    encoded: EncodedRows = {}
    for row, length in lengths.items():
        group, found = encode_group(setup, name, row)
        if group is None:
            encoded[row] = found[-1]._replace(kind="changed")
        elif len(group) != length:
            cause = f"has {len(group)} tokens, and had {length} when it was measured. Start the run again."
            encoded[row] = setup.finding(name, row, "changed", cause)
        else:
            encoded[row] = _encoded_row(setup, name, row, group)
    return encoded


def encode_group(setup: DataSetup, name: str, row: int) -> tuple[Group | None, list[Finding]]:
    """Returns the row as it is trained, or None if it cannot be."""
    try:
        samples = setup.encoder.read(setup.datasets[name], row)
        notices = [notice for sample in samples for notice in setup.encoder.notices(sample)]
        group = Group(tuple(map(setup.encoder.encode, samples)), samples)
    except BadSample as error:
        return None, [setup.finding(name, row, "bad", error)]
    notices += [sample.notice for sample in group.sequences if sample.notice]
    findings = [setup.finding(name, row, "notice", notice) for notice in notices]
    if len(group) <= setup.seq_length:
        return group, findings
    excess = f"has {' and '.join(x.size for x in group.sequences)}, more than --seq-length {setup.seq_length}"
    if setup.truncate and len(samples) == 1:
        if cut := group.sequences[0].cut(setup.seq_length):
            findings.append(setup.finding(name, row, "truncated", f"{excess}, and is cut to {len(cut)}."))
            return Group((cut,), samples), findings
        excess += ", and no supervised one among those that fit"
    remedy = "Raise --seq-length, lower --max-pixels, or shorten the row."
    return None, [setup.finding(name, row, "long", f"{excess}. {remedy}")]


def _encoded_row(setup: DataSetup, name: str, row: int, group: Group) -> EncodedRow | Finding:
    try:
        groups = [group]
        if setup.reference:
            groups.append(encode_for_reference(group, setup.encoder, setup.reference, setup.truncate))
        items = [item for model, group in enumerate(groups) for item in _items(setup, row, model, group)]
    except BadSample as error:
        return setup.finding(name, row, "bad", error)
    sent = [_to_send(group, encoder, setup.videos) for group, encoder in zip(groups, setup.encoders, strict=True)]
    return EncodedRow(items, zlib.compress(pickled(sent), level=1))


def _items(setup: DataSetup, row: int, model: int, group: Group) -> Iterator[Item]:
    for one, (place, *_) in zip(group.media, group.uses, strict=True):
        kind, cost = one.media.kind, setup.cost(tower_work([one])) or one.plan.patches
        content = content_name(one.media) if kind in setup.towers.cached else None
        name, whole = fingerprint(group.samples[place[0]], one.plan), len(one.tokens)
        parts: Sequence[tuple[range | None, int]] = setup.videos.parts(one, setup.encoders[model].family)
        for slices, features in parts or [(None, whole)]:
            key = cache_key(model, content, slices) if content else None
            yield Item(kind, model, row, place, features, cost * (features / whole), name, key, slices)


def _to_send(group: Group, encoder: Encoder, videos: VideoSharing) -> Group:
    """Returns the group with its positions, and with a number in place of each item's source, which may be large."""
    numbers = {use: b"%d" % number for number, uses in enumerate(group.uses) for use in uses}
    sequences = []
    for sequence, sample in enumerate(group.sequences):
        media = []
        for number, item in enumerate(sample.media):
            parts = tuple(part.features for part in videos.parts(item, encoder.family))
            media.append(replace(item, media=Media(item.media.kind, numbers[sequence, number]), parts=parts))
        sequences.append(replace(sample, media=tuple(media), position_ids=encoder.positions(sample)))
    return Group(tuple(sequences))
