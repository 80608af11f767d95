"""FSDP with experts, and how often and when it communicates. The other layouts' files have its plain cases."""

import itertools
from collections import Counter

import pytest
import torch

from tests.support import oracle
from tests.support.conversations import write_conversations
from tests.support.fsdp_log import FsdpLog
from tests.support.launch import train
from tests.support.layouts import FSDP, FULL, HYBRID, KEPT, UNPACKED, ep
from tests.support.parity import BASE, assert_same_steps, assert_same_update, expect

# A step is two micro-batches on each of 4 ranks. In the second step no rank gets an image, and in the others some do.
IMAGES = (1, 0, 2, 0, 0, 0, 0, 1, *[0] * 8, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0)
MICRO_BATCHES = 2
SIX_EXPERTS = {"num_experts": 6, "moe_intermediate_size": 8, "num_hidden_layers": 3}  # Two ranks shard three by rows.
TOWER, LAYERS = ["blocks.0", "blocks.1", "blocks.2"], ["layers.0", "layers.1", "layers.2"]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_conversations(tmp_path_factory.mktemp("rows") / "rows.jsonl", IMAGES)


def inputs(model, rows, steps):
    recipe = f"{BASE} {UNPACKED} --global-batch-size 8 --train-iters {steps}"
    return "--hf-model", model, "--train-data-path", rows, recipe


def events(log):
    assert all(log.read(rank) == log.read(0) for rank in range(4)), "ranks that differ in their media must do alike"
    return log.read(0)


def counts(step, kind):
    return Counter(unit for event, unit in step if event == kind)


def with_experts(layers):
    return [unit for layer in layers for unit in (layer, f"{layer} experts")]


def gathered_at(step, event):
    """Returns the gathers that have started, and whose layers have not run since, at each such event."""
    under_way, found = set(), []
    for kind, unit in step:
        if kind == "gather" and unit != "root":
            under_way.add(unit)
        elif kind in ("forward", "backward"):
            under_way -= {unit, f"{unit} experts"}
        if (kind, unit) == event:
            found.append(set(under_way))
    return found


def test_layers_gather_ahead_in_the_middle_of_a_run_that_one_rank_starts_and_ends(tmp_path, tiny, rows):
    model, log = tiny("qwen3_vl_moe", **SIX_EXPERTS), FsdpLog(tmp_path)
    saved, export = tmp_path / "saved", tmp_path / "export"
    same = (*inputs(model, rows, 4), "--freeze vision --save", saved, "--load", saved, "--export-hf", export)
    train(tmp_path, *same, "--exit-interval 1", reuse=True).succeeded()
    run = train(tmp_path, *same, FSDP, ep(2), FULL, "--exit-interval 3", ranks=4, record=(2, 3), callbacks=[log])
    train(tmp_path, *same).succeeded()
    expected, trained = expect(model, rows, (8,) * 4, frozen=("vision",))
    assert_same_steps(run.succeeded(), expected[1:3])
    assert_same_update(model, export, trained)

    decoder = with_experts(LAYERS)
    for step in events(log):
        for layer, following in itertools.pairwise([*TOWER, *LAYERS]):
            wanted = {following} if following in TOWER else set(with_experts([following]))
            assert gathered_at(step, ("forward", layer)) == [wanted] * MICRO_BATCHES
        for earlier, layer in itertools.pairwise(LAYERS):
            assert gathered_at(step, ("backward", layer)) == [set(with_experts([earlier]))] * MICRO_BATCHES
        # The frozen tower has no backward pass, and the root stays gathered until its own.
        assert counts(step, "gather") == Counter(["root", *TOWER, *decoder, *decoder] * MICRO_BATCHES)
        assert counts(step, "scatter") == Counter(["root", *decoder] * MICRO_BATCHES)


def test_replicas_reduce_once_a_step_and_kept_weights_are_gathered_once(tmp_path, tiny, rows):
    """The tower takes a whole step at once, so it has no gradient in the first micro-batch."""
    model, log, export = tiny("qwen3_vl_moe", **SIX_EXPERTS), FsdpLog(tmp_path), tmp_path / "export"
    held_out = write_conversations(tmp_path / "valid.jsonl", (0, 1, 0), seed=1)
    layout = f"{HYBRID} {KEPT} {ep(2)} --expert-num-distributed-optimizer-instances 1 --tower-batch step"
    flags = (*inputs(model, rows, 3), layout, "--eval-interval 2 --valid-data-path", held_out, "--export-hf", export)
    run = train(tmp_path, *flags, ranks=4, record=(1, 2, 3), callbacks=[log], reuse=True).succeeded()
    expected, trained = expect(model, rows, (8,) * 3)
    assert_same_steps(run, expected)
    assert_same_update(model, export, trained)
    wanted = oracle.evaluate(trained, oracle.load_samples(model, held_out))
    assert run.lines[-1]["valid_loss"] == pytest.approx(wanted, rel=1e-5)

    for step in events(log):
        assert counts(step, "gather") == Counter(["root", *TOWER, *with_experts(LAYERS)])
        assert counts(step, "scatter") == Counter([*TOWER, *["root", *with_experts(LAYERS)] * MICRO_BATCHES])
        roots = ["root"] * (MICRO_BATCHES if torch.__version__ < "2.16" else 1)  # See `ShardedModel.no_sync`.
        assert counts(step, "across replicas") == Counter([*roots, *TOWER, *LAYERS])
