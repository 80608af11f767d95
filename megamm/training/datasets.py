"""The training, validation and test sets: from the flags, or from a user's own provider."""

import math
import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

from megamm.data.dataset import Dataset, dataset_of_rows, open_dataset
from megamm.errors import UserError

SPLITS = ("train", "valid", "test")
DatasetProvider = Callable[[Namespace], Sequence[Any]]


def datasets_from_flags(args: Namespace) -> list[Dataset | None]:
    if args.media_root is not None and not args.media_root.is_dir():
        raise UserError(f"--media-root {args.media_root} is not a folder. Check the path.")
    if args.data_path:
        shares = _shares(args.split or "1")
        parts = open_dataset("--data-path", args.data_path, args.media_root).split(shares)
        for name, share, part in zip(SPLITS, shares, parts, strict=False):
            if share and not len(part):
                raise UserError(f"--split {args.split} leaves no row for {name}. Raise its share, or add rows.")
        return [part if share else None for share, part in zip(shares, parts, strict=True)]
    if not args.train_data_path:
        raise UserError("give the data with --train-data-path, or with --data-path and --split.")
    paths = {f"--{name}-data-path": getattr(args, f"{name}_data_path") for name in SPLITS}
    return [open_dataset(flag, given, args.media_root) if given else None for flag, given in paths.items()]


def provide_datasets(provider: DatasetProvider, args: Namespace) -> dict[str, Dataset]:
    provided = provider(args)
    if not isinstance(provided, tuple | list) or not 0 < len(provided) <= 3 or provided[0] is None:
        raise UserError("the dataset provider must return (train, valid) or (train, valid, test); valid may be None.")
    datasets = {}
    for name, rows in zip(SPLITS, provided, strict=False):
        if rows is None:
            continue
        if not len(rows):
            raise UserError(f"the dataset provider's {name} set is empty. Return rows, or None for no set.")
        is_ours = isinstance(rows, Dataset)
        datasets[name] = rows if is_ours else dataset_of_rows(rows, f"the provided {name} set", args.media_root)
    if "valid" not in datasets and (flags := args.given & {"--eval-interval", "--start-eval-at-iter"}):
        raise UserError(f"{min(flags)} needs validation data. Give --valid-data-path, or a share in --split.")
    return datasets


def _shares(split: str) -> list[float]:
    try:
        shares = [float(share) for share in re.split(r"[,/\s]+", split.strip())]
    except ValueError:
        shares = []
    if not 0 < len(shares) <= 3 or shares[0] <= 0 or not all(0 <= share < math.inf for share in shares):
        raise UserError(f"--split {split} is not the shares of train, valid and test. Write it like 98,2,0.")
    return shares
