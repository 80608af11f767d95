"""--step-batch-size-schedule, --train-samples and a learning rate's schedule in packs."""

import itertools
import random

import pytest

from megamm.config import Config
from megamm.errors import UserError
from megamm.flags.parser import parse_flags
from megamm.flags.rules import check_flags
from tests.support import oracle
from tests.support.launch import train, words
from tests.support.layouts import UNPACKED, cp, pp
from tests.support.parity import assert_same_steps, assert_same_update

from megatron.core.num_microbatches_calculator import StepBatchsizeNumMicroBatchesCalculator

RECIPE = f"--no-shuffle {UNPACKED} --seq-length 141 --num-workers 1 --lr 1e-3 --adam-eps 1e-5 --weight-decay 0.1"
GROWING = "--step-batch-size-schedule '0:1 282:2 0.846K:4'"  # after 2 and 6 packs


def test_the_sizes_are_those_of_megatrons_own_calculator():
    chance = random.Random(0)
    for _ in range(50):
        starts = [0, *chance.sample(range(1, 40), 3)]
        text = ", ".join(f"{start / 10}K:{chance.randint(1, 9)}" for start in starts)
        theirs, taken = StepBatchsizeNumMicroBatchesCalculator(1, 1, False, 1, text, 64), 0
        ours = Config().with_values(step_batch_size_schedule=text, seq_length=64).batch_sizes
        for size in itertools.islice(ours.after(0), 30):
            theirs.update(taken, consistency_check=True)
            assert size == theirs.get_current_global_batch_size()
            taken += size
        assert (ours.packs_in(30), ours.steps_between(0, taken), ours.steps_between(0, taken + 1)) == (taken, 30, 31)


def test_a_growing_batch_and_a_schedule_in_packs_go_on_in_another_layout(tmp_path, tiny, data):
    model, export, saved = tiny("qwen3_vl"), tmp_path / "export", tmp_path / "saved"
    flags = ("--hf-model", model, "--train-data-path", data, "--valid-data-path", data, "--export-hf", export, RECIPE)
    flags += (GROWING, "--train-samples 12 --lr-warmup-samples 2 --lr-decay-samples 18", "--save", saved)
    first = train(tmp_path, *flags, "--load", saved, cp(2), "--exit-interval 3", ranks=2, record=(3,)).succeeded()
    second = train(tmp_path, *flags, "--load", saved, pp(2), ranks=2, record=(5,)).succeeded()

    sizes, samples = [1, 1, 2, 2, 4, 4], oracle.load_samples(model, data)
    taken = [0, *itertools.accumulate(sizes)]
    rates = [min(packs / 2, (18 - packs) / 16) for packs in taken]
    expected, trained = oracle.train(model, samples, sizes, schedule=rates.__getitem__, keep_gradients=(3, 5))
    assert_same_steps(first, expected[:3])
    assert_same_steps(second, expected[3:])
    assert_same_update(model, export, trained)
    assert second.lines[-1]["valid_loss"] == pytest.approx(oracle.evaluate(trained, samples), rel=1e-5)


def test_an_epoch_of_growing_steps_has_each_row_once(tmp_path, tiny, data):
    flags = ("--hf-model", tiny("qwen3_vl"), "--train-data-path", data, RECIPE, GROWING, "--train-epochs 1")
    counts = [line["samples"] for line in train(tmp_path, *flags, reuse=True).succeeded().steps]
    assert counts[:5] == [1, 1, 2, 2, 4]
    assert sum(counts) == len(data.read_text().splitlines())


def test_a_size_that_the_ranks_do_not_divide_is_refused_before_the_first_step(tmp_path, tiny, data):
    flags = ("--hf-model", tiny("qwen3_vl"), "--train-data-path", data, RECIPE, "--train-iters 9")
    train(tmp_path, *flags, "--step-batch-size-schedule '0:2 1K:3 2K:4'", ranks=2).refused(
        "steps of 3 pack(s)", "Use 4"
    )


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--train-iters 2 --step-batch-size-schedule 5:2", "must begin at 0"),
        ("--train-iters 2 --step-batch-size-schedule '0:2 many'", "many is not TOKENS:PACKS"),
        (f"--train-iters 2 {GROWING} --global-batch-size 4", "cannot be combined with --global-batch-size"),
        ("--train-iters 2 --train-samples 9", "give one of"),
        ("--train-iters 2 --lr-warmup-samples 1", "needs --train-samples"),
        ("--train-samples 9 --lr-decay-iters 1", "Give the schedule in samples"),
    ],
)
def test_lengths_and_sizes_that_contradict_each_other_are_refused(flags, phrase):
    with pytest.raises(UserError, match=phrase):
        check_flags(parse_flags(words(RECIPE, flags)))
