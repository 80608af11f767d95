"""The `megamm` command."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import NamedTuple

from megamm import __version__
from megamm.compat.output import hidden_import_warnings
from megamm.errors import UserError
from megamm.flags.early import answer_for_command
from megamm.storage import redact


class Command(NamedTuple):
    """Its modules are imported only when it runs, so that --help is instant."""

    module: str  # which has its `run`
    parser: str  # module:function, which reads its flags without importing torch
    job: str
    uses_gpu: bool = False  # Only a command that runs a model of full size does.


# fmt: off
_COMMANDS = {
    "export": Command("export", "export_flags:parse_flags",
        "turn a Megatron checkpoint into a Hugging Face folder"),
    "import": Command("import_hf", "import_flags:parse_flags",
        "turn a Hugging Face model into a Megatron checkpoint for any layout"),
    "assemble": Command("assemble.command", "assemble.flags:parse_flags",
        "join a vision or audio tower and a language model with a fresh projector"),
    "check": Command("check.command", "check.flags:parse_check_flags",
        "run a layout on CPU processes and compare it with plain Hugging Face"),
    "plan": Command("plan.command", "plan.flags:parse",
        "list the layouts that fit a cluster, with their memory and the flags to paste"),
    "inspect": Command("inspect.command", "inspect.flags:parse_flags",
        "write an HTML page of what the model will see and be trained on"),
    "predict": Command("predict.command", "predict.flags:parse_flags",
        "write and score the replies of a model, an adapter or a checkpoint", uses_gpu=True),
    "label": Command("label.command", "label.flags:parse_flags",
        "write a teacher's top-k log-probabilities, or its replies", uses_gpu=True),
    "evaluate-draft": Command("evaluate_draft.command", "evaluate_draft.flags:parse_flags",
        "decode with a draft, and measure what it gains", uses_gpu=True),
}
# fmt: on


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="megamm",
        description="Tools around pretrain_vlm.py and pretrain_draft.py. None needs a GPU or torchrun.",
        epilog="commands:\n" + "\n".join(f"  {name:<15} {command.job}" for name, command in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"megamm {__version__}")
    parser.add_argument("command", choices=_COMMANDS)
    argv = list(sys.argv[1:] if argv is None else argv)
    command = _COMMANDS[parser.parse_args(argv[:1]).command]
    if not command.uses_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # before Megatron's import asks, as torch keeps the answer
    try:
        answer_for_command(pkgutil.resolve_name(f"megamm.commands.{command.parser}"), argv[1:])
        importlib.import_module("megamm.compat.megatron_import")
        with hidden_import_warnings():
            module = importlib.import_module(f"megamm.commands.{command.module}")
        module.run(argv[1:])
    except UserError as error:
        sys.exit(f"error: {redact(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
