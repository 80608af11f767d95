"""What `megamm plan` predicts against what real CPU ranks hold and send: `python -m benchmarks.plan_accuracy`.

Each figure is of the second step, on the rank where it is largest.
"""

import argparse
import contextlib
import functools
import gc
import io
import json
import multiprocessing
import os
import re
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers as tf
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pretrain_draft
import pretrain_vlm
from benchmarks.layout_memory import storages
from benchmarks.plan_models import MODELS, Model, row_for, write_model
from megamm.commands.check.local_ranks import run_ranks
from megamm.commands.plan import command
from megamm.models.offload.pages import PAGE_BYTES

from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext

TP, PP, CP, EP = (f"--{axis}-parallel-size 2" for axis in ("tensor-model", "pipeline-model", "context", "expert-model"))
FULL, SHARDED = "--recompute-granularity full", "--use-distributed-optimizer"
OFFLOAD = "--cpu-offloading-num-layers 8 --min-offloaded-tensor-size 10000"
RUNS = {  # model, ranks, flags
    "1 rank": ("dense", 1, ""),
    "bf16": ("dense", 1, "--bf16"),
    "recomputed": ("dense", 1, FULL),
    "offloaded": ("dense", 1, OFFLOAD),
    "frozen tower": ("dense", 1, "--freeze vision"),
    "LoRA": ("dense", 1, "--lora-rank 16"),
    "teacher": ("dense", 1, "--teacher-model {experts}"),
    "draft": ("dense", 1, "--draft-layers 2 --draft-anchors 16"),
    "DP 2, distributed optimizer, bf16": ("dense", 2, f"{SHARDED} --overlap-grad-reduce --bf16"),
    "DP 2, FSDP, recomputed": ("dense", 2, f"--use-torch-fsdp2 {FULL}"),
    "TP 2": ("dense", 2, TP),
    "TP 2, sequence parallel": ("dense", 2, f"{TP} --sequence-parallel"),
    "CP 2": ("dense", 2, CP),
    "CP 2, ring": ("dense", 2, f"{CP} --cp-comm-type p2p"),
    "PP 2": ("dense", 2, PP),
    "PP 2, interleaved": ("dense", 2, f"{PP} --num-virtual-stages-per-pipeline-rank 2 --global-batch-size 4"),
    "MoE, EP 2": ("experts", 2, f"{EP} {SHARDED}"),
    "MoE, TP 2, EP 2, PP 2, recomputed": ("experts", 4, f"{TP} {EP} {PP} {SHARDED} {FULL}"),
    "linear attention, MTP": ("hybrid", 1, "--mtp-num-layers 1"),
    "own forward, TP 2": ("dense", 2, f"--own-forward {TP}"),
    "own forward, CP 2, recomputed": ("dense", 2, f"--own-forward {CP} {FULL}"),
    # These were chosen after the plan's formulas were written, and differ in family, sizes, pack and layout.
    "Qwen2.5-VL, TP 3, bf16": ("windows", 3, "--tensor-model-parallel-size 3 --sequence-parallel --bf16"),
    "SmolVLM, PP 2, CP 2, selective": ("tiles", 4, f"{PP} {CP} --cp-comm-type a2a --recompute-granularity selective"),
    "Qwen3.5 MoE, EP 4, frozen tower": (
        "shared expert",
        4,
        f"--expert-model-parallel-size 4 {SHARDED} --freeze vision --micro-batch-size 2 --global-batch-size 16",
    ),
}
_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
# The share of a collective's largest tensor that a rank sends in a ring, but for the factor (ranks - 1) / ranks.
_RING = {"allreduce": 2, "allgather": 1, "reduce_scatter": 1}


class Watcher(TorchDispatchMode):
    """Sees every tensor that an operation makes, and every collective."""

    def __init__(self) -> None:
        super().__init__()
        self.peak, self.sent, self._live, self._sizes = 0, 0.0, 0, dict[int, int]()
        gc.collect()  # The start's trial leaves the layers of a copy in cycles.
        self._note(x for x in gc.get_objects() if issubclass(type(x), torch.Tensor))

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation in _MATMULS:  # Most CPUs take 20 times as long in bf16. The copies here are not counted.
            output = operation(*(x.float() for x in args), **(kwargs or {})).to(args[0].dtype)
        else:
            output = operation(*args, **(kwargs or {}))
        self._note(x for x in tree_leaves(output) if isinstance(x, torch.Tensor))
        if operation.namespace == "c10d":
            self.sent += _sent(operation.__name__, args)
        return output

    def _note(self, tensors: Iterable[torch.Tensor]) -> None:
        for x in (x._local_tensor if isinstance(x, DTensor) else x for x in tensors):
            if x.device.type == "cpu" and not x.is_sparse and not _is_host_page(x):
                self.count(x.untyped_storage())

    def count(self, storage: torch.UntypedStorage) -> None:
        if (key := id(storage)) not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self._live += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key], self.peak = storage.nbytes(), max(self.peak, self._live)

    def _forget(self, key: int) -> None:
        self._live -= self._sizes.pop(key)


def _is_host_page(x: torch.Tensor) -> bool:
    """Says whether it is where offloaded activations wait, which on a GPU would be another memory."""
    return x.dtype == torch.uint8 and x.untyped_storage().nbytes() == PAGE_BYTES


def _sent(name: str, args: Any) -> float:
    sizes = [sum(x.nbytes for x in tree_leaves(arg) if isinstance(x, torch.Tensor)) for arg in args]
    if name.startswith("send"):
        return max(sizes)
    group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
    ranks = group.size()
    if name.startswith("alltoall_base"):  # All of its input but its own part. Routers make the parts uneven.
        parts = args[4] or [1] * ranks
        return sizes[1] * (1 - parts[group.rank()] / max(1, sum(parts)))
    if name.startswith(("broadcast", "reduce_.")):  # along a chain that starts, or ends, at the first rank
        return max(sizes) * (group.rank() < ranks - 1 if name.startswith("broadcast") else group.rank() > 0)
    return sum(factor for kind, factor in _RING.items() if kind in name) * max(sizes) * (ranks - 1) / ranks


class Meter(Callback):
    """Writes measured<rank>.json after the last step. It also follows the tensors of step `watched`."""

    def __init__(self, folder: Path, watched: int | None = None) -> None:
        self._folder, self._watched, self._step = folder, watched, 0
        self._watcher: Watcher | None = None
        self._watching = contextlib.ExitStack()

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._step += 1
        if self._step != self._watched:
            return
        watcher = self._watcher = self._watching.enter_context(Watcher())
        resize = torch.UntypedStorage.resize_  # which FSDP and sequence parallelism call, and is no operation
        counted = mock.patch.object(torch.UntypedStorage, "resize_", lambda x, size: watcher.count(resize(x, size)))
        self._watching.enter_context(counted)

    def on_train_step_end(self, context: CallbackContext) -> None:
        stages, report = unwrap_model(context.model), {"stage": 0}
        self._watching.close()
        if self._watcher:
            report |= {"total": self._watcher.peak, "sent": round(self._watcher.sent)}
        holders = filter(None, [*stages, stages[0].tower_copy])
        parameters = [x for stage in holders for x in stage.parameters()]
        optimizers = [one.optimizer for one in context.optimizer.chained_optimizers if one.optimizer]
        masters = (x for one in optimizers for group in one.param_groups for x in group["params"])
        moments = (x for one in optimizers for state in one.state.values() for x in state.values() if x.ndim)
        weights = storages(parameters)
        report |= {
            "stage": stages[0].layout.pp.rank,
            "weights": sum(weights.values()),
            "gradients": sum(storages(x.main_grad for x in parameters if x.requires_grad).values()),
            "optimizer": sum(size for place, size in storages([*masters, *moments]).items() if place not in weights),
        }
        (self._folder / f"measured{dist.get_rank()}.json").write_text(json.dumps(report))


class _AsPlanned(Callback):
    """Stops a run whose samples are not those that the plan was told of."""

    def __init__(self, model: Model) -> None:
        self._planned = model.length, model.media

    def on_train_start(self, context: CallbackContext) -> None:
        unwrap_model(context.model[0]).register_forward_pre_hook(self._check)

    def _check(self, stage: Any, args: Any) -> None:
        work = args[0].work
        around = 2 if stage.architecture.family.own_forward else 0  # There an image's start and end count as media.
        if (found := (work.tokens / work.samples, work.media_tokens / work.samples - around)) != self._planned:
            raise ValueError(f"a sample has {found} tokens and media tokens, not {self._planned}")


def measured(folder: Path) -> list[dict[str, int]]:
    """By pipeline rank, the most of each figure."""
    reports = [json.loads(path.read_text()) for path in folder.glob("measured*.json")]
    stages = ([one for one in reports if one["stage"] == rank] for rank in sorted({one["stage"] for one in reports}))
    return [{key: max(one[key] for one in stage) for key in stage[0]} for stage in stages]


def flags_of(model: Model, folder: Path, ranks: int, layout: str) -> list[str]:
    common = f"--seq-length {model.samples * model.length} --global-batch-size {2 * ranks} --train-iters 2 --lr 1e-5"
    return ["--hf-model", str(folder), *common.split(), *layout.split()]


def train(model: Model, flags: list[str], folder: Path) -> None:
    main = pretrain_draft.main if "--draft-layers" in flags else pretrain_vlm.main
    outputs = ["--num-workers", "0", "--megatron-log", str(folder / "megatron.log")]
    rows = [row_for(model)] * 16 * model.samples
    main([*flags, *outputs], dataset_provider=lambda _: [rows], callbacks=[Meter(folder, watched=2), _AsPlanned(model)])


def predict(model: Model, flags: list[str], ranks: int, folder: Path) -> None:
    """Writes planned.json: the layout as given."""
    cluster = f"--gpus {ranks} --gpu-memory 80 --device-type cpu --json --top 1 --context-parallel-size 1"
    cluster += f" --samples-per-pack {model.samples} --media-share {model.media / model.length} --media-spread 0"
    with contextlib.redirect_stdout(io.StringIO()) as output:
        command.run([*cluster.split(), *flags])
    (folder / "planned.json").write_text(json.dumps(json.loads(output.getvalue())["given"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="PATTERN", help="Of the rows to run.")
    only = parser.parse_args().only
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)  # The ranks are forked, and OpenMP's threads do not survive that.
    tf.logging.disable_progress_bar()
    print(f"{'MiB':<36}{'state':>7}{'exact':>7}{'planned':>9}{'measured':>10}{'error':>8}{'sent':>7}{'measured':>10}")
    with tempfile.TemporaryDirectory() as root:
        folders = {kind: write_model(model, Path(root) / kind) for kind, model in MODELS.items()}
        for name, (kind, ranks, layout) in RUNS.items():
            if re.search(only, name):
                flags = flags_of(MODELS[kind], folders[kind], ranks, layout.format(**folders))
                print(f"{name:<36}{_row(MODELS[kind], flags, ranks, Path(tempfile.mkdtemp(dir=root)))}", flush=True)


def _row(model: Model, flags: list[str], ranks: int, folder: Path) -> str:
    planning = functools.partial(predict, model, flags, ranks, folder)
    for job, processes in ((planning, 1), (functools.partial(train, model, flags, folder), ranks)):
        if set(run_ranks(job, processes, folder, multiprocessing.get_context("fork"))) != {0}:
            raise SystemExit((folder / "rank0.log").read_text())
    plan, stages = json.loads((folder / "planned.json").read_text()), measured(folder)
    lasting = ("weights", "gradients", "optimizer")
    exact = all(one[key] == other[key] for one, other in zip(plan["stages"], stages, strict=True) for key in lasting)
    state, planned = sum(plan["memory_bytes"][key] for key in lasting), plan["memory_bytes"]["total"]
    peak, sent = (max(stage[key] for stage in stages) for key in ("total", "sent"))
    memory = f"{state / 2**20:>7.0f}{'yes' if exact else 'NO':>7}{planned / 2**20:>9.0f}{peak / 2**20:>10.0f}"
    return f"{memory}{planned / peak - 1:>+8.1%}{sum(plan['sent_bytes'].values()) / 2**20:>7.0f}{sent / 2**20:>10.0f}"


if __name__ == "__main__":
    main()
