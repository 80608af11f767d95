"""`--skip-train` gives a training run's figures, and leaves its files alone."""

import functools
import re

import pytest

import pretrain_draft
import pretrain_vlm
from megamm import UserError
from megamm.flags.parser import parse_flags
from megamm.training.evaluation.criterion import read_criterion
from megamm.training.setup.datasets import datasets_from_flags
from megamm.training.setup.recipe import read_recipe
from tests.support.conversations import write_conversations, write_rows
from tests.support.launch import train, words
from tests.support.layouts import ALL_STAGES, FSDP, OVERLAPPED, ep, pp
from tests.support.preferences import write_pairs
from tests.support.replies import read_lines

from megatron.training.callbacks import Callback

BASE = "--seq-length 160 --global-batch-size 2 --num-workers 0"


class HasNoOptimizer(Callback):
    def on_data_init_start(self, context):
        assert context.optimizer is None
        assert not any(hasattr(x, "main_grad") for model in context.model for x in model.parameters())


validate = functools.partial(train, callbacks=[HasNoOptimizer()])


def files_in(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


@pytest.mark.parametrize("kind", [f"{pp(2)} {ALL_STAGES} {OVERLAPPED} --bf16", f"{FSDP} --lora-rank 2"])
def test_a_runs_command_validates_its_checkpoints_and_changes_none_of_its_files(tmp_path, tiny, data, kind):
    out, valid = tmp_path / "out", write_conversations(tmp_path / "valid.jsonl", (1, 0, 2))
    command = ("--hf-model", tiny("llava"), BASE, kind, "--train-data-path", data, "--valid-data-path", valid)
    command += (f"--save {out}/saved --load {out}/saved --export-hf {out}/model --keep-best-checkpoint",)
    command += ("--lr 1e-2 --train-iters 2 --eval-interval 1 --save-interval 1 --eval-generate cer",)
    command += ("--eval-max-new-tokens 3",)
    first, last = (x for x in train(tmp_path, *command, ranks=2, reuse=True).succeeded().lines if "valid_loss" in x)
    before = files_in(out)
    borrowed = *command, f"--skip-train --keep-last-checkpoints 1 --tensorboard-dir {out}/board"
    step, wanted = ("best", last) if "lora" in kind else (1, first)
    run = validate(tmp_path, *borrowed, f"--ckpt-step {step}", ranks=2).succeeded()
    assert run.lines == [wanted] and first != last
    assert re.search("notice: --skip-train.* --export-hf .* --lr .*--save ", run.outputs[0])
    assert files_in(out) == before


def test_a_command_that_has_not_run_yet_scores_its_model_and_needs_no_training_flags(tmp_path, tiny, data):
    model, saved = ("--hf-model", tiny("llava"), BASE, "--own-forward"), tmp_path / "saved"
    still = "--lr 0 --train-iters 1 --train-data-path", data, "--test-data-path", data
    wanted = train(tmp_path, *model, *still, reuse=True).succeeded().lines[-1]
    for rows in (("--test-data-path", data), ("--split 0,0,1 --data-path", 1, data)):
        flags = "--skip-train", *rows, "--save", saved, "--load", saved
        assert validate(tmp_path, *model, *flags, reuse=True).succeeded().lines == [wanted | {"iteration": 0}]
    assert not saved.exists()


@pytest.mark.parametrize("task", ["preference", "classification", "distillation", "draft"])
def test_each_objective_validates_and_reports_the_figures_that_best_metric_offers(tmp_path, tiny, task):
    rows = write_conversations(tmp_path / "rows.jsonl", (1, 0))
    model, flags, ranks = tiny("llava"), "--draft-layers 1 --draft-block-size 3", 1
    if task == "preference":
        rows, flags = write_pairs(rows, (1, 0)), "--task preference --preference-loss mpo"
    elif task == "classification":
        write_rows(rows, [{"messages": row["messages"][:1], "label": 1} for row in read_lines(rows)])
        flags = "--task classification --num-labels 2"
    elif task == "distillation":
        model, ranks = tiny("qwen3_5_moe"), 2
        flags = f"--moe-z-loss-coeff 0.1 --mtp-num-layers 1 --teacher-model {model} --kd-on-policy 1"
    flags = "--hf-model", model, BASE, flags, "--skip-train --valid-data-path", rows
    main, layout = pretrain_draft.main if task == "draft" else pretrain_vlm.main, ep(2) if ranks > 1 else ""
    run = validate(tmp_path, *flags, layout, main=main, ranks=ranks, reuse=True).succeeded()
    (line,) = run.lines
    assert ("leaves --kd-on-policy unused" in run.outputs[0]) == (task == "distillation")

    config = parse_flags(
        words(*flags, "--lr 1 --train-iters 1 --best-metric x"), task=task if task == "draft" else None
    )
    with pytest.raises(UserError) as refusal:
        read_criterion(config, read_recipe(config).objective, datasets_from_flags(config.data)[1], False)
    assert set(re.findall(r"valid_\w+", str(refusal.value))) == line.keys() - {"iteration"}


def test_a_run_with_nothing_to_validate_is_refused(tmp_path, tiny, data):
    run = train(tmp_path, "--hf-model", tiny("llava"), BASE, "--skip-train --train-data-path", data)
    run.refused("--skip-train has nothing to validate")
