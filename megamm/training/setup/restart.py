"""A restart repeats the command line, whose flags for a start, such as `--ckpt-step`, would undo the work since."""

import os

from megamm.checkpoint.megatron_checkpoint import find_checkpoint
from megamm.config import Config
from megamm.parallel.before_groups import from_rank_0
from megamm.storage import as_path
from megamm.training.ranks.job import Job

_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


def going_on(config: Config) -> Config:
    """Has a run take over all of the latest checkpoint in `--save`, however the job began."""
    whole_state = {"finetune": False, "ckpt_step": None, "no_load_optim": False, "no_load_rng": False}
    return config.with_values(load=config.checkpoints.save, **whole_state)


def after_restart(config: Config, job: Job) -> Config:
    """Goes on if the job has been restarted, and has saved before. Every rank must call it, after `job.meet`."""
    save = config.checkpoints.save
    if not save or going_on(config).checkpoints == config.checkpoints:
        return config
    with job.sharing_work("restart"):  # Each node counts its restarts for itself.
        step = from_rank_0(lambda: _step_saved_before_restart(save, config.command_checksum))
    if step is None:
        return config
    job.say(f"notice: the job has been restarted, and goes on from its own checkpoint of step {step}")
    return going_on(config)


def _step_saved_before_restart(save: str, command: int) -> int | None:
    if all(os.environ.get(name, "0") == "0" for name in _RESTART_COUNTS):
        return None
    latest = find_checkpoint(as_path(save), None)
    return latest.iteration if latest and latest.manifest.get("command") == command else None
