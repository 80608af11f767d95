"""Puts a batch job back in Slurm's queue, and gives the ranks the cores of all the node's tasks."""

import functools
import logging
import operator
import os
import re
import subprocess

_LOG = logging.getLogger(__name__)


def take_cores_of_all_tasks() -> None:
    """Under `srun --ntasks-per-node=8` one task starts the node's ranks, and Slurm has bound it to an eighth."""
    if os.environ.get("SLURM_CPU_BIND_TYPE") == "mask_cpu:" and (masks := os.environ.get("SLURM_CPU_BIND_LIST")):
        cores = functools.reduce(operator.or_, (int(mask, 16) for mask in masks.split(",")))
        os.sched_setaffinity(0, [core for core in range(cores.bit_length()) if cores >> core & 1])


def requeue(has_saved: bool, is_saving: bool = False) -> None:
    """Requeues a job that Slurm has asked to stop. Call it once the ranks have, or earlier with `is_saving`.

    While they save, only a job that is past its time limit is requeued, since it may not live to ask later.
    """
    if "SLURM_JOB_ID" not in os.environ or (job := _scontrol("show", "job", _job_id())) is None:
        return
    is_past_limit = "Reason=TimeLimit" in job
    is_ending = re.search(r"JobState=(?!RUNNING)", job)  # cancelled, or requeued by Slurm itself
    if re.search(r"\b(Requeue|BatchFlag)=0", job) or ((is_saving or is_ending) and not is_past_limit):
        return
    if has_saved or re.search(r"PreemptTime=\d", job):
        _LOG.info("requeueing job %s", _job_id())
        _scontrol("requeue", _job_id())
    elif not is_saving:
        _LOG.info(
            "job %s is not requeued: it was stopped before it had saved a step, and might be so for ever. "
            "Its --time must cover the start, a step, and the seconds of its --signal.",
            _job_id(),
        )


def _job_id() -> str:
    """The plain number of an array's last task would name the whole array."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def _scontrol(*words: str) -> str | None:
    try:
        return subprocess.run(["scontrol", *words], check=True, capture_output=True, text=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or str(error)
        _LOG.info("`scontrol %s` failed (%s), so the job may not be requeued.", " ".join(words), cause.strip())
        return None
