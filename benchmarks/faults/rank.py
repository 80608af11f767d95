"""`pretrain_vlm.py`, but it says what it is about to do, and waits a moment, so that a fault can be aimed at that."""

import math
import os
import signal
import sys
import time
from argparse import ArgumentParser
from typing import Any

import pretrain_vlm
from tests.support.faults import loss_times

from megatron.training.callbacks import Callback, CallbackContext

_TIMEOUT_MINUTES = 0.15  # The command line takes whole minutes.
_WAIT_SECONDS = 0.03
_LOSS_FACTORS = {8: 100, 13: math.nan, 14: math.nan, 15: math.nan}  # by step: a spike, and cause for a rollback


class Announcer(Callback):
    def __init__(self) -> None:
        self._step, self._process = 0, os.getpid()
        sys.addaudithook(self._on_audit)
        self._announce("start-up")

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._step = context.train_state.iteration + 1
        self._announce("step")

    def on_eval_start(self, context: CallbackContext) -> None:
        self._announce("validation")

    def _on_audit(self, event: str, args: Any) -> None:
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and os.getpid() == self._process:
            if ".partial-export/" in str(args[0]):
                self._announce("export")
            elif str(args[0]).endswith(".distcp"):
                self._announce("save")

    def _announce(self, moment: str) -> None:
        os.write(1, f"\n@ {moment} {self._step} {os.environ['RANK']} {os.getpid()}\n".encode())
        time.sleep(_WAIT_SECONDS)


def shorten_timeout(parser: ArgumentParser) -> None:
    parser.set_defaults(distributed_timeout_minutes=_TIMEOUT_MINUTES)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A forked rank has inherited the launcher's handler.
    pretrain_vlm.main(loss_func=loss_times(_LOSS_FACTORS), extra_args_provider=shorten_timeout, callbacks=[Announcer()])
