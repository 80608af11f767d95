"""Opens what a data flag names: files, folders and globs, each with an optional weight before it."""

import contextlib
import glob
import itertools
import math
import multiprocessing
import os
import random
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from braceexpand import braceexpand
from tqdm import tqdm

from megamm.data.cache import cache_folder
from megamm.data.containers import Rows, open_rows
from megamm.data.containers.energon import Shard, energon_shards, is_energon
from megamm.data.dataset import Dataset, File, Source
from megamm.data.formats.columns import Columns
from megamm.data.formats.locate import Locator
from megamm.errors import UserError

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".feather", ".tar", ".tgz")
# What `datasets`, LLaMA-Factory and img2dataset keep beside the data.
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "_stats.json")


@dataclass(frozen=True)
class ReadOptions:
    media_root: Path | None = None
    lmdb: Path | None = None
    fetch_urls: bool = False
    cache: Path | None = None
    workers: int = 0  # processes that help to index
    columns: Columns = field(default_factory=Columns)

    def locator(self, beside: Path) -> Locator:
        downloads = cache_folder(self.cache) / "downloads" if self.fetch_urls else None
        return Locator(self.media_root or beside, self.lmdb, downloads)


def open_dataset(flag: str, words: Sequence[str], options: ReadOptions | None = None, split: str = "train") -> Dataset:
    """`split` chooses among an Energon dataset's own splits."""
    options, weighted = options or ReadOptions(), weighted_paths(flag, words)
    sources = []
    for (weight, pattern), name in zip(weighted, _names([pattern for _, pattern in weighted]), strict=True):
        shards, is_one_file = _shards(flag, pattern, split), Path(pattern).expanduser().is_file()
        # Small files would otherwise all give their rows to the same splits.
        phases = [0 if is_one_file else zlib.crc32(os.fsencode(shard.path.name)) / 2**32 for shard in shards]
        locators = [options.locator(shard.path.parent) for shard in shards]
        opened = zip(_open_all(flag, shards, options), locators, phases, strict=True)
        files = tuple(File(rows, locator, phase, columns=options.columns) for rows, locator, phase in opened)
        if files and not any(map(len, files)):
            raise UserError(f"{flag}: {pattern} has no rows. Fill it or leave it out.")
        sources.append(Source(name, files, weight))
    return Dataset(sources)


def weighted_paths(flag: str, words: Sequence[str]) -> list[tuple[float | None, str]]:
    """Megatron's form: `a b`, or `0.7 a 0.3 b`."""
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


def _names(patterns: Sequence[str]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    parts = [Path(pattern).absolute().parts for pattern in patterns]
    for depth in itertools.count(1):
        names = [str(Path(*path[-depth:])) for path in parts]
        if len(set(names)) == len(set(parts)):
            break
    return [f"{name} ({place + 1})" if names.count(name) > 1 else name for place, name in enumerate(names)]


def _shards(flag: str, pattern: str, split: str) -> list[Shard]:
    path = Path(pattern).expanduser()
    if path.is_file():
        return [Shard(path)]
    if is_energon(path):
        return energon_shards(path, split)
    if path.is_dir():
        found = [file for file in path.iterdir() if _is_data(file)]
        tars = {file.stem for file in found if file.suffix == ".tar"}  # img2dataset lists each again as Parquet
        found = [file for file in found if not (file.suffix == ".parquet" and file.stem in tars)]
    else:
        try:
            globs = list(braceexpand(str(path)))
        except ValueError:  # unbalanced braces
            globs = [str(path)]
        matches = [glob.glob(one, recursive=True) for one in globs]  # noqa: PTH207
        if missing := [one for one, names in zip(globs, matches, strict=True) if not names]:
            pattern, matches = missing[0], []
        found = [Path(name) for names in matches for name in names]
    if files := sorted({file for file in found if file.is_file()}):
        return [Shard(file) for file in files]
    raise UserError(
        f"{flag}: no data file at {pattern}. Give a JSON, Parquet, Arrow or tar file, a folder of them or a glob."
    )


def _is_data(file: Path) -> bool:
    name = file.name.lower()
    is_listing = name in _NOT_DATA or (name.endswith(_NOT_DATA[-1]) and name[0].isdigit())
    return name.removesuffix(".gz").endswith(_SUFFIXES) and not name.startswith(".") and not is_listing


def _open_all(flag: str, shards: Sequence[Shard], options: ReadOptions) -> list[Rows]:
    cache, order, rank = cache_folder(options.cache), list(range(len(shards))), int(os.environ.get("RANK", 0))
    if rank:  # Ranks that start at different files share the indexing instead of queueing for it.
        random.Random(rank).shuffle(order)
    opened = {}
    with _indexing_ahead([shards[number] for number in reversed(order)], cache, options.workers):
        for number in tqdm(order, desc=f"indexing {flag}", unit="file", delay=5, disable=rank > 0):
            try:
                opened[number] = open_rows(shards[number], cache)
            except OSError as error:
                raise UserError(
                    f"{flag}: cannot read or index {shards[number].path} ({error.strerror}). "
                    "Check the path, its permissions, and the space at --data-cache-path."
                ) from None
    return [opened[number] for number in sorted(opened)]


@contextlib.contextmanager
def _indexing_ahead(shards: Sequence[Shard], cache: Path, workers: int) -> Iterator[None]:
    """Other processes fill the cache meanwhile. A file that fails there fails again where it is opened."""
    if not workers or len(shards) < 2:
        yield
        return
    pool = ProcessPoolExecutor(min(workers, len(shards) - 1), multiprocessing.get_context("fork"))
    try:
        for shard in shards[:-1]:
            pool.submit(_index, shard, cache)
        yield
    finally:
        pool.shutdown(cancel_futures=True)


def _index(shard: Shard, cache: Path) -> None:
    open_rows(shard, cache)
