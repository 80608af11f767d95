"""The bytes of a media item, from a file, the row itself, an LMDB or a URL."""

import io
import os
import re
import stat
from pathlib import Path
from typing import IO

import lmdb

from megamm.data.media.download import download
from megamm.data.media.retries import RetryingFile, retried
from megamm.data.sample import LmdbKey, Media, Url
from megamm.errors import BadSample
from megamm.storage import Missing, RemotePath

_LONGEST_KEY = 1024  # bytes, in S3, GCS and Azure alike
_NOT_IN_KEYS = re.compile("[\\x00-\\x1f\\ud800-\\udfff]")
_databases: dict[Path, tuple[int, lmdb.Environment]] = {}  # with the process that opened each


def open_media(media: Media) -> IO[bytes]:
    source = media.source
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if isinstance(source, LmdbKey):
        return io.BytesIO(_look_up(source))
    if isinstance(source, RemotePath):
        return _open_remote(media, source)
    path = download(source) if isinstance(source, Url) else source
    assert isinstance(path, Path)
    try:
        if not stat.S_ISREG(retried(path.stat).st_mode):  # Opening a pipe would wait for ever.
            raise BadSample(f"{media} is not a file. Fix the path.")
        return io.BufferedReader(RetryingFile(path, str(media)), 2**16)
    except FileNotFoundError:
        raise BadSample(f"{media} does not exist. Fix the path, or set --media-root.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise BadSample(f"{str(media)[:300]} cannot be opened ({reason}). Fix the path or its permissions.") from None


def _open_remote(media: Media, source: RemotePath) -> IO[bytes]:
    """Only what the store says of the item itself makes a bad sample. Any other failure is a `StoreError`."""
    if _NOT_IN_KEYS.search(source.key) or len(source.key.encode()) > _LONGEST_KEY:
        raise BadSample(f"{str(media)[:300]!a} is no name that a store takes. Fix the path.")
    try:
        source = source.pinned()
        if source.status().is_folder:
            raise BadSample(f"{media} is not a file. Fix the path.")
    except Missing:
        raise BadSample(f"{media} does not exist. Fix the path, or set --media-root.") from None
    return source.open() if source.status().has_ranges else io.BytesIO(source.read_bytes())


def _look_up(source: LmdbKey) -> bytes:
    path = source.database.resolve()
    try:
        if path in _databases and _databases[path][0] != os.getpid():  # A handle does not survive a fork.
            _databases.pop(path)[1].close()
        if path not in _databases:
            opened = lmdb.open(str(path), subdir=path.is_dir(), readonly=True, lock=False, readahead=False)
            _databases[path] = os.getpid(), opened
        with _databases[path][1].begin() as transaction:
            content = transaction.get(source.key.encode())
    except lmdb.Error as error:
        raise BadSample(f"has an image_id, but no LMDB can be read ({error}). Set --lmdb-path.") from None
    if content is None:
        raise BadSample(f"image {source} does not exist. Fix the image_id, or --lmdb-path.")
    return bytes(content)
