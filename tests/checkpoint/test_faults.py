"""Kills, full disks and damage never cost the last good checkpoint, and never pass in silence."""

import functools
import itertools
import os
import pickle
import resource
import shutil
import signal
import sys

import pytest
import torch.distributed as dist

from megamm import UserError
from megamm.checkpoint.manifest import file_checksum, read_manifest, write_manifest
from megamm.checkpoint.megatron_checkpoint import find_checkpoint
from megamm.commands import export
from tests.support.launch import launch, train
from tests.support.tensors import assert_identical

from megatron.core import dist_checkpointing
from megatron.training.callbacks import Callback

FLAGS = "--seq-length 140 --train-iters 4 --lr 1e-3 --num-workers 0 --save-interval 1 --keep-last-checkpoints 1"


@pytest.fixture(scope="module")
def first_step(tmp_path_factory, tiny, data):
    """(flags, a folder with the checkpoint of step 1, the losses of the whole run)"""
    folder = tmp_path_factory.mktemp("first-step")
    flags = ("--hf-model", tiny("llava", max_shard_size="100KB"), "--train-data-path", data, FLAGS)
    train(folder, *flags, "--save", folder / "saved", "--exit-interval 1").succeeded()
    whole = train(folder, *flags, "--save", folder / "whole").succeeded()
    return flags, folder / "saved", [line["loss"] for line in whole.steps]


def watch_changes(root, action):
    """Calls `action` before each change to a file under `root`: every state that a kill can leave behind."""
    busy = []

    def hook(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        changes = writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
        inside = changes and (str(args[0]).startswith(str(root)) or event in ("os.remove", "os.rmdir"))
        if inside and not busy:
            busy.append(True)
            action()
            busy.clear()

    sys.addaudithook(hook)


def copy_every_state(root, copies):
    numbers = itertools.count()
    watch_changes(root, lambda: shutil.copytree(root, copies / str(next(numbers))))


class Watches(Callback):
    def __init__(self, start):
        self.start = start

    def on_train_start(self, context):
        self.start()


def test_every_moment_of_a_save_leaves_a_sound_checkpoint(tmp_path, first_step):
    flags, original, _ = first_step
    saved = shutil.copytree(original, tmp_path / "saved")
    watcher = Watches(functools.partial(copy_every_state, saved, tmp_path / "states"))
    train(tmp_path, *flags, "--save", saved, "--load", saved, "--exit-interval 2", callbacks=[watcher]).succeeded()
    found = [find_checkpoint(state) for state in (tmp_path / "states").iterdir()]
    assert len(found) > 20
    assert {checkpoint.iteration for checkpoint in found} == {1, 2}
    for checkpoint in found:
        checkpoint.verify()


def kill_when(root, pattern):
    watch_changes(root, lambda: any(root.glob(pattern)) and os.kill(os.getpid(), signal.SIGKILL))


@pytest.mark.parametrize(
    ("pattern", "mode"),
    [("*.partial/*.distcp", ""), ("*.partial/*.distcp", "--async-save"), ("iter_0000002", ""), ("*.deleting", "")],
    ids=["while-writing", "while-writing-in-the-background", "before-naming-the-latest", "while-pruning"],
)
def test_the_same_command_resumes_after_sigkill(tmp_path, first_step, pattern, mode):
    flags, original, losses = first_step
    saved = shutil.copytree(original, tmp_path / "saved")
    same = (*flags, "--save", saved, "--load", saved, mode)
    assert train(tmp_path, *same, callbacks=[Watches(functools.partial(kill_when, saved, pattern))]).codes == [-9]
    rest = [line["loss"] for line in train(tmp_path, *same).succeeded().steps]
    assert rest in (losses[1:], losses[2:])
    assert [path.name for path in saved.glob("iter_*")] == ["iter_0000004"]


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))


@pytest.mark.parametrize("mode", ["", "--async-save"])
def test_a_full_disk_ends_the_run_and_keeps_the_last_checkpoint(tmp_path, first_step, mode):
    flags, original, losses = first_step
    saved = shutil.copytree(original, tmp_path / "saved")
    same = (*flags, "--save", saved, "--load", saved, mode)
    train(tmp_path, *same, callbacks=[Watches(limit_file_size)]).refused("iter_0000002 failed", "File too large")
    assert [path.name for path in saved.glob("iter_*")] == ["iter_0000001"]
    assert [line["loss"] for line in train(tmp_path, *same).succeeded().steps] == losses[1:]


def export_watched(saved, output, copies, folder):
    copy_every_state(output, copies)
    export.run(["--load", str(saved), "--output", str(output)])


def test_every_moment_of_an_export_leaves_the_old_model_the_new_or_none(tmp_path, first_step):
    _, saved, _ = first_step
    old, new, output = tmp_path / "old", tmp_path / "new", tmp_path / "output"
    export.run(["--load", str(saved), "--output", str(old), "--export-dtype", "float16"])
    export.run(["--load", str(saved), "--output", str(new)])
    shutil.copytree(old, output)
    launch(functools.partial(export_watched, saved, output, tmp_path / "states"), tmp_path).succeeded()
    states = list((tmp_path / "states").iterdir())
    assert {(state / "config.json").exists() for state in states} == {True, False}
    for state in states:
        if (state / "config.json").exists():
            assert_identical(state, old if "float16" in (state / "config.json").read_text() else new)
        export.run(["--load", str(saved), "--output", str(state)])
        assert_identical(state, new)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("iter_0000001/__0_0.distcp", flip_a_bit),
        ("iter_0000001/__0_0.distcp", lambda path: os.truncate(path, 1000)),
        ("iter_0000001/.metadata", os.remove),
        ("iter_0000001/megamm.json", flip_a_bit),
        ("iter_0000001/megamm.json", os.remove),
        ("iter_0000001/hf/config.json", flip_a_bit),
        ("iter_0000001", shutil.rmtree),
        ("latest_checkpointed_iteration.txt", lambda path: os.truncate(path, 0)),
    ],
)
def test_a_damaged_checkpoint_is_an_error_and_never_a_fresh_start(tmp_path, first_step, name, damage):
    flags, original, _ = first_step
    saved = shutil.copytree(original, tmp_path / "saved")
    damage(saved / name)
    train(tmp_path, *flags, "--save", saved, "--load", saved).refused("is damaged", saved)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_code_in_a_checkpoints_index_is_not_run(tmp_path, first_step):
    folder = shutil.copytree(first_step[1] / "iter_0000001", tmp_path / "copy")
    (folder / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "ran")))
    manifest = read_manifest(folder)
    manifest["files"][".metadata"] = file_checksum(folder / ".metadata")
    write_manifest(folder, manifest)
    with pytest.raises(UserError, match="no checkpoint index does"):
        export.run(["--load", str(folder), "--output", str(tmp_path / "output")])
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_asks_for_an_upgrade(tmp_path, first_step):
    folder = shutil.copytree(first_step[1] / "iter_0000001", tmp_path / "copy")
    write_manifest(folder, {**read_manifest(folder), "format_version": 99})
    with pytest.raises(UserError, match=r"format 99.*Upgrade megamm"):
        find_checkpoint(folder)


def read_with_megatron(checkpoint, folder):
    dist.init_process_group("gloo")
    tensors, ours = dist_checkpointing.load_plain_tensors(str(checkpoint)), find_checkpoint(checkpoint)
    assert tensors["iteration"] == 1
    assert all(tensors[entry.key].equal(ours.read(entry.key)) for entry in ours.entries)


def test_megatrons_own_loader_reads_the_checkpoint(tmp_path, first_step):
    launch(functools.partial(read_with_megatron, first_step[1] / "iter_0000001"), tmp_path).succeeded()
