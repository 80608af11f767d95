"""File operations that leave the old state or the new one, whenever the process is killed."""

import os
import shutil
import tempfile
from pathlib import Path

from megamm.errors import UserError


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.partial")
    draft.write_text(text)
    flush_to_disk(draft)
    draft.replace(path)
    flush_to_disk(path.parent)


def remove_atomically(folder: Path) -> None:
    """Renames it first, so that no half-deleted folder stands under a checkpoint's name."""
    doomed = folder.with_name(f"{folder.name}.deleting")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


def check_writable(flag: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"{flag} {folder} cannot be written ({error.strerror}). Choose another.") from None
