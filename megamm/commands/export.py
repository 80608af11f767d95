"""Turns a Megatron checkpoint into a folder that plain `from_pretrained` loads, one tensor at a time."""

import argparse
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from megamm.checkpoint.adapter_weights import AdapterWeights
from megamm.checkpoint.base_model import base_of, check_base, open_store
from megamm.checkpoint.draft_format import DRAFT_FORMATS, export_draft
from megamm.checkpoint.hf_export import EXPORT_DTYPES, check_destination, export_model
from megamm.checkpoint.megatron_checkpoint import Checkpoint, find_checkpoint
from megamm.checkpoint.peft_format import read_adapter
from megamm.checkpoint.source import copy_description, open_source
from megamm.checkpoint.store import Entry
from megamm.checkpoint.weights import Weights
from megamm.errors import UserError


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="megamm export", description=__doc__)
    parser.add_argument("--load", type=Path, required=True, help="A --save folder, or one checkpoint in it.")
    parser.add_argument("--output", type=Path, required=True, help="The folder to write.")
    parser.add_argument("--ckpt-step", type=int, metavar="N", help="Default: the latest.")
    parser.add_argument("--export-dtype", choices=EXPORT_DTYPES, help="Default: that of the source.")
    parser.add_argument("--merge-lora", action="store_true", help="Write a plain model in place of the adapter.")
    parser.add_argument("--hf-model", metavar="NAME_OR_DIR", help="For --merge-lora: the base, if it has moved.")
    parser.add_argument("--draft-format", choices=DRAFT_FORMATS, help="For a draft: its layout. Default: z-lab.")
    args = parser.parse_args(argv)

    checkpoint = find_checkpoint(args.load, args.ckpt_step)
    if checkpoint is None:
        raise UserError(f"--load {args.load} holds no Megatron checkpoint. Give the --save folder of a run.")
    if args.merge_lora and (checkpoint.is_draft or not checkpoint.is_adapter):
        raise UserError(f"--merge-lora: {checkpoint.folder} is not from a run with LoRA. Remove the flag.")
    if args.draft_format and not checkpoint.is_draft:
        raise UserError(f"--draft-format: {checkpoint.folder} does not hold a draft. Remove the flag.")
    if args.hf_model and not args.merge_lora:
        raise UserError("--hf-model needs --merge-lora.")
    check_destination("--output", args.output, [args.load], checkpoint.origin)
    checkpoint.verify()
    if args.merge_lora:
        entries, values = _merged(checkpoint, args.hf_model)
    else:
        entries, values = checkpoint.entries, (checkpoint.read(entry.key) for entry in checkpoint.entries)
    describe = functools.partial(copy_description, checkpoint.description)
    if checkpoint.is_draft:
        export_draft(args.output, describe, entries, values, args.export_dtype, args.draft_format)
    else:
        export_model(args.output, describe, entries, values, args.export_dtype)
    print(f"exported {checkpoint.folder} to {args.output}")


def _merged(checkpoint: Checkpoint, moved: str | None) -> tuple[list[Entry], Iterator[torch.Tensor]]:
    source, added = open_source(str(checkpoint.description)), checkpoint.manifest["model"]
    stock = dataclasses.replace(source.architecture, mtp_depths=added["mtp_num_layers"], labels=tuple(added["labels"]))
    store, fingerprint = open_store(base_of(checkpoint, moved))
    check_base(checkpoint, store, fingerprint)
    if isinstance(store, Checkpoint):
        store.verify()
    lora, _ = read_adapter(checkpoint.description, checkpoint.entries, stock)
    base = Weights(store, stock, checkpoint.manifest["base"]["seed"])
    weights = AdapterWeights(base, dataclasses.replace(stock, lora=lora), None, seed=0)
    return base.entries, weights.merged(functools.lru_cache(4)(checkpoint.read))
