"""The configuration is frozen and typed, and its declarations are the only account of a flag."""

import argparse
import dataclasses
import math
import re
from pathlib import Path
from types import UnionType
from typing import Literal, Union, get_args, get_origin

import pytest

import pretrain_vlm
from megamm import UserError
from megamm.commands.evaluate_draft.flags import EvaluationFlags
from megamm.commands.label.flags import LabelFlags
from megamm.commands.plan.flags import PlanFlags
from megamm.commands.plan.flags import parse as parse_plan
from megamm.commands.predict.flags import LayoutFlags, PredictFlags
from megamm.config import Config
from megamm.config.kernels import FP8_RECIPES
from megamm.config.rules import POSITIVE, Condition, Range
from megamm.config.section import Changes, Section, flag
from megamm.flags.megatron_args import as_args, call_provider, recorded_settings
from megamm.flags.parser import parse_flags
from megamm.flags.rules import check_flags, check_rules
from megamm.kernels import engine
from megamm.objectives.distillation.flags import DistillationFlags
from megamm.objectives.tasks import Task, tasks
from tests.support.conversations import write_rows
from tests.support.flags import EVERY_SECTION, HONOURED
from tests.support.launch import words

from megatron.training.arguments import add_megatron_arguments

ROOT = Path(__file__).parents[2]
BASE = "--seq-length 8 --train-iters 1 --lr 1"
PLAN = dataclasses.replace(EVERY_SECTION, added=(*EVERY_SECTION.added, PlanFlags(gpus=1)))
VALID = {
    "training": PLAN.with_values(seq_length=8, train_iters=1, lr=1.0),
    "label": LabelFlags(data=("rows",), output=Path("out")),
    "evaluate-draft": EvaluationFlags(model="m", draft="d", data=("rows",)),
}
every_command_line = pytest.mark.parametrize("root", VALID.values(), ids=VALID)


def test_no_section_can_be_written_to_and_no_value_is_a_list():
    config = parse_flags(words(BASE, "--freeze vision --lora-targets a b --data-path rows"))
    for section in config.sections():
        for field in dataclasses.fields(section):
            assert not isinstance(getattr(section, field.name), list | set)
            with pytest.raises(dataclasses.FrozenInstanceError):
                setattr(section, field.name, None)
    assert (config.with_values(lr=2.0).optimizer.lr, config.optimizer.lr) == (2, 1)
    with pytest.raises(TypeError, match="learning_rate is not a flag"):
        config.with_values(learning_rate=2.0)


def test_a_changed_copy_shares_the_sections_that_did_not_change():
    changed = PLAN.with_values(tensor_model_parallel_size=2, kd_ratio=0.25)
    rebuilt = [type(new) for old, new in zip(PLAN.sections(), changed.sections(), strict=True) if new is not old]
    assert [kind.__name__ for kind in rebuilt] == ["ParallelFlags", "Config", "DistillationFlags"]


@every_command_line
def test_each_default_is_within_its_range(root):
    for one, _ in root.settings():
        ranges = [rule for rule in one.rules if isinstance(rule, Range)]
        assert one.default is None or all(rule.holds(one.default) for rule in ranges), one.name


@every_command_line
def test_each_flag_is_declared_once(root):
    flags = [one for one, _ in root.settings()]
    assert len(flags) == len({one.name for one in flags}) == len({one.dest for one in flags})


def test_a_flag_is_megatrons_exactly_if_it_says_so_and_has_its_name_and_type_there():
    actions = add_megatron_arguments(argparse.ArgumentParser())._option_string_actions
    declared = {one.name: one for one, _ in PLAN.settings()}
    assert declared.keys() & actions.keys() == HONOURED
    for name in HONOURED:
        one, action = declared[name], actions[name]
        kind = get_args(one.type)[0] if get_origin(one.type) in (UnionType, Union) else one.type
        assert (one.dest, kind is bool) == (action.dest, action.nargs == 0), name
        assert (get_origin(kind) is tuple) == (action.nargs in ("+", "*")), name
        if action.type in (int, float, str):
            assert (get_args(kind) or [kind])[0] is action.type, name


def test_a_field_is_none_only_if_its_type_allows_it():
    for one, value in parse_flags(words(BASE), task="draft").settings():
        assert value is not None or type(None) in get_args(one.type), one.name
        assert get_origin(one.type) is not Literal or value in get_args(one.type)


def test_only_the_hand_over_to_megatron_and_the_public_hooks_mention_a_namespace():
    sources = [*(ROOT / "megamm").rglob("*.py"), *ROOT.glob("*.py")]
    found = {str(path.relative_to(ROOT)) for path in sources if re.search(r"\bNamespace\b", path.read_text())}
    outside_flags = {name for name in found if not name.startswith("megamm/flags/")}
    torchruns = {"megamm/launcher/__main__.py"}
    assert outside_flags - torchruns == {"megamm/compat/listed_args.py", "pretrain_draft.py", "pretrain_vlm.py"}


@every_command_line
def test_each_declared_range_is_enforced(root):
    check_rules(root)
    ranged = [one for one, _ in root.settings() if any(isinstance(rule, Range) for rule in one.rules)]
    assert ranged
    for one in ranged:
        for bad in (-1, math.nan):
            with pytest.raises(UserError, match=f"^{one.name} "):
                check_rules(root.read({one.dest: [bad] if "tuple" in str(one.type) else bad}))


@every_command_line
def test_each_condition_names_flags_that_exist(root):
    for one, _ in root.settings():
        for rule in one.rules:
            if isinstance(rule, Condition):
                rule.holds(root)


def test_predict_hands_its_flags_to_the_fields_that_training_has_for_them():
    """Its help and its rules are its own, so it declares them again."""
    training = {one.name: one for one, _ in Config().settings()}
    for own in (one for one, _ in PredictFlags().settings() if one.name in training):
        assert own.dest == training[own.name].dest, own.name
    for name, own in LayoutFlags.FLAGS.items():
        assert own.default == training[name].default, name
        assert training[name].is_megatrons or own.type == training[name].type, name


def test_the_fp8_recipes_are_those_that_the_kernels_have():
    assert tuple(engine._RECIPES) == FP8_RECIPES


class RankingFlags(Section, topic="ranking"):
    CHANGES = Changes(defaults={"--clip-grad": 3.0}, refuses={("--teacher-",): "does not apply to ranking"})

    margin: float = flag("--ranking-margin X", "Default: 1.", POSITIVE, default=1.0)


def test_a_new_task_needs_only_a_section_and_an_entry(monkeypatch):
    monkeypatch.setitem(tasks(), "ranking", Task(lambda objective, setup: objective, RankingFlags))
    check_flags(config := parse_flags(words(BASE, "--task ranking --ranking-margin 2")))
    assert (config.task, config.of(RankingFlags).margin, config.optimizer.clip_grad) == ("ranking", 2, 3)
    assert recorded_settings(config)["ranking_margin"] == 2
    assert parse_flags(words(BASE)).optimizer.clip_grad == 1
    own_default = parse_flags(words("--task ranking"), lambda parser: parser.set_defaults(clip_grad=5.0))
    assert own_default.optimizer.clip_grad == 5
    for flags, message in {
        "--ranking-margin 2": "--ranking-margin needs --task ranking",
        "--task ranking --ranking-margin 0": "must be above 0",
        "--task ranking --teacher-model t": "--teacher-model does not apply to ranking",
        "--task draft": "invalid choice",
    }.items():
        with pytest.raises(UserError, match=message):
            check_flags(parse_flags(words(BASE, flags)))


@pytest.mark.parametrize(
    ("flags", "task", "ratio"), [("--teacher-model t", "causal-lm", 0.5), ("--draft-layers 1", "draft", 0)]
)
def test_a_plan_has_the_kd_ratio_of_the_run_that_it_is_for(flags, task, ratio):
    config = parse_plan(words("--gpus 1 --gpu-memory 80", flags))
    assert (config.task, config.of(DistillationFlags).ratio) == (task, ratio)


def test_a_provider_reads_and_changes_its_args_as_plain_values(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "a"}, {"text": "b"}])

    def provider(args):
        assert (args.freeze, args.shuffle, args.global_batch_size, args.bucket) == (["vision"], True, 4, "b")
        args.train_data_path, args.note = [str(rows)], "kept"
        return pretrain_vlm.dataset_provider(args)

    config = parse_flags(words(BASE, "--freeze vision --bucket b"), lambda parser: parser.add_argument("--bucket"))
    (train, _, _), after = call_provider(provider, config.with_values(global_batch_size=4))
    assert len(train) == 2 and (config.data.train, after.data.train) == (None, (str(rows),))
    assert as_args(after).note == "kept" and not {"bucket", "note"} & recorded_settings(after).keys()
