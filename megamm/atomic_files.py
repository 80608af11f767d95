"""File operations that leave the old state or the new one, whenever the process is killed."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from megamm.errors import UserError
from megamm.storage import AnyPath, Missing, RemotePath, StoreError


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic_file(path: Path, is_cache: bool = False) -> Iterator[IO[bytes]]:
    """Yields a file that appears at `path` whole or not at all.

    A cache's file may have several writers at once. It can be made again, so nobody waits for it to reach the disk.
    """
    partial = path.with_name(f".{uuid.uuid4().hex if is_cache else path.name}.partial")
    file = partial.open("w+b")
    try:
        yield file
        file.close()
        if not is_cache:
            flush_to_disk(partial)
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):  # A full disk fails this too, which would hide the first error.
            file.close()
        partial.unlink(missing_ok=True)
        raise
    if not is_cache:
        flush_to_disk(path.parent)


def write_atomically(path: AnyPath, text: str) -> None:
    if isinstance(path, RemotePath):
        path.write_bytes(text.encode())
        return
    with atomic_file(path) as file:
        file.write(text.encode())


def remove_atomically(folder: Path) -> None:
    """Renames it first, so that no half-deleted folder stands under a checkpoint's name."""
    doomed = folder.with_name(f"{folder.name}.deleting")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


def check_writable(flag: str, folder: AnyPath) -> None:
    if isinstance(folder, RemotePath):
        _check_bucket(flag, folder)
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"{flag} {folder} cannot be written ({error.strerror}). Choose another.") from None


def _check_bucket(flag: str, folder: RemotePath) -> None:
    if not folder.can_write:
        raise UserError(f"{flag} {folder}: {folder.scheme}:// is only read. Give a bucket or a local folder.")
    try:
        (folder / ".trial").write_bytes(b"")
        (folder / ".trial").unlink()
    except Missing:
        raise UserError(f"{flag} {folder}: the bucket does not exist. Create it, or check its name.") from None
    except StoreError as error:
        raise UserError(f"{flag} {folder} cannot be written: {error}") from None
