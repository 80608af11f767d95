"""The flags of `megamm import`."""

import argparse
from collections.abc import Sequence

from megamm.config.section import Section, flag
from megamm.flags.parsing import parse_command
from megamm.storage import AnyPath, as_path

_DESCRIPTION = "Turns a Hugging Face model into a Megatron checkpoint that any layout loads, one tensor at a time."


class ImportFlags(Section):
    model: str = flag("--hf-model NAME_OR_DIR", "A Hub name or a folder.", required=True)
    revision: str | None = flag("--hf-revision REV", "Its branch, tag or commit on the Hub.")
    output: AnyPath = flag("--output DIR", "The folder to write, for --load.", required=True, parse=as_path)
    trust_remote_code: bool = flag("--trust-remote-code", "Run code that comes with the model.")
    allow_missing_tensors: bool = flag("--allow-missing-tensors", "Leave them for training to initialise.")
    allow_unexpected_tensors: bool = flag("--allow-unexpected-tensors", "Carry them along.")


def parse_flags(argv: Sequence[str]) -> ImportFlags:
    return parse_command(ImportFlags(), argparse.ArgumentParser("megamm import", description=_DESCRIPTION), argv)
