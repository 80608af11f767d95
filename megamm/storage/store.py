"""One attempt at each kind of request, on any file system of fsspec. `clients.py` adapts it to particular stores."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import IO, Any, NamedTuple

_VERSIONS = ("ETag", "generation", "etag", "blob_id", "xet_hash", "mtime", "modify", "created")


class Status(NamedTuple):
    size: int = 0
    version: str = ""  # changes whenever the object is replaced; empty if the store does not say
    is_folder: bool = False
    has_ranges: bool = True  # Some web servers can only send a file from its start.


ABSENT = Status(size=-1)  # for a path that is known to name nothing


class Store:
    keys = "Check the login, or fsspec's settings for this kind of URL."
    can_list = True
    can_write = True

    def __init__(self, fs: Any) -> None:
        self.fs = fs

    def status(self, address: str) -> Status:
        return _status(self.fs.info(address))

    def list(self, address: str, recursive: bool) -> Iterator[tuple[str, Status]]:
        """Yields what is in a folder by its path from there. A recursive listing has only files."""
        found = self.fs.find(address, detail=True).values() if recursive else self.fs.ls(address, detail=True)
        base = self.fs._strip_protocol(address).strip("/") + "/"
        for info in found:
            name = info["name"].lstrip("/")
            is_marker = name.endswith("/") and info["type"] != "directory"  # Consoles make one for a folder.
            if name.startswith(base.lstrip("/")) and name.rstrip("/") != base.rstrip("/") and not is_marker:
                yield name.removeprefix(base).rstrip("/"), _status(info)

    def read(self, address: str, start: int, stop: int) -> tuple[bytes, str]:
        """Returns the bytes, and a version that the object had no earlier than they were read."""
        return self.fs.cat_file(address, start=start, end=stop), self.status(address).version

    def copy_to(self, address: str, file: IO[bytes]) -> None:
        """Reads all of an object that has no ranges."""
        raise NotImplementedError

    def write(self, address: str, content: bytes) -> None:
        self.fs.makedirs(self.fs._parent(address), exist_ok=True)
        self.fs.pipe_file(address, content)

    def upload(self, source: Path, address: str) -> None:
        self.fs.makedirs(self.fs._parent(address), exist_ok=True)
        self.fs.put_file(str(source), address)

    def remove(self, address: str) -> None:
        self.fs.rm_file(address)


def _status(info: Mapping[str, Any]) -> Status:
    if info["type"] == "directory":
        return Status(is_folder=True)
    version = next(filter(None, map(info.get, _VERSIONS)), "")
    if isinstance(version, datetime):  # A listing may give the same time as a number.
        version = version.timestamp()
    return Status(info["size"], str(version).strip('"'))
