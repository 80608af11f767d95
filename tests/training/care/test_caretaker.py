"""Skipped steps and rollbacks, against plain torch that leaves out the same steps, and against an undisturbed run."""

import functools
import json
import math
import signal

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pretrain_vlm
from megamm.checkpoint import lock
from megamm.checkpoint.bucket_series import series_at
from megamm.checkpoint.series import Series
from megamm.storage import as_path
from tests.support import oracle
from tests.support.conversations import TEXT_ONLY, write_conversations
from tests.support.faults import Signal, loss_times
from tests.support.launch import train
from tests.support.layouts import FSDP, OVERLAPPED, UNPACKED, ep, pp
from tests.support.parity import BASE, assert_same_update
from tests.support.tensors import assert_identical

RUN = f"{BASE} {UNPACKED} --global-batch-size 2 --train-iters 17 --lr-decay-style linear"
CARE = (
    "--grad-norm-skip-factor 20 --max-rollbacks 1 --max-bad-steps 3 --iterations-to-skip 1 17 --save-interval 4 "
    "--keep-last-checkpoints 1"
)
CHECKED = "--check-weight-hash-across-dp-replicas-interval 3"
# The checkpoint of step 12 is saved during the rise, and that of step 8 has a skipped step behind it.
FAULTS = {3: math.nan, 8: 1000, 12: 2, 13: 2, 14: 2}
SKIPPED, ROLLBACK = {1: "listed", 3: "not finite", 8: "spike", 17: "listed"}, {14: 8}
KEPT_STEPS = [2, 4, 5, 6, 7, 15, 16]


def decisions(lines, field):
    return {line["iteration"]: line[field] for line in lines if field in line}


def outputs(folder):
    return "--save", folder / "saved", "--load", folder / "saved", "--export-hf", folder / "export"


@functools.cache
def plain_run(model, data):
    """Its schedule, like Megatron's, counts only the steps that it takes."""
    samples = oracle.load_samples(model, data) * 3
    kept = [sample for step in KEPT_STEPS for sample in samples[2 * step - 2 : 2 * step]]
    return oracle.train(model, kept, [2] * len(KEPT_STEPS), schedule=lambda taken: 1 - taken / 17)


def assert_like_plain_torch(lines, model, data, export):
    assert (decisions(lines, "skipped"), decisions(lines, "rolled_back_to")) == (SKIPPED, ROLLBACK)
    assert (lines[-1]["skipped_steps"], lines[-1]["rollbacks"]) == (4, 1)
    expected, trained = plain_run(model, data)
    losses = decisions(lines, "loss")
    assert [losses[step] for step in KEPT_STEPS] == pytest.approx([step.loss for step in expected], rel=1e-5)
    assert_same_update(model, export, trained)


def test_skips_and_a_rollback_give_the_weights_of_plain_torch_without_those_steps(tmp_path, tiny, data):
    """Validation follows the first step, which is skipped while Megatron still has its gathering hooks off."""
    model, saved = tiny("qwen3_vl"), tmp_path / "saved"
    layout = f"{pp(2)} {OVERLAPPED} --eval-interval 1 --eval-iters 1 --log-straggler"
    inputs = "--hf-model", model, "--train-data-path", data, "--valid-data-path", data, RUN, CARE, layout
    checks = f"{CHECKED} --tensorboard-log-interval 100 --tensorboard-dir"
    flags = *inputs, *outputs(tmp_path), checks, tmp_path / "board"
    run = train(tmp_path, *flags, ranks=4, loss_func=loss_times(FAULTS)).succeeded()

    assert_like_plain_torch(run.steps, model, data, tmp_path / "export")
    assert "NaN" not in (run.folder / "metrics.jsonl").read_text()
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert {event.step: event.value for event in board.Scalars("rolled_back_to")} == ROLLBACK
    assert "rolling back to step 8, and passing over the rows of steps 9 to 14" in run.outputs[0]
    rate = run.steps[-1]["lr"]
    assert f"1 rollback(s), the learning rate's schedule ends at its step 7, with {rate:.3g}." in run.outputs[0]
    spike = run.outputs[0].partition("step 8 is skipped: its gradient norm")[2].partition("saved")[0]
    stored = json.loads((saved / "decisions/step_0000008.json").read_text())
    assert stored["rows"] == [f"{data}, line 3", f"{data}, line 4"] and all(row in spike for row in stored["rows"])
    assert sorted(path.stem for path in saved.glob("decisions/*")) == [f"step_{step:07}" for step in (3, 8, 14)]
    assert Series(saved).iterations() == [14, 16, 17]


def test_another_layout_repeats_the_stored_decisions_where_it_would_not_take_them(tmp_path, tiny, data):
    """The first run dies before the rollback's checkpoint. The second has no faults, and goes on from step 4."""
    model, saved = tiny("qwen3_vl_moe"), tmp_path / "saved"
    flags = "--hf-model", model, "--train-data-path", data, RUN, CARE, *outputs(tmp_path), "--keep-last-checkpoints 9"
    first = train(tmp_path, *flags, loss_func=loss_times(FAULTS), callbacks=[Signal(signal.SIGKILL, 14, after=True)])
    assert Series(saved).iterations() == [4, 8, 12]
    second = train(tmp_path, *flags, FSDP, ep(2), "--ckpt-step 4", CHECKED, ranks=2).succeeded()
    assert_like_plain_torch(first.steps[:4] + second.steps, model, data, tmp_path / "export")


def with_a_short_lease(*args, **hooks):
    lock._BEAT_SECONDS = 0.1
    pretrain_vlm.main(*args, **hooks)


def stop_and_kill(run, saved, export):
    """The signal's checkpoint of step 9 is newer than that of step 8 and as good, but an undisturbed run lacks it."""
    again = functools.partial(run, f"--exit-signal-handler --save {saved} --load {saved} --export-hf", export)
    again(callbacks=[Signal(signal.SIGTERM, 9)]).succeeded()
    assert again(callbacks=[Signal(signal.SIGKILL, 14, after=True)]).codes == [-signal.SIGKILL]
    assert series_at(as_path(str(saved))).iterations() == [8, 12]
    assert decisions(again().succeeded().steps, "rolled_back_to") == ROLLBACK


def test_skips_a_rollback_and_kills_leave_no_trace_in_masters_muon_biases_or_the_schedule(tmp_path, tiny):
    data = write_conversations(tmp_path / "text.jsonl", TEXT_ONLY)
    flags = "--hf-model", tiny("deepseek_v3", num_hidden_layers=2), "--train-data-path", data, UNPACKED
    flags += (BASE.replace("--global-batch-size 4", "--step-batch-size-schedule '0:1 700:2'"), "--train-iters 17")
    flags += ("--lr-decay-style linear --bf16 --optimizer muon --moe-router-enable-expert-bias",)
    left_out = " ".join(str(step) for step in range(1, 18) if step not in KEPT_STEPS)
    train(tmp_path, *flags, "--iterations-to-skip", left_out, "--export-hf", tmp_path / "listed").succeeded()
    run = functools.partial(train, tmp_path, *flags, CARE, "--async-save", loss_func=loss_times(FAULTS))
    stop_and_kill(run, tmp_path / "saved", tmp_path / "export")
    assert_identical(tmp_path / "export", tmp_path / "listed")


def test_a_streamed_adapter_with_dropout_in_a_bucket_ends_with_the_bits_of_an_undisturbed_run(tmp_path, tiny, s3):
    data = write_conversations(tmp_path / "text.jsonl", TEXT_ONLY)
    flags = "--hf-model", tiny("llama", num_hidden_layers=1), "--train-data-path", data, RUN, CARE
    flags += ("--streaming --lora-rank 2 --lora-dropout 0.1 --lora-targets q_proj --lr 1e-2",)
    run = functools.partial(train, tmp_path, *flags, loss_func=loss_times(FAULTS), main=s3.main(with_a_short_lease))
    whole = run(*outputs(tmp_path / "whole")).succeeded()
    assert (decisions(whole.steps, "skipped"), decisions(whole.steps, "rolled_back_to")) == (SKIPPED, ROLLBACK)
    stop_and_kill(run, f"{s3.bucket()}/run", tmp_path / "export")
    assert_identical(tmp_path / "export", tmp_path / "whole/export")


def test_a_stage_may_raise_the_loss_and_a_rise_within_it_goes_back_to_its_start(tmp_path, tiny, data):
    flags = "--hf-model", tiny("qwen3_vl"), "--train-data-path", data, RUN, *outputs(tmp_path), "--freeze vision"
    flags += ("--save-interval 100",)
    flags += ("--train-iters 11 --max-rollbacks 1 --max-bad-steps 2 --grad-norm-skip-factor 2 --lr-schedule-per-stage",)
    flags += ("--train-stages", """'{"5": {"freeze": []}}'""")
    factors = {6: 5, 7: 5, 8: 7, 9: 7, 10: 5, 11: 5}
    run = train(tmp_path, *flags, loss_func=loss_times(factors)).succeeded()
    assert (decisions(run.steps, "skipped"), decisions(run.steps, "rolled_back_to")) == ({}, {9: 5})
    assert [line["lr"] for line in run.steps[9:]] == [line["lr"] for line in run.steps[5:7]]


def test_a_run_that_cannot_recover_gives_up_and_goes_on_once_the_cause_is_gone(tmp_path, tiny, data):
    flags = "--hf-model", tiny("llava"), "--train-data-path", data, RUN, *outputs(tmp_path)
    flags += ("--max-rollbacks 1 --max-bad-steps 3 --train-iters 12 --save-interval 100",)
    broken = train(tmp_path, *flags, ranks=2, loss_func=loss_times(dict.fromkeys(range(5, 13), math.inf)))
    broken.refused(
        "gives up: by step 10, skips and high losses outnumber ordinary steps by 3", "back to step 7", f"{data}, line 8"
    )
    assert decisions(broken.steps, "rolled_back_to") == {7: 2}
    mended = train(tmp_path, *flags).succeeded()
    assert "the steps after step 7 are judged anew" in mended.outputs[0] and not decisions(mended.steps, "skipped")


def test_a_short_run_that_skips_all_its_steps_is_an_error(tmp_path, tiny, data):
    flags = (
        "--hf-model",
        tiny("llava"),
        "--train-data-path",
        data,
        RUN,
        "--train-iters 2 --grad-norm-skip-threshold 1e-9",
    )
    train(tmp_path, *flags, "--export-hf", tmp_path / "export").refused("gives up", "--max-rollbacks")
    assert not (tmp_path / "export/config.json").exists()
