"""Writes a folder that plain `from_pretrained` loads, laid out like the source, one shard in memory at a time."""

import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from megamm import __version__
from megamm.checkpoint.hf_weights import INDEX_FILE, SINGLE_FILE, HFWeights, StoredTensor
from megamm.errors import UserError

_MARKER = "megamm_export.json"
_STAGING = ".partial-export"
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def check_destination(flag: str, output: Path, sources: Sequence[Path]) -> None:
    """Run before training, so that a run is not lost to a bad path at its end."""
    if any(output.resolve() == source.resolve() for source in sources):
        raise UserError(f"{flag} {output} is the folder that the model is read from. Choose another.")
    if (output / "config.json").exists() and not (output / _MARKER).exists():
        raise UserError(f"{flag} {output} holds a model that megamm did not export. Choose another folder.")
    try:
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()
    except OSError as error:
        raise UserError(f"{flag} {output} cannot be written ({error.strerror}). Choose another.") from None


def trained_names(weights: HFWeights) -> list[str]:
    """The model's tensors, in the order in which `export_model` takes them."""
    return [tensor.name for tensor in weights.tensors if tensor.name is not None]


def export_model(
    output: Path,
    description: Path,
    processor: Any,
    weights: HFWeights,
    trained: Iterator[torch.Tensor],
    dtype: torch.dtype | None = None,
) -> None:
    """`description` is the folder with the configs. Tensors that the class does not model are carried over."""
    staging = output / _STAGING
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        _write_weights(staging, weights, trained, dtype)
        _write_description(staging, description, processor, dtype)
        _publish(staging, output)
    except (OSError, SafetensorError) as error:
        raise UserError(f"the export to {output} failed ({error}). Free space there and run again.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _write_weights(
    folder: Path, weights: HFWeights, trained: Iterator[torch.Tensor], dtype: torch.dtype | None
) -> None:
    def value_of(stored: StoredTensor) -> torch.Tensor:
        if stored.name is None:
            return weights.read(stored)
        value = next(trained)
        return value.to(dtype or _DTYPES[stored.dtype]) if value.is_floating_point() else value

    size = 0
    for file, stored in itertools.groupby(weights.tensors, key=lambda tensor: tensor.file):
        shard = {tensor.key: value_of(tensor) for tensor in stored}
        size += sum(value.nbytes for value in shard.values())
        save_file(shard, folder / file, metadata={"format": "pt"})
        del shard
    files = {tensor.key: tensor.file for tensor in weights.tensors}
    if set(files.values()) != {SINGLE_FILE}:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True))


def _write_description(folder: Path, source: Path, processor: Any, dtype: torch.dtype | None) -> None:
    processor.save_pretrained(folder)
    for name in ("config.json", "generation_config.json"):
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)
    if dtype is not None:
        config = json.loads((folder / "config.json").read_bytes())
        for part in (config, *(value for value in config.values() if isinstance(value, dict))):
            for key in {"dtype", "torch_dtype"} & part.keys():
                part[key] = str(dtype).removeprefix("torch.")
        (folder / "config.json").write_text(json.dumps(config, indent=2))


def _publish(staging: Path, output: Path) -> None:
    """config.json goes first and comes back last, so a kill never leaves a loadable mix of two exports."""
    files = sorted(staging.iterdir(), key=lambda path: path.name == "config.json")
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    (output / _MARKER).write_text(json.dumps({"format_version": 1, "megamm_version": __version__}))
    for stale in (output / "config.json", output / INDEX_FILE, *output.glob("model*.safetensors")):
        stale.unlink(missing_ok=True)
    mode = (output / _MARKER).stat().st_mode  # safetensors writes files that only their owner can read
    for path in files:
        path.chmod(mode)
        path.replace(output / path.name)
