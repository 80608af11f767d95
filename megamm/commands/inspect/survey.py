"""Measures and packs a set with the code that training uses, but stops at no bad row."""

import bisect
import contextlib
import itertools
import sys
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import numpy as np
from tqdm import tqdm

from megamm.commands.inspect.view import SampleView, view_row
from megamm.data.encoding.rows import encode_groups
from megamm.data.findings import MOST_NOTICES, Finding, without_repeats
from megamm.data.loader.workers import Workers
from megamm.data.segments import Length, row_of, segment_of
from megamm.data.setup import DataSetup
from megamm.data.sources.dataset import Dataset
from megamm.data.stream.mixture import source_streams
from megamm.data.stream.packs import NothingUsable, StreamOptions
from megamm.errors import BadSample

# `tokens` is before any cut, and `length` is what is packed: 0 for a row that is left out.
_RECORD = np.dtype([(name, "i4") for name in ("length", "tokens", "supervised", "media_tokens")] + [("seen", "?")])
_ROWS_A_TASK = 32
_SHOWN = 24


@dataclass
class Survey:
    name: str
    dataset: Dataset
    records: np.ndarray
    pack_tokens: list[int] = field(default_factory=list)
    problems: dict[int, Finding] = field(default_factory=dict)
    notices: dict[str, Finding] = field(default_factory=dict)  # the first row of each
    samples: list[SampleView] = field(default_factory=list)
    segments: dict[int, tuple[int, ...]] = field(default_factory=dict)  # the lengths of each row that is split

    @property
    def examined(self) -> int:
        return int(self.records["seen"].sum())

    @property
    def problem_counts(self) -> dict[str, int]:
        kinds = Counter(finding.kind for finding in self.problems.values())
        counts = {"bad": kinds["bad"], "over-long": kinds["long"] + kinds["truncated"]}
        return counts | ({"empty": kinds["empty"]} if kinds["empty"] else {})

    def length_of(self, key: int) -> int:
        return self.segments[row_of(key)][segment_of(key) - 1] if segment_of(key) else int(self.records["length"][key])


def survey_set(name: str, workers: Workers, options: StreamOptions, whole: bool, titles: Sequence[str]) -> Survey:
    """Examines a set: unless `whole`, only each stream's start, and only what is shown is decoded."""
    dataset = workers.setup.datasets[name]
    survey = Survey(name, dataset, np.zeros(len(dataset), _RECORD))

    def lengths(rows: np.ndarray) -> list[Length]:
        _examine_all(survey, workers, rows[~survey.records["seen"][rows]], decode=whole)
        return [survey.segments.get(row) or survey.length_of(row) for row in rows.tolist()]

    if whole:
        lengths(np.arange(len(dataset)))
    shown: list[list[int]] = [[] for _ in dataset.sources]
    starts, each = [rows.start for rows in dataset.ranges], -(-_SHOWN // len(shown))
    for stream in source_streams(dataset, lengths, options, by_source=name != "train"):
        with contextlib.suppress(NothingUsable):  # Its rows are among the problems.
            while stream.position.epoch == 0 and (whole or stream.position.window == 0):
                (pack,) = stream.take(1, stop_at_epoch_end=True)
                stream.entered.clear()
                survey.pack_tokens.append(sum(map(survey.length_of, pack)))
                for key in pack:
                    if len(keys := shown[bisect.bisect_right(starts, row_of(key)) - 1]) < each:
                        keys.append(key)
    for task in [workers.submit(view_row, name, row, titles) for row in itertools.chain(*shown)]:
        if isinstance(view := task.result(), Finding):
            survey.problems[view.row] = view
        else:
            survey.samples += view
    return survey


def _examine_all(survey: Survey, workers: Workers, rows: np.ndarray, decode: bool) -> None:
    parts = [rows[start : start + _ROWS_A_TASK] for start in range(0, len(rows), _ROWS_A_TASK)]
    tasks = (workers.submit(_examine, survey.name, part.tolist(), decode) for part in parts)
    with tqdm(total=len(rows), desc=f"examining {survey.name} rows", delay=2) as progress:
        for part, task in zip(parts, _ahead(tasks, 2 * workers.count), strict=True):
            survey.records[part], findings, segments = task.result()
            survey.segments |= segments
            for finding in findings:
                if finding.kind != "notice":
                    survey.problems[finding.row] = finding
                elif len(survey.notices) < MOST_NOTICES:
                    survey.notices.setdefault(finding.cause, finding)
            progress.update(len(part))


def _ahead(tasks: Iterator[Future], count: int) -> Iterator[Future]:
    started = deque(itertools.islice(tasks, count))
    for task in tasks:
        started.append(task)
        yield started.popleft()
    yield from started


def _examine(
    setup: DataSetup, name: str, rows: Sequence[int], decode: bool
) -> tuple[np.ndarray, list[Finding], dict[int, tuple[int, ...]]]:
    records, findings, segments = np.zeros(len(rows), _RECORD), [], {}
    records["seen"] = True
    for place, row in enumerate(rows):
        packed, found = encode_groups(setup, name, row)
        findings += found
        whole = packed
        if len(packed) > 1:
            segments[row] = tuple(map(len, packed))
        if len(packed) > 1 or any(finding.kind in ("long", "truncated") for finding in found):
            whole, _ = encode_groups(replace(setup, seq_length=sys.maxsize), name, row)
        if whole:
            counts = [(len(x), int(x.supervised.sum()), x.media_tokens) for x in whole[0].sequences]
            records[place] = sum(map(len, packed)), *map(sum, zip(*counts, strict=True)), True
        try:
            for item in (item for group in packed if decode for item in group.media):
                setup.encoder.media.tower_inputs(item.media)
        except BadSample as error:
            findings.append(setup.finding(name, row, "bad", error))
    return records, without_repeats(findings), segments
