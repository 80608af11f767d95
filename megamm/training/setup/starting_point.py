"""Works out from `--hf-model`, `--load` and `--save` where a run's model and weights come from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megamm.checkpoint.bucket_series import series_at
from megamm.checkpoint.downloads import local_model
from megamm.checkpoint.megatron_checkpoint import Checkpoint, find_checkpoint
from megamm.checkpoint.weights.base_model import base_of, check_base, describe_base, describe_hub_source, open_store
from megamm.checkpoint.weights.on_top import OnTop, RunWeights
from megamm.checkpoint.weights.start import Start
from megamm.checkpoint.weights.whole import Weights
from megamm.config import Config
from megamm.config.checkpoints import Step
from megamm.errors import UserError
from megamm.flags.rules import NO_MODEL
from megamm.hf.added_tokens import vocabulary_in
from megamm.hf.hub import fetch_description, fetch_weights, split_commit
from megamm.hf.quantized.folder import open_folder
from megamm.hf.source import HFSource
from megamm.hf.store import Entry, TensorStore
from megamm.models.architecture import Architecture
from megamm.parallel.agreement import errors_shared, gather_lists
from megamm.storage import as_path, is_same_path, is_url
from megamm.training.setup.source import open_model


def find_model(config: Config) -> Start:
    """Returns the start for a command that reads no weights. Only without `--hf-model` is a checkpoint looked for."""
    return Start(open_model(config, config.model.name), None) if config.model.name else find_start(config)


def find_start(config: Config) -> Start:
    flags = config.checkpoints
    loaded = _open(
        "--load", flags.load, flags.step, may_be_empty=is_same_path(flags.load, flags.save) or flags.pretrained
    )
    resumed = loaded if isinstance(loaded, Checkpoint) and loaded.iteration and not flags.finetune else None
    if resumed is None and loaded is not None and config.model.random_init:
        raise UserError(f"--random-init contradicts the weights in --load {config.checkpoints.load}. Remove one.")
    _check_save_folder(flags.save, loaded, resumed)
    loaded = loaded or _open("--pretrained-checkpoint", flags.pretrained, None, may_be_empty=False)
    checkpoint = loaded if isinstance(loaded, Checkpoint) else None
    adapter = checkpoint if checkpoint and checkpoint.is_adapter else None
    described = config.model.name or (checkpoint.description if checkpoint else loaded)
    if described is None:
        raise UserError(NO_MODEL)
    if config.lora.load and adapter and resumed is None:
        raise UserError(f"--lora-load gives an adapter, and so does {adapter.folder}. Remove one.")
    source = open_model(config, str(described), checkpoint, resumes=resumed is not None)
    hf_model = source.address if config.model.name else None
    if adapter is None:
        return Start(source, loaded or (None if config.model.random_init else hf_model), resumed)
    elsewhere = flags.pretrained if resumed else None  # If not resumed, that may be the adapter itself.
    moved = hf_model if adapter.manifest["origin"]["is_hf_model"] else elsewhere
    return Start(source, base_of(adapter, moved), resumed, adapter, needed_by=(adapter, "base"))


def download_weights(starts: list[Start], config: Config) -> None:
    """Fetches what this rank will read. Call it before the process groups start, which would time a long wait out."""
    for start in starts:
        if isinstance(start.weights, str) and (config.rank == 0 or not config.model.broadcast_weights):
            fetch_weights(start.weights)


def open_weights(
    start: Start, architecture: Architecture, config: Config, group: dist.ProcessGroup, on_top: OnTop | None = None
) -> RunWeights:
    """Opens and checks the weights that a model starts from. Every rank must call it."""
    _check_all_see_the_same(start, group)
    store = _open_store(start, config.model.broadcast_weights, group)
    with errors_shared(group):
        weights = Weights(store, architecture.base, _seed_of_base(start, config), _unseen_rows(start, config))
        if group.rank() == 0:
            # What an earlier run was allowed needs no second permission.
            earlier = start.adapter or start.resumed
            weights.check(
                config.model.allow_missing_tensors or bool(start.needed_by),
                config.model.allow_unexpected_tensors or bool(earlier),
            )
            weights.carried  # noqa: B018 (reads them now)
            if architecture.lora and on_top and on_top.store and not start.adapter:
                _check_same_tokens(local_model(on_top.store.folder), start.source, config)
        opened = on_top.kind(weights, architecture, on_top, config.seed) if on_top else weights
    return opened


def describe_origin(start: Start, architecture: Architecture, config: Config, compared: Start | None) -> dict[str, Any]:
    """Returns the manifest's fields that say which weights the first run began with. It samples every weight file.

    `compared` are those weights, if a resumed run will need them again as its reference model.
    """
    _, fingerprint = open_store(start.weights)
    earlier = start.adapter or start.resumed
    origin = {
        "fingerprint": fingerprint,
        "is_hf_model": config.model.name is not None and start.weights == start.source.address,
        "hub": describe_hub_source(start.source.address, config.model.revision),
    }
    fields = {"origin": earlier.manifest["origin"] if earlier else origin}
    if start.source.added_tokens:
        fields["added_tokens"] = {"tokens": list(start.source.added_tokens), "rows": list(start.source.added_rows)}
    if architecture.base is not architecture:
        fields["base"] = describe_base(start.weights, fingerprint, _seed_of_base(start, config))
    elif compared is not None:
        fields["reference"] = describe_base(compared.weights, fingerprint, _seed_of_base(compared, config))
    return fields


def _seed_of_base(start: Start, config: Config) -> int:
    if start.needed_by is None:
        return config.seed
    later, field = start.needed_by
    return later.manifest[field]["seed"]


def _unseen_rows(start: Start, config: Config) -> list[int]:
    """Returns the added tokens' ids that the starting weights' tokenizer lacks. The others keep their rows."""
    origin, added = start.weights, start.source.added_tokens
    if origin is None or not added:
        return []
    folder = origin.description if isinstance(origin, Checkpoint) else fetch_description(origin)
    trusts = config.processor.trust_remote_code
    known = vocabulary_in(folder, trusts) or vocabulary_in(start.source.folder, trusts)
    return [row for token, row in added.items() if known.get(token) != row]


def _check_same_tokens(adapter: Path, source: HFSource, config: Config) -> None:
    """Refuses an adapter's tokens in another order. Its rows go by id, so their meanings would be swapped."""
    known = vocabulary_in(adapter, config.processor.trust_remote_code) if source.added_tokens else {}
    for token, row in source.added_tokens.items():
        if known.get(token, row) != row:
            raise UserError(
                f"--add-tokens gives {token} the id {row}, and {adapter} has {known[token]}. Keep its order."
            )


def _open_store(start: Start, broadcast: bool, group: dist.ProcessGroup) -> TensorStore | None:
    origin, store = start.weights, None
    with errors_shared(group):
        for checkpoint in (one for one in (origin, start.adapter) if isinstance(one, Checkpoint)):
            checkpoint.verify(group.rank(), group.size())
        if start.needed_by and group.rank() == 0:
            later, field = start.needed_by
            check_base(later, *open_store(origin), field)
        if isinstance(origin, str) and not (broadcast and group.rank() > 0):
            store = open_folder(fetch_weights(origin))
    if not isinstance(origin, str):
        return origin
    if not broadcast:
        return store
    shared: list[Any] = [store and store.entries]
    dist.broadcast_object_list(shared, src=0, group=group)
    return store or _OnRankZero(Path(origin), shared[0])


@dataclass
class _OnRankZero:
    """Under `--broadcast-weights`: what the other ranks know of files that they may not have."""

    folder: Path
    entries: list[Entry]

    def read(self, key: str, box: tuple[slice, ...] = ()) -> torch.Tensor:
        raise AssertionError("only rank 0 reads")


def _open(flag: str, path: str | None, step: Step | None, may_be_empty: object) -> Checkpoint | str | None:
    if path is None:
        return None
    if checkpoint := find_checkpoint(as_path(path), step):
        return checkpoint
    if (as_path(path) / "config.json").exists():
        return str(local_model(as_path(path))) if is_url(path) else path
    if may_be_empty:
        return None
    raise UserError(f"{flag} {path} holds neither a Megatron checkpoint nor a Hugging Face model. Check the path.")


def _check_save_folder(save: str | None, loaded: Checkpoint | str | None, resumed: Checkpoint | None) -> None:
    """Refuses to save among another run's checkpoints, which would replace or prune them."""
    if save is None:
        return
    series = series_at(as_path(save))
    if isinstance(loaded, str) and (
        is_same_path(loaded, save) or (is_url(save) and (series.root / "config.json").exists())
    ):
        raise UserError(f"--save {save} is a Hugging Face folder. Save to another.")
    own = resumed is not None and is_same_path(resumed.folder.parent, save)
    if any(series.iterations()) and not own:
        raise UserError(
            f"--save {save} holds checkpoints of an earlier run. To resume it, pass --load {save} without "
            "--finetune (other starting weights then go in --pretrained-checkpoint). Or save to another folder."
        )


def _check_all_see_the_same(start: Start, group: dist.ProcessGroup) -> None:
    steps = gather_lists([start.resumed.iteration if start.resumed else 0], group)
    commits = gather_lists([split_commit(start.source.address)[1]], group)
    if len(seen := sorted(set(filter(None, commits)))) > 1:
        raise UserError(
            f"the ranks see {start.source.name} at the commits {', '.join(seen)}. Give one as --hf-revision."
        )
    if len(set(steps)) > 1:
        raise UserError(
            f"rank {steps.index(max(steps))} sees a checkpoint of step {max(steps)}, but rank "
            f"{steps.index(min(steps))} does not. Put --load on storage that all nodes share."
        )
