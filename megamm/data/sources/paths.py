"""Opens what a data flag names: files, folders, globs and mixture files, each with an optional weight before it."""

import contextlib
import itertools
import math
import os
import random
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from megamm.data.cache import cache_folder
from megamm.data.forked_pool import ForkedPool
from megamm.data.sources.containers import Rows, open_rows, read_classes
from megamm.data.sources.containers.chosen_rows import choose_rows
from megamm.data.sources.containers.energon import Shard
from megamm.data.sources.dataset import Dataset, File, Source, file_phase
from megamm.data.sources.formats.columns import Columns
from megamm.data.sources.formats.locate import Locator
from megamm.data.sources.hub_sets import data_path
from megamm.data.sources.local_paths import path_or_url
from megamm.data.sources.mixture_files import read_mixture
from megamm.data.sources.mixture_files.part import Part
from megamm.data.sources.remote_shards import check_indexable
from megamm.data.sources.shards import find_shards, looked_up
from megamm.errors import UserError
from megamm.storage import AnyPath, RemotePath, as_path

_MOST_NOTICES = 20
_FILES_AT_ONCE = 8  # behind URLs, where opening one is mostly waiting


@dataclass(frozen=True)
class ReadOptions:
    media_root: AnyPath | None = None
    lmdb: Path | None = None
    fetch_urls: bool = False
    cache: Path | None = None
    workers: int = 0  # processes that help to index
    columns: Columns = field(default_factory=Columns)

    def locator(self, beside: AnyPath) -> Locator:
        downloads = cache_folder(self.cache) / "downloads" if self.fetch_urls else None
        return Locator(self.media_root or beside, self.lmdb, downloads)


@dataclass
class _PlannedSource:
    """A source before its files are opened."""

    path: str
    parts: list[Part]
    weight: float | None
    name: str | None = None  # that a mixture gives it


def open_dataset(flag: str, words: Sequence[str], options: ReadOptions | None = None, split: str = "train") -> Dataset:
    """Indexes all that `words` name. `split` chooses among a folder's or a metadataset's own splits."""
    options, notices = options or ReadOptions(), list[str]()
    planned, shards = plan_sources(flag, words, options, split, notices)
    every = [shard for source in shards for part in source for shard in part]
    with _naming(flag):
        check_indexable(flag, [shard.path for shard in every], notices)
    opened = iter(_open_all(flag, every, options))
    sources = []
    for one, name, by_part in zip(planned, source_names(planned), shards, strict=True):
        files: list[File] = []
        for part, found in zip(one.parts, by_part, strict=True):
            rows = list(itertools.islice(opened, len(found)))
            if rows and not any(map(len, rows)):
                raise UserError(f"{flag}: {', '.join(part.paths)} has no rows. Fill it or leave it out.")
            notices += [notice for file in rows for notice in getattr(file, "notices", ())]
            files += _files(part, found, rows, options)
        if one.weight and not any(map(len, files)) and len(planned) > 1:
            raise UserError(f"{flag}: {one.path} has a weight, but gives no rows. Leave it out.")
        sources.append(Source(name, tuple(files), one.weight, weighs_rows=one.parts[0].weighs_rows))
    print_notices(flag, notices, sources)
    return Dataset(sources)


def plan_sources(
    flag: str, words: Sequence[str], options: ReadOptions, split: str, notices: list[str]
) -> tuple[list[_PlannedSource], list[list[list[Shard]]]]:
    """Returns the sources, and the files of each of their parts. None is opened."""
    with _naming(flag):
        planned = _plan(flag, words, options, split, notices)
        return planned, [[find_shards(flag, part, notices) for part in one.parts] for one in planned]


def print_notices(flag: str, notices: list[str], sources: Sequence[Source]) -> None:
    if len({source.weighs_rows for source in sources if source.weight}) > 1:
        notices.append("beside other paths, a mixture's weights are shares of the packs, and not of the samples")
    if os.environ.get("RANK", "0") == "0":
        for notice in list(dict.fromkeys(notices))[:_MOST_NOTICES]:
            print(f"notice: {flag}: {notice}", file=sys.stderr)


def class_names(flag: str, words: Sequence[str], column: str) -> tuple[str, ...]:
    """Returns the names of the column's `ClassLabel`, from each training source's first file. Indexes nothing."""
    with _naming(flag):
        parts = [part for one in _plan(flag, words, ReadOptions(), "train", []) for part in one.parts]
        firsts = [shard.path for part in parts for shard in find_shards(flag, part, [])[:1]]
        return tuple(dict.fromkeys(name for path in firsts for name in read_classes(path, column)))


def weighted_paths(flag: str, words: Sequence[str]) -> list[tuple[float | None, str]]:
    """Returns the weights and paths of Megatron's form: `a b`, or `0.7 a 0.3 b`."""
    words = [path_or_url(flag, word) for word in words]
    numbers = [_number(word) for word in words]
    if len(words) % 2 == 0 and None not in numbers[::2]:
        if not all(number is not None and 0 < number < math.inf for number in numbers[::2]):
            raise UserError(f"{flag}: the weights are {', '.join(words[::2])}. Each must be above 0.")
        return list(zip(numbers[::2], words[1::2], strict=True))
    if any(number is not None and not Path(word).exists() for number, word in zip(numbers, words, strict=True)):
        raise UserError(
            f"{flag}: give a weight before every path or before none, as in 0.7 a.jsonl 0.3 'b/*.tar'. "
            "Quote a glob, or the shell makes several paths of it."
        )
    return [(None, word) for word in words]


def _number(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _plan(
    flag: str, words: Sequence[str], options: ReadOptions, split: str, notices: list[str]
) -> list[_PlannedSource]:
    """Lists the sources. A mixture's parts are sources of their own, unless only the whole has a weight."""
    planned, weighted = [], weighted_paths(flag, words)
    for weight, path in weighted:
        parts = read_mixture(looked_up(path), split, options.media_root, notices)
        if parts is None:
            planned.append(_PlannedSource(path, [Part((path,), split)], weight))
        elif split == "train" and (total := sum(part.weight or 0 for part in parts)):
            if weight is None and len(weighted) > 1:
                raise UserError(f"{flag}: {path} weighs its parts, so give a weight before every path.")
            share = (weight or 1) / total
            planned += [_PlannedSource(part.paths[0], [part], (part.weight or 0) * share, part.name) for part in parts]
        elif weight is None:
            planned += [_PlannedSource(part.paths[0], [part], None, part.name) for part in parts]
        elif parts:
            planned.append(_PlannedSource(path, parts, weight))
    return planned


def source_names(planned: Sequence[_PlannedSource]) -> list[str]:
    """Returns the names that a mixture gives, or else the shortest ends of the paths that tell them apart."""
    parts = [as_path(one.path).absolute().parts for one in planned]
    for depth in itertools.count(1):
        names = [str(Path(*path[-depth:])) for path in parts]
        if len(set(names)) == len(set(parts)):
            break
    names = [one.name or name for one, name in zip(planned, names, strict=True)]
    counts = Counter(names)
    return [f"{name} ({place + 1})" if counts[name] > 1 else name for place, name in enumerate(names)]


def _files(part: Part, shards: Sequence[Shard], opened: Sequence[Rows], options: ReadOptions) -> Iterator[File]:
    if part.choose or part.repeats != 1:
        opened = list(choose_rows(opened, (part.choose or np.arange)(sum(map(len, opened))), part.repeats))
    is_one_file = [shard.path for shard in shards] == [data_path(part.paths[0])]
    options = replace(options, media_root=part.root or options.media_root)
    for shard, rows in zip(shards, opened, strict=True):
        phase = file_phase(shard.path.name, is_one_file)
        yield File(rows, options.locator(shard.path.parent), phase, columns=options.columns)


@contextlib.contextmanager
def _naming(flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = str(error.filename)[:200]
        raise UserError(
            f"{flag}: cannot read {where} ({error.strerror}). Check the path and its permissions."
        ) from None


def _open_all(flag: str, shards: Sequence[Shard], options: ReadOptions) -> list[Rows]:
    cache, order, rank = cache_folder(options.cache), list(range(len(shards))), int(os.environ.get("RANK", 0))
    if rank:  # Ranks that start at different files share the indexing instead of queueing for it.
        random.Random(rank).shuffle(order)

    def open_one(number: int) -> Rows:
        try:
            return open_rows(shards[number], cache, options.columns)
        except OSError as error:
            raise UserError(
                f"{flag}: cannot read or index {shards[number].path} ({error.strerror}). "
                "Check the path, its permissions, and the space at --data-cache-path."
            ) from None

    with (
        _indexing_ahead([shards[number] for number in reversed(order)], cache, options),
        ThreadPoolExecutor(_FILES_AT_ONCE) as threads,
    ):
        is_remote = any(isinstance(shard.path, RemotePath) for shard in shards)
        rows = threads.map(open_one, order) if is_remote else map(open_one, order)
        shown = tqdm(rows, f"indexing {flag}", len(order), unit="file", delay=5, disable=rank > 0)
        opened = dict(zip(order, shown, strict=True))
    return [opened[number] for number in sorted(opened)]


@contextlib.contextmanager
def _indexing_ahead(shards: Sequence[Shard], cache: Path, options: ReadOptions) -> Iterator[None]:
    """Has other processes fill the cache meanwhile. A file that fails there fails again where it is opened."""
    if not options.workers or len(shards) < 2:
        yield
        return
    pool = ForkedPool(min(options.workers, len(shards) - 1))
    try:
        for shard in shards[:-1]:
            pool.submit(_index, shard, cache, options.columns)
        yield
    finally:
        pool.shutdown(cancel_futures=True)


def _index(shard: Shard, cache: Path, columns: Columns) -> None:
    open_rows(shard, cache, columns)
