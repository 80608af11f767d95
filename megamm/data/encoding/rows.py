"""A worker's job of encoding rows: each becomes a `Group`, in a form that can be sent to other ranks."""

import functools
import itertools
import operator
import pickle
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from megamm.data.encoding.encoder import Encoder
from megamm.data.encoding.group import Group
from megamm.data.encoding.reference import encode_for_reference
from megamm.data.encoding.splitting import CannotSplit, split_document
from megamm.data.findings import Finding, Measure, without_repeats
from megamm.data.loader.shared_memory import pickled
from megamm.data.media.identity import content_name
from megamm.data.sample import KINDS, Media
from megamm.data.segments import row_of, sample_keys
from megamm.data.setup import DataSetup, tower_work
from megamm.data.towers.media_assignment import Item, cache_key, fingerprint
from megamm.data.towers.video_parts import VideoSharing
from megamm.errors import BadSample


class EncodedRow(NamedTuple):
    items: list[Item]
    content: bytes  # The training thread only passes it on.

    @classmethod
    def of(cls, items: list[Item], groups: list[Group]) -> "EncodedRow":
        return cls(items, zlib.compress(pickled(groups), level=1))

    def groups(self) -> list[Group]:
        """Returns the row's group for each of the setup's encoders."""
        return pickle.loads(zlib.decompress(self.content))


type EncodedRows = dict[int, EncodedRow | Finding]  # by key. A finding is why a sample cannot train in its step.


def measure_rows(
    setup: DataSetup, name: str, rows: Iterable[int], longest_kept: int = 0, keep_segments: bool = False
) -> tuple[list[Measure], list[Finding], EncodedRows]:
    """Returns the rows' measures and findings, and the rows themselves that have at most `longest_kept` tokens."""
    measures, findings, kept = list[Measure](), list[Finding](), dict[int, EncodedRow | Finding]()
    for row in rows:
        groups, found = encode_groups(setup, name, row)
        findings += found
        each = tuple(_measure(setup, group) for group in groups)
        if len(groups) > 1:
            kinds = functools.reduce(operator.or_, (one.kinds for one in each))
            measures.append(Measure(sum(map(len, groups)), sum(one.cost for one in each), kinds, each))
        else:
            measures.append(each[0] if each else Measure())
        if keep_segments if len(groups) > 1 else 0 < measures[-1].length <= longest_kept:
            kept |= _encoded_samples(setup, name, row, groups, sample_keys(row, len(groups)))
    return measures, without_repeats(findings), kept


def encode_rows(setup: DataSetup, name: str, lengths: dict[int, int]) -> EncodedRows:
    """Encodes samples that were measured earlier, and must still have those `lengths`."""
    encoded: EncodedRows = {}
    for row, keys in itertools.groupby(sorted(lengths, key=row_of), row_of):
        groups, found = encode_groups(setup, name, row)
        today, unchanged = dict(zip(sample_keys(row, len(groups)), map(len, groups), strict=True)), []
        for key in keys:
            if not groups:
                encoded[key] = found[-1]._replace(row=key, kind="changed")
            elif (length := today.get(key, sum(today.values()))) != lengths[key] or key not in today:
                cause = f"has {length} tokens, and had {lengths[key]} when it was measured. Start the run again."
                encoded[key] = setup.finding(name, key, "changed", cause)
            else:
                unchanged.append(key)
        if unchanged:
            encoded |= _encoded_samples(setup, name, row, groups, unchanged)
    return encoded


def encode_groups(setup: DataSetup, name: str, row: int) -> tuple[list[Group], list[Finding]]:
    """Returns the row as it is trained: one group, one for each of its segments, or none if it cannot be."""
    try:
        samples = setup.encoder.read(setup.datasets[name], row)
        if (ids := samples[0].tokens) is not None and len(ids) < 2:  # Megatron's preprocessing leaves such documents.
            return [], [setup.finding(name, row, "empty", "has no token to predict.")]
        notices = [notice for sample in samples for notice in setup.encoder.notices(sample)]
        encoder = setup.encoder.unlimited() if setup.splits and samples[0].is_document else setup.encoder
        group = Group(tuple(map(encoder.encode, samples)), samples)
    except BadSample as error:
        return [], [setup.finding(name, row, "bad", error)]
    notices += [sample.notice for sample in group.sequences if sample.notice]
    findings = [setup.finding(name, row, "notice", notice) for notice in notices]
    if len(group) <= setup.seq_length:
        return [group], findings
    excess = f"has {' and '.join(x.size for x in group.sequences)}, more than --seq-length {setup.seq_length}"
    if setup.truncate and len(samples) == 1:
        if cut := group.sequences[0].cut(setup.seq_length):
            findings.append(setup.finding(name, row, "truncated", f"{excess}, and is cut to {len(cut)}."))
            return [Group((cut,), samples)], findings
        excess += ", and no supervised one among those that fit"
    if setup.splits:
        try:
            segments, left_out = split_document(group, setup.seq_length, encoder.processor.tokenizer.bos_token_id)
        except CannotSplit as reason:
            excess += f", and {reason}"
        else:
            if left_out:
                cause = f"{excess}, and {left_out} without a loss are too far before the next text to fit."
                findings.append(setup.finding(name, row, "truncated", cause))
            return segments, findings
    remedy = "Raise --seq-length, lower --max-pixels, or shorten the row."
    return [], [setup.finding(name, row, "long", f"{excess}. {remedy}")]


def _measure(setup: DataSetup, group: Group) -> Measure:
    kinds = sum({1 << KINDS.index(item.media.kind) for item in group.media})
    return Measure(len(group), setup.replica_cost(setup.work(group)), kinds)


def _encoded_samples(setup: DataSetup, name: str, row: int, groups: list[Group], keys: list[int]) -> EncodedRows:
    """Returns those of the row's samples that have the `keys`."""
    by_model, encoded = [groups], dict[int, EncodedRow | Finding]()
    try:
        if setup.reference:
            by_model.append(encode_for_reference(groups, setup.encoder, setup.reference, setup.truncate))
        versions = dict(zip(sample_keys(row, len(groups)), zip(*by_model, strict=True), strict=True))
        for key in keys:
            items = [item for model, group in enumerate(versions[key]) for item in _items(setup, key, model, group)]
            sent = [ready_to_send(*pair, setup.videos) for pair in zip(versions[key], setup.encoders, strict=True)]
            encoded[key] = EncodedRow.of(items, sent)
    except BadSample as error:
        return {key: setup.finding(name, key, "bad", error) for key in keys}
    return encoded


def _items(setup: DataSetup, row: int, model: int, group: Group) -> Iterator[Item]:
    for one, ((sequence, number), *_) in zip(group.media, group.uses, strict=True):
        place = sequence, group.first_item + number
        kind, cost = one.media.kind, setup.cost(tower_work([one])) or one.plan.patches
        content = content_name(one.media) if kind in setup.towers.cached else None
        name, whole = fingerprint(group.samples[place[0]], one.plan), len(one.tokens)
        parts: Sequence[tuple[range | None, int]] = setup.videos.parts(one, setup.encoders[model].family)
        for slices, features in parts or [(None, whole)]:
            key = cache_key(model, content, slices) if content else None
            yield Item(kind, model, row, place, features, cost * (features / whole), name, key, slices)


def ready_to_send(group: Group, encoder: Encoder, videos: VideoSharing) -> Group:
    """Returns the group with its positions, and with a number in place of each item's source, which may be large."""
    numbers = {use: b"%d" % number for number, uses in enumerate(group.uses) for use in uses}
    sequences = []
    for sequence, sample in enumerate(group.sequences):
        media = []
        for number, item in enumerate(sample.media):
            parts = tuple(part.features for part in videos.parts(item, encoder.family))
            media.append(replace(item, media=Media(item.media.kind, numbers[sequence, number]), parts=parts))
        sequences.append(replace(sample, media=tuple(media), position_ids=encoder.positions(sample)))
    return Group(tuple(sequences), targets=group.targets)
