"""Bytes that the fullest rank holds in each layout, counted on CPU ranks: `python -m benchmarks.layout_memory`."""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.distributed.tensor import DTensor

import pretrain_vlm
from benchmarks import photo_set
from megamm.commands.check.local_ranks import run_ranks

from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext

_WORDS = "one two three four "
LAYOUTS = {
    "1 rank": (1, ""),
    "1 rank, recomputed": (1, "--recompute-granularity full"),
    "TP 2": (2, "--tensor-model-parallel-size 2"),
    "TP 3": (3, "--tensor-model-parallel-size 3"),
    "TP 3, sequence parallel": (3, "--tensor-model-parallel-size 3 --sequence-parallel"),
    "TP 3, sequence parallel, regathered": (3, "--tensor-model-parallel-size 3 --sequence-parallel --tp-regather"),
    "PP 2": (2, "--pipeline-model-parallel-size 2 --tower-placement first-stage"),
    "CP 2, all_gather": (2, "--context-parallel-size 2"),
    "CP 3, a2a": (3, "--context-parallel-size 3 --cp-comm-type a2a"),
    "DP 2, distributed optimizer": (2, "--use-distributed-optimizer"),
    "DP 2, FSDP": (2, "--use-torch-fsdp2"),
}


def storages(tensors: Iterable[torch.Tensor]) -> dict[int, int]:
    """Bytes by address, so that views count once and freed storage counts as nothing."""
    local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in local}


class MemoryProbe(Callback):
    """Writes memory<rank>.json. Activations are what autograd has saved at the end of one forward pass."""

    def __init__(self, folder: Path) -> None:
        self._path, self._activations, self._tower_rows = folder / "memory", 0, 0

    def on_train_start(self, context: CallbackContext) -> None:
        stage, saving = unwrap_model(context.model[0]), contextlib.ExitStack()
        saved: list[torch.Tensor] = []

        def note(tensor: torch.Tensor) -> torch.Tensor:
            saved.append(tensor.detach())
            return saved[-1]

        def start(module: Any, args: Any) -> None:
            saving.enter_context(torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor))
            self._tower_rows += sum(len(media.route.send_order) for media in args[0].media)

        def stop(*_: Any) -> None:
            saving.close()
            weights = storages(stage.parameters())
            held = sum(size for address, size in storages(saved).items() if address not in weights)
            self._activations = max(self._activations, held)
            saved.clear()

        stage.register_forward_pre_hook(start)
        stage.register_forward_hook(stop, prepend=True)

    def on_train_step_end(self, context: CallbackContext) -> None:
        states = context.optimizer.optimizer.state.values()
        stage = unwrap_model(context.model[0])
        parameters = (x for holder in (stage, stage.tower_copy) if holder for x in holder.parameters())
        report = {
            "parameters": sum(storages(parameters).values()),
            "optimizer": sum(storages(value for state in states for value in state.values() if value.ndim).values()),
            "activations": self._activations,
            "image tokens encoded": self._tower_rows,
        }
        Path(f"{self._path}{torch.distributed.get_rank()}.json").write_text(json.dumps(report))


def fullest(folder: Path) -> dict[str, int]:
    reports = [json.loads(path.read_text()) for path in folder.glob("memory*.json")]
    return {key: max(report[key] for report in reports) for key in reports[0]}


def print_table(model: list[str]) -> None:
    """`model` is the flags that name it."""
    reply = {"role": "assistant", "content": _WORDS * 55}
    row = {"messages": [{"role": "user", "content": "Count."}, reply], "images": [Image.new("RGB", (64, 64))] * 6}
    print(f"{'MiB, fullest rank':<30}{'parameters':>11}{'optimizer':>11}{'activations':>13}{'image tokens':>16}")
    for name, (ranks, layout) in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            flags = model + f"--no-packing --seq-length 512 --train-iters 1 --lr 1e-5 --num-workers 0 {layout}".split()
            probe = MemoryProbe(Path(folder))
            train = functools.partial(pretrain_vlm.main, flags, dataset_provider=lambda _: [[row]], callbacks=[probe])
            if set(run_ranks(train, ranks, Path(folder), multiprocessing.get_context("fork"))) != {0}:
                raise SystemExit((Path(folder) / "rank0.log").read_text())
            *sizes, images = fullest(Path(folder)).values()
        print(f"{name:<30}" + "{:>11.0f}{:>11.0f}{:>13.0f}".format(*(s / 2**20 for s in sizes)) + f"{images:>16}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hf-model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="A SmolVLM model.")
    parser.add_argument("--offline", action="store_true", help="A shrunken Qwen3-VL-2B, with random weights.")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if args.offline:
        with tempfile.TemporaryDirectory() as folder:
            shape = photo_set.write_model(Path(folder), 4, 7, words=2 * _WORDS.split())
            print_table(["--hf-model", str(shape), "--random-init"])
    else:
        small_images = {"do_image_splitting": False, "max_image_size": {"longest_edge": 64}, "image_seq_len": 1}
        print_table(["--hf-model", args.hf_model, "--processor-kwargs", json.dumps(small_images)])


if __name__ == "__main__":
    main()
