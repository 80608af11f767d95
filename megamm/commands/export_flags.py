"""The flags of `megamm export`."""

import argparse
from collections.abc import Sequence

from megamm.config.checkpoints import ExportDtype, Step, step_or_best
from megamm.config.section import Section, flag
from megamm.flags.parsing import parse_command
from megamm.objectives.drafts.flags import DRAFT_FORMATS
from megamm.storage import AnyPath, as_path

_DESCRIPTION = "Turns a Megatron checkpoint into a folder that plain `from_pretrained` loads, one tensor at a time."


# fmt: off
class ExportFlags(Section):
    load: AnyPath = flag("--load DIR", "A --save folder, or one checkpoint in it.", required=True, parse=as_path)
    output: AnyPath = flag("--output DIR", "The folder to write.", required=True, parse=as_path)
    step: Step | None = flag("--ckpt-step N|best", "Default: the latest.", parse=step_or_best)
    dtype: ExportDtype | None = flag("--export-dtype", "Default: fp32 for what trained in fp32, and else the source's.")
    merge_lora: bool = flag("--merge-lora", "Write a plain model in place of the adapter.")
    model: str | None = flag("--hf-model NAME_OR_DIR",
        "For --merge-lora or a checkpoint of 0.1.0: the source, if it moved.")
    revision: str | None = flag("--hf-revision REV", "Its branch, tag or commit. Default: the checkpoint's.")
    draft_format: str | None = flag("--draft-format", "For a draft: its layout. Default: z-lab.", choices=DRAFT_FORMATS)
# fmt: on


def parse_flags(argv: Sequence[str]) -> ExportFlags:
    return parse_command(ExportFlags(), argparse.ArgumentParser("megamm export", description=_DESCRIPTION), argv)
