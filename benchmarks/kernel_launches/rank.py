"""One rank of a counted run: the real `pretrain()` of some tree of megamm, on the emulated GPU."""

import collections
import contextlib
import importlib
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.kernel_launches.regions import Regions
from tests.support import emulated_gpu, fla_stand_in
from tests.support.emulated_gpu import tally
from tests.support.emulated_gpu.training import Labels

from megatron.core.pipeline_parallel import schedules

PACK = 8192  # tokens, for which a region's kernels are generated
STEP, LAYER = 2, 1  # The first step warms up. The first and the last layer differ from the others.
_MICRO_BATCH = "micro-batch"


@dataclass(frozen=True)
class Job:
    flags: list[str]
    tree: Path | None = None  # holds another megamm than the one that is imported
    generates_kernels: bool = True  # or else a region runs as it is written, and each of its operators counts
    with_fla: bool = False


@dataclass(frozen=True)
class Counts:
    """Of one step on the first rank. Launches are counted by kernel, and all else by source line."""

    tokens: int  # of a micro-batch
    forward: dict[str, int]  # one layer's launches in one micro-batch
    backward: dict[str, int]
    waits_in_micro_batches: dict[str, int]
    waits_at_end: dict[str, int]
    gloo_at_end: dict[str, int]

    @property
    def launches(self) -> int:
        return sum(self.forward.values()) + sum(self.backward.values())

    @classmethod
    def load(cls, folder: Path) -> "Counts":
        return cls(**json.loads((folder / "counts.json").read_text()))


def count(job: Job, folder: Path) -> None:
    """Trains, and leaves the `Counts` in `folder`."""
    if job.tree:
        _import_from(job.tree)
    main = importlib.import_module("pretrain_vlm").main
    emulated_gpu.install(trace=job.generates_kernels)
    regions, labels = Regions(), _Labels()
    for name in ("forward_step", "backward_step"):
        setattr(schedules, name, tally.label(_MICRO_BATCH)(getattr(schedules, name)))
    with _fla() if job.with_fla else contextlib.nullcontext():
        main([*job.flags, "--megatron-log", str(folder / "megatron.log")], callbacks=[labels])
    if os.environ["RANK"] == "0":
        counts = _read_tally(labels.tokens, regions if job.generates_kernels else None)
        (folder / "counts.json").write_text(json.dumps(vars(counts)))


def _import_from(tree: Path) -> None:
    for name in list(sys.modules):
        if name.partition(".")[0] in ("megamm", "pretrain_vlm"):
            del sys.modules[name]
    sys.path.insert(0, str(tree))
    assert Path(str(importlib.import_module("megamm").__file__)).is_relative_to(tree)


def _fla() -> Any:
    """The stand-in, each of whose passes counts as the launches of the real package."""
    for way in ("forward", "backward"):
        counted = tally.launches_of_region(f"fla {way}", fla_stand_in.LAUNCHES[f"fla_stand_in::{way}"])
        setattr(fla_stand_in, f"_{way}", counted(getattr(fla_stand_in, f"_{way}")))
    return fla_stand_in.installed()


class _Labels(Labels):
    tokens = 0

    def on_train_start(self, context: Any) -> None:
        super().on_train_start(context)
        layer = next(module for module in context.model[0].modules() if type(module).__name__.endswith("DecoderLayer"))
        layer.register_forward_pre_hook(self._note_tokens)

    def _note_tokens(self, layer: Any, args: tuple[Any, ...]) -> None:
        self.tokens = args[0].shape[1]


def _read_tally(tokens: int, regions: Regions | None) -> Counts:
    def events(kind: str, *labels: str, by: str = "line") -> collections.Counter[str]:
        return tally.TALLY.count(kind, f"step {STEP}", *labels, by=by)

    forward, backward = (events(tally.LAUNCH, f"layer {LAYER} {way}", by="what") for way in ("forward", "backward"))
    kernels = regions.kernels(tokens, PACK, {*forward, *backward}) if regions else {}
    return Counts(
        tokens=tokens,
        forward=_by_kernel(forward, kernels),
        backward=_by_kernel(backward, kernels),
        waits_in_micro_batches=events(tally.WAIT, _MICRO_BATCH),
        waits_at_end=events(tally.WAIT) - events(tally.WAIT, _MICRO_BATCH),
        gloo_at_end=events(tally.GLOO) - events(tally.GLOO, _MICRO_BATCH),
    )


def _by_kernel(launches: dict[str, int], kernels: dict[str, list[str]]) -> dict[str, int]:
    counts: collections.Counter[str] = collections.Counter()
    for name, times in launches.items():
        for kernel in kernels[name] if name.startswith("compiled ") else [name]:
            counts[kernel] += times
    return counts
