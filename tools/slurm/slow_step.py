"""A callback that keeps a job's third step going until after the signal has come."""

import os
import time

from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_signal_handler


class SlowStep(Callback):
    def on_train_start(self, context: CallbackContext) -> None:
        print(f"this rank has {len(os.sched_getaffinity(0))} cores", flush=True)

    def on_train_step_start(self, context: CallbackContext) -> None:
        if context.train_state.iteration == 2 and (seconds := os.environ.get("SECONDS_AFTER_SIGNAL")):
            print("step 3 waits for the signal", flush=True)
            while not any(get_signal_handler().signals_received()):
                time.sleep(0.2)
            time.sleep(float(seconds))
