"""The best step is kept, tested and exported, and a run that stops early does so whatever has interrupted it."""

import json
from types import SimpleNamespace

import pytest

import pretrain_vlm
from megamm import UserError
from megamm.checkpoint.megatron_checkpoint import find_checkpoint
from megamm.checkpoint.series import Series
from megamm.commands.main import main as megamm
from megamm.flags.parser import parse_flags
from megamm.flags.rules import check_flags
from megamm.parallel.agreement import AgreedError
from megamm.training.evaluation.criterion import read_criterion
from megamm.training.evaluation.standing import Standing, resumed_standing
from megamm.training.setup.datasets import datasets_from_flags
from megamm.training.setup.recipe import read_recipe
from tests.support.conversations import write_conversations
from tests.support.launch import train, words
from tests.support.layouts import ALL_STAGES, FSDP, OVERLAPPED, pp
from tests.support.tensors import assert_identical

from megatron.training.callbacks import Callback
from megatron.training.global_vars import get_train_state

BASE = "--seq-length 140 --global-batch-size 2 --num-workers 0 --lr 1e-2 --lr-decay-style constant --train-iters 9"
SCRIPTED = f"--eval-generate {__name__}:grade --eval-max-new-tokens 1 --eval-interval 1 --best-metric grade"
BEST, LAST = 3, 6  # under a patience of 3


def grade(prediction, reference):
    """Step 4 only ties, and steps 1 and 5 have no value."""
    return [None, 0.2, 0.5, 0.5, None, 0.4, 0.9, 0.1, 0.1][get_train_state().iteration - 1]


class CutsValidation(Callback):
    def on_eval_step_start(self, context):
        if context.train_state.iteration == 5:
            raise AgreedError("the store is away")


def loss_with_extra(batch, token_losses):
    loss, count, report = pretrain_vlm.loss_func(batch, token_losses)
    return loss, count, report | {"extra": report["lm loss"]}


@pytest.fixture(scope="module")
def flags(tmp_path_factory, tiny, data):
    valid = write_conversations(tmp_path_factory.mktemp("valid") / "valid.jsonl", (1,))
    sets = "--train-data-path", data, "--valid-data-path", valid, "--test-data-path", valid
    return "--hf-model", tiny("llava"), BASE, *sets


def steps_of(lines, key):
    return [line["iteration"] for line in lines if key in line]


def test_a_run_stops_early_through_every_interruption_and_ends_with_its_best(tmp_path, flags):
    saved, metrics, layout = tmp_path / "saved", tmp_path / "metrics.jsonl", f"{pp(2)} {ALL_STAGES}"
    command = (*flags, SCRIPTED, layout, "--early-stopping-patience 3 --save-interval 4 --keep-last-checkpoints 1")
    command += ("--async-save --save", saved, "--load", saved, "--metrics-file", metrics)
    command += ("--export-hf", tmp_path / "best")
    train(tmp_path, *command, ranks=2, callbacks=[CutsValidation()]).refused("saved up to step 5")
    (saved / "best_checkpoint.json").unlink()  # as if a kill had come before it was written
    for _ in range(2):  # The second time, it has finished.
        run = train(tmp_path, *command, "--exit-interval 6", ranks=2).succeeded()
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
        assert steps_of(lines, "loss") == steps_of(lines, "valid_loss") == list(range(1, LAST + 1))
        assert [(line["iteration"], line["test_best_step"]) for line in lines if "test_loss" in line] == [(LAST, BEST)]
        assert f"stopping early, after step {LAST}" in run.outputs[0] and f"exported step {BEST}" in run.outputs[0]

    (at_best,) = (line for line in lines if line["iteration"] == BEST and "valid_loss" in line)
    assert lines[-1]["test_loss"] == at_best["valid_loss"]
    assert Series(saved).iterations() == [BEST, LAST]
    named = {"iteration": BEST, "metric": "valid_grade", "valid_grade": 0.5, "valid_loss": at_best["valid_loss"]}
    assert json.loads((saved / "best_checkpoint.json").read_text()) == {"format_version": 2, **named}
    megamm(words("export --ckpt-step best --load", saved, "--output", tmp_path / "exported"))
    assert_identical(tmp_path / "best", tmp_path / "exported")

    moved = *flags, SCRIPTED, "--save", tmp_path / "moved", "--load"
    stopped = train(tmp_path, *moved, saved, "--early-stopping-patience 3").succeeded()
    assert not stopped.steps and stopped.lines[-1]["test_loss"] == pytest.approx(at_best["valid_loss"], rel=1e-5)
    on = train(tmp_path, *moved, tmp_path / "moved", "--early-stopping-patience 4").succeeded()
    assert f"stays in {Series(saved).folder(BEST)}" in on.outputs[0]
    assert steps_of(on.lines, "loss") == [7, 8, 9] and on.lines[-1]["test_best_step"] == 7

    train(tmp_path, *moved, tmp_path / "moved", "--best-metric loss --keep-last-checkpoints 1").succeeded()
    assert Series(tmp_path / "moved").best_step()[:2] == (9, "valid_loss")
    assert Series(tmp_path / "moved").iterations() == [7, 9]  # Nothing has beaten step 7 by its own figure.


@pytest.mark.parametrize("layout", [f"{FSDP} --lora-rank 2", f"{OVERLAPPED} --bf16"])
def test_without_checkpoints_the_best_weights_are_kept_in_memory(tmp_path, flags, layout):
    best = f"{SCRIPTED} --best-metric-mode min --early-stopping-patience 1 --start-eval-at-iter 2 --export-hf"
    run = train(tmp_path, *flags, layout, best, tmp_path / "best", ranks=2, reuse=True).succeeded()
    short = "--train-iters 2 --export-hf", tmp_path / "short"
    wanted = train(tmp_path, *flags, layout, *short, ranks=2, reuse=True).succeeded()
    assert steps_of(run.lines, "loss") == [1, 2, 3]
    assert run.lines[-1]["test_loss"] == wanted.lines[-1]["test_loss"]
    assert_identical(tmp_path / "best", tmp_path / "short")


def test_a_figure_of_the_scripts_own_loss_is_checked_at_the_first_validation(tmp_path, flags):
    command = *flags, "--train-iters 1 --best-metric"
    run = train(tmp_path, *command, "extra", loss_func=loss_with_extra, reuse=True).succeeded()
    assert "the highest valid_extra is taken for the best" in run.outputs[0]
    train(tmp_path, *command, "extre", loss_func=loss_with_extra).refused("valid_extre is not among", "valid_extra")


@pytest.fixture(scope="module")
def criterion(tmp_path_factory, flags, data):
    other = write_conversations(tmp_path_factory.mktemp("other") / "other.jsonl", (0,))

    def read(*more):
        config = parse_flags(words(*flags, "--valid-data-path", data, other, "--eval-generate cer anls", *more))
        check_flags(config)
        return read_criterion(config, read_recipe(config).objective, datasets_from_flags(config.data)[1], False)

    return read


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("", "the lowest valid_loss"),
        ("--best-metric valid_loss/other.jsonl", "the lowest valid_loss/other.jsonl"),
        ("--best-metric cer/train.jsonl", "the lowest valid_cer/train.jsonl"),
        ("--best-metric valid_anls", "the highest valid_anls"),
        ("--best-metric exact-match --eval-generate exact-match", "the highest valid_exact_match"),
        ("--best-metric operator:eq --eval-generate operator:eq --best-metric-mode min", "the lowest valid_eq"),
    ],
)
def test_each_figure_has_its_direction(criterion, given, wanted):
    assert str(criterion(given)) == wanted


@pytest.mark.parametrize("name", ["valid_wer", "test_loss", "valid_accuracy", "valid_cer/absent.jsonl"])
def test_a_figure_that_will_not_come_is_refused_with_those_that_will(criterion, name):
    with pytest.raises(UserError, match=f"--best-metric {name} .*valid_loss, valid_cer, .*valid_anls/other.jsonl"):
        criterion("--best-metric", name)


def test_figures_that_do_not_compare_start_the_search_anew(criterion, data, tiny, tmp_path):
    standing = Standing(2, 0.5, 1.0, validated=4, waited=2)
    resumed = SimpleNamespace(iteration=4, manifest=standing.as_field(criterion("--best-metric cer")))
    for same in ("", "--seq-length 150 --loss-normalization sample --eval-generate cer"):
        assert resumed_standing(resumed, None, criterion("--best-metric valid_cer", same)) == (standing, None)
    changes = {
        "--best-metric loss": "--best-metric was valid_cer and is valid_loss",
        "--best-metric-mode max": "was min and is max",
        "--eval-max-new-tokens 9": "was 256 and is 9",
        f"--valid-data-path {data}": "source 2 is gone",
        "--eval-iters 2": "packs was None and is 4",
        "--on-long-sample skip": "--seq-length was None and is 140",
        "--prompt what": "--prompt was None and is what",
    }
    for change, phrase in changes.items():
        found, notice = resumed_standing(resumed, None, criterion("--best-metric cer", change))
        assert found == Standing(validated=4, former=[2]) and phrase in notice and "step 2, is not pruned" in notice

    teacher = "--teacher-model", tiny("llava")
    resumed = SimpleNamespace(iteration=4, manifest=standing.as_field(criterion(*teacher)))
    assert resumed_standing(resumed, None, criterion(*teacher, "--kd-on-policy 1")) == (standing, None)
    assert "--kd-ratio was 0.5" in resumed_standing(resumed, None, criterion(*teacher, "--kd-ratio 1"))[1]

    # The release's checkpoints hold no standing, and the last validation of any run is only in the file.
    (tmp_path / "best_checkpoint.json").write_text('{"format_version": 1, "iteration": 4, "valid_loss": 0.25}')
    for manifest in ({}, Standing(2, 0.5, 0.5, validated=2).as_field(criterion())):
        resumed = SimpleNamespace(iteration=4, manifest=manifest)
        assert resumed_standing(resumed, Series(tmp_path), criterion()) == (Standing(4, 0.25, 0.25, 4), None)
        assert "was valid_loss" in resumed_standing(resumed, Series(tmp_path), criterion("--best-metric cer"))[1]


def test_the_best_of_a_folder_that_has_none_is_refused(tmp_path):
    with pytest.raises(UserError, match="names no best checkpoint"):
        find_checkpoint(tmp_path, "best")
    for text, phrase in (('"format_version": 1', "iter_0000004 is gone"), ('"format_version": 3', "Upgrade")):
        (tmp_path / "best_checkpoint.json").write_text(f'{{{text}, "iteration": 4, "valid_loss": 0.25}}')
        with pytest.raises(UserError, match=phrase):
            find_checkpoint(tmp_path, "best")
    with pytest.raises(UserError, match="neither a step's number nor `best`"):
        parse_flags(words(BASE, "--load out --ckpt-step bets"))
