"""Writes the pages of docs/reference/ from the code: `make reference`."""

import argparse
import importlib
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from megamm.commands.main import _COMMANDS
from megamm.compat import megatron_import  # noqa: F401
from megamm.config import Config
from megamm.config.rules import Condition
from megamm.config.section import Changes, Flag, Section
from megamm.families import DECODER_PLANS, FAMILIES, Family
from megamm.flags import easydistill
from megamm.flags.names import _ALSO_KNOWN_AS, refused_flags
from megamm.flags.taken import ANYWAY, MODEL_FLAGS, TAKEN
from megamm.objectives.tasks import SHARED_FLAGS, tasks

from megatron.training.arguments import add_megatron_arguments

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "docs/reference"
MARK = "*This page is generated from the code by `make reference`. Do not edit it.*"

_COMMAND_FLAGS = {
    "inspect": "InspectFlags",
    "check": "CheckFlags",
    "plan": "PlanFlags",
    "export": "ExportFlags",
    "import": "ImportFlags",
    "assemble": "AssembleFlags",
    "label": "LabelFlags",
    "predict": "PredictFlags",
    "evaluate-draft": "EvaluationFlags",
}
_TAKE_TRAINING_FLAGS = ("inspect", "check", "plan")
_EXCLUDES = "cannot be combined with "
_SIZES = {"TP": "tensor-model", "PP": "pipeline-model", "CP": "context", "EP": "expert-model"}


def pages() -> dict[str, str]:
    """Returns the text of each page, by its file's name."""
    blocks = {
        "flags.md": ("The flags of training", _training()),
        "commands.md": ("The flags of the commands", _commands()),
        "other-flags.md": ("Other programs' flags", _other_flags()),
        "models.md": ("The model families", _models()),
        "launchers.md": ("The launchers", _launchers()),
    }
    return {name: "\n\n".join([f"# {title}", MARK, *rest]) + "\n" for name, (title, rest) in blocks.items()}


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def _table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |" for line in lines)


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return list(map(str, get_args(kind)))
    return [choice for inner in get_args(kind) for choice in _choices(inner)]


def _spelling(flag: Flag) -> str:
    if flag.type == bool | None:
        return _code([flag.name, f"--no-{flag.name[2:]}"])
    if flag.type is bool:
        return f"`{flag.name}`"
    choices = flag.choices or _choices(flag.type)
    if flag.name == "--task" and not choices:
        choices = [name for name, task in tasks().items() if not task.has_own_script]
    value = flag.metavar or "|".join(choices) or "VALUE"
    takes_several = any(get_origin(kind) is tuple for kind in (flag.type, *get_args(flag.type)))
    return f"`{flag.name} {value}{' ...' if takes_several else ''}`"


def _meaning(flag: Flag, changes: Changes) -> str:
    sentences = [changes.help.get(flag.name, flag.help)]
    if flag.required:
        sentences.append("Required.")
    elif "default" not in sentences[0].lower() and flag.type is not bool and flag.default not in (None, ()):
        sentences.append(f"Default: {flag.default}.")
    conditions = [rule.refusal.partition(". ")[0] for rule in flag.rules if isinstance(rule, Condition)]
    # Conditions that begin otherwise hold only for some of a flag's values.
    sentences += [f"It {text}." for text in conditions if text.startswith(("needs ", "contradicts "))]
    if excluded := [text.removeprefix(_EXCLUDES) for text in conditions if text.startswith(_EXCLUDES)]:
        sentences.append(f"It {_EXCLUDES}{' or '.join(excluded)}.")
    return " ".join(sentences)


def _flag_table(flags: Iterable[Flag], changes: Changes) -> str:
    return _table(["Flag", "Meaning"], ([_spelling(flag), _meaning(flag, changes)] for flag in flags))


def _refusals(changes: Changes, flags: Sequence[Flag]) -> str:
    return _code(flag.name for flag in flags if changes.refusal(flag.name))


def _training_config() -> Config:
    kinds = dict.fromkeys([*(task.flags for task in tasks().values()), *SHARED_FLAGS])
    return Config(added=tuple(kind() for kind in kinds if kind is not Section))


def _training() -> Iterator[str]:
    yield _paragraph(
        "These are the flags of `pretrain_vlm`, and with [the draft's](#the-draft) those of `pretrain_draft`. "
        "`--config FILE` reads them [from YAML](../fine-tuning.md#flags-and-yaml). `--help` prints the main ones, and "
        "`--help-all` all of them."
    )
    config, topics = _training_config(), dict[str, list[Flag]]()
    for section in config.sections():
        topics.setdefault(str(section.TOPIC), []).extend(section.FLAGS.values())
    for topic, flags in topics.items():
        yield f"## {topic[0].upper()}{topic[1:]}"
        yield _flag_table(flags, Changes())

    every_flag = [flag for flag, _ in config.settings()]
    yield "## What each task refuses"
    for name, task in tasks().items():
        if refused := _refusals(task.flags.CHANGES, every_flag):
            yield _paragraph(f"The task `{name}` refuses {refused}.")
    yield "## What a model's own `forward` refuses"
    refused = _code(flag.name for flag in every_flag if flag.reach.refusal)
    yield _paragraph(
        f"A model that trains through [its own `forward`](../models.md#its-own-forward) refuses {refused}."
    )


def _commands() -> Iterator[str]:
    yield "`megamm COMMAND --help` prints the same."
    for name, command in _COMMANDS.items():
        module = importlib.import_module(f"megamm.commands.{command.parser.partition(':')[0]}")
        own = getattr(module, _COMMAND_FLAGS[name])()
        more = " It also takes [the flags of training](flags.md)." if name in _TAKE_TRAINING_FLAGS else ""
        yield f"## megamm {name}"
        yield _paragraph(f"Use it to {command.job}.{more}")
        *inner, outer = own.sections()
        yield _flag_table((flag for section in (outer, *inner) for flag in section.FLAGS.values()), own.CHANGES)


def _other_flags() -> Iterator[str]:
    yield "[Coming from another trainer](../migrating.md) says how to bring a script or a config over."
    yield "## Megatron's flags that are checked and taken"
    yield _paragraph(f"These ask for what megamm does anyway: {_code(ANYWAY)}.")
    yield _paragraph(f"These describe the model, and must agree with it: {_code(MODEL_FLAGS)}.")

    yield "## Megatron's flags that are refused"
    by_remedy: dict[str, list[str]] = {}
    for flag, remedy in refused_flags(add_megatron_arguments(argparse.ArgumentParser()), _training_config()).items():
        if flag not in TAKEN:
            by_remedy.setdefault(remedy, []).append(flag)
    yield _table(["What to do", "Flags"], ([remedy, _code(sorted(by_remedy[remedy]))] for remedy in sorted(by_remedy)))

    yield "## Hugging Face Trainer's names, and everyday ones"
    yield "These are no flags here, and the error suggests the one on the right."
    yield _table(["Name", "Flag"], ([_code(names.split()), f"`{flag}`"] for flag, names in _ALSO_KNOWN_AS.items()))

    yield "## EasyDistill's keys"
    rows = [
        [
            f"`{key}`",
            *(f"`--{keys[key]}`" if key in keys else "" for keys in (easydistill._LABELLING, easydistill._TRAINING)),
        ]
        for key in sorted({*easydistill._LABELLING, *easydistill._TRAINING})
    ]
    yield _table(["Key", "In `megamm label`", "In training"], rows)
    yield _table(
        ["Key", "Its values"], ([f"`{key}`", _code(map(str, values))] for key, values in easydistill._CHOICES.items())
    )
    rest = easydistill._KNOWN - {*easydistill._LABELLING, *easydistill._TRAINING, *easydistill._CHOICES}
    rest -= set(easydistill._WITHOUT_EFFECT)
    yield _paragraph(
        f"These are read too: {_code(sorted(rest))}. These have no effect, and get a notice: "
        f"{_code(easydistill._WITHOUT_EFFECT)}. Any other key is an error."
    )


def _box(family: Family) -> str:
    if "image" not in family.modalities:
        return ""
    written = family.boxes.name.format("kite") + " " + family.boxes.write([(1, 2), (3, 4)])
    return f"`{written}`{', in pixels' if family.boxes.in_pixels else ''}"


def _models() -> Iterator[str]:
    yield _paragraph(
        "megamm has a family for each of these values of a config's `model_type`. Each trains under data, tensor, "
        "pipeline and context parallelism, and with experts under expert parallelism too. [Models](../models.md) says "
        "how all others train. The last column shows how [a declared box](../media.md#boxes-and-points) is written. "
        "Its numbers run from 0 to 1000, unless they are pixels of the resized image."
    )
    rows = [
        [f"`{name}`", ", ".join(family.modalities), "yes" if family.limit_pixels else "no", _box(family)]
        for name, family in sorted(FAMILIES.items())
        if family.modalities
    ]
    yield _table(["Model type", "Media", "`--max-pixels`", "A name and its box"], rows)
    yield _paragraph(
        f"These decoders have a plan of their own, and any other is inferred: {_code(sorted(DECODER_PLANS))}."
    )


def _launchers() -> Iterator[str]:
    yield _paragraph(
        "Each is a script in `examples/`, with its flags in the YAML file of the same name. "
        "[Running on a cluster](../clusters.md) says how to start one. The ranks that a layout leaves over are data "
        "parallel."
    )
    rows = []
    for path in sorted(ROOT.glob("examples/*/*.yaml")):
        if hardware := re.match(r"# For (\d+) node\(s\) of (\d+) GPU\(s\) with (\d+) GB", path.read_text()):
            nodes, gpus, memory = map(int, hardware.groups())
            flags = {key: value for part in yaml.safe_load(path.read_text()).values() for key, value in part.items()}
            layout = [f"{short} {size}" for short, key in _SIZES.items() if (size := flags.get(f"{key}-parallel-size"))]
            if flags.get("use-torch-fsdp2"):
                layout.append("FSDP")
            script = path.with_suffix(".sh").relative_to(ROOT / "examples")
            rows.append([f"`{script}`", nodes * gpus, memory, flags["hf-model"], ", ".join(layout)])
    yield _table(["Launcher", "GPUs", "GB each", "Model", "Layout"], rows)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, text in pages().items():
        (FOLDER / name).write_text(text)
