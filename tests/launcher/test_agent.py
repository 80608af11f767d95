"""The launcher with the real torchrun. Each of `launch`'s processes is a node, from which real ranks are forked."""

import functools
import json
import os
import signal
import sys
from pathlib import Path

import pytest

import pretrain_vlm
from megamm.launcher import __main__ as launcher
from megamm.training.ranks import job, roll_call
from tests.support.launch import launch, train, words
from tests.support.parity import BASE

from megatron.training.callbacks import Callback

FORKED = "--run-path --start-method fork"
SLOW_SAVER = """
import os, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.kill(os.getpid(), signal.SIGUSR1)  # Slurm signals every process of a step.
os.kill(os.getppid(), signal.{name})
signal.sigwait([signal.SIGTERM])
time.sleep(1.5)
print("saved")
"""


def node(arguments, folder):
    """It takes `launch`'s place among the processes, and its free port."""
    nodes, number, port = (os.environ.pop(name, "1") for name in ("WORLD_SIZE", "RANK", "MASTER_PORT"))
    if nodes == "1":
        meeting = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    else:
        meeting = f"--nnodes {nodes} --node-rank {number} --master-addr 127.0.0.1 --master-port {port}"
    os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "1"  # in place of 30 s
    sys.argv[1:] = words(meeting, "--max-restarts 1", *arguments)
    launcher.main()


def run_nodes(folder, *arguments, nodes=1):
    return launch(functools.partial(node, arguments), folder, ranks=nodes, timeout=120)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_after_a_signal_the_ranks_get_longer_than_torchrun_would_give_them(tmp_path, name):
    (script := tmp_path / "rank.py").write_text(SLOW_SAVER.format(name=name))
    (output,) = run_nodes(tmp_path, script).succeeded().outputs
    assert "saved" in output and "Traceback" not in output


def test_a_refusal_is_not_tried_again(tmp_path):
    run = run_nodes(tmp_path, FORKED, Path(pretrain_vlm.__file__), "--no-such-flag")
    assert run.codes == [1]
    assert run.outputs[0].count("error: ") == 1 and "not restarting" in run.outputs[0]


class DiesOnce(Callback):
    """The last rank dies before the first checkpoint, and again after it: more often than --max-restarts."""

    def on_train_step_start(self, context):
        job._PATIENCE_SECONDS = roll_call._ANSWER_SECONDS = 0.2  # The other would wait 10 s for the dead one.
        step = context.train_state.iteration + 1
        mark = Path(os.environ["MARKS"], f"died-in-step-{step}")
        if step % 2 == 0 and os.environ["RANK"] == "1" and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)


def test_two_nodes_go_on_after_kills_with_each_step_once_in_the_metrics(tmp_path, tiny, data):
    flags = ("--hf-model", tiny("llava"), "--train-data-path", data, BASE, "--train-iters 4 --num-workers 0")
    wanted = train(tmp_path, *flags, ranks=2, reuse=True).succeeded().steps
    (script := tmp_path / "rank.py").write_text(
        f"import os, pretrain_vlm; from {__name__} import DiesOnce\n"
        f"os.environ['MARKS'] = {str(tmp_path)!r}\n"
        "pretrain_vlm.main(callbacks=[DiesOnce()])"
    )
    saved, metrics = tmp_path / "saved", tmp_path / "metrics.jsonl"
    flags += ("--save", saved, "--load", saved, "--save-interval 2 --exit-signal-handler --metrics-file", metrics)
    run = run_nodes(tmp_path, FORKED, "--", script, *flags, nodes=2).succeeded()

    assert [output.count("restarting from the last checkpoint") for output in run.outputs] == [2, 2]
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    assert [(x["iteration"], x["loss"]) for x in lines] == [(x["iteration"], x["loss"]) for x in wanted]
