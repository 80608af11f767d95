"""An objective from outside the package: that of examples/pretrain_anchored.py."""

import copy
import dataclasses
import functools
import importlib
import json
import sys

import pytest
import torch
import torch.nn.functional as F

import pretrain_vlm
from megamm import UserError
from megamm.commands.main import main as megamm_main
from megamm.flags.parser import parse_flags
from megamm.objectives import Needs, register
from megamm.objectives.tasks import Task, tasks
from megamm.training.setup.recipe import read_recipe
from tests.support import oracle
from tests.support.launch import launch, train, words
from tests.support.parity import BASE, assert_close_per_tensor

WEIGHT = 30.0  # So large that the drift of two small steps shows in the gradients.
ANCHORED = f"--task anchored --anchor-weight {WEIGHT} --clip-grad 0 --weight-decay 0"


def anchored_main(*args, **kwargs):
    importlib.import_module("examples.pretrain_anchored")
    pretrain_vlm.main(*args, **kwargs)


def token_losses(model, sample):
    labels = sample["labels"][0, 1:]
    logits = model(**{name: x for name, x in sample.items() if name != "labels"}, use_cache=False).logits[0, :-1]
    return F.cross_entropy(logits[labels != -100].double(), labels[labels != -100], reduction="none")


def test_it_gives_plain_hfs_numbers_and_resumes_against_its_first_weights(tmp_path, tiny, data):
    folder = tiny("qwen3_vl")
    flags = (BASE, ANCHORED, "--hf-model", folder, "--train-data-path", data, "--train-iters 3")
    flags += ("--save", tmp_path / "saved", "--load", tmp_path / "saved")
    layout = "--pipeline-model-parallel-size 2 --context-parallel-size 2 --exit-interval 2"
    first = train(tmp_path, *flags, layout, ranks=4, record=(1, 2), main=anchored_main).succeeded()
    second = train(tmp_path, *flags, record=(3,), main=anchored_main).succeeded()

    model, samples = oracle.load_model(folder, dtype=torch.float32), oracle.load_samples(folder, data) * 9
    start, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-5, weight_decay=0)
    for run, line in [*((first, line) for line in first.steps), (second, *second.steps)]:
        step, samples = samples[: line["samples"]], samples[line["samples"] :]
        losses, anchors = (torch.cat([token_losses(one, sample) for sample in step]) for one in (model, start))
        drift = (losses - anchors.detach()).square().mean() / 2
        optimizer.zero_grad()
        (losses.mean() + WEIGHT * drift).backward()
        assert line["loss"] == pytest.approx((losses.mean() + WEIGHT * drift).item(), rel=1e-5)
        assert line["drift"] == pytest.approx(drift.item(), rel=1e-3, abs=1e-10)
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        assert_close_per_tensor(run.gradients(line["iteration"]), gradients, 1e-4, 1e-6)
        optimizer.step()
    assert line["iteration"] == 3 and WEIGHT * line["drift"] > 1e-2


def plan_with_installed_package(site, flags, folder):
    sys.path.insert(0, str(site))
    importlib.import_module("megamm.objectives.tasks")._import_installed.cache_clear()
    megamm_main(flags)


def test_an_installed_packages_objective_is_planned_with_no_second_copy_under_lora(tmp_path, tiny):
    (package := tmp_path / "anchored-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: anchored\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[megamm.objectives]\nanchored = examples.pretrain_anchored\n")

    def memory(flags):
        flags = words("plan --gpus 1 --gpu-memory 8 --json --dry-run --hf-model", tiny("llava"), ANCHORED, flags)
        run = launch(functools.partial(plan_with_installed_package, tmp_path, flags), tmp_path).succeeded()
        return json.loads(run.outputs[0])["layouts"][0]["memory_bytes"]

    full, lora = memory("--seq-length 16"), memory("--seq-length 16 --lora-rank 1")
    assert full["teacher"] > full["weights"] and lora["teacher"] < lora["weights"] / 2


def test_a_name_is_not_registered_twice():
    with pytest.raises(UserError, match="--task classification is registered already"):
        register("classification", lambda objective, setup: objective)


def test_lora_dropout_is_refused_where_the_objective_turns_dropout_off(monkeypatch, tiny):
    def steady(objective, setup):
        return dataclasses.replace(objective, needs=Needs(dropout=False))

    monkeypatch.setitem(tasks(), "steady", Task(steady))
    flags = words("--hf-model", tiny("llava"), BASE, "--task steady --lora-rank 2 --lora-dropout")
    assert read_recipe(parse_flags([*flags, "0"])).objective.architecture.lora
    with pytest.raises(UserError, match="--lora-dropout has no effect, as --task steady"):
        read_recipe(parse_flags([*flags, "0.1"]))
