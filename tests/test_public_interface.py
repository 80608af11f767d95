"""Holds the flags, the metrics' fields and the Python names to the list in public_interface.txt."""

import argparse
import dataclasses
import functools
import importlib
import inspect
import json
from pathlib import Path
from unittest import mock

import pytest

import pretrain_draft
from megamm.commands.main import _COMMANDS
from megamm.flags.parser import parse_flags
from tests.support.conversations import write_conversations, write_rows
from tests.support.launch import train
from tests.support.preferences import write_pairs

LIST = Path(__file__).with_name("public_interface.txt")
MODULES = ("megamm", "megamm.families", "megamm.objectives", "pretrain_draft", "pretrain_vlm")


@functools.cache
def listed():
    sections = {}
    for line in LIST.read_text().splitlines():
        if line.startswith("["):
            section = sections[line.strip("[]")] = set()
        elif line and not line.startswith("#"):
            section.add(line)
    return sections


def assert_listed(section, actual):
    frozen = listed().get(section, set())
    report = [f"[{section}] in {LIST.name}"]
    report += [f"gone or changed, which breaks users:  {line}" for line in sorted(frozen - actual)]
    report += [f"not listed:  {line}" for line in sorted(actual - frozen)]
    if actual != frozen:
        pytest.fail("\n".join(report), pytrace=False)


class Built(Exception):
    """Carries a parser out of the code that was about to use it."""


def parser_of(run, words):
    def stop(parser, *args, **kwargs):
        raise Built(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_args", stop), pytest.raises(Built) as built:
        run(words)
    return built.value.args[0]


@functools.cache
def flags_of(name):
    """A line for each flag that the help shows."""
    if name.startswith("megamm "):
        run = importlib.import_module(f"megamm.commands.{_COMMANDS[name.removeprefix('megamm ')].module}").run
    else:
        run = functools.partial(parse_flags, task="draft" if "draft" in name else None)
    if "--help-all" in (parser := parser_of(run, []))._option_string_actions:
        parser = parser_of(run, ["--help-all"])
    shown = [x for group in parser._action_groups for x in group._group_actions if x.help != argparse.SUPPRESS]
    return {describe(flag, action) for flag, action in parser._option_string_actions.items() if action in shown}


def describe(flag, action):
    words = [flag, {0: "", None: "VALUE", "?": "[VALUE]"}.get(action.nargs, "VALUE...")]
    words += ["of " + "|".join(map(str, action.choices))] if action.choices else []
    words += ["required"] * action.required
    if action.nargs != 0 and action.default not in (None, [], argparse.SUPPRESS):
        words.append(f"= {action.default}")
    return " ".join(filter(None, words))


@pytest.mark.parametrize("name", ["pretrain_vlm.py", "pretrain_draft.py", *(f"megamm {name}" for name in _COMMANDS)])
def test_flags(name):
    flags, training = flags_of(name), flags_of("pretrain_vlm.py")
    if name != "pretrain_vlm.py" and "--help-all" in flags:
        flags = {"as pretrain_vlm.py", *(flags - training), *(f"not {line}" for line in training - flags)}
    assert_listed(name, flags)


def test_no_command_is_gone():
    assert {name for name in listed() if name.startswith("megamm ")} == {f"megamm {name}" for name in _COMMANDS}


def test_python_names():
    lines = set()
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, line = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(value):
                line += bare_signature(value)
            lines.add(line)
            if dataclasses.is_dataclass(value):  # Fields that the docs do not list are internal.
                lines |= {f"{line}.{field.name}" for field in dataclasses.fields(value)} & listed()["python"]
    assert_listed("python", lines)


def bare_signature(function):
    def bare(parameter):
        default = parameter.empty if parameter.default is parameter.empty else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = map(bare, inspect.signature(function).parameters.values())
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def test_metrics_fields(tmp_path, tiny):
    a, b = (write_conversations(tmp_path / name, (1, 0)) for name in ("a.jsonl", "b.jsonl"))
    rows = [json.loads(line) for line in a.read_text().splitlines()]
    classes = write_rows(tmp_path / "classes.jsonl", [{"messages": row["messages"][:1], "label": 1} for row in rows])
    base, model = "--seq-length 140 --num-workers 0 --lr 1e-3 --train-iters 1 --hf-model", tiny("qwen3_5_moe")
    data = ("--train-data-path", a, b, "--valid-data-path", a, b, "--test-data-path", a, "--on-bad-sample skip")
    data += ("--grad-norm-skip-threshold inf --log-params-norm",)
    teacher = ("--teacher-model", model, "--kd-on-policy 1 --kd-max-new-tokens 3")
    draft = ("--draft-layers 1 --draft-block-size 2 --train-data-path", a)
    pairs = ("--task preference --preference-loss mpo --train-data-path", write_pairs(tmp_path / "pairs.jsonl", (0,)))
    runs = [
        train(tmp_path, base, tiny("llava"), *pairs, "--pipeline-model-parallel-size 2", ranks=2),
        train(tmp_path, base, model, *data, "--moe-z-loss-coeff 0.1 --mtp-num-layers 1", *teacher),
        train(tmp_path, base, tiny("llava"), "--task classification --num-labels 2 --train-data-path", classes),
        train(tmp_path, base, tiny("llava"), *draft, main=pretrain_draft.main),
    ]
    assert_listed("metrics", {field for run in runs for line in run.succeeded().lines for field in line})
