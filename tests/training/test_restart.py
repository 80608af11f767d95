"""A restarted job keeps its work, and a new run keeps another's metrics."""

import functools
import json
import os

import pretrain_vlm
from tests.support.conversations import TEXT_ONLY, write_conversations
from tests.support.launch import train
from tests.support.parity import BASE


def restarted(argv, **hooks):
    """Only rank 0 knows of the restart. The first four words name files that are new in each launch."""
    if os.environ.get("RANK", "0") == "0":
        os.environ["SLURM_RESTART_COUNT"] = "1"
    pretrain_vlm.main(argv[4:], **hooks)


def test_flags_for_the_start_hold_until_the_job_has_saved_and_another_runs_metrics_stay(tmp_path, tiny):
    saved, metrics = tmp_path / "saved", tmp_path / "metrics.jsonl"
    metrics.write_text('{"iteration": 7, "loss": 1.0, "lr": 1.0}\n')
    data = write_conversations(tmp_path / "text.jsonl", TEXT_ONLY)
    flags = "--hf-model", tiny("llama", num_hidden_layers=1), "--train-data-path", data, BASE, "--num-workers 0"
    flags += ("--train-iters 4 --lr-decay-style linear --save-interval 1 --save", saved, "--load", saved)
    run = functools.partial(train, tmp_path, *flags, "--metrics-file", metrics, "--megatron-log", tmp_path / "log")
    run("--exit-interval 2").succeeded()
    for ranks in (1, 2):  # The first finds only the checkpoints of another command.
        run("--ckpt-step 1 --no-load-optim --exit-interval 2", main=restarted, ranks=ranks).succeeded()

    other, *lines = map(json.loads, metrics.read_text().splitlines())
    assert [line["iteration"] for line in (other, *lines)] == [7, 1, 2, 3, 4]
    assert [round(line["lr"] / lines[0]["lr"], 6) for line in lines] == [1, 1, 0.75, 0.5]


def test_a_run_in_stages_goes_on_from_save_without_load(tmp_path, tiny):
    data = write_conversations(tmp_path / "text.jsonl", TEXT_ONLY)
    flags = "--hf-model", tiny("llama", num_hidden_layers=1), "--train-data-path", data, BASE, "--num-workers 0"
    flags += ("""--train-iters 4 --exit-interval 2 --train-stages '{"3": {"lr": 1e-4}}' --save""", tmp_path / "saved")
    same = "--metrics-file", tmp_path / "metrics.jsonl", "--megatron-log", tmp_path / "log"
    for _ in range(2):
        train(tmp_path, *flags, *same, main=restarted).succeeded()
    assert [json.loads(line)["iteration"] for line in same[1].read_text().splitlines()] == [1, 2, 3, 4]
