"""Turns a Hugging Face model into a Megatron checkpoint that any layout loads, one tensor at a time."""

import dataclasses
import functools
from collections.abc import Sequence

import torch
import torch.distributed as dist

from megamm.atomic_files import check_writable
from megamm.checkpoint.bucket_series import series_at
from megamm.checkpoint.megatron_checkpoint import prepare_checkpoint
from megamm.checkpoint.weights.base_model import describe_hub_source
from megamm.checkpoint.weights.whole import Weights
from megamm.commands.import_flags import parse_flags
from megamm.errors import UserError
from megamm.hf.hub import fetch_weights
from megamm.hf.model_files import read_all_files, write_files
from megamm.hf.quantized.config import dequantized_from
from megamm.hf.quantized.folder import open_folder
from megamm.hf.source import open_source
from megamm.hf.store import DTYPES
from megamm.parallel.agreement import host_group
from megamm.parallel.pieces import piece_of
from megamm.storage import redact


def run(argv: Sequence[str]) -> None:
    flags = parse_flags(argv)
    source, series = open_source(flags.model, flags.trust_remote_code, flags.revision), series_at(flags.output)
    if any(series.iterations()) or (flags.output / "config.json").exists():
        raise UserError(f"--output {flags.output} holds a model or a run's checkpoints. Choose another folder.")
    store = open_folder(fetch_weights(source.address))
    weights = Weights(store, source.architecture, seed=0)
    weights.check(flags.allow_missing_tensors, flags.allow_unexpected_tensors)
    check_writable("--output", flags.output)

    # Megatron's writer wants a process group, even of one.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    shapes = {e.key: piece_of(torch.empty(e.shape, dtype=DTYPES[e.dtype], device="meta")) for e in store.entries}
    describe = functools.partial(write_files, read_all_files(source.folder))
    hub = describe_hub_source(source.address, flags.revision)
    origin = {"fingerprint": store.fingerprint(), "is_hf_model": True, "hub": hub}
    fields = {"flags": list(map(redact, argv)), "origin": origin, "tied": {}}
    dtypes = {entry.key: DTYPES[entry.dtype] for entry in store.entries}
    buffers = {entry.key for entry in weights.entries if entry.is_buffer}
    entries = [dataclasses.replace(entry, is_buffer=entry.key in buffers) for entry in store.entries]

    def read(key: str) -> torch.Tensor:
        return store.read(key).to(dtypes[key])

    prepare_checkpoint(series, 0, shapes, describe, entries, fields, host_group(), read)()
    dist.destroy_process_group()
    print(f"imported {flags.model} to {flags.output}{dequantized_from(source.folder)}")
