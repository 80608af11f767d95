"""--streaming on real ranks: through the loader alone, through `pretrain()`, and in the other commands."""

import functools
import io
import itertools
import json
import os
import random
import signal

import pytest
from PIL import Image

import pretrain_vlm
from megamm.config.data import DataFlags
from megamm.data.stream.packs import StreamOptions
from megamm.data.streaming import pieces
from megamm.errors import UserError
from megamm.flags.parser import parse_flags
from megamm.flags.rules import check_flags
from megamm.training.setup import datasets
from tests.support.hub import Hub, use_hub
from tests.support.launch import command, launch, train, words
from tests.support.layouts import pp, tp
from tests.support.loading import long_documents, stream_in_changing_layouts
from tests.support.parity import assert_parity
from tests.support.shards import write_shard

from megatron.training.callbacks import Callback

CONTAINERS = (".tar", ".parquet", ".jsonl", ".jsonl.gz")


def png(seed):
    Image.frombytes("RGB", (40, 32), random.Random(seed).randbytes(3 * 40 * 32)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_set(folder, counts, first=0, changed=()):
    """Shards of each container in turn. Every row has an image within it."""
    chance, numbers = random.Random(first), itertools.count(first)
    for shard, (count, suffix) in enumerate(zip(counts, itertools.cycle(CONTAINERS))):
        rows = [
            {"caption": f"#{row}#" + " cat" * chance.randint(0, 20), "image": png(row)} | dict(changed).get(row, {})
            for row in itertools.islice(numbers, count)
        ]
        write_shard(folder / f"{shard}{suffix}", rows)
    return folder


def test_no_ranks_workers_or_resume_point_lose_or_repeat_a_sample(tmp_path, tiny):
    faults = {3: {"image": b"no image"}, 50: {"image": png(0)[:900]}, 70: {"caption": "#70#" + " cat" * 99}}
    a, b = write_set(tmp_path / "a", (40, 21, 30, 5), changed=faults), write_set(tmp_path / "b", (10,), first=96)
    long = write_shard(tmp_path / "long.jsonl", long_documents())
    cases = {"epochs": [a, b], "mixture": ["2", a, "1", b], "split": [b, long]}
    run = launch(functools.partial(stream_in_changing_layouts, tiny("llava"), cases), tmp_path, ranks=3).succeeded()
    results = json.loads((run.folder / "results0.json").read_text())
    for name, (alone, *others) in results.items():
        assert others == [alone] * 3, name
    (steps, state), usable = results["epochs"][0], sorted(set(range(106)) - set(faults))
    first_epoch = next(n for n, total in enumerate(itertools.accumulate(map(len, steps)), 1) if total >= len(usable))
    assert sorted(itertools.chain(*steps[:first_epoch])) == usable
    assert state["rows"]["skipped"] >= 3 and state["version"] == "streamed 1"


class KillAfter(Callback):
    def __init__(self, step):
        self._step = step

    def on_train_step_start(self, context):
        if context.train_state.iteration == self._step:
            os.kill(os.getpid(), signal.SIGKILL)


class TouchAfter(Callback):
    def __init__(self, step, path):
        self._step, self._path = step, path

    def on_train_step_start(self, context):
        if context.train_state.iteration == self._step:
            self._path.touch()


def with_small_buffers(*args, **kwargs):
    StreamOptions.window_rows, pieces._SMALL = 8, 0
    pretrain_vlm.main(*args, **kwargs)


def assert_same_lines(lines, wanted):
    for line, other in zip(lines, wanted, strict=True):
        for key in other.keys() & {"iteration", "samples", "tokens", "skipped_rows", "loss", "valid_loss"}:
            assert line[key] == pytest.approx(other[key], rel=1e-5)


def test_a_kill_faults_and_an_outage_of_a_bucket_leave_the_losses_of_a_local_run(tmp_path, tiny, s3):
    folder = write_set(tmp_path / "set", (20, 9, 11, 3, 10, 14), changed={4: {"image": b"none"}})
    valid = write_set(tmp_path / "valid", (5,), first=100)
    flags = "--streaming --streaming-shards 2 --streaming-buffer-rows 12 --seq-length 96 --global-batch-size 6"
    flags += f" --train-iters 8 --lr 1e-3 --on-bad-sample skip --valid-data-path {valid}"
    run = functools.partial(train, tmp_path, "--hf-model", tiny("qwen2_5_vl"), flags, "--train-data-path")
    local, url = run(folder, "--num-workers 0", main=with_small_buffers).succeeded(), s3.bucket(folder)
    assert sum(line["samples"] for line in local.steps) > 67, "a second epoch has begun"

    def from_bucket(disk, *flags, **how):
        main = s3.main(with_small_buffers, AWS_ACCESS_KEY_ID="node{rank}", XDG_CACHE_HOME=f"{tmp_path}/{disk}{{rank}}")
        saving = "--save", tmp_path / "saved", "--load", tmp_path / "saved", "--save-interval 2"
        return run(url, *saving, *flags, main=main, **how)

    killed = from_bucket("first", "--num-workers 1", ranks=2, callbacks=[KillAfter(3)])
    assert -signal.SIGKILL in killed.codes, killed.outputs
    readers = {(request.path, request.key) for request in s3.requests if request.range}
    assert len(readers) == len({path for path, _ in readers}) and len({key for _, key in readers}) == 2
    assert {request.key for request in s3.requests if "list-type" in request.path} == {"node0"}
    assert all(any((tmp_path / f"first{rank}").rglob("piece-*")) for rank in range(2))

    # The store goes away once the resumed run has trained a step.
    s3.fault = lambda request: "503" if (tmp_path / "away").exists() else None
    stopped = from_bucket("second", "--num-workers 0 --storage-timeout 3", callbacks=[TouchAfter(3, tmp_path / "away")])
    stopped.refused(url, "cannot be reached")

    faults = iter(["stall", *[None, "503", None, "cut", None, "throttle", None, "drop"] * 3])
    s3.reset()
    s3.fault = lambda request: next(faults, None) if request.range else None
    resumed = from_bucket("third", "--num-workers 0 --balance-towers --storage-timeout 9", ranks=2).succeeded()
    assert {"stall", "503", "cut", "throttle", "drop"} == set(s3.faults)
    assert_same_lines(killed.lines[:2] + stopped.lines + resumed.lines, local.lines)


def from_the_hub(url, *args, **kwargs):
    use_hub(url)
    pretrain_vlm.main(*args, **kwargs)


STAGES = json.dumps({"2": {"global-batch-size": 6, "train-data-path": [1, "org/a", 3, "org/b"]}})


@pytest.mark.parametrize(
    "flags",
    [
        "--data-path org/a org/b --split 4,1 --train-epochs 2 --step-batch-size-schedule '0:2 400:4'",
        f"--train-data-path 3 org/a 1 org/b --train-iters 4 --global-batch-size 4 --train-stages '{STAGES}'",
    ],
    ids=["epochs", "stages"],
)
def test_a_set_that_fits_in_one_buffer_trains_as_it_does_unstreamed(tmp_path, tiny, flags):
    hub = Hub()
    for name, first in (("a", 0), ("b", 50)):
        shards = write_set(tmp_path / name, (7, 5, 4), first).iterdir()
        hub.push(f"org/{name}", {shard.name: shard.read_bytes() for shard in shards})
    run = functools.partial(train, tmp_path, "--hf-model", tiny("llava"), flags, "--seq-length 96 --lr 1e-3")
    run = functools.partial(run, "--num-workers 0 --save", main=functools.partial(from_the_hub, hub.url))
    try:
        whole, streamed = run(tmp_path / "whole"), run(tmp_path / "streamed", "--streaming", ranks=2)
    finally:
        hub.stop()
    assert_same_lines(streamed.succeeded().lines, whole.succeeded().lines)
    assert ("reads all 6 shards before the first step" in streamed.outputs[0]) == ("epochs" in flags)


@pytest.mark.parametrize(
    "layout", [f"{tp(2)} {pp(2)}", f"--context-parallel-size 2 {pp(2)} --own-forward"], ids=["family", "own forward"]
)
def test_ranks_that_share_rows_train_as_plain_hugging_face_does(tmp_path, tiny, data, layout):
    assert_parity(tmp_path, tiny("llava"), data, f"--streaming {layout}", ranks=4)


def test_inspect_and_plan_read_only_the_first_shards(tmp_path, tiny, capsys):
    write_shard(tmp_path / "set" / "0.jsonl", [{"text": "a cat"}] * 1100)
    (tmp_path / "set" / "1.tar").write_bytes(b"BZh")
    flags = "--hf-model", tiny("llava"), "--seq-length 64 --streaming --no-shuffle --train-data-path", tmp_path / "set"
    (output,) = (
        command(tmp_path, "inspect", *flags, "--num-workers 0 --output", tmp_path / "a.html").succeeded().outputs
    )
    assert "--streaming reads 1,100 rows first, of 2 shards" in output and "of 1,100 rows examined" in output
    (output,) = command(tmp_path, "plan", *flags, "--gpus 1 --gpu-memory 80 --sample-rows 20").succeeded().outputs
    assert "20 of its first 1,100 rows" in " ".join(output.split())


def test_what_needs_the_whole_set_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(write_set(tmp_path, (1, 1, 1)))
    monkeypatch.setattr(datasets, "_FEW_SHARDS", 2)
    (tmp_path / "mix.yaml").write_text("datasets: [{json_path: 2.jsonl, sampling_strategy: 'first:1'}]")

    def read(flags, provided=None):
        config = parse_flags(
            words("--hf-model m --seq-length 9 --lr 1", "--train-iters 1" * ("epochs" not in flags), flags)
        )
        check_flags(config)
        return datasets.checked_datasets(provided or datasets.datasets_from_flags(config.data), config)

    refusals = {
        "--streaming --data-path . --train-epochs 1": "--train-epochs, .* all 3 shards .* --train-iters",
        "--streaming --data-path . --teacher-logits a": "--teacher-logits needs .* --streaming",
        "--streaming --data-path . --split 9,1": "all 3 shards .* --eval-iters",
        "--streaming --data-path mix.yaml": "takes some rows of 2.jsonl",
        "--streaming --streaming-shards 4 --no-shuffle --data-path .": "cannot be combined with --no-shuffle",
        "--streaming-shards 4 --data-path .": "--streaming-shards needs --streaming",
    }
    for flags, message in refusals.items():
        with pytest.raises(UserError, match=message):
            read(flags)
    with pytest.raises(UserError, match="the dataset provider gives rows"):
        read("--streaming", [[{"text": "a"}]])
    assert list(read("--streaming --data-path . --split 9,1 --eval-iters 1")) == ["train", "valid"]


def test_a_folder_is_listed_once_for_all_its_splits(tmp_path, s3):
    for name in ("train-0", "train-1", "validation"):
        write_shard(tmp_path / "set" / f"{name}.jsonl", [{"text": "a cat"}])
    flags = DataFlags().read({"data_path": [f"{s3.bucket(tmp_path)}/set"], "streaming": True})
    assert [one and len(one.shards) for one in datasets.datasets_from_flags(flags)] == [2, 1, None]
    listings = [request.path for request in s3.requests if "prefix=set%2F&" in request.path]
    assert len([path for path in listings if "max-keys" not in path]) == 1
    assert not any(request.range for request in s3.requests)
