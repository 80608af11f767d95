"""Keeps a second job out of a folder that one is writing to."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from filelock import FileLock, Timeout

from megamm.atomic_files import check_writable
from megamm.errors import UserError
from megamm.storage import AnyPath, Changed, Missing, RemotePath, StoreError

_FILE = ".lock"
_PATIENCE_SECONDS = 5.0  # with a job that has been killed and is not quite gone
_BEAT_SECONDS = 4.0
_MISSED_BEATS = 3  # after which the holder of a lease counts as dead

_leases: dict[RemotePath, bytes] = {}  # this process's name in each that it holds


@contextlib.contextmanager
def sole_writer(folder: AnyPath, say: Callable[[str], None], flag: str = "--save") -> Iterator[None]:
    """Holds the folder's lock. The system frees it when the process ends, however it ends."""
    check_writable(flag, folder)
    if isinstance(folder, RemotePath):
        with _lease(folder, flag):
            yield
        return
    # A soft lock is only a file, which a killed job would leave behind.
    lock = FileLock(folder / _FILE, timeout=_PATIENCE_SECONDS, fallback_to_soft=False)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except Timeout:
            raise _in_use(flag, folder) from None
        except (NotImplementedError, OSError) as error:
            say(f"notice: {flag} {folder} cannot be locked ({error}), so a second job on it would go unnoticed.")
        yield


def check_still_held(folder: RemotePath) -> None:
    """Refuses to go on if another job has taken the folder, as it may while this one is cut off from the store."""
    if folder in _leases and not _is_own(folder):
        raise UserError(f"another job has taken {folder} over. End one of the two, or save to another folder.")


@contextlib.contextmanager
def _lease(folder: RemotePath, flag: str) -> Iterator[None]:
    """A bucket has no locks, so the holder keeps rewriting an object. Others watch it change, and compare no clocks."""
    if seen := _holder(folder):
        end = time.monotonic() + _MISSED_BEATS * _BEAT_SECONDS
        while time.monotonic() < end and (now := _holder(folder)):
            if now != seen:
                raise _in_use(flag, folder)
            time.sleep(_BEAT_SECONDS / 4)
    name, ended = uuid.uuid4().hex.encode(), threading.Event()

    def beat() -> None:
        while not ended.wait(_BEAT_SECONDS):
            with contextlib.suppress(StoreError):  # The next save reports a store that stays away.
                if _is_own(folder) and not ended.is_set():
                    (folder / _FILE).write_bytes(b"%s %s" % (name, uuid.uuid4().hex.encode()))

    (folder / _FILE).write_bytes(name)
    time.sleep(_BEAT_SECONDS / 8)  # Of two jobs that start together, the later write wins.
    if not _holder(folder).startswith(name):
        raise _in_use(flag, folder)
    _leases[folder] = name
    (beating := threading.Thread(target=beat, daemon=True)).start()

    def release() -> None:
        beating.join()
        with contextlib.suppress(StoreError):
            if _holder(folder).startswith(name):
                (folder / _FILE).unlink()

    try:
        yield
    finally:
        ended.set()
        (releasing := threading.Thread(target=release, daemon=True)).start()
        releasing.join(_BEAT_SECONDS)  # A lease that is left behind runs out by itself.
        del _leases[folder]


def _holder(folder: RemotePath) -> bytes:
    while True:
        try:
            return (folder / _FILE).read_bytes()
        except Missing:
            return b""
        except Changed:  # by a beat
            continue


def _is_own(folder: RemotePath) -> bool:
    """A lease that someone has deleted is still this process's."""
    holder = _holder(folder)
    return not holder or holder.startswith(_leases.get(folder, b"nobody"))


def _in_use(flag: str, folder: AnyPath) -> UserError:
    return UserError(
        f"{flag} {folder} is in use by another job. Wait for that job or end it, or save to another folder. "
        "If these are meant to be one job, start its ranks with torchrun."
    )
