"""Sends the metrics to TensorBoard, Weights & Biases and SwanLab. As in Megatron, the last rank does."""

import contextlib
import importlib.util
import json
import re
import secrets
import sys
import textwrap
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any
from unittest import mock

from megamm.checkpoint.megatron_checkpoint import Checkpoint
from megamm.compat.tensorboard_writer import wrap_tensorboard_writer
from megamm.config import Config
from megamm.errors import UserError
from megamm.flags.megatron_args import recorded_settings

from megatron.training.callbacks import Callback, CallbackContext

_CLOSING_SECONDS = 10  # of a run that has failed, and must end
_IN_MEGATRONS_WORDS = ("grad_norm", "lr")  # It writes these to TensorBoard as grad-norm and learning-rate.


def check_clients(config: Config) -> None:
    for client in ("wandb", "swanlab"):
        if config.value_of(f"--{client}-project") and importlib.util.find_spec(client) is None:
            raise UserError(f"--{client}-project needs the {client} package. Install it: pip install {client}")


def run_id_for(resumed: Checkpoint | None) -> str:
    """Checkpoints keep it, so that a resumed run continues its curves."""
    return (resumed and resumed.manifest.get("run_id")) or secrets.token_hex(11)[:21]


class Trackers(Callback):
    def __init__(self, config: Config, run_id: str) -> None:
        self._board: Any = None
        self._wandb: Any = None
        self._swanlab: Any = None
        is_last = config.rank == config.world_size - 1
        if is_last and config.watching.wandb_project:
            self._wandb = _started("wandb", _start_wandb, config, run_id)
        if is_last and config.watching.swanlab_project:
            self._swanlab = _started("swanlab", _start_swanlab, config, run_id)

    def on_setup_start(self, context: CallbackContext) -> None:
        self._board = wrap_tensorboard_writer(lambda writer: _Expendable("TensorBoard", writer))

    def log(self, line: dict[str, Any], reported: Collection[str]) -> None:
        """Sends a line to the trackers. Megatron itself writes to TensorBoard what the loss_func has `reported`."""
        step = line["iteration"]
        values = {key: value for key, value in line.items() if isinstance(value, int | float) and key != "iteration"}
        if self._board:
            for key in values.keys() - {*reported, *_IN_MEGATRONS_WORDS}:
                self._board.add_scalar(key, values[key], step)
            if "loss" not in line:
                self._board.flush()
        if self._wandb:  # Its own step may not go back, as ours does after a kill.
            self._wandb.log({"iteration": step, **values})
        if self._swanlab:
            self._swanlab.log(values, step=step)

    def log_table(self, name: str, rows: list[dict[str, str]], step: int) -> None:
        """Shows rows of text, which all have the same keys."""
        if not rows:
            return
        texts = ["\n".join(f"{key}: {text}" for key, text in row.items()) for row in rows]
        if self._board:  # It renders Markdown, in which an indented block stays text.
            self._board.add_text(name, textwrap.indent("\n\n".join(texts), "    "), step)
        if self._wandb:
            import wandb

            table = wandb.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
            self._wandb.log({"iteration": step, name: table})
        if self._swanlab:
            import swanlab

            self._swanlab.log({name: [swanlab.Text(text) for text in texts]}, step=step)

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()
        if self._swanlab:
            self._swanlab.finish()

    def close_as_failed(self) -> None:
        def close() -> None:
            for tracker, last_call in (
                (self._board, lambda client: client.flush()),
                (self._wandb, lambda client: client.finish(exit_code=1)),
                (self._swanlab, lambda client: client.finish("crashed", error="see the run's output")),
            ):
                with contextlib.suppress(Exception):  # It would only hide the error that matters.
                    last_call(tracker.client)

        thread = threading.Thread(target=close, daemon=True)
        thread.start()
        thread.join(_CLOSING_SECONDS)


class _Expendable:
    """Passes calls on to a client until one fails. From then on it is false, and training goes on without it."""

    def __init__(self, name: str, client: Any) -> None:
        self._name, self.client = name, client

    def __bool__(self) -> bool:
        return self.client is not None

    def __getattr__(self, name: str) -> Any:
        if self and not callable(value := getattr(self.client, name)):
            return value

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return getattr(self.client, name)(*args, **kwargs) if self else None
            except Exception as error:
                self.client = None
                print(f"notice: {self._name} has failed and gets no more metrics: {error!r}", file=sys.stderr)

        return call


def _started(client: str, start: Callable[..., Any], config: Config, run_id: str) -> _Expendable:
    save = config.checkpoints.local_save
    folder = config.value_of(f"--{client}-save-dir") or (save and str(Path(save, client)))
    recorded = json.loads(json.dumps(recorded_settings(config), default=str))
    try:
        if folder:  # wandb would fall back to a temporary one
            Path(folder).mkdir(parents=True, exist_ok=True)
        with mock.patch.object(sys, "argv", [*sys.argv[:1], *config.recorded_argv]):  # which W&B would upload
            return _Expendable(client, start(config, run_id, folder, recorded))
    except Exception as error:
        raise UserError(
            f"--{client}-project: {client} could not start: {' '.join(str(error).split())}\n"
            f"Check the --{client}-* flags, run `{client} login`, or set {client.upper()}_MODE=offline."
        ) from None


def _start_wandb(config: Config, run_id: str, folder: str | None, recorded: dict[str, Any]) -> Any:
    import wandb

    named = re.sub(r"[/\\#?%:;,']", "-", config.watching.wandb_name or "").strip()  # Megatron's rule: a name is one run
    run = wandb.init(
        project=config.watching.wandb_project,
        entity=config.watching.wandb_entity,
        name=config.watching.wandb_name,
        id=config.watching.wandb_run_id or named or run_id,
        resume="allow",
        dir=folder,
        config=recorded,
        settings=wandb.Settings(console="off"),  # An error may quote a row, or a signed URL.
    )
    run.define_metric("*", step_metric="iteration")
    return run


def _start_swanlab(config: Config, run_id: str, folder: str | None, recorded: dict[str, Any]) -> Any:
    import swanlab

    settings: dict[str, Any] = {"terminal": swanlab.Settings.Terminal(proxy_type="none")}  # as for W&B
    if config.script_settings or config.recorded_argv != config.argv:  # This probe would upload the line from /proc.
        settings["probe"] = {"runtime": False}
    return swanlab.init(
        project=config.watching.swanlab_project,
        workspace=config.watching.swanlab_workspace,
        name=config.watching.swanlab_name,
        id=run_id,
        resume="allow",
        log_dir=folder,
        config=recorded,
        settings=swanlab.Settings(**settings),
    )
