"""Files behind URLs, through fsspec. `RemotePath` is to them what `Path` is to local ones."""

from megamm.storage.errors import Changed, Missing, Refused, StoreError, Unreachable
from megamm.storage.remote_path import AnyPath, RemotePath, as_path, concurrently, is_same_path, joined, size_of
from megamm.storage.store import ABSENT, Status
from megamm.storage.urls import is_url, redact

__all__ = [
    "ABSENT",
    "AnyPath",
    "Changed",
    "Missing",
    "Refused",
    "RemotePath",
    "Status",
    "StoreError",
    "Unreachable",
    "as_path",
    "concurrently",
    "is_same_path",
    "is_url",
    "joined",
    "redact",
    "size_of",
]
