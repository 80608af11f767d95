"""--streaming on a billion rows in 100,000 shards, from an S3 server on loopback.

    python -m benchmarks.streaming [--containers tar parquet jsonl] [--parts starts tenth nodes] [--rows 40000]

A start is `python pretrain_vlm.py` on a shrunken model with an empty cache, timed from its launch to its step's end.
A node is a rank with its own cache, the real loader and one worker, and no model.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch

import pretrain_vlm
from benchmarks import photo_set
from benchmarks.streaming import server
from megamm.checkpoint.manifest import MANIFEST, read_manifest, write_manifest
from megamm.commands.check.local_ranks import run_ranks
from megamm.config.data import DataFlags
from megamm.data.encoding.encoder import Encoder
from megamm.data.loader.loader import Loader
from megamm.data.loader.workers import Workers
from megamm.data.setup import DataSetup
from megamm.data.stream.mixture import StepShape
from megamm.data.stream.packs import StreamOptions
from megamm.hf.processor import load_processor
from megamm.hf.source import open_source
from megamm.parallel.layout import Axis, Layout
from megamm.training.ranks.job import Job
from megamm.training.setup.datasets import datasets_from_flags

NODES, SEQ_LENGTH, NODE_SEQ_LENGTH = 8, 2048, 4096


def first_step(folder: Path, url: str, *flags: object) -> str:
    """Returns the time until a new run's first step has ended, and the most memory of its processes until then."""
    scratch = Path(tempfile.mkdtemp(dir=folder))
    metrics, log = scratch / "metrics.jsonl", scratch / "log"
    words = [sys.executable, pretrain_vlm.__file__, "--hf-model", folder / "model", "--streaming", "--lr", 1e-5, *flags]
    words += ["--train-data-path", url, "--seq-length", SEQ_LENGTH, "--data-cache-path", scratch]
    words += ["--metrics-file", metrics, "--megatron-log", scratch / "megatron.log"]
    started, peak = time.perf_counter(), 0
    with log.open("w") as output:
        run = psutil.Popen(list(map(str, words)), stdout=output, stderr=subprocess.STDOUT)
    while run.poll() is None and not (metrics.exists() and metrics.stat().st_size):
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, _memory(run))
        time.sleep(0.25)
    seconds = time.perf_counter() - started
    if run.wait():
        raise SystemExit(log.read_text())
    return f"{seconds:.1f} s, {peak / 2**20:,.0f} MiB"


def _memory(process: psutil.Process) -> int:
    """Returns the resident memory of a trainer and of its largest worker."""
    return process.memory_info().rss + max((child.memory_info().rss for child in process.children()), default=0)


def report_starts(folder: Path, container: str) -> None:
    """Nobody can train to the middle here, so the checkpoint is edited to have opened half of the shards."""
    saved, url = folder / f"saved-{container}", f"s3://billion/{container}"
    first = first_step(folder, url, "--random-init", "--train-iters", 1, "--save", saved)
    (checkpoint,) = (path.parent for path in saved.glob(f"*/{MANIFEST}"))
    manifest = read_manifest(checkpoint)
    manifest["position"]["streams"][0]["sources"][0]["opened"] = server.SHARDS // 2
    write_manifest(checkpoint, manifest)
    resumed = first_step(folder, url, "--train-iters", 2, "--load", saved)
    print(f"{container}: first step after {first}; resumed at the middle after {resumed}", flush=True)


def node(folder: Path, url: str, rows: int, sent: Any) -> None:
    job, timeout = Job(), timedelta(minutes=10)
    job.meet(timeout)
    flags = {"train_data_path": [url], "streaming": True, "data_cache_path": tempfile.mkdtemp(dir=folder)}
    with job.sharing_work():
        dataset = datasets_from_flags(DataFlags().read(flags))[0]
    assert dataset is not None
    source = open_source(str(folder / "model"))
    encoder = Encoder(load_processor(source), source.family, source.skeleton)
    workers = Workers(DataSetup({"train": dataset}, encoder, NODE_SEQ_LENGTH, "token", torch.bfloat16), 1)
    group = job.start_process_groups(timeout)
    options, shape = StreamOptions(NODE_SEQ_LENGTH), StepShape(4 * NODES, 1, whole_epochs=False)
    loader = Loader("train", workers, options, shape, group)
    loader.begin(Layout(dp=Axis(job.rank, NODES)), steps=sys.maxsize)
    trained, memory = 0, []
    while trained < rows:
        loader.start_step(rescale_weights=True)
        trained += int(loader.work.samples)
        memory.append(_memory(psutil.Process()))
        print(f"{trained:,} rows trained, {sent.value:,} bytes sent, {memory[-1]:,} bytes held", flush=True)
    (folder / f"node{job.rank}.json").write_text(json.dumps([trained, memory]))
    workers.kill()
    job.finish(group)


def report_nodes(folder: Path, container: str, rows: int, sent: Any) -> None:
    sent.value = 0
    target = functools.partial(node, folder, f"s3://billion/{container}", rows, sent)
    if any(code != 0 for code in run_ranks(target, NODES, folder, multiprocessing.get_context("fork"))):
        raise SystemExit("".join(log.read_text() for log in sorted(folder.glob("rank*.log"))))
    trained, memories = zip(*(json.loads(path.read_text()) for path in folder.glob("node*.json")), strict=True)
    size = trained[0] * len(server.shard_of(container, 1).block) / server.BLOCK_ROWS
    halfway, at_end = (sum(x[step] for x in memories) / NODES / 2**20 for step in (len(memories[0]) // 2, -1))
    print(
        f"{container}: {NODES} nodes trained on {trained[0]:,} rows, {size / 2**20:,.0f} MiB, and read "
        f"{sent.value / size:.2f} times that. A node had {halfway:,.0f} MiB halfway and {at_end:,.0f} MiB at the end",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--containers", nargs="+", choices=server.CONTAINERS, default=server.CONTAINERS)
    parts = ("starts", "tenth", "nodes")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rows", type=int, default=40_000, help="That the nodes train on together.")
    args = parser.parse_args()
    torch.set_num_threads(1)  # The nodes are forked, and OpenMP's threads do not survive that.
    with tempfile.TemporaryDirectory() as scratch, server.serving(args.containers) as sent:
        folder = Path(scratch)
        photo_set.write_model(folder / "model", narrower=16, shallower=12)
        if "tenth" in args.parts:
            result = first_step(folder, f"s3://tenth/{args.containers[0]}", "--random-init", "--train-iters", 1)
            print(f"{args.containers[0]}, a tenth of the rows in as many shards: first step after {result}", flush=True)
        for container in args.containers:
            if "starts" in args.parts:
                report_starts(folder, container)
            if "nodes" in args.parts:
                report_nodes(folder, container, args.rows, sent)


if __name__ == "__main__":
    main()
