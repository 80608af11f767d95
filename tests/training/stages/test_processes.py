import os
import signal
import time

import torch

from megamm.training.stages.processes import answer, ask_a_child
from tests.support.launch import launch


def ask_after_threads_have_run(folder):
    torch.set_num_threads(2)
    torch.ones(1 << 20).sum()
    if (value := ask_a_child()) is None:
        answer(int(torch.ones(1 << 20).sum()) >> 18)
    assert value == 4


def signal_the_parent(folder):
    if ask_a_child() is None:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
        time.sleep(0.5)  # until the parent waits
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(60)


def test_a_child_can_use_threads_that_its_parent_has_used(tmp_path):
    launch(ask_after_threads_have_run, tmp_path, timeout=60).succeeded()


def test_a_signal_to_the_rank_reaches_its_child_whose_exit_code_is_the_ranks(tmp_path):
    assert launch(signal_the_parent, tmp_path).codes == [7]
