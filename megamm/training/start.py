"""Works out from `--hf-model`, `--load` and `--save` where a run's model and weights come from."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megamm.checkpoint.megatron_checkpoint import Checkpoint, find_checkpoint
from megamm.checkpoint.safetensors_folder import SafetensorsFolder
from megamm.checkpoint.series import Series
from megamm.checkpoint.source import HFSource, fetch_weights, open_source
from megamm.checkpoint.store import Entry, TensorStore
from megamm.checkpoint.weights import Weights
from megamm.errors import UserError
from megamm.models.architecture import Architecture
from megamm.parallel.agreement import errors_shared, gather_lists


@dataclass(frozen=True)
class Start:
    source: HFSource  # config and processor
    weights: Checkpoint | str | None  # a checkpoint, a Hugging Face name or folder, or random ones
    resumed: Checkpoint | None = None  # the run that this one continues

    @property
    def folders(self) -> list[Path]:
        """Those that an export must not overwrite."""
        return [self.source.folder, *([Path(self.weights)] if isinstance(self.weights, str) else [])]

    def __str__(self) -> str:
        if self.resumed is not None:
            return f"resuming after step {self.resumed.iteration} from {self.resumed.folder}"
        if self.weights is None:
            return "random weights"
        return f"the weights of {self.weights if isinstance(self.weights, str) else self.weights.folder}"


def find_start(args: Namespace) -> Start:
    loaded = _open(
        "--load", args.load, args.ckpt_step, may_be_empty=_same(args.load, args.save) or args.pretrained_checkpoint
    )
    resumed = loaded if isinstance(loaded, Checkpoint) and loaded.iteration and not args.finetune else None
    if resumed is None and loaded is not None and args.random_init:
        raise UserError(f"--random-init contradicts the weights in --load {args.load}. Remove one.")
    _check_save_folder(args, loaded, resumed)
    loaded = loaded or _open("--pretrained-checkpoint", args.pretrained_checkpoint, None, may_be_empty=False)
    described = args.hf_model or (str(loaded.description) if isinstance(loaded, Checkpoint) else loaded)
    if described is None:
        raise UserError("--hf-model is required, unless --load holds a checkpoint.")
    weights = loaded or (None if args.random_init else args.hf_model)
    return Start(open_source(described, args.trust_remote_code), weights, resumed)


def open_weights(
    start: Start, architecture: Architecture, args: Namespace, group: dist.ProcessGroup
) -> tuple[Weights, dict[str, Any]]:
    """A collective. Also returns the manifest's `origin`: which Hugging Face weights the first run began with."""
    _check_all_see_the_same(start, group)
    store: TensorStore | None = None
    shared: list = [None, None]
    with errors_shared(group):
        if isinstance(start.weights, Checkpoint):
            start.weights.verify(group.rank(), group.size())
            store, shared[1] = start.weights, start.weights.manifest["origin"]["fingerprint"]
        elif start.weights is not None and (group.rank() == 0 or not args.broadcast_weights):
            store = folder = SafetensorsFolder(fetch_weights(start.weights))
            shared = [folder.entries, folder.fingerprint() if group.rank() == 0 and args.save else None]
    dist.broadcast_object_list(shared, src=0, group=group)
    if store is None and shared[0] is not None:
        store = _OnRankZero(Path(str(start.weights)), shared[0])
    with errors_shared(group):
        weights = Weights(store, architecture, args.seed)
        if group.rank() == 0:
            # What an earlier run was allowed to carry along needs no second permission.
            weights.check(args.allow_missing_tensors, args.allow_unexpected_tensors or start.resumed is not None)
            weights.carried  # noqa: B018 (reads them now)
    origin = {"fingerprint": shared[1], "is_hf_model": start.weights == args.hf_model}
    return weights, start.resumed.manifest["origin"] if start.resumed else origin


@dataclass
class _OnRankZero:
    """Under `--broadcast-weights`: what the other ranks know of files that they may not have."""

    folder: Path
    entries: list[Entry]

    def read(self, key: str, box: tuple[slice, ...] = ()) -> torch.Tensor:
        raise AssertionError("only rank 0 reads")


def _open(flag: str, path: str | None, step: int | None, may_be_empty: object) -> Checkpoint | str | None:
    if path is None:
        return None
    if checkpoint := find_checkpoint(Path(path), step):
        return checkpoint
    if (Path(path) / "config.json").exists():
        return path
    if may_be_empty:
        return None
    raise UserError(f"{flag} {path} holds neither a Megatron checkpoint nor a Hugging Face model. Check the path.")


def _check_save_folder(args: Namespace, loaded: Checkpoint | str | None, resumed: Checkpoint | None) -> None:
    """Saving among another run's checkpoints would replace or prune them."""
    if args.save is None:
        return
    series = Series(Path(args.save))
    if isinstance(loaded, str) and _same(loaded, args.save):
        raise UserError(f"--save {args.save} is a Hugging Face folder. Save to another.")
    own = resumed is not None and _same(resumed.folder.parent, args.save)
    if any(series.iterations()) and not own:
        raise UserError(
            f"--save {args.save} holds checkpoints of an earlier run. To resume it, pass --load {args.save} without "
            "--finetune (other starting weights then go in --pretrained-checkpoint). Or save to another folder."
        )


def _check_all_see_the_same(start: Start, group: dist.ProcessGroup) -> None:
    steps = gather_lists([start.resumed.iteration if start.resumed else 0], group)
    if len(set(steps)) > 1:
        raise UserError(
            f"rank {steps.index(max(steps))} sees a checkpoint of step {max(steps)}, but rank "
            f"{steps.index(min(steps))} does not. Put --load on storage that all nodes share."
        )


def _same(one: str | Path | None, other: str | Path | None) -> bool:
    return one is not None and other is not None and Path(one).resolve() == Path(other).resolve()
