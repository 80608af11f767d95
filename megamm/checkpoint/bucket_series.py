"""A `--save` folder in a bucket. There is no rename, so a folder is marked while it is written or deleted.

Its manifest comes last and goes first. A marked folder without one is no checkpoint, and the next save removes it.
"""

import itertools
import shutil
from collections.abc import Collection
from pathlib import Path

from megamm.checkpoint.lock import check_still_held
from megamm.checkpoint.manifest import MANIFEST, is_checkpoint
from megamm.checkpoint.series import LATEST, NAME, Series
from megamm.errors import UserError
from megamm.storage import AnyPath, RemotePath, concurrently
from megamm.storage.scratch import scratch_for

_MARK = ".incomplete"


def series_at(root: AnyPath) -> Series:
    return BucketSeries(root) if isinstance(root, RemotePath) else Series(root)


class BucketSeries(Series):
    """Each rank writes its files to a folder of its own on its node, and uploads them."""

    root: RemotePath

    def iterations(self) -> list[int]:
        if not self.root.can_list:  # A web server shows only what the file of the latest names.
            text = (self.root / LATEST).read_bytes().strip() if (self.root / LATEST).is_file() else b""
            iteration = int(text) if text.isdigit() else 0
            return [iteration] if is_checkpoint(self._at(iteration)) else []
        folders = self._folders()
        return sorted(itertools.compress(folders, concurrently(_counts, folders.values())))

    def staging(self, iteration: int, rank: int) -> Path:
        return scratch_for(self.root, rank)

    def open_staging(self, iteration: int, rank: int) -> None:
        self.drop_staging(iteration, rank)
        self.staging(iteration, rank).mkdir(0o700)

    def drop_staging(self, iteration: int, rank: int) -> None:
        shutil.rmtree(self.staging(iteration, rank), ignore_errors=True)

    def make_way(self, iteration: int) -> None:
        check_still_held(self.root)
        complete = self.iterations()
        if iteration in complete and self.latest() == iteration:  # It is written anew, and must not be named meanwhile.
            if earlier := [number for number in complete if number < iteration]:
                self._name_latest(earlier[-1])
            else:
                (self.root / LATEST).unlink()
        for number in self._folders():
            if number == iteration or number not in complete:
                self._remove(number)
        (self._at(iteration) / _MARK).write_bytes(b"")

    def deliver(self, iteration: int, rank: int, names: Collection[str]) -> None:
        staging, folder = self.staging(iteration, rank), self._at(iteration)
        concurrently(lambda name: (folder / name).upload(staging / name), names)

    def check_delivered(self, iteration: int, sizes: dict[str, int]) -> None:
        folder = self._at(iteration)
        there = {"/".join(file.parts[len(folder.parts) :]): file.status().size for file in folder.files_below()}
        if unseen := [name for name, size in sizes.items() if there.get(name) != size]:
            raise UserError(f"rank 0 cannot see all of {folder / unseen[0]}. Give all nodes the same endpoint.")

    def publish(self, iteration: int) -> None:
        check_still_held(self.root)
        self.deliver(iteration, 0, [MANIFEST])
        self._name_latest(iteration)
        (self._at(iteration) / _MARK).unlink()

    def _remove(self, iteration: int) -> None:
        folder = self._at(iteration)
        (mark := folder / _MARK).write_bytes(b"")
        (folder / MANIFEST).unlink()
        concurrently(RemotePath.unlink, [file for file in folder.files_below() if file != mark])
        mark.unlink()

    def _at(self, iteration: int) -> RemotePath:
        return self.root / self.folder(iteration).name

    def _folders(self) -> dict[int, RemotePath]:
        """Returns the folders of checkpoints, complete or not."""
        matches = ((NAME.fullmatch(entry.name), entry) for entry in self.root.iterdir() if entry.is_dir())
        return {int(match[1] or 0): entry for match, entry in matches if match}


def _counts(folder: RemotePath) -> bool:
    """One with other files alone is damaged or another trainer's. As on a disk, it counts, and is an error to load.

    A store that has true folders keeps the empty ones of a checkpoint that was removed.
    """
    return is_checkpoint(folder) or (not (folder / _MARK).exists() and bool(folder.files_below()))
