"""The run's first steps, from a bounded sample of its rows. Only media's headers are read."""

import bisect
import functools
import itertools
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from megamm.commands.plan.flags import MADE_UP, PlanFlags
from megamm.commands.plan.packs.micro_batch import SHORTEST_SAMPLE, MicroBatch
from megamm.commands.plan.packs.pack import MediaItem, Pack, Steps, joined, steps_to_time
from megamm.config import Config
from megamm.data.encoding.group import Group
from megamm.data.encoding.rows import encode_groups
from megamm.data.findings import Finding
from megamm.data.loader.skipped_rows import SkippedRows
from megamm.data.segments import Length, row_of, segment_of
from megamm.data.setup import DataSetup, tower_work
from megamm.data.sources.dataset import Dataset
from megamm.data.sources.shards import NoData
from megamm.data.stream.mixture import Mixture, stream_ranges
from megamm.data.stream.packs import NothingUsable
from megamm.data.streaming.first_rows import first_rows
from megamm.data.streaming.shard_list import StreamedSet
from megamm.errors import UserError
from megamm.hf.source import HFSource
from megamm.objectives.objective import Objective
from megamm.training.setup.data import build_data_setup, skip_policy, stream_settings
from megamm.training.setup.datasets import datasets_from_flags

_FEWEST_ROWS = 16  # of each source of a mixture


def training_set(config: Config, source: HFSource) -> Dataset | str | None:
    """Returns the set, or why the plan does without it. None stands for mock data, which needs the objective."""
    flags, data = config.of(PlanFlags), config.data
    if not (data.train or data.to_split or data.mock):
        return "no data is given"
    if described := config.given & MADE_UP:
        return f"{min(described)} is given"
    if not flags.sample_rows or flags.gpu_memory is None:
        return "no row is to be read"
    if not any((source.folder / name).is_file() for name in ("tokenizer.json", "tokenizer_config.json")):
        return f"{source.name} has no tokenizer to read the data with"
    if data.mock:
        return None
    for folder in (data.media_root, data.lmdb_path):
        if isinstance(folder, Path) and not folder.exists():
            return f"{folder} is not on this machine"
    try:
        train = datasets_from_flags(replace(data, valid=None, test=None))[0]
    except NoData as error:
        return f"this machine has no data at {error.pattern}"
    if not train:
        raise UserError("the train set is empty: the Energon dataset or the mixture gives it no rows.")
    if isinstance(train, StreamedSet):
        return first_rows(train, stream_settings(config, "train")[0], by_source=False)
    return train


def real_steps(config: Config, objective: Objective, dataset: Dataset) -> Steps:
    sample = _Sample(config, build_data_setup(config, objective, {"train": dataset}))
    mixture = Mixture(dataset, sample.lengths, *stream_settings(config, "train"))

    def next_step() -> tuple[list[Pack], int]:
        try:
            packs = mixture.step().packs
        except NothingUsable:
            raise UserError(f"every train row that was tried is skipped, such as {sample.left_out[-1]}") from None
        return [joined(map(sample.of, pack)) for pack in packs], sum(
            segment_of(key) < 2 for key in itertools.chain(*packs)
        )

    first, packed = next_step()
    steps, timed, first_rows = [first], steps_to_time(config.global_batch_size), len(sample.rows)
    while len(steps) < timed or packed < first_rows:  # The worst pack is sought among all rows of the first windows.
        step, rows = next_step()
        steps.append(step)
        packed += rows
    which = "first " if config.data.streaming else ""
    origin = f"from the run's own data: {sample.read:,} of its {which}{len(dataset):,} rows were read"
    longest = max(int(one.work.tokens) for row in sample.rows.values() for one in row) // len(objective.sequences)
    return Steps(steps[:timed], list(itertools.chain(*steps)), origin, is_made_up=False, longest=longest)


def fullest_micro_batch(config: Config, objective: Objective, steps: Steps) -> MicroBatch:
    """Returns as many tokens as the fullest micro-batch has, in samples like the average one."""
    group, total = len(objective.sequences), joined(steps.seen).work
    tokens = int(max(pack.work.tokens for pack in steps.seen))
    samples = group * max(1, round(tokens * total.samples / total.tokens))
    length = max(SHORTEST_SAMPLE, -(-tokens // samples))
    media = min(int(np.ceil(length * group * total.media_tokens / total.tokens)), length - SHORTEST_SAMPLE)
    return MicroBatch(samples * config.steps.micro_batch_size, length, media, group)


class _Sample:
    """Encodes the first rows that each stream asks for. Each later row counts as one of those."""

    def __init__(self, config: Config, setup: DataSetup) -> None:
        dataset, self._setup = setup.datasets["train"], setup
        self._starts = [rows.start for rows in stream_ranges(dataset, by_source=False)]
        in_all = config.of(PlanFlags).sample_rows
        self._most = max(min(in_all, _FEWEST_ROWS), in_all // len(self._starts))
        self._encoded: list[list[list[Pack]]] = [[] for _ in self._starts]
        self._stand_ins = np.random.default_rng(0)
        policy = skip_policy(config, rank=1, say=functools.partial(print, file=sys.stderr))  # Only rank 0 writes files.
        self._skipped_rows = SkippedRows("train", len(dataset), policy)
        self.rows: dict[int, list[Pack]] = {}  # each row's samples
        self.left_out: list[Finding] = []  # or cut

    @property
    def read(self) -> int:
        return sum(map(len, self._encoded))

    def of(self, key: int) -> Pack:
        return self.rows[row_of(key)][max(segment_of(key) - 1, 0)]

    def lengths(self, rows: np.ndarray) -> list[Length]:
        read, found = self.read, len(self.left_out)
        for row in rows.tolist():
            if row in self.rows:
                continue
            encoded = self._encoded[bisect.bisect_right(self._starts, row) - 1]
            if len(encoded) < self._most:
                encoded.append(self._encode(row))
                self.rows[row] = encoded[-1]
            else:
                self.rows[row] = encoded[self._stand_ins.integers(len(encoded))]
        self._skipped_rows.add_step(self.read - read, self.left_out[found:], is_empty=False)
        lengths = (tuple(int(sample.work.tokens) for sample in self.rows[row]) for row in rows.tolist())
        return [each if len(each) > 1 else sum(each) for each in lengths]

    def _encode(self, row: int) -> list[Pack]:
        groups, findings = encode_groups(self._setup, "train", row)
        self.left_out += [finding for finding in findings if finding.kind != "notice"]
        if not groups:
            self._skipped_rows.refuse(findings[-1:])
        return [self._pack_of(group) for group in groups]

    def _pack_of(self, group: Group) -> Pack:
        media = (MediaItem(tower_work([item]), item.plan.slices, self._setup.seq_length) for item in group.media)
        return Pack(self._setup.work(group), tuple(media))
