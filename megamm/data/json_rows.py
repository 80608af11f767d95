"""The rows of a JSON array or JSON Lines file. The content says which it is, not the name."""

import codecs
import hashlib
import json
from array import array
from pathlib import Path
from typing import Any

from megamm.errors import BadSample, UserError


class JsonLines:
    """Keeps where each row starts, and parses a row only when it is asked for."""

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        """`content` is the file as UTF-8, if it is not stored that way."""
        self.path, self._content = path, content
        self._offsets, self._line_numbers = array("q"), array("q")
        with path.open("rb") as file:
            offset, digest = 0, hashlib.sha256()
            for number, line in enumerate(file if content is None else content.splitlines(True), 1):
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    self._offsets.append(offset)
                    self._line_numbers.append(number)
                offset += len(line)
                digest.update(line)
        self._offsets.append(offset)
        self.name, self.digest = path.name, digest.hexdigest()

    def __len__(self) -> int:
        return len(self._line_numbers)

    def __getitem__(self, index: int) -> Any:
        start, stop = self._offsets[index], self._offsets[index + 1]
        if self._content is not None:
            line = self._content[start:stop]
        else:
            with self.path.open("rb") as file:
                file.seek(start)
                line = file.read(stop - start)
        try:
            return json.loads(line.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise BadSample("is not UTF-8 text. Save the file as UTF-8.") from None
        except json.JSONDecodeError as error:
            raise BadSample(f"is not valid JSON ({error.msg}, column {error.colno}). Fix or remove the line.") from None

    def where(self, index: int) -> str:
        return f"{self.path}, line {self._line_numbers[index]}"


class JsonArray:
    def __init__(self, path: Path, content: bytes) -> None:
        self.path, self.name, self.digest = path, path.name, hashlib.sha256(content).hexdigest()
        try:
            self._rows = json.loads(content.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {error.lineno}: is not valid JSON ({error.msg}, column {error.colno}). "
                "Fix the file, or save one JSON object a line."
            ) from None

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._rows[index]

    def where(self, index: int) -> str:
        return f"{self.path}, row {index + 1}"


def open_json(path: Path) -> JsonLines | JsonArray:
    with path.open("rb") as file:
        head = file.read(4096)
    encoding = json.detect_encoding(head)
    content = None
    if not encoding.startswith("utf-8"):
        head = content = path.read_bytes().decode(encoding, errors="replace").encode()
    if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
        return JsonArray(path, content or path.read_bytes())
    return JsonLines(path, content)
