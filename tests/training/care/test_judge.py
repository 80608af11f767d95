"""What counts as a spike or as a lasting rise, on made-up curves, and what becomes of stored decisions."""

import json
import math
import random

import pytest

from megamm.checkpoint.series import Retention, Series
from megamm.errors import UserError
from megamm.flags.parser import parse_flags
from megamm.flags.rules import check_flags
from megamm.training.care.decisions import Decision, Decisions
from megamm.training.care.history import History
from megamm.training.care.judge import Judge
from megamm.training.care.memory import Totals
from tests.support.launch import words
from tests.support.parity import BASE

FLAGS = (BASE, "--hf-model m --train-data-path d")


@pytest.fixture(scope="module")
def config():
    return parse_flags(words(*FLAGS, "--save s --save-interval 100 --max-rollbacks 1 --grad-norm-skip-factor 10"))


def first_rollback(config, loss, norm=lambda step: 1.0, stored=()):
    """Returns its step and its target, in 2,000 steps with a checkpoint after each hundred."""
    judge = Judge(config, History(), Totals(), stored)
    for step in range(1, 2001):
        figures = norm(step), loss(step)
        skipped, _ = judge.reason_to_skip(step, *figures) or (None, None)
        decision = judge.decide(step, skipped, *figures, is_last=False)
        assert not decision.gave_up
        if decision.rolled_back_to is not None:
            return step, decision.rolled_back_to
        if step % 100 == 0:
            judge.history.newest_checkpoint = step
    return None


CURVES = {
    "falling": (lambda step: 2 + 9 / step + random.gauss(0, 0.1), None),
    "noise far beyond the margin": (lambda step: random.gauss(25, 10), None),
    "two kinds of batch": (lambda step: random.choice((0.5, 4)), None),
    "a peak that passes": (lambda step: 9 if 590 < step < 609 else 2, None),
    "a jump": (lambda step: 4 if step > 590 else 2, (610, 500)),
    "a jump right after a checkpoint, whose weights may be its cause": (
        lambda step: 4 if step > 600 else 2,
        (620, 500),
    ),
    "a jump with some easy batches": (lambda step: 4 if step > 590 and step % 5 else 2, (622, 500)),
    "a climb that starts before a checkpoint": (lambda step: 2 + max(step - 580, 0) / 64, (664, 500)),
}


@pytest.mark.parametrize("name", CURVES)
def test_only_a_lasting_rise_rolls_back_and_to_before_it_began(config, name):
    random.seed(0)
    assert first_rollback(config, CURVES[name][0]) == CURVES[name][1]


def test_skips_need_not_be_in_a_row_to_end_in_a_rollback(config):
    assert first_rollback(config, lambda step: 2, lambda step: math.nan if step > 552 and step % 4 else 1) == (590, 500)
    assert first_rollback(config, lambda step: 2, lambda step: 11 if step % 7 == 0 else 1) is None


@pytest.mark.parametrize(("later_loss", "rollback"), [(2.5, None), (4, (570, 500))])
def test_norms_that_stay_high_become_the_usual_ones_unless_the_loss_is_up_too(config, later_loss, rollback):
    loss, norm = (lambda step: later_loss if step > 550 else 2), (lambda step: 30 if step > 550 else 1)
    assert first_rollback(config, loss, norm) == rollback


def test_a_stored_rollback_takes_the_place_of_one_that_would_come_a_step_sooner(config):
    assert first_rollback(config, CURVES["a jump"][0], stored=[Decision(611, None, 400)]) == (611, 400)


def test_pruning_spares_what_a_rollback_needs_and_does_not_count_what_one_has_left(tmp_path):
    series = Series(tmp_path)
    for step in range(1, 8):
        series.folder(step).mkdir()
    series.prune(7, 2, Retention(needed={2}, abandoned=range(5, 7)))
    assert series.iterations() == [2, 4, 7]


def test_only_this_runs_decisions_about_steps_to_come_are_repeated(tmp_path):
    decisions, taken = Decisions(tmp_path, run=1), [Decision(3, "spike"), Decision(9, "not finite", 4)]
    for decision in taken:
        decisions.store(decision, "why", ["a row"])
    assert decisions.to_repeat(0) == (taken, []) and decisions.to_repeat(3) == (taken[1:], [])
    repeated, (notice,) = Decisions(tmp_path, run=2).to_repeat(3)
    assert not repeated and "have changed" in notice
    assert decisions.to_repeat(0) == (taken[:1], [])


@pytest.mark.parametrize(
    ("content", "phrase"), [("{", "is damaged"), ("[]", "is damaged"), (json.dumps({"format_version": 2}), "Upgrade")]
)
def test_a_decision_that_cannot_be_read_is_named(tmp_path, content, phrase):
    (path := Decisions(tmp_path, 1).path(5)).parent.mkdir()
    path.write_text(content)
    with pytest.raises(UserError, match=f"{path}.*{phrase}"):
        Decisions(tmp_path, 1).to_repeat(0)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--max-rollbacks 1 --save s", "needs --save-interval"),
        ("--rollback-loss-rise 2", "needs --max-rollbacks"),
        ("--max-bad-steps 5", "needs --grad-norm-skip-factor"),
        ("--grad-norm-skip-factor 0.5", "above 1"),
        ("--grad-norm-skip-threshold nan", "above 0"),
        ("--iterations-to-skip 0 4", "from 1 on"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, phrase):
    with pytest.raises(UserError, match=phrase):
        check_flags(parse_flags(words(*FLAGS, flags)))
