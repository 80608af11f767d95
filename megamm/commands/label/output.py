"""The output folder. Rows arrive in order, and are saved in parts that a kill leaves whole or absent."""

import contextlib
import dataclasses
import hashlib
import json
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from megamm.atomic_files import atomic_file, check_writable
from megamm.checkpoint.lock import sole_writer
from megamm.commands.label.job import LabelJob
from megamm.data.findings import Finding
from megamm.errors import UserError
from megamm.objectives.distillation.stored.folder import SHARDS, closing_files, shard_bytes, shard_name
from megamm.replies.rows import Row, say

STATE, SKIPPED = "label.json", "skipped-samples.jsonl"
_VERSION = 2  # The replies of version 1 lack their special tokens, and a server's reasoning.
# A kill costs at most a tenth of the time so far, and at most a minute.
_SHARE_AT_RISK, _SECONDS_AT_RISK, _BYTES_HELD = 0.1, 60, 2**28


@dataclasses.dataclass
class LabelState:
    settings: dict[str, Any]  # whatever changes the result
    rows: int = 0  # those before this one are saved
    skipped: int = 0
    unended: int = 0
    complete: bool = False
    version: int = _VERSION


class Output:
    """The job's folder, locked until `stack` closes. Only one rank has it, so it need not be on shared storage."""

    def __init__(self, job: LabelJob, stack: contextlib.ExitStack) -> None:
        folder, replies = job.flags.output, job.replies
        self._folder, self._parts, self._replies, self._manifest = folder, folder / ".parts", replies, job.manifest
        self._rows: list[Row] = []
        self._findings: list[Finding] = []
        self._began = self._saved = time.monotonic()
        is_new = not (folder / STATE).exists()
        if is_new and (folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*"))):
            raise UserError(f"--output {folder} holds something that `megamm label` did not write. Choose another.")
        if is_new and replies is not None and replies.exists():
            raise UserError(f"{replies} exists already. Move it away, or choose another --replies-file.")
        stack.enter_context(sole_writer(folder, say, "--output"))
        if replies is not None:
            check_writable("--replies-file's folder", replies.parent)
        self.state = LabelState(json.loads(json.dumps(job.settings)))
        if (folder / STATE).exists():
            self._resume()

    def add(self, rows: Sequence[Row], findings: Sequence[Finding]) -> None:
        self._rows += rows
        self._findings += findings
        now = time.monotonic()
        held = sum(len(row.line) + (2 * row.record.logprobs.nbytes if row.record else 0) for row in self._rows)
        if now - self._saved >= min(_SECONDS_AT_RISK, _SHARE_AT_RISK * (now - self._began)) or held > _BYTES_HELD:
            self.save()

    def save(self) -> None:
        if not self._rows:
            return
        # Taken out first: a save that is interrupted must not be repeated on top of itself.
        state, rows, findings, self._rows, self._findings = self.state, self._rows, self._findings, [], []
        if not state.rows:
            self._save_state()  # claims the folder
        if self._manifest and (records := [row.record for row in rows if row.record]):
            _write(self._folder / shard_name(state.rows), [shard_bytes(records, self._manifest.vocabulary)])
        if self._replies:
            _write(self._parts / f"replies-{state.rows:012}", (row.line.encode() for row in rows))
        if skipped := [{"version": 1, "row": found.where, "cause": found.cause} for found in findings]:
            _write(self._parts / f"skipped-{state.rows:012}", (f"{json.dumps(one)}\n".encode() for one in skipped))
        state.rows, state.skipped = state.rows + len(rows), state.skipped + len(skipped)
        state.unended += sum(row.is_unended for row in rows)
        self._save_state()
        self._saved = time.monotonic()

    def finish(self) -> None:
        self.save()
        if not self.state.complete:
            manifest = self._manifest
            if self.state.skipped:
                _write(self._folder / SKIPPED, self._joined("skipped"))
            if self._replies:
                _write(self._replies, self._joined("replies"))
            if manifest and self._replies:  # The logits are those of the new file's rows.
                with self._replies.open("rb") as file:
                    manifest = dataclasses.replace(manifest, data=[hashlib.file_digest(file, "sha256").hexdigest()])
            for name, content in closing_files(self._folder, manifest) if manifest else ():
                _write(self._folder / name, [content])
            self.state.complete = True
            self._save_state()
        shutil.rmtree(self._parts, ignore_errors=True)

    def _resume(self) -> None:
        try:
            found = LabelState(**json.loads((self._folder / STATE).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"{self._folder / STATE} cannot be read ({error}). Choose another --output.") from None
        if found.version not in (1, _VERSION):
            raise UserError(f"{self._folder / STATE} has version {found.version}, which is not known. Upgrade megamm.")
        ours, theirs = self.state.settings, found.settings
        for name in (name for name in ours | theirs if ours.get(name) != theirs.get(name)):
            raise UserError(
                f"--output {self._folder} was made with other settings: {name} was {str(theirs.get(name))[:80]}, and "
                f"is now {str(ours.get(name))[:80]}. Repeat the first command to resume, or choose another folder."
            )
        if found.complete and self._replies and not self._replies.exists():
            raise UserError(f"{self._folder} is complete, but {self._replies} is gone. Choose another --output.")
        if found.version == 1 and self._replies and found.rows and not found.complete:
            say(
                f"notice: an earlier release began {self._folder}, and left special tokens and a server's reasoning "
                "out of its replies. The rows that remain keep them. To have them in all, choose another --output"
            )
        self.state = found
        for path in (*self._folder.glob(SHARDS), *self._parts.glob("[!.]*")):
            if int(path.stem.rpartition("-")[2]) >= found.rows:  # written, but killed before it counted
                path.unlink()

    def _save_state(self) -> None:
        _write(self._folder / STATE, [json.dumps(dataclasses.asdict(self.state), indent=2).encode()])

    def _joined(self, name: str) -> Iterator[bytes]:
        return (path.read_bytes() for path in sorted(self._parts.glob(f"{name}-*")))


def was_begun_in_fp32(folder: Path) -> bool:
    try:
        return not json.loads((folder / STATE).read_bytes())["settings"]["--bf16"]
    except (OSError, ValueError, LookupError, TypeError):  # It is new, or `Output` will say what is wrong with it.
        return False


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    try:
        path.parent.mkdir(exist_ok=True)
        with atomic_file(path) as file:
            file.writelines(chunks)
    except OSError as error:
        raise UserError(f"{path} cannot be written ({error.strerror}). Free space; the same command resumes.") from None
