"""Runs whose data, checkpoints and export lie in a bucket, on nodes that share no disk."""

import functools
import itertools
import json
import os
import shutil
import signal
import tempfile
import time

import pytest

import pretrain_vlm
from megamm import UserError
from megamm.checkpoint import lock
from megamm.checkpoint.bucket_series import series_at
from megamm.checkpoint.megatron_checkpoint import find_checkpoint
from megamm.commands.main import main as megamm
from megamm.storage import Refused, RemotePath, as_path
from tests.support.conversations import MIXED, write_conversations
from tests.support.launch import train, words
from tests.support.tensors import assert_identical

from megatron.training.callbacks import Callback

RECIPE = "--seq-length 160 --global-batch-size 2 --lr 1e-3 --train-iters 6 --use-distributed-optimizer"


def on_an_empty_node(parent, *args, **kwargs):
    os.chdir(node := tempfile.mkdtemp(dir=parent, prefix="node-"))
    os.environ["XDG_CACHE_HOME"] = tempfile.tempdir = node
    lock._BEAT_SECONDS = 0.4
    pretrain_vlm.main(*args, **kwargs)


@pytest.fixture(scope="module")
def local(tmp_path_factory, tiny, s3_server):
    """(the flags but for the training data, its URL, the local run's steps, its export)"""
    folder = tmp_path_factory.mktemp("local")
    (folder / "set").mkdir()
    rows = write_conversations(folder / "set/train.jsonl", MIXED * 2)
    rows.write_text(rows.read_text().replace("\n", " " * 5000 + "\n"))  # so that each row is a request
    flags = ("--hf-model", tiny("smolvlm"), RECIPE)
    outputs = ("--export-hf", folder / "export", "--num-workers 0")
    steps = train(folder, *flags, "--train-data-path", rows, *outputs, ranks=2, reuse=True).succeeded().steps
    return flags, f"{s3_server.bucket(folder / 'set')}/train.jsonl", steps, folder / "export"


@pytest.fixture
def run(s3, local, tmp_path):
    main = s3.main(functools.partial(on_an_empty_node, tmp_path))
    return functools.partial(train, tmp_path, *local[0], main=main, ranks=2)


def numbers(steps):
    return [(step["iteration"], step["loss"], step["grad_norm"], step["tokens"]) for step in steps]


def copied(url, folder):
    for file in as_path(url).files_below():
        (path := folder.joinpath(*file.parts[len(as_path(url).parts) :])).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.read_bytes())
    return folder


class DiesWhileUploading(Callback):
    def on_train_start(self, context):
        upload = RemotePath.upload

        def upload_and_die(path, source):
            upload(path, source)
            if "iter_0000004/__" in str(path):
                os.kill(os.getpid(), signal.SIGKILL)

        RemotePath.upload = upload_and_die


def test_a_killed_run_resumes_on_empty_nodes_through_faults_with_the_local_losses(s3, local, run, tmp_path):
    _, data, steps, export = local
    bucket = s3.bucket()
    flags = ("--train-data-path", data, f"--save {bucket}/run --load {bucket}/run --export-hf {bucket}/export")
    flags += ("--save-interval 2 --on-bad-sample skip --storage-timeout 6",)
    first = run(*flags, "--num-workers 0", callbacks=[DiesWhileUploading()])
    assert -signal.SIGKILL in first.codes, first.outputs
    series = series_at(as_path(f"{bucket}/run"))
    assert series.iterations() == [2] and series.folder(4).files_below()

    faults, count = itertools.cycle(["503", "cut", "throttle", "drop", "lose reply"] * 2 + ["stall"]), itertools.count()
    s3.fault = lambda request: None if next(count) % 9 else next(faults)
    rest = run(*flags, "--num-workers 1 --async-save --keep-last-checkpoints 1").succeeded()
    assert len(set(s3.faults)) == 6
    s3.reset()
    assert numbers(first.steps[:2] + rest.steps) == numbers(steps)
    assert [entry.name for entry in series.root.iterdir()] == ["iter_0000006", "latest_checkpointed_iteration.txt"]
    assert not [path for path in tmp_path.glob("node-*/*") if path.name.startswith("s3")]
    assert_identical(copied(f"{bucket}/export", tmp_path / "export"), export)

    megamm(words(f"export --load {bucket}/run --output {bucket}/export"))
    assert_identical(copied(f"{bucket}/export", tmp_path / "again"), export)
    public = s3.over_http(s3.bucket(copied(f"{bucket}/run", tmp_path / "run")))
    megamm(words("export --load", public, "--output", tmp_path / "web"))
    assert_identical(tmp_path / "web", export)
    checkpoint = find_checkpoint(series.root)
    s3.fault = lambda request: "403" if ".distcp" in request.path else None
    with pytest.raises(Refused):  # and not called damaged
        checkpoint.read(checkpoint.entries[0].key)


def test_a_store_that_stays_away_ends_all_ranks_saved_and_shows_no_secret(s3, local, run, tmp_path):
    _, data, steps, _ = local
    bucket = s3.bucket()
    flags = (f"--train-data-path {s3.over_http(data)}?Token=SECRET --save {bucket} --load {bucket} --save-interval 2",)
    flags += ("--num-workers 0 --on-bad-sample skip --storage-timeout 1.5 --tensorboard-dir", tmp_path / "board")

    def once_saved(request):
        is_saved = any(one.method == "PUT" and "latest" in one.path for one in s3.requests)
        return "503" if is_saved and request.path.partition("?")[0].endswith(".png") else None

    s3.fault = once_saved
    stopped = run(*flags).refused(s3.over_http(data).rpartition("/")[0], ".png", "cannot be reached", "is saved up to")
    s3.reset()
    assert series_at(as_path(bucket)).latest() == len(stopped.steps) < len(steps)
    rest = run(*flags).succeeded()
    assert numbers(stopped.steps + rest.steps) == numbers(steps)
    copied(bucket, tmp_path / "saved")
    written = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert {"megamm.json", "megatron.log", "rank1.log"} <= {file.name for file in written}
    assert not [file for file in written if b"SECRET" in file.read_bytes() or b"made-up" in file.read_bytes()]


def test_an_adapter_trains_in_stages_on_a_model_in_a_bucket_and_merges_elsewhere(s3, local, tmp_path, monkeypatch):
    (_, model, _), data, steps, _ = local
    base, bucket, main = s3.bucket(model), s3.bucket(), s3.main(functools.partial(on_an_empty_node, tmp_path))
    stages = json.dumps({"1": {"train-data-path": [f"{s3.over_http(data)}?Token=SECRET"]}})
    flags = (f"--pretrained-checkpoint {base} --train-data-path {data} --valid-data-path {data}", RECIPE)
    flags += (f"--save {bucket} --keep-best-checkpoint --eval-interval 1 --eval-iters 1 --train-iters 2",)
    flags += (f"--lora-rank 2 --train-stages '{stages}' --merge-lora --export-hf", tmp_path / "merged")
    outcome = train(tmp_path, *flags, "--num-workers 0 --tensorboard-dir", tmp_path / "board", main=main).succeeded()
    assert outcome.steps[0]["loss"] == pytest.approx(steps[0]["loss"], rel=1e-5)
    best = min((line["valid_loss"], line["iteration"]) for line in outcome.lines if "valid_loss" in line)
    assert series_at(as_path(bucket)).best() == best[::-1]
    copied(bucket, tmp_path / "saved")
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"SECRET" in file.read_bytes()]

    for node in tmp_path.glob("node-*"):
        shutil.rmtree(node)
    with pytest.raises(SystemExit, match="is the folder that the model is read from"):
        megamm(words(f"export --load {bucket} --merge-lora --output {base}"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    s3.fault = lambda request: "403" if "/lost/model" in request.path and request.method == "PUT" else None
    with pytest.raises(SystemExit, match=f"{bucket}/lost/model.*\nThe export is complete in") as refused:
        megamm(words(f"export --load {bucket} --merge-lora --output {bucket}/lost"))
    (kept,) = tmp_path.glob("megamm-*-export")
    assert str(kept) in str(refused.value) and not as_path(f"{bucket}/lost/config.json").exists()
    assert_identical(kept, tmp_path / "merged")


def publish(series, iteration):
    series.open_staging(iteration, 0)
    for name in ("a", "b", "megamm.json"):
        (series.staging(iteration, 0) / name).write_text(json.dumps(time.time()))
    try:
        series.make_way(iteration)
        series.deliver(iteration, 0, ["a", "b"])
        series.publish(iteration)
    finally:
        series.drop_staging(iteration, 0)


def test_after_any_request_a_checkpoint_is_complete_or_invisible(s3):
    series = series_at(as_path(s3.bucket()))
    publish(series, 1)
    publish(series, 2)
    states, asking = [], False

    def look_before_each_change(request):
        nonlocal asking
        if request.method in ("PUT", "DELETE") and not asking:
            asking = True
            present = series.iterations()
            states.append((series.latest() in present, [{x.name for x in series.folder(n).iterdir()} for n in present]))
            asking = False

    s3.fault = look_before_each_change
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("megamm.checkpoint.bucket_series.concurrently", lambda *args: list(map(*args)))
        publish(series, 2)  # as after a roll-back
        series.prune(2, keep=1)
    s3.reset()
    assert len(states) > 12 and series.iterations() == [2]
    assert all(is_named and all(x >= {"a", "b", "megamm.json"} for x in held) for is_named, held in states)
    s3.put(f"{series.root}/iter_0000001/weights", b"another trainer's")
    publish(series, 3)
    assert series.iterations() == [1, 2, 3]


def test_a_second_job_is_refused_and_a_dead_one_is_not_waited_for(s3, monkeypatch):
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.3)
    folder = as_path(s3.bucket())
    (folder / ".lock").write_bytes(b"of a killed job")
    with lock.sole_writer(folder, pytest.fail):
        with pytest.raises(UserError, match="in use by another job"), lock.sole_writer(folder, pytest.fail):
            pass
        s3.fault = lambda request: "403" if request.method == "PUT" else None  # It is cut off meanwhile.
        time.sleep(0.1)
        s3.put(f"{folder}/.lock", b"of a later job")
        with pytest.raises(UserError, match="another job has taken"):
            series_at(folder).make_way(1)
    s3.reset()
    for url, message in {"s3://absent/x": "the bucket does not exist", s3.over_http(str(folder)): "only read"}.items():
        with pytest.raises(UserError, match=message), lock.sole_writer(as_path(url), pytest.fail):
            pass


def test_the_empty_folder_of_a_removed_checkpoint_is_none(tmp_path):
    series = series_at(as_path(f"memory://{tmp_path.name}/run"))
    for iteration in (1, 2):
        for name in ("megamm.json", "hf/config.json"):
            (series.folder(iteration) / name).write_bytes(b"{}")
    series.prune(latest=2, keep=1)
    assert series.folder(1).is_dir() and series.iterations() == [2]
