"""A `--save` folder: Megatron's iter_NNNNNNN folders, and the file that names the latest."""

import json
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from megamm.atomic_files import flush_to_disk, remove_atomically, write_atomically
from megamm.errors import UserError
from megamm.storage import AnyPath, Missing

LATEST = "latest_checkpointed_iteration.txt"
_BEST = "best_checkpoint.json"
_BEST_VERSION = 2  # Version 1 knows only the validation loss, and is still written for that.
_LOSS = "valid_loss"
NAME = re.compile(r"iter_(\d{7,})|release")


class Retention(NamedTuple):
    """The exceptions to keeping the last few checkpoints."""

    needed: Collection[int] = ()  # for a rollback
    abandoned: Collection[int] = ()  # by one
    is_retained: Callable[[int], bool] = lambda iteration: False  # such as by --save-retain-interval


class BestStep(NamedTuple):
    iteration: int
    metric: str  # its field in a validation's line
    value: float
    valid_loss: float | None


class Series:
    """The checkpoints in a folder. Iteration 0 is Megatron's "release": weights that no run has trained here."""

    def __init__(self, root: AnyPath) -> None:
        self.root = root

    def folder(self, iteration: int) -> AnyPath:
        return self.root / (f"iter_{iteration:07}" if iteration else "release")

    def iterations(self) -> list[int]:
        matches = (NAME.fullmatch(path.name) for path in self.root.glob("*") if path.is_dir())
        return sorted(int(match[1] or 0) for match in matches if match)

    def latest(self) -> int | None:
        present, path = self.iterations(), self.root / LATEST
        if not path.is_file():  # also after a kill between the first checkpoint and this file
            return max(present, default=None)
        text = path.read_bytes().decode("utf-8-sig", errors="replace").strip()
        iteration = int(text) if text.isdecimal() else {"release": 0}.get(text)
        if iteration not in present:
            remedy = f"Write one of these into it: {', '.join(map(str, present))}." if present else "Restore it."
            raise UserError(f"{path} is damaged: it names {text[:40]!r}, which is no checkpoint there. {remedy}")
        return iteration

    def best(self) -> tuple[int, float] | None:
        """Returns the best iteration so far, and the figure by which it is that."""
        return (best.iteration, best.value) if (best := self.best_step()) else None

    def best_step(self) -> BestStep | None:
        try:
            best = dict(json.loads((self.root / _BEST).read_bytes()))
            if best.get("format_version", 1) > _BEST_VERSION:
                raise UserError(f"{self.root / _BEST} is in a later release's format. Upgrade megamm.")
            metric = best.get("metric", _LOSS)
            return BestStep(int(best["iteration"]), metric, float(best[metric]), best[_LOSS])
        except (FileNotFoundError, Missing):
            return None
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self.root / _BEST} is damaged. Restore or delete it.") from None

    def staging(self, iteration: int, rank: int) -> Path:
        """Returns where that rank writes its files."""
        return self._on_disk(iteration).with_suffix(".partial")

    def open_staging(self, iteration: int, rank: int) -> None:
        if rank == 0:
            self.drop_staging(iteration, rank)
            self.staging(iteration, rank).mkdir(parents=True)

    def drop_staging(self, iteration: int, rank: int) -> None:
        """Also removes what killed runs have left."""
        for path in self._on_disk(iteration).parent.glob("*") if rank == 0 else ():
            if path.suffix in (".partial", ".deleting") and NAME.fullmatch(path.stem):
                shutil.rmtree(path, ignore_errors=True)

    def make_way(self, iteration: int) -> None:
        """Rank 0 calls it before any rank delivers. On a disk, `publish` replaces what is in the way."""

    def deliver(self, iteration: int, rank: int, names: Collection[str]) -> None:
        """Makes that rank's staged files outlast its node."""
        for name in names:
            flush_to_disk(self.staging(iteration, rank) / name)

    def check_delivered(self, iteration: int, sizes: dict[str, int]) -> None:
        staging = self.staging(iteration, 0)
        if unseen := [name for name in sizes if not (staging / name).exists()]:
            raise UserError(f"rank 0 cannot see {staging / unseen[0]}. Put --save on storage that all nodes share.")

    def publish(self, iteration: int) -> None:
        """Makes a complete staging folder the latest checkpoint."""
        flush_to_disk(staging := self.staging(iteration, 0))
        if self.folder(iteration).exists():  # of a run that was killed, or rolled back, after writing it
            self._remove(iteration)
        staging.rename(self._on_disk(iteration))
        self._name_latest(iteration)

    def mark_best(self, best: BestStep) -> None:
        fields: dict[str, object] = {"format_version": 1, "iteration": best.iteration, _LOSS: best.valid_loss}
        if best.metric != _LOSS:
            fields |= {"format_version": _BEST_VERSION, "metric": best.metric, best.metric: best.value}
        write_atomically(self.root / _BEST, json.dumps(fields))

    def prune(self, latest: int, keep: int, retention: Retention = Retention()) -> None:  # noqa: B008
        """Keeps the best, an imported model, and the last `keep` up to `latest`."""
        best, _ = self.best() or (None, None)
        present = [number for number in self.iterations() if 0 < number <= latest]
        sound = [number for number in present if number not in retention.abandoned]
        kept = {*sound[-keep:], *filter(retention.is_retained, sound), best, *retention.needed}
        for iteration in present:
            if iteration not in kept:
                self._remove(iteration)

    def _name_latest(self, iteration: int) -> None:
        write_atomically(self.root / LATEST, str(iteration or "release"))

    def _remove(self, iteration: int) -> None:
        remove_atomically(self._on_disk(iteration))

    def _on_disk(self, iteration: int) -> Path:
        folder = self.folder(iteration)
        assert isinstance(folder, Path)
        return folder
