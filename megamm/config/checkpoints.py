"""The flags for saving, resuming and exporting."""

import argparse
import signal
from typing import Literal

from megamm.config.rules import ANY_MODEL, POSITIVE, Condition, Range, must_be, needs
from megamm.config.section import Section, flag, megatron
from megamm.storage import AnyPath, as_path, is_url

ExportDtype = Literal["float32", "bfloat16", "float16"]
Step = int | Literal["best"]
_SAVE, _LOAD = needs("--save"), needs("--load")
_NO_REQUESTS = "SIGKILL SIGSTOP SIGSEGV SIGBUS SIGFPE SIGILL SIGABRT SIGCHLD SIGPIPE"
_WEIGHTS = Condition(
    "needs --load or --pretrained-checkpoint. Add one, or remove this flag",
    lambda c: c.checkpoints.load or c.checkpoints.pretrained,
)


def step_or_best(text: str) -> Step:
    try:
        return "best" if text == "best" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text} is neither a step's number nor `best`") from None


# fmt: off
class CheckpointFlags(Section, topic="checkpoints", reach=ANY_MODEL):
    save: str | None = megatron("* --save DIR", "Write Megatron checkpoints here.")
    save_interval: int | None = megatron("* --save-interval N", "Every N steps. Default: only at the end.", POSITIVE,
        _SAVE)
    load: str | None = megatron("* --load DIR",
        "Resume from here. With --save the same, one command starts or resumes.")
    export: AnyPath | None = flag("--export-hf DIR", "At the end, write the model for from_pretrained.", parse=as_path)
    export_dtype: ExportDtype | None = flag("--export-dtype DTYPE",
        "float32, bfloat16 or float16. Default: the source's, or fp32 if trained so.", needs("--export-hf"))
    keep_last: int | None = flag("--keep-last-checkpoints N", "Delete all but the last N (and the best).", POSITIVE,
        _SAVE)
    retain_interval: int | None = megatron("--save-retain-interval N",
        "Keep the checkpoints of every Nth step. Each other is deleted once the next is saved.", POSITIVE,
        Condition("{} must be a multiple of --save-interval. Change it, or give that",
            lambda c: (every := c.checkpoints.save_interval) and (c.checkpoints.retain_interval or 0) % every == 0))
    keep_best: bool = flag("--keep-best-checkpoint", "Save and keep the best step, by --best-metric.", _SAVE)
    on_changed_data: Literal["error", "continue", "restart"] = flag("--on-changed-data ACTION",
        "On resuming: error, continue with the untrained rows, or restart the data.",
        _LOAD, default="error")
    pretrained: str | None = megatron("--pretrained-checkpoint DIR", "Start from these weights when --load holds none.")
    step: Step | None = megatron("--ckpt-step N|best", "Load that step. Default: the latest.",
        must_be("above 0", lambda x: x == "best" or x > 0), _LOAD, parse=step_or_best)
    finetune: bool = megatron("--finetune", "Take only the weights from --load, and start at step 0.", _WEIGHTS)
    no_load_optim: bool = megatron("--no-load-optim", "Resume with a fresh optimizer and schedule.", _WEIGHTS)
    no_load_rng: bool = megatron("--no-load-rng", "Resume without the random state.", _WEIGHTS)
    no_save_optim: bool = megatron("--no-save-optim", "Leave the optimizer's state out of checkpoints.", _SAVE)
    no_save_rng: bool = megatron("--no-save-rng", "Leave the random state out.", _SAVE)
    async_save: bool = megatron("--async-save", "Write in the background, from a copy in host memory.", _SAVE)
    exit_on_sigterm: bool = megatron("--exit-signal-handler", "On SIGTERM, finish the step, save and stop.")
    exit_signal: str | None = megatron("--exit-signal NAME", "Do that on this signal too, such as SIGUSR1.",
        Range("{} is no request to stop that a process can answer. Use one such as SIGUSR1",
            lambda x: x in signal.Signals.__members__ and x not in _NO_REQUESTS.split()))
    exit_interval: int | None = megatron("--exit-interval N", "Save and stop at each multiple of N steps.", POSITIVE)
    exit_minutes: int | None = megatron("--exit-duration-in-mins N", "Save and stop after N minutes.", POSITIVE)
    format: str = megatron("--ckpt-format torch_dist", "The only format.",
        needs("--ckpt-format torch_dist", "supports only torch_dist. Give that, or remove it"), default="torch_dist")
    reshardable: bool = megatron("--dist-ckpt-optim-fully-reshardable",
        "Always on: a checkpoint resumes in any layout.")
    override_schedule: bool = megatron("--override-opt-param-scheduler",
        "Always on: the schedule follows the flags, not the checkpoint.")

    @property
    def exit_on_signal(self) -> bool:
        return self.exit_on_sigterm or self.exit_signal is not None

    @property
    def local_save(self) -> str | None:
        """Returns --save if logs can be kept in it, which in a bucket they cannot."""
        return None if self.save and is_url(self.save) else self.save
