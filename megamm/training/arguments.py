"""The command line: megamm's flags added to Megatron's parser."""

import argparse
import difflib
import functools
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

from megamm.checkpoint.hf_export import EXPORT_DTYPES
from megamm.errors import UserError
from megamm.families.family import COMPONENTS
from megamm.losses.divergence import DIVERGENCES
from megamm.losses.normalization import NORMALIZATIONS
from megamm.training.config_file import flags_in, with_config_file
from megamm.training.flag_parsing import AddFlags, first_group, json_object, refuse
from megamm.training.megatron_flags import DEFAULTS, HONOURED, INSTEAD
from megamm.training.speed_flags import add_speed_flags
from megamm.training.tower_flags import add_tower_flags

from megatron.training.arguments import parse_args


def parse_flags(argv: Sequence[str], extra_args_provider: AddFlags | None = None) -> argparse.Namespace:
    """On the result, `argv` is the command line with `--config` written out, and `given` holds its flags."""
    words = list(argv)

    def extend(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        refused = _hide_unhonoured(parser)
        add_tower_flags(parser)
        add_speed_flags(parser)
        _add_distillation_flags(parser)
        _add_lora_flags(parser)
        _add_megamm_flags(parser)
        parser.description = "Trains a stock Hugging Face multimodal model with Megatron."
        parser.set_defaults(drafting=False)
        if extra_args_provider is not None:
            extra_args_provider(parser)
        parser.set_defaults(**DEFAULTS)
        parser.usage = "%(prog)s --hf-model M --train-data-path F --seq-length N --train-iters N --lr X [flags]"
        vars(parser)["error"] = refuse
        check = functools.partial(_check_name, set(parser._option_string_actions) - refused, refused)
        sys.argv[1:] = words[:] = with_config_file(words, parser._option_string_actions, check)
        for flag in flags_in(words):
            check(flag)
        return parser

    with mock.patch.object(sys, "argv", sys.argv[:1]):
        args = parse_args(extend)
    args.argv, args.given = words, frozenset(flags_in(words))
    return args


def _add_lora_flags(parser: argparse.ArgumentParser) -> None:
    add = first_group(parser, "LoRA")
    add("--lora-rank", type=int, metavar="R", help="Train adapters of this rank, and freeze the model.")
    add("--lora-alpha", type=_whole_or_not, metavar="X", help="Adapters are scaled by X / R. Default: 2 R.")
    add("--lora-dropout", type=float, metavar="P", help="On the adapters' input. Default: 0.")
    add(
        "--lora-targets",
        nargs="+",
        metavar="TARGET",
        help="Components, module names or regular expressions. Default: language.",
    )
    add("--lora-modules-to-save", nargs="+", metavar="NAME", help="Components or modules that train in full.")
    add("--lora-load", metavar="NAME_OR_DIR", help="A PEFT adapter to start from. It sets the flags above.")
    add("--merge-lora", action="store_true", help="Export a plain model in place of the adapter.")


def _add_distillation_flags(parser: argparse.ArgumentParser) -> None:
    add = first_group(parser, "distillation")
    add("--teacher-model", metavar="NAME_OR_DIR", help="A frozen teacher that runs beside the model.")
    add("--teacher-processor-kwargs", type=json_object, metavar="JSON", help="Default: the student's settings.")
    add("--teacher-logits", type=Path, metavar="PATH", help="What `megamm label` or EasyDistill stored.")
    add("--kd-ratio", type=float, default=0.5, metavar="R", help="The divergence's share of the loss. Default: 0.5.")
    add("--kd-temperature", type=float, default=1.0, metavar="T", help="Of both distributions. Default: 1.")
    add("--kd-loss", choices=DIVERGENCES, default="forward-kl", help="Default: forward-kl.")


def _add_megamm_flags(parser: argparse.ArgumentParser) -> None:
    add = first_group(parser, "megamm")
    add("--hf-model", metavar="NAME_OR_DIR", help="The model to start from: a Hub name or a folder.")
    add("--config", metavar="FILE", help="YAML of flag names and values. The command line wins.")
    add("--random-init", action="store_true", help="Take only the config and the processor from --hf-model.")
    add("--task", choices=["causal-lm", "classification"], default="causal-lm", help="What the model learns.")
    add("--num-labels", type=int, metavar="N", help="Classes, which rows number from 0 in their `label`.")
    add("--label-names", nargs="+", metavar="NAME", help="The classes in order, for rows whose `label` is a name.")
    add("--allow-missing-tensors", action="store_true", help="Initialise tensors that the weights lack.")
    add("--allow-unexpected-tensors", action="store_true", help="Carry along tensors that the model lacks.")
    add("--broadcast-weights", action="store_true", help="Only rank 0 reads the weights, and sends them on.")
    add("--keep-last-checkpoints", type=int, metavar="N", help="Delete all but the last N (and the best).")
    add("--keep-best-checkpoint", action="store_true", help="Save and keep the one of lowest validation loss.")
    add(
        "--on-changed-data",
        choices=["error", "continue", "restart"],
        default="error",
        help="When resuming with other data: stop, keep the position, or start the data over.",
    )
    add("--export-hf", type=Path, metavar="DIR", help="At the end, write the model for from_pretrained.")
    add("--export-dtype", choices=EXPORT_DTYPES, help="Default: that of the source.")
    add(
        "--media-root",
        type=Path,
        metavar="DIR",
        help="Where relative media paths start. Default: by the file.",
    )
    add("--lmdb-path", type=Path, metavar="PATH", help="The LMDB that rows' image_id points into, or a folder of them.")
    add("--fetch-urls", action="store_true", help="Download media that rows give as http(s) URLs.")
    add("--on-bad-sample", choices=["error", "skip"], default="error", help="For a row that cannot be read.")
    add(
        "--on-long-sample",
        choices=["error", "skip", "truncate"],
        default="error",
        help="For a row of more than --seq-length tokens.",
    )
    add("--skipped-file", type=Path, metavar="FILE", help="Lists skipped and truncated rows. Default: by the metrics.")
    add(
        "--max-skipped-fraction",
        type=float,
        default=0.1,
        metavar="X",
        help="End the run when more than this share of the rows read is skipped.",
    )
    add("--processor-kwargs", type=json_object, metavar="JSON", help="Processor settings; exported too.")
    add("--max-pixels", type=int, metavar="N", help="Scale images and frames down to at most N pixels.")
    add("--train-epochs", type=int, metavar="N", help="In place of --train-iters: each sample N times.")
    add("--no-shuffle", dest="shuffle", action="store_false", help="Take rows in file order.")
    add("--no-packing", dest="packing", action="store_false", help="One sample a pack.")
    add(
        "--loss-normalization",
        choices=NORMALIZATIONS,
        default="token",
        help="What counts equally in the loss.",
    )
    add(
        "--freeze",
        nargs="+",
        action="extend",
        choices=COMPONENTS,
        default=[],
        help="Parts that do not train.",
    )
    add(
        "--component-lr",
        nargs="+",
        action="extend",
        type=_component_rate,
        default=[],
        metavar="PART=RATE",
        help="The peak learning rate of a part, such as vision=2e-6.",
    )
    add(
        "--no-weight-decay",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN",
        help="Parameters without weight decay, besides norms and biases: a glob or a part of the name.",
    )
    add("--metrics-file", type=Path, metavar="FILE", help="Append one JSON line a step.")
    add("--megatron-log", type=Path, metavar="FILE", help="Where Megatron's own output goes.")


def _hide_unhonoured(parser: argparse.ArgumentParser) -> set[str]:
    refused: set[str] = set()
    for action in parser._actions:
        if action.dest != "help" and not HONOURED.keys() & set(action.option_strings):
            action.help = argparse.SUPPRESS
            refused.update(action.option_strings)
    return refused


def _check_name(accepted: set[str], refused: set[str], flag: str) -> None:
    if flag in refused:
        remedy = INSTEAD.get(flag, "Remove it; --help lists the flags that work.")
        raise UserError(f"{flag} is a Megatron flag that megamm does not honour. {remedy}")
    if flag not in accepted:
        close = difflib.get_close_matches(flag, accepted, 1)
        raise UserError(f"{flag} is not a flag. " + (f"Did you mean {close[0]}?" if close else "See --help."))


def _whole_or_not(text: str) -> float:
    """Readers of an adapter's config expect an integer."""
    return int(number) if (number := float(text)).is_integer() else number


def _component_rate(text: str) -> tuple[str, float]:
    component, _, rate = text.partition("=")
    try:
        if component in COMPONENTS and 0 <= float(rate) < math.inf:
            return component, float(rate)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not PART=RATE with one of {', '.join(COMPONENTS)}")
