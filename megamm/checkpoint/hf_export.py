"""Writes a folder that plain `from_pretrained` loads, laid out like the source."""

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError

from megamm import __version__
from megamm.checkpoint.durable import check_writable, flush_to_disk, write_atomically
from megamm.checkpoint.manifest import is_checkpoint
from megamm.checkpoint.safetensors_folder import ADAPTER_CONFIG, ADAPTER_FILE, fingerprint_of, write_safetensors
from megamm.checkpoint.store import DTYPE_NAMES, DTYPES, Entry
from megamm.errors import UserError

EXPORT_DTYPES = ("float32", "bfloat16", "float16")
_MARKER = "megamm_export.json"
_CONFIGS = ("config.json", ADAPTER_CONFIG)
_STAGING = ".partial-export"


def check_destination(flag: str, output: Path, sources: Sequence[Path], origin: str | None = None) -> None:
    """Run before training, so that a run is not lost to a bad path at its end.

    `origin` is the fingerprint of the weights that a checkpoint's run began with.
    """
    if any(output.resolve() == source.resolve() for source in sources):
        raise UserError(f"{flag} {output} is the folder that the model is read from. Choose another.")
    if origin is not None and fingerprint_of(output) == origin and (output / _MARKER).exists():
        raise UserError(f"{flag} {output} holds the model that this run began with. Choose another folder.")
    if any(is_checkpoint(folder) for folder in (output, *output.resolve().parents)):
        raise UserError(f"{flag} {output} is inside a checkpoint. Choose another folder.")
    foreign = any((output / name).exists() for name in _CONFIGS) or any(output.glob("model*.safetensors"))
    if foreign and not (output / _MARKER).exists():
        raise UserError(f"{flag} {output} holds a model that megamm did not export. Choose another folder.")
    check_writable(flag, output)


def export_model(
    output: Path,
    describe: Callable[[Path], None],
    entries: Sequence[Entry],
    values: Iterator[torch.Tensor],
    dtype: str | None = None,
) -> None:
    """`describe(folder)` writes the config and the processor. `values` come in the order of `entries`."""
    with export_folder(output) as folder:
        describe(folder)
        if dtype is not None:
            name = DTYPE_NAMES[getattr(torch, dtype)]
            entries = [dataclasses.replace(e, dtype=name) if DTYPES[e.dtype].is_floating_point else e for e in entries]
            _set_dtype(folder / "config.json", dtype)
        # transformers would take a folder with both for a model that has an adapter on top.
        (folder / ("config.json" if entries[0].file == ADAPTER_FILE else ADAPTER_CONFIG)).unlink(missing_ok=True)
        write_safetensors(folder, entries, values)


@contextlib.contextmanager
def export_folder(output: Path) -> Iterator[Path]:
    """An empty folder to write a model into. Its files move to `output` once all are there."""
    staging = output / _STAGING
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        yield staging
        _publish(staging, output)
    except (OSError, SafetensorError) as error:
        raise UserError(f"the export to {output} failed ({error}). Free space there and run again.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _set_dtype(path: Path, dtype: str) -> None:
    config = json.loads(path.read_bytes())
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        part.update(dict.fromkeys({"dtype", "torch_dtype"} & part.keys(), dtype))
    path.write_text(json.dumps(config, indent=2))


def _publish(staging: Path, output: Path) -> None:
    """The config goes first and comes back last, so a kill never leaves a loadable mix of two exports."""
    files = sorted((path for path in staging.rglob("*") if path.is_file()), key=lambda p: p.name in _CONFIGS)
    for path in files:
        flush_to_disk(path)
    names = [str(path.relative_to(staging)) for path in files]
    earlier = _earlier_files(output)
    marker = {"format_version": 1, "megamm_version": __version__, "files": sorted({*names, *earlier})}
    write_atomically(output / _MARKER, json.dumps(marker, indent=2))
    for name in (*_CONFIGS, *earlier):
        (output / name).unlink(missing_ok=True)
    for path, name in zip(files, names, strict=True):
        (output / name).parent.mkdir(exist_ok=True)
        path.replace(output / name)


def _earlier_files(output: Path) -> list[str]:
    """What earlier exports wrote here. An old shard or processor file would shadow a new one."""
    try:
        listed = set(json.loads((output / _MARKER).read_bytes())["files"])
    except (OSError, ValueError, KeyError):
        return []
    return [
        name for path in (*output.glob("*"), *output.glob("*/*")) if (name := str(path.relative_to(output))) in listed
    ]
