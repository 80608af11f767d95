"""Turns a Megatron checkpoint into a folder that plain `from_pretrained` loads, one tensor at a time."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path

from megamm.checkpoint.hf_export import EXPORT_DTYPES, check_destination, export_model
from megamm.checkpoint.megatron_checkpoint import find_checkpoint
from megamm.checkpoint.source import copy_description
from megamm.errors import UserError


def run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="megamm export", description=__doc__)
    parser.add_argument("--load", type=Path, required=True, help="A --save folder, or one checkpoint in it.")
    parser.add_argument("--output", type=Path, required=True, help="The folder to write.")
    parser.add_argument("--ckpt-step", type=int, metavar="N", help="Default: the latest.")
    parser.add_argument("--export-dtype", choices=EXPORT_DTYPES, help="Default: that of the source.")
    args = parser.parse_args(argv)

    checkpoint = find_checkpoint(args.load, args.ckpt_step)
    if checkpoint is None:
        raise UserError(f"--load {args.load} holds no Megatron checkpoint. Give the --save folder of a run.")
    check_destination("--output", args.output, [args.load], checkpoint.origin)
    checkpoint.verify()
    values = (checkpoint.read(entry.key) for entry in checkpoint.entries)
    describe = functools.partial(copy_description, checkpoint.description)
    export_model(args.output, describe, checkpoint.entries, values, args.export_dtype)
    print(f"exported {checkpoint.folder} to {args.output}")
