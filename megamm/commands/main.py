"""The `megamm` command."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

from megamm import __version__
from megamm.compat.output import hidden_import_warnings
from megamm.errors import UserError
from megamm.flags.early import answer_for_command
from megamm.storage import redact

# Name: (module, job). A module is imported only when its command runs, so that --help is instant.
_COMMANDS = {
    "export": ("export", "turn a Megatron checkpoint into a Hugging Face folder"),
    "import": ("import_hf", "turn a Hugging Face model into a Megatron checkpoint for any layout"),
    "assemble": ("assemble.command", "join a vision or audio tower and a language model with a fresh projector"),
    "check": ("check.command", "run a layout on CPU processes and compare it with plain Hugging Face"),
    "plan": ("plan.command", "list the layouts that fit a cluster, with their memory and the flags to paste"),
    "inspect": ("inspect.command", "write an HTML page of what the model will see and be trained on"),
    "predict": ("predict.command", "write and score the replies of a model, an adapter or a checkpoint"),
    "label": ("label.command", "write a teacher's top-k log-probabilities, or its replies"),
    "evaluate-draft": ("evaluate_draft.command", "decode with a draft, and measure what it gains"),
}
# What reads each command's flags, without importing torch.
_PARSERS = {
    "export": "export_flags:parse_flags",
    "import": "import_flags:parse_flags",
    "assemble": "assemble.flags:parse_flags",
    "check": "check.flags:parse_check_flags",
    "plan": "plan.flags:parse",
    "inspect": "inspect.flags:parse_flags",
    "predict": "predict.flags:parse_flags",
    "label": "label.flags:parse_flags",
    "evaluate-draft": "evaluate_draft.flags:parse_flags",
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="megamm",
        description="Tools around pretrain_vlm.py and pretrain_draft.py. None needs a GPU or torchrun.",
        epilog="commands:\n" + "\n".join(f"  {name:<15} {job}" for name, (_, job) in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"megamm {__version__}")
    parser.add_argument("command", choices=_COMMANDS)
    argv = list(sys.argv[1:] if argv is None else argv)
    name = parser.parse_args(argv[:1]).command
    if name not in ("predict", "label", "evaluate-draft"):  # the only ones that run a model of full size
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # before Megatron's import asks, as torch keeps the answer
    try:
        answer_for_command(pkgutil.resolve_name(f"megamm.commands.{_PARSERS[name]}"), argv[1:])
        importlib.import_module("megamm.compat.megatron_import")
        with hidden_import_warnings():
            command = importlib.import_module(f"megamm.commands.{_COMMANDS[name][0]}")
        command.run(argv[1:])
    except UserError as error:
        sys.exit(f"error: {redact(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
