"""--help and the flags' own refusals come without torch, and are those that Megatron's parser would lead to."""

import functools
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from megamm.commands.check.flags import parse_check_flags
from megamm.commands.inspect.flags import parse_flags as parse_inspect_flags
from megamm.commands.main import _COMMANDS
from megamm.commands.plan.flags import parse as parse_plan_flags
from megamm.errors import UserError
from megamm.flags.megatron_parser import TABLE, OnlyMegatronKnows, stand_in
from megamm.flags.parser import read_flags
from megamm.flags.review import Review
from megamm.flags.taken import TAKEN
from tests.support.flags import EVERY_SECTION
from tools.megatron_flags import table

ROOT = Path(__file__).parents[2]
RUN = "--hf-model m --train-data-path rows.jsonl --seq-length 64 --train-iters 1 --lr 1e-3"
VALUES = ("", "1", "0", "-1", "0.5", "x", "auto", "SIGIOT", "2 4")

# It runs each command line as `python` would, up to the first import of a heavy package.
IN_A_NEW_INTERPRETER = """
import contextlib, io, json, os, runpy, sys

class Heavy(BaseException):
    pass

class Finder:
    def find_spec(self, name, *args):
        if name in ("torch", "megatron", "transformers"):
            raise Heavy

sys.meta_path.insert(0, Finder())
for line in json.loads(sys.argv[1]):
    words, output = line.split(), io.StringIO()
    environment = dict(words.pop(0).split("=") for _ in range(2 * words[0].startswith("RANK=")))
    os.environ.update({"RANK": "0", "WORLD_SIZE": "1"} | environment)
    sys.argv = words
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            runpy.run_module(words[0], run_name="__main__")
    except SystemExit as end:
        code = end.code
    except Heavy:
        code = "goes on"
    assert not {"torch", "megatron", "transformers"} & sys.modules.keys()
    print(json.dumps([code, output.getvalue()]))
"""
PROGRAMS = ["pretrain_vlm", "pretrain_draft", *(f"megamm {name}" for name in _COMMANDS)]
REFUSED = {
    f"pretrain_vlm {RUN} --seq-lenght 8": "error: --seq-lenght is not a flag. Did you mean --seq-length?",
    f"pretrain_vlm {RUN} --fp16 --min-lr x --seed 0": "error: the command line needs 3 changes:",
    f"pretrain_vlm {RUN} --attention-backend fast": "fast is not one of flash, ",
    f"pretrain_vlm {RUN} --kd-ratio 0.5": "--kd-ratio needs --teacher-model",
    f"pretrain_vlm {RUN} --config bad.yaml": "bf16 is a switch",
    f"pretrain_vlm {RUN} --config absent.yaml": "absent.yaml",
    f"pretrain_vlm {RUN} --draft-layers 1": "pretrain_draft.py",
    f"pretrain_vlm {RUN.removeprefix('--hf-model m ')}": "error: --hf-model is required, unless",
    "pretrain_vlm --hf-model m": "--seq-length is required",
    f"RANK=1 WORLD_SIZE=2 pretrain_vlm {RUN} --tensor-model-parallel-size 2 --x": "[rank 1] error: --x is not a flag",
    f"pretrain_draft {RUN} --draft-layers 0": "--draft-layers",
    "megamm check --hf-model m --tp 2": "Did you mean --tensor-model-parallel-size?",
    "megamm plan --hf-model m --gpus 8": "--gpu-memory is required",
    "megamm inspect --train-data-path rows.jsonl --seq-length 8": "its processor makes the tokens",
    "megamm export --load a": "required: --output",
    "megamm import --output a": "required: --hf-model",
    "megamm assemble --language-model m --output a": "a tower is needed",
    "megamm label --data-path a --output b": "give the teacher",
    "megamm predict --data-path a --output b.jsonl": "--hf-model is required",
    "megamm evaluate-draft --hf-model m --draft d --data-path a --max-new-tokens 1": "above 1",
}
GO_ON = [
    f"pretrain_vlm {RUN}",
    f"pretrain_draft {RUN} --draft-layers 1",
    "pretrain_vlm --load checkpoints --valid-data-path rows.jsonl --seq-length 64 --skip-train",
    f"pretrain_vlm {RUN} --config /dev/stdin",  # which must not be read yet
    "megamm check --hf-model m --pipeline-model-parallel-size 2",
    # One message is to name these faults and the model's.
    f"pretrain_vlm {RUN} --fp16 --num-layers 2",
    f"pretrain_vlm {RUN} --fp16 --tensor-model-parallel-size 3",
]


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """By command line: its exit code or message, and what it has printed."""
    folder = tmp_path_factory.mktemp("early")
    (folder / "bad.yaml").write_text("bf16: perhaps")
    lines = [*(f"{program} --help" for program in ("megamm", *PROGRAMS)), *REFUSED, *GO_ON]
    script = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{IN_A_NEW_INTERPRETER}"
    command = [sys.executable, "-c", script, json.dumps(lines)]
    output = subprocess.check_output(command, cwd=folder, input="bf16: perhaps", text=True)
    return dict(zip(lines, map(json.loads, output.splitlines()), strict=True))


@pytest.mark.parametrize("program", ["megamm", *PROGRAMS])
def test_help_needs_no_torch(answers, program):
    code, printed = answers[f"{program} --help"]
    assert code == 0 and printed.startswith("usage: ")


@pytest.mark.parametrize("line", REFUSED)
def test_a_fault_in_the_flags_is_refused_without_torch(answers, line):
    code, printed = answers[line]
    assert code not in (0, None, "goes on") and REFUSED[line] in f"{code}{printed}", (code, printed)


@pytest.mark.parametrize("line", GO_ON)
def test_what_the_flags_cannot_settle_goes_on_in_silence(answers, line):
    assert answers[line] == ["goes on", ""]


def test_the_table_is_that_of_the_installed_megatron():
    assert TABLE.read_text().splitlines() == table().splitlines(), "Run python -m tools.megatron_flags"


@pytest.mark.parametrize(
    "parse",
    [read_flags, functools.partial(read_flags, task="draft"), parse_check_flags, parse_plan_flags, parse_inspect_flags],
)
@pytest.mark.parametrize("flag", ["--help", "--help-all"])
def test_the_stand_in_prints_the_same_help(capsys, parse, flag):
    with pytest.raises(SystemExit):
        parse([flag])
    real = capsys.readouterr().out
    with stand_in(), pytest.raises(SystemExit):
        parse([flag])
    assert capsys.readouterr().out == real


def outcome(words):
    try:
        config = read_flags(words)
        return config.settings(), config.given, config.taken.keys(), Review.of_flags(config).config.refusals
    except UserError as error:
        return str(error)


def assert_read_alike(words):
    with stand_in():
        early = outcome(words)
    assert early == outcome(words), words


def test_the_stand_in_reads_every_flag_of_megatron_alike():
    """Each flag that has an effect or restates comes with each value. The rest are refused by their names."""
    rows = {
        name: row
        for _, group in json.loads(TABLE.read_text())
        for names, row in group.items()
        for name in names.split()
    }
    read = rows.keys() & (TAKEN | {flag.name for flag, _ in EVERY_SECTION.settings()})
    assert_read_alike([*RUN.split(), *sorted(rows.keys() - read)])
    for name in sorted(name for name in read if rows[name].get("type") == "own"):
        read.remove(name)
        try:
            assert_read_alike([*RUN.split(), name, "1"])
        except OnlyMegatronKnows:
            assert name in TAKEN, "A flag that megamm honours would make every refusal slow."
    names = sorted(read)
    random.Random(0).shuffle(names)
    for value in VALUES:
        for part in (names[0::2], names[1::2]):
            assert_read_alike([*RUN.split(), *(word for name in part for word in (name, *value.split()))])


def test_the_stand_in_reads_the_examples_alike():
    for path in sorted(ROOT.glob("examples/*/*.yaml")):
        assert_read_alike(["--config", str(path), "--train-data-path", "rows.jsonl"])
