"""The file of `--output`. Lines are appended in the set's order, so a kill leaves a start of the whole file.

The first line also has the settings that the replies depend on, and each has its row's digest.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from megamm.atomic_files import atomic_file, check_writable, flush_to_disk
from megamm.errors import UserError
from megamm.replies.rows import say

type Line = dict[str, Any]

_VERSION = 1
_START = b'{"prediction": '
_PATIENCE_SECONDS = 5.0  # with a job that has been killed and is not quite gone
_TEXT = str | None
_FIELDS: dict[str, Any] = {
    "prediction": _TEXT,
    "reference": _TEXT,
    "ended": bool,
    "scores": dict,
    "row": str,
    "digest": str,
}


class Output:
    """The file, locked until `stack` closes. Only rank 0 has it, so it need not be on shared storage."""

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self.path, self._real = path, path.resolve()  # A link stays one.
        if path.exists() and not path.is_file():
            raise UserError(f"--output {path} is not a file. Give a name such as {path / 'replies.jsonl'}.")
        check_writable("--output's folder", self._real.parent)
        lock = FileLock(self._real.with_name(f".{self._real.name}.lock"), _PATIENCE_SECONDS, fallback_to_soft=False)
        try:
            stack.enter_context(lock)
            stack.callback(Path(lock.lock_file).unlink, missing_ok=True)  # A job that waits then makes a new one.
        except Timeout:
            raise UserError(
                f"--output {path} is in use by another job. Wait for that job, or choose another file. If these are "
                "meant to be one job, start its ranks with torchrun."
            ) from None
        except (NotImplementedError, OSError) as error:
            say(f"notice: --output {path} cannot be locked ({error}), so a second job on it would go unnoticed")
        self.lines = read_lines("--output", path) if path.exists() else []
        self._first: Line = {}

    def begin(self, model: str, settings: dict[str, Any]) -> None:
        """Refuses other `settings` than the lines have. Then the file holds `lines`, and no torn one."""
        self._first = {"model": model, "settings": settings}
        theirs = self.lines[0]["settings"] if self.lines else settings
        for name in (name for name in settings | theirs if settings.get(name) != theirs.get(name)):
            change = f"{name} was {theirs.get(name)}, and is now {settings.get(name)}"
            raise UserError(
                f"--output {self.path} was made with other settings: {change}. Repeat the first command to resume, "
                "or choose another file."
            )
        self.write_all()

    def write_all(self) -> None:
        content = b"".join(map(_encoded, self.lines))
        with self._writing():
            if not self.path.exists() or self.path.read_bytes() != content:
                with atomic_file(self._real) as file:
                    file.write(content)

    def append(self, line: Line) -> None:
        line = self._completed(len(self.lines), line)
        with self._writing(), self._real.open("ab") as file:
            file.write(_encoded(line))
        self.lines.append(line)

    def replace(self, row: int, line: Line) -> None:
        """The file has it after `write_all`."""
        self.lines[row] = self._completed(row, line)

    def finish(self) -> None:
        with self._writing():
            flush_to_disk(self._real)

    def _completed(self, row: int, line: Line) -> Line:
        return line | {"version": _VERSION} | ({} if row else self._first)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Free space or mend its permissions; the same command resumes"
            raise UserError(f"--output {self.path} cannot be written ({error.strerror}). {remedy}.") from None


def read_lines(flag: str, path: Path) -> list[Line]:
    """Returns the whole lines of a file that `megamm predict` has written, and refuses any other file."""
    lines: list[Line] = []
    try:
        with path.open("rb") as file:
            for number, text in enumerate(file, 1):
                line = _parsed(text)
                if not text.strip() or (not line and _is_torn(text)):
                    continue
                if not lines:
                    _check_first(f"{flag} {path}", line)
                if not _is_sound(line):
                    remedy = "Delete that line and all after it, and repeat the command that wrote it"
                    raise UserError(f"{flag} {path} is damaged at line {number}. {remedy}.")
                lines.append(line)
    except OSError as error:
        raise UserError(f"{flag} {path} cannot be read ({error.strerror}). Check the path.") from None
    return lines


def references_of(line: Line) -> Sequence[str]:
    return [] if line["reference"] is None else [line["reference"], *line.get("other_references", ())]


def _check_first(name: str, line: Line) -> None:
    if not (isinstance(line.get("settings"), dict) and {"model", "digest", "version"} <= line.keys()):
        raise UserError(f"{name} holds something that `megamm predict` did not write. Choose another file.")
    if line["version"] != _VERSION:
        raise UserError(f"{name} has version {line['version']!r}, which is not known. Upgrade megamm.")


def _is_torn(text: bytes) -> bool:
    """Says whether a kill may have left it. After a power cut, zeros may follow what was written."""
    written = text.rstrip(b"\0")
    return _START.startswith(written[: len(_START)]) and written.isascii() and written.decode().isprintable()


def _is_sound(line: Line) -> bool:
    return all(name in line and isinstance(line[name], kind) for name, kind in _FIELDS.items())


def _parsed(text: bytes) -> Line:
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _encoded(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"
