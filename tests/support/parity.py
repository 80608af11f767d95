"""Holds a run to the oracle: loss within 1e-5, and the gradient norm and every gradient within 1e-4."""

import pytest
import torch

import pretrain_vlm
from tests.support import oracle
from tests.support.launch import train

STEPS = 4
BASE = (
    f"--no-shuffle --seq-length 140 --global-batch-size 4 --train-iters {STEPS} --num-workers 0 "
    "--lr 1e-3 --lr-decay-style constant --adam-eps 1e-5 --weight-decay 0.1"
)


def assert_parity(
    parent, model, data, flags="", ranks=1, base=BASE, loss_func=pretrain_vlm.loss_func, steps=STEPS, **recipe
):
    """`recipe` tells the oracle what `flags` tell megamm. The export must match the oracle's weights too."""
    export = parent / "export"
    inputs = ("--hf-model", model, "--train-data-path", data, "--export-hf", export)
    run = train(
        parent,
        *inputs,
        base,
        f"--train-iters {steps}",
        flags,
        ranks=ranks,
        record=range(1, steps + 1),
        loss_func=loss_func,
        reuse=loss_func is pretrain_vlm.loss_func,
    ).succeeded()
    assert [line["iteration"] for line in run.steps] == list(range(1, steps + 1))
    expected, trained = expect(model, data, tuple(line["samples"] for line in run.steps), **recipe)
    assert_same_steps(run, expected)
    assert_same_update(model, export, trained)
    return run


_EXPECTED = {}


def expect(model, data, samples_per_step, **recipe):
    """Many layouts share one expectation."""
    key = repr((model, data, samples_per_step, recipe))
    if key not in _EXPECTED:
        _EXPECTED[key] = oracle.train(model, oracle.load_samples(model, data), samples_per_step, **recipe)
    return _EXPECTED[key]


def assert_same_steps(run, expected):
    for line, step in zip(run.steps, expected, strict=True):
        assert (line["tokens"], line["supervised_tokens"]) == (step.tokens, step.supervised_tokens)
        assert line["loss"] == pytest.approx(step.loss, rel=1e-5)
        assert line["grad_norm"] == pytest.approx(step.grad_norm, rel=1e-4)
        if step.gradients:
            assert_close_per_tensor(run.gradients(line["iteration"]), step.gradients, 1e-4, 1e-6)


def assert_same_update(source, export, trained):
    """What training changed, as plain transformers loads it from the export."""
    before, after = (load_weights(folder) for folder in (source, export))
    wanted = {name: value - before[name] for name, value in trained.state_dict().items()}
    assert_close_per_tensor({name: after[name] - before[name] for name in after}, wanted, 1e-3, 1e-4)


def load_weights(folder):
    model, info = oracle.load_model(folder, dtype=torch.float32, output_loading_info=True)
    assert not info["missing_keys"]
    return model.state_dict()


def assert_close_per_tensor(actual, expected, of_itself, of_all):
    assert actual.keys() == expected.keys()
    total = norm_of_all(expected.values())
    for name, wanted in expected.items():
        error = norm_of_all([actual[name] - wanted])
        assert error <= of_itself * norm_of_all([wanted]) + of_all * total, name


def norm_of_all(tensors):
    return sum(map(oracle.sum_of_squares, tensors)) ** 0.5
