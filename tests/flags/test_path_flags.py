"""Every flag that takes a path, in every command."""

import argparse
import functools
import importlib
from pathlib import Path
from unittest import mock

import pytest

from megamm import UserError
from megamm.flags.megatron_args import as_args
from megamm.flags.parser import parse_flags

FLAGS = {
    "training": """--hf-model --train-data-path --valid-data-path --test-data-path --data-path --data-cache-path
        --media-root --lmdb-path --skipped-file --save --load --pretrained-checkpoint --export-hf --lora-load
        --teacher-model --teacher-logits --tensorboard-dir --wandb-save-dir --swanlab-save-dir --metrics-file
        --megatron-log --memory-snapshot-path --chat-template --draft-load --config""",
    "export": "--load --output --hf-model",
    "import_hf": "--hf-model --output",
    "assemble.command": "--vision-model --audio-model --language-model --output",
    "inspect.command": "--output",
    "label.command": "--teacher-model --data-path --output --replies-file --media-root --data-cache-path",
    "evaluate_draft.command": "--hf-model --draft --data-path --lmdb-path",
}
TAKE_URLS = """--train-data-path --valid-data-path --test-data-path --data-path --media-root --save --load
    --pretrained-checkpoint --export-hf""".split()  # noqa: SIM905


def parser_of(command):
    if command == "training":
        run = functools.partial(parse_flags, task="draft")
    else:
        run = importlib.import_module(f"megamm.commands.{command}").run
    stop = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=InterruptedError)
    with stop as parse_args, pytest.raises(InterruptedError):
        run([])
    parser = parse_args.call_args.args[0]
    for action in parser._actions:
        action.required = False
    return parser


@pytest.mark.parametrize("command", FLAGS)
def test_a_path_is_never_empty_may_start_at_home_and_is_a_url_only_where_one_is_read(command, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    parser = parser_of(command)
    for flag in FLAGS[command].split():
        value = getattr(parser.parse_args([f"{flag}=~/x"]), flag[2:].replace("-", "_"))
        assert Path(value[0] if isinstance(value, list) else value) == tmp_path / "x"
        causes = {"": "an empty path", " ": "an empty path", "s3://b/run": r"a URL \(s3://"}
        if flag in TAKE_URLS or (command, flag) in [("export", "--output"), ("import_hf", "--output")]:
            del causes["s3://b/run"]
            value = getattr(parser.parse_args([flag, "https://me:SECRET@b/run?SECRET"]), flag[2:].replace("-", "_"))
            assert "https://b/run?hidden=" in str(value) and "SECRET" not in repr(value)
        for text, cause in causes.items():
            with pytest.raises(UserError, match=f"{flag} is given {cause}"):
                parser.parse_args([flag, text])


def test_a_data_flag_without_a_value_is_refused():
    with pytest.raises(UserError, match="--valid-data-path: expected at least one"):
        parse_flags(["--valid-data-path", "--bf16"])


def test_a_config_file_follows_the_same_rules(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my rows").touch()
    config = tmp_path / "run.yaml"
    config.write_text("save: ~/ck\nload: '~/ck'\ntrain-data-path: ~/my rows\nvalid-data-path: 1 ~/a\nnotes: ~/b")
    args = as_args(parse_flags(["--config=~/run.yaml"], lambda parser: parser.add_argument("--notes")))
    assert (args.save, args.load, args.notes) == (f"{tmp_path}/ck", f"{tmp_path}/ck", f"{tmp_path}/b")
    assert (args.train_data_path, args.valid_data_path) == ([f"{tmp_path}/my rows"], ["1", f"{tmp_path}/a"])
    for line, cause in {"train-data-path: ''": "an empty path", "metrics-file: gs://b/run": "a URL"}.items():
        config.write_text(line)
        with pytest.raises(UserError, match=f"is given {cause}"):
            parse_flags(["--config", str(config)])


def test_a_script_s_own_flag_may_take_a_url():
    args = as_args(parse_flags(["--rows", "hf://a/b"], lambda parser: parser.add_argument("--rows", metavar="PATH")))
    assert args.rows == "hf://a/b"
