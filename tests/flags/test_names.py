"""`--help`, and the answer to a flag that megamm does not take."""

import argparse
import re

import pytest

from megamm import UserError
from megamm.flags.megatron_args import as_args
from megamm.flags.names import _OF_OTHER_VERSIONS, check_name, refused_flags
from megamm.flags.parser import parse_flags
from megamm.flags.taken import TAKEN
from megamm.flags.taken.anyway import ANYWAY
from tests.support.flags import EVERY_SECTION, HONOURED

from megatron.training.arguments import add_megatron_arguments


@pytest.fixture(scope="module")
def parser():
    parsers = []
    parse_flags([], parsers.append)
    return parsers[0]


@pytest.fixture(scope="module")
def refused():
    return refused_flags(add_megatron_arguments(argparse.ArgumentParser()), EVERY_SECTION)


def page(capsys, monkeypatch, flag, task=None):
    monkeypatch.setenv("COLUMNS", "120")
    with pytest.raises(SystemExit):
        parse_flags([flag], task=task)
    text = capsys.readouterr().out
    return text, re.findall(r"^  (?:-h, )?(--[\w-]+)", text, re.MULTILINE)


def test_help_is_a_few_screens_and_help_all_is_every_flag_that_works(capsys, monkeypatch, parser, refused):
    (text, short), (_, whole) = (page(capsys, monkeypatch, flag) for flag in ("--help", "--help-all"))
    assert len(text.splitlines()) <= 4 * 45
    assert {"--hf-model", "--lr", "--tensor-model-parallel-size", "--wandb-project", "--help-all"} < set(short)
    actions = parser._option_string_actions
    for flag in set(whole) - set(short):
        assert HONOURED & set(actions[flag].option_strings), f"{flag} is megamm's own, and is hidden"
    accepted = {action for flag, action in actions.items() if flag not in refused}
    assert {actions[flag] for flag in whole} == accepted
    assert len(whole) == len(accepted)


def test_a_drafts_help_begins_with_its_own_flags_and_lacks_those_that_it_refuses(capsys, monkeypatch):
    _, flags = page(capsys, monkeypatch, "--help", "draft")
    assert flags.index("--draft-layers") < flags.index("--hf-model")
    assert "--lora-rank" not in flags


def test_every_megatron_flag_is_honoured_or_refused_with_a_remedy_that_exists(parser, refused):
    accepted = parser._option_string_actions.keys() - refused
    for action in add_megatron_arguments(argparse.ArgumentParser(add_help=False))._actions:
        for flag in [] if HONOURED & set(action.option_strings) else action.option_strings:
            with pytest.raises(UserError, match=f"{flag} is a Megatron flag"):
                check_name(accepted, refused, flag)
    remedies = [*refused.values(), *_OF_OTHER_VERSIONS.values(), *(one.instead for one in ANYWAY.values())]
    assert set(re.findall(r"--[\w-]+", " ".join(remedies))) - accepted == {"--max-restarts"}
    assert TAKEN - refused.keys() == set()


@pytest.mark.parametrize(
    ("flag", "answer"),
    [
        ("--train-epoch", "Did you mean --train-epochs?"),
        ("--seq-lenght", "Did you mean --seq-length?"),
        ("--Seq_Length", "Did you mean --seq-length?"),
        ("--tensor-model", "Did you mean --tensor-model-parallel-size?"),
        ("--micro", "Did you mean --micro-batch-size?"),
        ("--lora-t", "Did you mean --lora-targets?"),
        ("--learning_rate", "Did you mean --lr?"),
        ("--tp", "Did you mean --tensor-model-parallel-size?"),
        ("--zzz", "See --help-all."),
        ("--draft-layers", "pretrain_draft.py"),
        ("--num_layers", "Did you mean --num-layers?"),
        ("--hiden-size", "Did you mean --hidden-size?"),
        ("--mamba-state-dim", "config.json"),
        ("--vocab-file", "the model's own"),
        ("--freeze-ViT", "--freeze vision"),
        ("--DDP-impl", "Megatron has dropped it"),
        ("--virtual-pipeline-model-parallel-size", "--num-virtual-stages-per-pipeline-rank"),
        ("--rampup-batch-size", "--step-batch-size-schedule"),
        ("--logits-load-dir", "--teacher-logits"),
        ("--inprocess-restart", "--max-restarts"),
        ("--delay-wgrad-compute", "Megatron's own layers"),
        ("--tp-comm-overlap-rs-dgrad", "no further settings"),
        ("--fine-grained-activation-offloading", "--cpu-offloading-num-layers"),
    ],
)
def test_a_flag_that_is_not_taken_gets_a_guess_or_a_remedy(parser, refused, flag, answer):
    with pytest.raises(UserError, match=f"^{flag} is .*{re.escape(answer)}"):
        check_name(parser._option_string_actions.keys() - refused, refused, flag, TAKEN)


@pytest.mark.parametrize("word", ["-hf-model", "\N{EM DASH}hf-model=m"])
def test_a_wrong_dash_is_a_slip_too(word):
    with pytest.raises(UserError, match="Did you mean --hf-model"):
        parse_flags([word, "m"])


def test_values_may_begin_with_a_dash_and_yaml_keys_get_guesses(tmp_path):
    (path := tmp_path / "run.yaml").write_text("teacher_processor_kwargs: {min_pixels: 9}\nchat_template: -x\n")
    args = as_args(parse_flags(["--config", str(path), "--min-lr", "-1"]))
    assert (args.teacher_processor_kwargs, args.chat_template, args.min_lr) == ({"min_pixels": 9}, "-x", -1)
    path.write_text("training:\n  learning_rate: 1e-5\n")
    with pytest.raises(UserError, match=r"run\.yaml: .* Did you mean --lr"):
        parse_flags(["--config", str(path)])
