"""The jobs that run megamm, as its users do."""

import contextlib
import io
import json

import pretrain_vlm
from benchmarks import long_packs
from benchmarks.gpu.jobs import Send
from benchmarks.gpu.steps import Step, Stopwatch
from megamm.commands.plan import command
from megamm.errors import UserError

from megatron.training.callbacks import Callback, CallbackContext


def train(send: Send, flags: list[str]) -> None:
    """Sends each `Step`."""
    stopwatch = Stopwatch()

    class Reporter(Callback):
        def on_train_step_end(self, context: CallbackContext) -> None:
            seconds, line = stopwatch.lap(), context.user_state["metrics"]
            mfu = line["mfu"] * line["seconds"] / seconds  # Its own time leaves out what lies between steps.
            send(Step(line["tokens"], seconds, line["loss"], line["grad_norm"], line["peak_memory_bytes"], mfu))

    pretrain_vlm.main(flags, callbacks=[Reporter()])


def plan(send: Send, flags: list[str]) -> None:
    """Sends the bytes that `megamm plan` expects the layout as given to hold."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            command.run([*flags, "--gpus", "1", "--context-parallel-size", "1", "--top", "1", "--json"])
        except UserError:
            if not output.getvalue():  # Where it finds that nothing fits, it has printed its figures first.
                raise
    send(json.loads(output.getvalue())["given"]["memory_bytes"])


def time_long_packs(send: Send, flags: list[str], rounds: int) -> None:
    """Sends the table's lines."""
    for line in long_packs.measure(flags, rounds):
        send(line)
