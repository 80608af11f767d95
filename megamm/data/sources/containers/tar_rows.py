"""The samples of a WebDataset shard, as rows. `webdataset` groups the members; it can only stream, so we index."""

import functools
import io
import json
import re
import shutil
import tarfile
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from webdataset.tariterators import group_by_keys

from megamm.data import limits
from megamm.data.sample import KINDS
from megamm.data.sources.containers.energon import Shard
from megamm.data.sources.containers.expansion import is_gzipped, open_unpacked
from megamm.data.sources.containers.index import Index, RowLocation, Summary
from megamm.data.sources.formats.locate import kind_of
from megamm.data.sources.json_text import decode_text, parse_json
from megamm.errors import BadSample, UserError
from megamm.storage import AnyPath

_LONGEST_HEADER = 2**14
_PICKLES = ("pkl", "pickle", "pyd", "pth", "pt", "jpgs", "pngs")
_ENERGON_NAMES = {"context": "question", "answers": "answer"}
_NOT_A_SAMPLE = re.compile(r"__[^/]*__($|/)|(.*/)?\.[^/]*$")  # WebDataset's metadata, and what macOS adds


class TarRows:
    def __init__(self, shard: Shard, cache: Path) -> None:
        self._shard = shard
        self._index = Index(shard.path, functools.partial(_scan, set(shard.excluded)), cache, shard.excluded)
        self.name = shard.path.name
        self.digest = self._index.digest + (json.dumps(shard.field_map, sort_keys=True) if shard.field_map else "")

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Any:
        location = self._index[index]
        if location.stop - location.start > limits.MEDIA_BYTES:
            raise BadSample(f"is larger than {limits.MEDIA_BYTES >> 20} MiB. Split it or remove it.")
        with tarfile.open(fileobj=io.BytesIO(self._index.read(location)), mode="r:") as tar:
            key, infos = next(_samples(tar))
            members = {suffix: _content(tar, info) for suffix, info in infos.items()}
        return _mapped_row(members, self._shard.field_map) if self._shard.field_map else _row(key, members)

    def where(self, index: int) -> str:
        location = self._index[index]
        head = self._index.read(location._replace(stop=min(location.stop, location.start + _LONGEST_HEADER)))
        with tarfile.open(fileobj=io.BytesIO(head), mode="r:") as tar:
            return f"{self._shard.path}, sample {location.row} ({next(iter(tar)).name})"


def sample_ends(tar: tarfile.TarFile) -> Iterator[int]:
    """Yields the byte at which each sample ends."""
    return (_extent(infos)[1] for _, infos in _samples(tar))


def _extent(infos: dict[str, tarfile.TarInfo]) -> tuple[int, int]:
    first, last = next(iter(infos.values())), next(reversed(infos.values()))
    return first.offset, last.offset_data + last.size + -last.size % tarfile.BLOCKSIZE


def _samples(tar: tarfile.TarFile) -> Iterator[tuple[str, dict[str, tarfile.TarInfo]]]:
    def files() -> Iterator[dict[str, Any]]:
        while info := tar.next():
            vars(tar)["members"] = []  # It would keep every header.
            if info.isreg() and not _NOT_A_SAMPLE.match(info.name):
                yield {"fname": info.name, "data": info, "__url__": ""}

    for sample in group_by_keys(files()):
        yield sample["__key__"], {name: info for name, info in sample.items() if isinstance(info, tarfile.TarInfo)}


def _content(tar: tarfile.TarFile, info: tarfile.TarInfo, most: int = limits.MEDIA_BYTES) -> bytes:
    tar.fileobj.seek(info.offset_data)
    return tar.fileobj.read(min(info.size, most))


def _scan(excluded: set[str], path: AnyPath, copy: IO[bytes], summary: Summary) -> Iterator[RowLocation]:
    """Yields each sample's place. Media counts in the digest by its size only, so that it is not read."""
    with open_unpacked(path) as file:
        if is_copied := is_gzipped(path):
            shutil.copyfileobj(file, copy)
            copy.seek(0)
        try:
            with tarfile.open(fileobj=copy if is_copied else file, mode="r:") as tar:
                for row, (key, infos) in enumerate(_samples(tar), 1):
                    if key in excluded:
                        continue
                    for suffix, info in infos.items():
                        summary.update(f"{info.name!r} {info.size}".encode())
                        if kind_of(suffix):
                            summary.skips_media = True
                        else:
                            summary.update(_content(tar, info, limits.ROW_BYTES))
                    yield RowLocation(*_extent(infos), row=row)
                tar.fileobj.seek(tar.offset)
                if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile would just stop
                    raise tarfile.ReadError("it has no end marker")
        except (tarfile.TarError, ValueError) as error:
            reason = str(error.args[0])[:120]
            raise UserError(f"{path} is a damaged or incomplete tar ({reason}). Write or copy it again.") from None


def _decoded(suffix: str, content: bytes) -> Any:
    extension = suffix.rpartition(".")[2]
    if extension in _PICKLES and content.startswith((b"\x80", b"PK", b"(", b"]")):
        raise BadSample(f"has a .{suffix} member that is a pickle, which could run code. Store plain files instead.")
    if extension == "json":
        return parse_json(content)
    return decode_text(content) if extension in ("txt", "text", "cls") else content


def _row(key: str, members: dict[str, bytes]) -> Any:
    """Makes a row of a sample's members. One without a meaning here is a column, named by its suffix."""
    left = {suffix: _decoded(suffix, content) for suffix, content in members.items()}
    row = left.pop("json", {})
    row = row if isinstance(row, dict) else {"messages": row}
    if "txt" in left or "text" in left:
        row["caption"] = left.pop("txt" if "txt" in left else "text").rstrip("\r\n")
    if "cls" in left:
        label = left.pop("cls").strip()
        if str(row.get("label", label)) != label:
            row["json.label"] = row["label"]
        row["label"] = int(label) if re.fullmatch(r"-?[0-9]{1,18}", label) else label
    for kind in KINDS:
        held = _in_number_order([suffix for suffix in left if kind_of(suffix) == kind])
        if not held:
            continue
        named = row.pop(kind, None) or row.get(f"{kind}s") or []
        stem = key.rpartition("/")[2].lower()
        names = [str(name).lower().rpartition("/")[2] for name in (named if isinstance(named, list) else [named])]
        order = [name.removeprefix(f"{stem}.") for name in names]
        order = order if order and set(order) <= set(held) else held
        row[f"{kind}s"] = [members[suffix] for suffix in order]
        for suffix in set(order):
            del left[suffix]
    return row | {f"{suffix} member" if suffix in row else suffix: value for suffix, value in left.items()}


def _in_number_order(suffixes: list[str]) -> list[str]:
    """Puts 2.png before 10.png, which writers sort as text. Names that differ in more than numbers keep their order."""
    stems = {suffix: suffix.rpartition(".")[0] for suffix in suffixes}
    series = {suffix: re.sub(r"\d+", "0", stem) for suffix, stem in stems.items()}
    waiting: dict[str, deque[str]] = defaultdict(deque)
    for suffix in sorted(suffixes, key=lambda suffix: list(map(int, re.findall(r"\d{1,99}", stems[suffix])))):
        waiting[series[suffix]].append(suffix)
    return [waiting[series[suffix]].popleft() for suffix in suffixes]


def _mapped_row(members: dict[str, bytes], field_map: Mapping[str, str]) -> dict[str, Any]:
    """Makes a row by Energon's `field_map`, such as `json[answers][0]`, or `jpg,png` for the first that exists."""
    row = {}
    for name, access in field_map.items():
        for option in access.split(","):
            suffix, *keys = re.findall(r"[^\[\]]+", option) or [""]
            try:
                value = _decoded(suffix, members[suffix.lower()])
                for key in keys:
                    value = value[int(key) if isinstance(value, list) else key]
            except (LookupError, TypeError, ValueError):
                continue
            row[_ENERGON_NAMES.get(name, name)] = value
            break
        else:
            raise BadSample(f"has no {access}, which dataset.yaml gives as its {name}. It has: {', '.join(members)}.")
    return row
