"""The training, validation and test sets: from the flags, or from a user's own provider."""

import functools
import gc
import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megamm.config import Config
from megamm.config.data import DataFlags, RowFlags
from megamm.data.cache import cache_folder
from megamm.data.sources.containers.split_names import SPLITS
from megamm.data.sources.dataset import Dataset, dataset_of_rows
from megamm.data.sources.formats.columns import Columns
from megamm.data.sources.hub_sets import data_path
from megamm.data.sources.paths import ReadOptions, open_dataset, weighted_paths
from megamm.data.sources.shards import has_split, reading_folders_once
from megamm.data.streaming.listing import list_set
from megamm.data.streaming.shard_cache import ShardCache
from megamm.data.streaming.shard_list import Mixing, StreamedSet
from megamm.errors import UserError
from megamm.parallel.before_groups import from_rank_0
from megamm.storage import AnyPath, retries

_FEW_SHARDS, _FEW_BYTES = 1000, 2**32  # Up to these, a streamed set may be read whole before the first step.


def datasets_from_flags(data: DataFlags) -> list[Dataset | None]:
    """Every rank must call it."""
    options = read_options(data, data.num_workers)
    if not data.streaming:
        return _named_sets(data, options, open_dataset)
    mixing, limit = Mixing(data.streaming_shards, data.streaming_rows), int(data.streaming_cache_gib * 2**30)
    cache = ShardCache(cache_folder(data.cache) / "shards", limit)
    lister = functools.partial(list_set, mixing=mixing, cache=cache)
    gc.disable()  # or the shards' many small objects would have all of the imports' scanned, again and again
    try:
        listed = from_rank_0(lambda: _named_sets(data, options, lister))
    finally:
        gc.freeze()  # They last as long as the run, and a worker that scanned them would copy their pages.
        gc.enable()
    # Rank 0's cache may be in a folder that this node does not have.
    return [StreamedSet(one.sources, mixing, cache) if isinstance(one, StreamedSet) else one for one in listed]


@reading_folders_once()
def _named_sets(data: DataFlags, options: ReadOptions, open_set: Callable[..., Dataset]) -> list[Dataset | None]:
    if data.to_split:
        whole = open_set("--data-path", data.to_split, options)
        if data.split is None:
            given = [path for _, path in weighted_paths("--data-path", data.to_split)]
            own = {name: [path for path in given if has_split(path, name)] for name in SPLITS[1:]}
            return [whole, *(open_set("--data-path", own[name], options, name) or None for name in own)]
        shares = split_shares(data.split, data.skip_train)
        train, *held_out = whole.split(shares)
        # The weights are the training mixture's. Validation counts each sample once.
        parts = [train, *(x.with_sources([replace(source, weight=None) for source in x.sources]) for x in held_out)]
        for name, share, part in zip(SPLITS, shares, parts, strict=False):
            if share and (not part or (part.weights and len(part.sources) < len(whole.sources))):
                raise UserError(f"--split {data.split} leaves no row for {name}. Raise its share, or add rows.")
        return [part if share else None for share, part in zip(shares, parts, strict=True)]
    if not (data.train or data.skip_train):
        raise UserError("give the data with --train-data-path, or with --data-path and --split.")
    named = zip(SPLITS, (None if data.skip_train else data.train, data.valid, data.test), strict=True)
    return [open_set(f"--{name}-data-path", paths, options, name) if paths else None for name, paths in named]


def checked_datasets(provided: Sequence[Any], config: Config) -> dict[str, Dataset]:
    is_sets = isinstance(provided, tuple | list) and 0 < len(provided) <= 3
    if not is_sets or (provided[0] is None and not config.data.skip_train):
        raise UserError("the dataset provider must return (train, valid) or (train, valid, test); valid may be None.")
    datasets = {}
    for name, rows in zip(SPLITS, provided, strict=False):
        if rows is None:
            continue
        if isinstance(rows, Dataset) and not rows:
            raise UserError(f"the {name} set is empty: the Energon dataset or the mixture gives it no rows.")
        if not isinstance(rows, Dataset):
            if not len(rows):
                raise UserError(f"the dataset provider's {name} set is empty. Return rows, or None for no set.")
            options = read_options(config.data, workers=0)
            rows = dataset_of_rows(rows, f"the provided {name} set", options.locator(Path()), options.columns)
        datasets[name] = rows
    if config.data.skip_train:
        if not (held_out := [rows for name, rows in datasets.items() if name != "train"]):
            raise UserError("--skip-train has nothing to validate. Give --valid-data-path, or a share in --split.")
        datasets = {"train": held_out[0]} | datasets  # A run is built around one, and this run never reads it.
    if config.data.streaming:
        _check_streamed(datasets, config)
    if config.steps.epochs is not None and len(datasets["train"].weights or ()) > 1:
        raise UserError("a weighted mixture has no epochs: its sources repeat at their own pace. Use --train-iters.")
    for name in datasets.keys() - {"train"}:
        if 0 < (config.steps.eval_iters or 0) < (sources := len(datasets[name].sources)):
            raise UserError(
                f"--eval-iters {config.steps.eval_iters} is less than a step for each {name} source. Use {sources}."
            )
    if "valid" not in datasets and (flags := config.given & {"--eval-interval", "--start-eval-at-iter"}):
        raise UserError(f"{min(flags)} needs validation data. Give --valid-data-path, or a share in --split.")
    return datasets


def _check_streamed(datasets: dict[str, Dataset], config: Config) -> None:
    if not isinstance(train := datasets["train"], StreamedSet):
        raise UserError("--streaming reads the shards that the data flags name, and the dataset provider gives rows.")
    if config.steps.epochs is not None:
        purpose, remedy = "to count the steps of --train-epochs", "Use --train-iters."
    elif config.data.split and len(datasets) > 1 and config.steps.eval_iters is None:
        purpose = "to find all rows that --split holds out"
        remedy = "Give --eval-iters, or hold out whole shards with --valid-data-path."
    else:
        return
    a_pass = f"all {len(train.shards):,} shards before the first step"
    if len(train.shards) > _FEW_SHARDS or sum(shard.size or 0 for shard in train.shards) > _FEW_BYTES:
        raise UserError(f"{purpose}, --streaming would have to read {a_pass}. {remedy}")
    if config.rank == 0:
        print(f"notice: {purpose}, --streaming reads {a_pass}, also at a resume. {remedy}", file=sys.stderr)


def read_options(rows: RowFlags, workers: int) -> ReadOptions:
    retries.set_timeout(rows.storage_timeout)
    root = rows.media_root and data_path(rows.media_root)
    if root is not None and is_absent_folder(root):
        raise UserError(f"--media-root {rows.media_root} is not a folder. Check the path.")
    if rows.lmdb_path is not None and not rows.lmdb_path.exists():
        raise UserError(f"--lmdb-path {rows.lmdb_path} does not exist. Check the path.")
    return ReadOptions(root, rows.lmdb_path, rows.fetch_urls, rows.cache, workers, columns_from(rows))


def is_absent_folder(path: AnyPath) -> bool:
    """A web server cannot say whether it has a folder."""
    return (isinstance(path, Path) or path.can_list) and not path.is_dir()


def columns_from(rows: RowFlags) -> Columns:
    return Columns(rows.columns or {}, rows.prompt, rows.ignore_columns or ())


def split_shares(split: str, skips_training: bool) -> list[float]:
    try:
        shares = [
            float(share) for share in re.split(r"[,/\s]+", split.strip(" '\""))
        ]  # Scripts may leave their quotes on.
    except ValueError:
        shares = []
    if not 0 < len(shares) <= 3 or not any(shares) or not all(0 <= share < math.inf for share in shares):
        raise UserError(f"--split {split} is not the shares of train, valid and test. Write it like 98,2,0.")
    if not (shares[0] or skips_training):
        raise UserError(f"--split {split} leaves no row to train on. Raise its first share, or add --skip-train.")
    return shares
