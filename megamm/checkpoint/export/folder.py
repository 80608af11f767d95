"""Writes a folder that plain `from_pretrained` loads, laid out like the source."""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig

from megamm import __version__
from megamm.atomic_files import check_writable, flush_to_disk, write_atomically
from megamm.checkpoint.export.dtypes import choose_dtypes, holds_exactly
from megamm.checkpoint.finite import is_finite
from megamm.checkpoint.manifest import is_checkpoint
from megamm.checkpoint.series import NAME
from megamm.checkpoint.weights.adapter import AdapterWeights
from megamm.checkpoint.weights.converted import converted_back
from megamm.errors import UserError
from megamm.families.skeleton import build_skeleton
from megamm.hf.model_files import editing, write_files
from megamm.hf.quantized.export import describe_as_plain
from megamm.hf.safetensors_folder import ADAPTER_CONFIG, ADAPTER_FILE, fingerprint_of, write_safetensors
from megamm.hf.store import DTYPES, Entry
from megamm.storage import AnyPath, Missing, RemotePath, StoreError, concurrently
from megamm.storage.scratch import scratch_for

_DTYPE_KEYS = ("dtype", "torch_dtype")
_MARKER = "megamm_export.json"
_CONFIGS = ("config.json", ADAPTER_CONFIG)
_STAGING = ".partial-export"

type Exporter = Callable[[AnyPath, Callable[[Path], None], Sequence[Entry], Iterator[torch.Tensor], str | None], None]


def check_destination(flag: str, output: AnyPath, sources: Sequence[AnyPath], origin: str | None = None) -> None:
    """Refuses an `output` that must not or cannot be written. It runs before training, so no run is lost to that.

    `origin` is the fingerprint of the weights that a checkpoint's run began with.
    """
    if any(output.resolve() == source.resolve() for source in sources):
        raise UserError(f"{flag} {output} is the folder that the model is read from. Choose another.")
    if isinstance(output, RemotePath):
        check_writable(flag, output)  # first, as it says best what is wrong with a URL
    elif origin is not None and fingerprint_of(output) == origin and (output / _MARKER).exists():
        raise UserError(f"{flag} {output} holds the model that this run began with. Choose another folder.")
    if any(is_checkpoint(folder) for folder in _with_parents(output)):
        raise UserError(f"{flag} {output} is inside a checkpoint. Choose another folder.")
    foreign = any((output / name).exists() for name in _CONFIGS) or any(output.glob("model*.safetensors"))
    if foreign and not (output / _MARKER).exists():
        raise UserError(f"{flag} {output} holds a model that megamm did not export. Choose another folder.")
    if isinstance(output, Path):
        check_writable(flag, output)


def _with_parents(folder: AnyPath) -> list[AnyPath]:
    if isinstance(folder, Path):
        return [folder, *folder.resolve().parents]
    # Keys often reach only below some prefix, so no more is asked for than a name suggests.
    return [folder, *([folder.parent] if NAME.fullmatch(folder.parent.name) else [])]


def export_model(
    output: AnyPath,
    describe: Callable[[Path], None],
    entries: Sequence[Entry],
    values: Iterator[torch.Tensor],
    dtype: str | None = None,
) -> None:
    """Writes a model to `output`. `describe(folder)` writes its config and processor; `dtype` replaces the config's.

    `values` come in the order of `entries`.
    """
    notes: dict[str, str] = {}
    with export_folder(output, notes) as folder:
        describe(folder)
        notes.update(describe_as_plain(folder, entries))
        if dtype is not None:
            _set_dtype(folder, dtype)
        # transformers would take a folder with both for a model that has an adapter on top.
        (folder / ("config.json" if entries[0].file == ADAPTER_FILE else ADAPTER_CONFIG)).unlink(missing_ok=True)
        stored: Iterator[torch.Tensor] = (_finite(entry, next(values), output) for entry in entries)
        if any(entry.group for entry in entries):
            entries, stored = converted_back(build_skeleton(AutoConfig.from_pretrained(folder)), entries, stored)
        write_safetensors(folder, entries, stored)


def export_merged(
    output: AnyPath,
    describe: Callable[[Path], None],
    weights: AdapterWeights,
    adapter: Callable[[str], torch.Tensor],
    export_dtype: str | None,
    trained_in_fp32: bool,
) -> None:
    """Writes the base with the adapter added in. `adapter` reads that one's tensors by key."""
    entries, dtype = choose_dtypes(
        weights.base.entries,
        export_dtype,
        weights.merged_keys() if trained_in_fp32 else None,
        lambda entry: holds_exactly(entry, weights.merged(entry, adapter)),
    )
    export_model(output, describe, entries, (weights.merged(entry, adapter) for entry in entries), dtype)


@contextlib.contextmanager
def export_folder(output: AnyPath, notes: dict[str, str] | None = None) -> Iterator[Path]:
    """Yields an empty folder to write a model into. Its files move to `output` once all are there, with the `notes`."""
    staging = output / _STAGING if isinstance(output, Path) else scratch_for(output, "export")
    is_kept = False
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(0o700 if isinstance(output, RemotePath) else 0o777, parents=True)
        yield staging
        try:
            _publish(staging, output, notes or {})
        except StoreError as error:
            is_kept = True  # It may be all that is left of the run.
            raise UserError(f"{error}\nThe export is complete in {staging}. Copy it from there.") from None
    except (OSError, SafetensorError) as error:
        place = "there" if isinstance(output, Path) else "in TMPDIR"
        raise UserError(f"the export to {output} failed ({error}). Free space {place} and run again.") from None
    finally:
        if not is_kept:
            shutil.rmtree(staging, ignore_errors=True)


def what_it_holds(output: AnyPath) -> str:
    """Returns what a message adds to the name of an export that is not stored as its source is."""
    try:
        marker = json.loads((output / _MARKER).read_bytes())
        return f": {marker['holds']}. The source was in {marker['dequantized_from']}"
    except (OSError, ValueError, KeyError, Missing):
        return ""


def _finite(entry: Entry, value: torch.Tensor, output: AnyPath) -> torch.Tensor:
    """Returns `value` in the entry's dtype, which may be too narrow for it."""
    stored = value.to(DTYPES[entry.dtype])
    if is_finite(stored) or (entry.is_buffer and torch.equal(stored.isfinite(), value.isfinite())):
        return stored
    if is_finite(value):
        raise UserError(
            f"nothing was exported to {output}: {entry.key} reaches {float(value.abs().max()):g}, which overflows "
            f"{str(stored.dtype).removeprefix('torch.')}. Pass --export-dtype float32."
        )
    raise UserError(
        f"nothing was exported to {output}: {entry.key} is not finite. Export an earlier checkpoint with "
        "`megamm export --ckpt-step`, or train again with a lower --lr."
    )


def _set_dtype(folder: Path, dtype: str) -> None:
    def set_in(section: dict[str, Any]) -> None:
        for name, value in section.items():
            if isinstance(value, dict) and name.endswith("_config"):
                set_in(value)
            elif isinstance(value, str) and name in _DTYPE_KEYS:
                section[name] = dtype

    files = {"config.json": (folder / "config.json").read_bytes()}
    with editing(files, "config.json") as config:
        set_in(config)
        if not any(config.get(name) for name in _DTYPE_KEYS):  # A loader would take that of the first tensor.
            config["dtype"] = dtype
    write_files(files, folder)


def _publish(staging: Path, output: AnyPath, notes: dict[str, str]) -> None:
    """Moves the files into place. The config goes first and returns last, so no kill leaves a loadable mix of two."""
    files = sorted((path for path in staging.rglob("*") if path.is_file()), key=lambda p: p.name in _CONFIGS)
    for path in files:
        flush_to_disk(path)
    names = [str(path.relative_to(staging)) for path in files]
    earlier = _earlier_files(output)
    marker = {"format_version": 1, "megamm_version": __version__, **notes, "files": sorted({*names, *earlier})}
    write_atomically(output / _MARKER, json.dumps(marker, indent=2))
    if isinstance(output, RemotePath):
        for some in (_CONFIGS, earlier):
            concurrently(RemotePath.unlink, [output / name for name in some])
        for some in ([name for name in names if name not in _CONFIGS], [name for name in names if name in _CONFIGS]):
            concurrently(lambda name: (output / name).upload(staging / name), some)
        return
    for name in (*_CONFIGS, *earlier):
        (output / name).unlink(missing_ok=True)
    for path, name in zip(files, names, strict=True):
        (output / name).parent.mkdir(exist_ok=True)
        path.replace(output / name)


def _earlier_files(output: AnyPath) -> list[str]:
    """Returns what earlier exports wrote here. An old shard or processor file would shadow a new one."""
    try:
        listed = set(json.loads((output / _MARKER).read_bytes())["files"])
    except (OSError, ValueError, KeyError, Missing):
        return []
    present = ("/".join(path.parts[len(output.parts) :]) for path in (*output.glob("*"), *output.glob("*/*")))
    return [name for name in present if name in listed]
