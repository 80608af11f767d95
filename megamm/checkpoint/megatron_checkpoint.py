"""One Megatron checkpoint: writing it so that it appears whole or not at all, and reading it back."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from megamm.checkpoint.bucket_series import series_at
from megamm.checkpoint.downloads import downloaded
from megamm.checkpoint.manifest import MANIFEST, damaged, file_checksum, is_checkpoint, read_manifest, write_manifest
from megamm.checkpoint.series import Series
from megamm.compat import torch_dist
from megamm.config.checkpoints import Step
from megamm.errors import UserError
from megamm.hf.store import Entry
from megamm.parallel.agreement import errors_shared, gather_lists
from megamm.parallel.pieces import Piece
from megamm.storage import AnyPath, RemotePath, StoreError

_DESCRIPTION = "hf"


class Checkpoint:
    """A `TensorStore`. Call `verify` before reading."""

    def __init__(self, folder: AnyPath) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.iteration: int = self.manifest["iteration"]
        tensors = self.manifest["tensors"]
        self.entries = list(map(Entry.from_json, tensors))
        if any(Path(entry.file).name != entry.file for entry in self.entries):
            raise damaged(folder, "it names a weight file in another folder")
        described = [name for name in self.manifest["files"] if name.startswith(f"{_DESCRIPTION}/")]
        if any(".." in name.split("/") for name in described):
            raise damaged(folder, "it names a file in another folder")
        self._check(described)
        local = downloaded(folder, [MANIFEST, *described]) if isinstance(folder, RemotePath) else folder
        self.description = local / _DESCRIPTION

    @property
    def origin(self) -> str | None:
        """Returns the fingerprint of the weights that training began with. An import, which is its source, has none."""
        return self.manifest["origin"]["fingerprint"] if self.iteration else None

    @property
    def packs(self) -> int:
        """Returns the packs that its run has trained on. Release 0.1.0 had one batch size, and did not store them."""
        return self.manifest.get("packs", self.iteration * self.manifest["data"]["global_batch_size"])

    @property
    def is_adapter(self) -> bool:
        """Whether it holds only what trained on top of a frozen base: a LoRA adapter, or an added module."""
        return bool(self.manifest.get("base"))

    @property
    def has_lora(self) -> bool:
        return bool(self.manifest.get("model", {}).get("lora"))

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Checks this rank's share of the files against their checksums."""
        self._check(sorted(self.manifest["files"])[rank::ranks])

    def __contains__(self, key: str) -> bool:
        return key in self._reader.tensors

    def read(self, key: str, box: tuple[slice, ...] = ()) -> torch.Tensor:
        try:
            return self._reader.read(self.manifest["tied"].get(key, key), box)
        except (CheckpointException, KeyError) as error:
            if isinstance(failure := _unwrapped(error), StoreError):
                raise failure from None
            raise damaged(self.folder, f"{key} cannot be read ({_cause(error)})") from None

    @functools.cached_property
    def _reader(self) -> torch_dist.Reader:
        try:
            return torch_dist.Reader(self.folder)
        except StoreError:
            raise
        except Exception as error:  # A broken pickle can raise nearly anything.
            raise damaged(self.folder, f"its .metadata cannot be read ({error})") from None

    def _check(self, names: Sequence[str]) -> None:
        for name in names:
            if not (self.folder / name).is_file():
                raise damaged(self.folder, f"{name} is missing")
            if file_checksum(self.folder / name) != self.manifest["files"][name]:
                raise damaged(self.folder, f"{name} does not match its checksum")


def find_checkpoint(path: AnyPath, step: Step | None = None) -> Checkpoint | None:
    """Returns the checkpoint of `step`, or the latest. `path` is a `--save` folder or one checkpoint in it."""
    if is_checkpoint(path) or (path / ".metadata").exists():
        found = Checkpoint(path)
        if step not in (None, found.iteration):
            raise UserError(f"--ckpt-step {step}: {path} is the checkpoint of step {found.iteration}. Remove the flag.")
        return found
    series = series_at(path)
    if isinstance(step, str):
        step = _best_in(series)
    if step is not None and step not in series.iterations():
        raise UserError(f"--ckpt-step {step}: {path} has no such checkpoint. It has: {series.iterations()}.")
    iteration = series.latest() if step is None else step
    return None if iteration is None else Checkpoint(series.folder(iteration))


def _best_in(series: Series) -> int:
    if (best := series.best_step()) is None:
        raise UserError(
            f"--ckpt-step best: {series.root} names no best checkpoint. A run does so under --best-metric or "
            f"--keep-best-checkpoint. Give one of its steps instead: {series.iterations()}."
        )
    if not is_checkpoint(folder := series.folder(best.iteration)):
        raise UserError(f"--ckpt-step best: {folder} is gone. Restore it, or give one of {series.iterations()}.")
    return best.iteration


def prepare_checkpoint(
    series: Series,
    iteration: int,
    pieces: Mapping[str, Sequence[Piece]],
    describe: Callable[[Path], None],
    entries: Sequence[Entry],
    fields: dict[str, Any],
    group: dist.ProcessGroup,
    fetch: Callable[[str], torch.Tensor] | None = None,
) -> Callable[[], None]:
    """Returns a function that writes and publishes, and talks only on `group`. Every rank must call both.

    `pieces` are those that this rank alone answers for, by key. `fields` go into the manifest.
    """
    rank = group.rank()
    staging = series.staging(iteration, rank)

    def attempt(action: Callable[[], object]) -> None:
        try:
            with errors_shared(group), _naming_the_cause():
                action()
        except UserError as error:
            series.drop_staging(iteration, rank)
            raise UserError(f"saving {series.folder(iteration)} failed: {error}") from None

    def write_description() -> None:  # after Megatron has looked, as it warns of a folder that is not empty
        if rank == 0:
            (staging / _DESCRIPTION).mkdir()
            describe(staging / _DESCRIPTION)

    attempt(lambda: series.open_staging(iteration, rank))
    shards = [
        torch_dist.sharded(key, piece.data, tuple(part.start for part in piece.box), piece.whole_shape)
        for key, held in pieces.items()
        for piece in held
    ]
    with _naming_the_cause():
        write = torch_dist.prepare_write({"tensors": shards, "iteration": iteration}, staging, group, fetch)
    attempt(write_description)
    checksums: dict[str, list[int]] = {}

    def sum_own_files() -> None:
        own = set(staging.glob(f"__{rank}_*.distcp"))
        if rank == 0:
            own |= {path for path in staging.rglob("*") if path.is_file() and path.suffix != ".distcp"}
        for path in own:
            checksums[str(path.relative_to(staging))] = file_checksum(path)
        if rank == 0:
            series.make_way(iteration)

    def publish(everyone: list[dict[str, list[int]]]) -> None:
        if rank > 0:
            return
        files = dict(sorted(item for part in everyone for item in part.items()))
        series.check_delivered(iteration, {name: size for name, (size, _) in files.items()})
        tensors = [entry.to_json() for entry in entries]
        write_manifest(staging, {"iteration": iteration, **fields, "tensors": tensors, "files": files})
        series.publish(iteration)

    def finish() -> None:
        attempt(write)
        attempt(sum_own_files)
        attempt(lambda: series.deliver(iteration, rank, checksums))
        everyone = gather_lists([checksums], group)
        attempt(lambda: publish(everyone))
        series.drop_staging(iteration, rank)

    return finish


@contextlib.contextmanager
def _naming_the_cause() -> Iterator[None]:
    try:
        yield
    except (OSError, CheckpointException) as error:
        raise UserError(
            f"{_cause(error)}. Earlier checkpoints are intact. Check that the folder has space and that all nodes "
            "share it, then run the same command again."
        ) from None


def _unwrapped(error: BaseException) -> BaseException:
    return next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error


def _cause(error: BaseException) -> str:
    error = _unwrapped(error)
    while not isinstance(error, OSError) and error.__context__ is not None:  # torch wraps a failed write
        error = error.__context__
    return str(error).splitlines()[0]
