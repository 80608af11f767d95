"""One job at a time writes to a `--save` folder, and only a living job keeps others out."""

import errno
import fcntl
import os
import signal
import time

import pytest

from megamm.checkpoint import lock
from megamm.checkpoint.lock import sole_writer
from megamm.errors import UserError
from tests.support.launch import CONTEXT, train
from tests.support.parity import BASE


def test_a_second_job_is_refused_before_it_writes_and_runs_once_the_first_is_done(tmp_path, tiny, data):
    saved = tmp_path / "saved"
    flags = "--hf-model", tiny("llava"), "--train-data-path", data, BASE, "--train-iters 1 --save", saved
    with sole_writer(saved, print):
        second = train(tmp_path, *flags, ranks=2).refused(f"--save {saved} is in use by another job")
    assert not (second.folder / "megatron.log").exists()
    train(tmp_path, *flags, reuse=True).succeeded()
    with sole_writer(saved, print):  # Its process lives on.
        assert (saved / "iter_0000001").exists()


def hold(folder, connection):
    with sole_writer(folder, print):
        connection.send("held")
        time.sleep(600)


def test_a_killed_job_leaves_no_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_PATIENCE_SECONDS", 0)
    ours, theirs = CONTEXT.Pipe()
    holder = CONTEXT.Process(target=hold, args=(tmp_path, theirs), daemon=True)
    holder.start()
    theirs.close()
    ours.recv()
    with pytest.raises(UserError, match="in use"), sole_writer(tmp_path, print):
        pass
    holder.kill()
    holder.join()
    with sole_writer(tmp_path, pytest.fail):
        assert holder.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_gets_a_notice(tmp_path, monkeypatch, code):
    def flock(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    (tmp_path / ".lock").touch()  # of a killed job
    said = []
    with sole_writer(tmp_path, said.append):
        assert len(said) == 1 and "cannot be locked" in said[0]
