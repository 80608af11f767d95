"""When a job goes back in the queue. `make slurm` runs the same under a real Slurm."""

import os

import pytest

from megamm.launcher import slurm

RUNNING = "JobId=42 JobState=RUNNING Reason=None Requeue=1 Restarts=0 BatchFlag=1 PreemptTime=None"
ENDING = RUNNING.replace("RUNNING", "COMPLETING")
PAST_LIMIT = ENDING.replace("Reason=None", "Reason=TimeLimit")


def requeued(tmp_path, monkeypatch, job, **state):
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\n[ $1 = show ] && echo {job} || echo $2 >> {tmp_path}/ids\n")
    (tmp_path / "scontrol").chmod(0o755)
    (tmp_path / "ids").touch()
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    slurm.requeue(**{"has_saved": True, **state})
    return (tmp_path / "ids").read_text().split()


@pytest.mark.parametrize(
    ("job", "state", "ids"),
    [
        pytest.param(RUNNING, {}, ["42"], id="warned-of-its-limit"),
        pytest.param(RUNNING, {"is_saving": True}, [], id="not-before-the-save"),
        pytest.param(RUNNING, {"has_saved": False}, [], id="too-short-to-take-a-step"),
        pytest.param(RUNNING.replace("Time=None", "Time=2026"), {"has_saved": False}, ["42"], id="preempted-early"),
        pytest.param(PAST_LIMIT, {"is_saving": True}, ["42"], id="about-to-be-killed"),
        pytest.param(ENDING, {}, [], id="cancelled"),
        pytest.param(RUNNING.replace("Requeue=1", "Requeue=0"), {}, [], id="no-requeue"),
        pytest.param(RUNNING.replace("BatchFlag=1", "BatchFlag=0"), {}, [], id="srun"),
    ],
)
def test_a_stopped_job_is_requeued_where_it_can_get_further(tmp_path, monkeypatch, job, state, ids):
    assert requeued(tmp_path, monkeypatch, job, **state) == ids


def test_of_an_array_only_this_task_is_requeued(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "42")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    assert requeued(tmp_path, monkeypatch, RUNNING) == ["42_3"]
