"""Finds what `--hf-model` names: a model, a PEFT adapter with its base, or a Megatron checkpoint."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from megamm.checkpoint.manifest import file_checksum
from megamm.checkpoint.megatron_checkpoint import Checkpoint, find_checkpoint
from megamm.checkpoint.weights.adapter import AdapterWeights
from megamm.checkpoint.weights.base_model import base_of
from megamm.checkpoint.weights.on_top import OnTop
from megamm.checkpoint.weights.peft_format import read_adapter
from megamm.checkpoint.weights.start import Start
from megamm.config import Config
from megamm.data.cache import name_for
from megamm.errors import UserError
from megamm.hf.added_tokens import vocabulary_in
from megamm.hf.hub import fetch_adapter, fetch_description, fetch_weights, is_folder, pinned
from megamm.hf.processor import load_tokenizer
from megamm.hf.quantized.config import read_config
from megamm.hf.safetensors_folder import ADAPTER_CONFIG, ADAPTER_FILE, SafetensorsFolder, weight_files
from megamm.hf.source import HFSource
from megamm.models.architecture import Architecture
from megamm.objectives.classification.head import Classifier
from megamm.objectives.drafts.published_formats import is_draft_config
from megamm.objectives.stored import additions_of
from megamm.parallel.agreement import errors_shared, gather_lists
from megamm.replies.rows import say
from megamm.storage import as_path, redact
from megamm.training.setup.model import processor_for
from megamm.training.setup.source import open_model

_CLASSIFIER = "holds a classifier, which writes no replies. Score it with its training command and --skip-train."
_DRAFT = "holds a draft, which writes no replies alone. Give its target, or measure it with `megamm evaluate-draft`."


class Model(NamedTuple):
    name: str  # for people
    start: Start
    architecture: Architecture  # with its adapter
    on_top: OnTop | None  # that adapter's weights
    processor: Any


def find_model(config: Config) -> Model:
    name, load, step, adapter = config.model.name, config.checkpoints.load, config.checkpoints.step, config.lora.load
    given = load or name or ""
    checkpoint = find_checkpoint(as_path(given), step) if load or _may_hold_checkpoints(given) else None
    if checkpoint is None and (load or step is not None):
        flag = "--load" if load else "--ckpt-step"
        raise UserError(f"{flag} needs a Megatron checkpoint, and {given} holds none. Give the --save folder of a run.")
    if checkpoint:
        start, given = _start_of(config, checkpoint), redact(str(checkpoint.folder))
    elif ((folder := fetch_description(given, config.model.revision)) / ADAPTER_CONFIG).exists():
        if adapter:
            raise UserError(f"--lora-load gives an adapter, and so does --hf-model {name}. Give the base there.")
        adapter, config = pinned(given, folder), _with_base(config, given, folder)
        start = _start_of_model(config)
    else:
        start = _start_of_model(config)

    if adapter is None:
        model = Model(given, start, start.source.architecture, None, processor_for(config.processor, start.source))
        return _with_adapter(model, start.adapter.description, start.adapter) if start.adapter else model
    if start.adapter:
        raise UserError(f"--lora-load gives an adapter, and so does {given}. Remove one.")
    folder = fetch_adapter(adapter)
    start = replace(start, source=_with_tokens_of(folder, start, config))
    processor = processor_for(config.processor, _holder_of_processor(adapter, folder, start.source))
    model = Model(config.lora.load or given, start, start.source.architecture, None, processor)
    return _with_adapter(model, folder, SafetensorsFolder(folder, ADAPTER_FILE))


def digest_of(model: Model, group: dist.ProcessGroup) -> str:
    """Tells the model from any other, wherever its files are. Every rank must call it, and reads a share of them."""
    weights, adapter = model.start.weights, model.on_top.store if model.on_top else None
    files = [model.start.source.folder / name for name in ("config.json", "generation_config.json")]
    with errors_shared(group):
        if isinstance(weights, str):
            folder = fetch_weights(weights)
            files += [folder / name for name in weight_files(folder)]
        if isinstance(adapter, SafetensorsFolder):
            files += [adapter.folder / ADAPTER_CONFIG, adapter.folder / ADAPTER_FILE]
        own = [(path.name, file_checksum(path)) for path in files[group.rank() :: group.size()] if path.is_file()]
    listed = [one.manifest["files"] for one in (weights, adapter) if isinstance(one, Checkpoint)]
    return name_for(sorted(gather_lists(own, group)), listed)


def _may_hold_checkpoints(name: str) -> bool:
    return is_folder(name) and not any((Path(name) / file).exists() for file in ("config.json", ADAPTER_CONFIG))


def _start_of_model(config: Config) -> Start:
    assert config.model.name is not None
    _check_writes_replies(config.model.name, fetch_description(config.model.name, config.model.revision))
    source = open_model(config, config.model.name)
    return Start(source, source.address)


def _check_writes_replies(name: str, folder: Path) -> None:
    try:
        stored = read_config(folder)
    except UserError:  # Opening the model reports that.
        return
    if is_draft_config(stored):
        raise UserError(f"{name} {_DRAFT}")
    classes = str(stored.get("architectures"))
    if stored.get("problem_type") == "single_label_classification" or "ForSequenceClassification" in classes:
        raise UserError(f"{name} {_CLASSIFIER}")


def _start_of(config: Config, checkpoint: Checkpoint) -> Start:
    """The config and the processor are the checkpoint's own, with the settings of its run."""
    for addition in additions_of(checkpoint):
        if addition.replaces_head or addition.freezes_model:
            raise UserError(f"{checkpoint.folder} {_CLASSIFIER if addition.replaces_head else _DRAFT}")
    moved, revision = config.model.name if config.checkpoints.load else None, config.model.revision
    if revision and not moved:
        raise UserError(f"--hf-revision is for a model on the Hub, and {checkpoint.folder} is none. Remove the flag.")
    source = open_model(config.with_values(hf_revision=None), str(checkpoint.description), checkpoint)
    if not checkpoint.is_adapter:
        if moved and config.rank == 0:  # A training command has both flags.
            say(f"notice: --load gives a whole model, so --hf-model {moved} is not read")
        return Start(source, checkpoint)
    if moved and revision:
        moved = pinned(moved, fetch_description(moved, revision))
    try:
        if isinstance(base := base_of(checkpoint, moved), str):
            fetch_description(base)
    except UserError as error:
        raise UserError(
            f"{error} For a base that has moved, give --hf-model BASE --load {checkpoint.folder}."
        ) from None
    return Start(source, base, adapter=checkpoint, needed_by=(checkpoint, "base"))


def _with_base(config: Config, name: str, folder: Path) -> Config:
    """Returns the configuration whose `--hf-model` is the adapter's base."""
    if (folder / "config.json").exists() and any(folder.glob("model*.safetensors*")):  # as transformers reads it
        return config
    remedy = f"Give the base as --hf-model, with --lora-load {name}."
    try:
        stored = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        base, revision = stored.get("base_model_name_or_path"), stored.get("revision")
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"{folder / ADAPTER_CONFIG} cannot be read ({error}). Restore it.") from None
    if not (base and isinstance(base, str)):
        raise UserError(f"{name} is an adapter that names no base model. {remedy}")
    try:
        address = pinned(base, fetch_description(base, None if is_folder(base) else revision))
    except UserError as error:
        raise UserError(f"{name} is an adapter, and its base is not there. {remedy} ({error})") from None
    return config.with_values(hf_model=address, hf_revision=None)


def _with_tokens_of(adapter: Path, start: Start, config: Config) -> HFSource:
    """Returns the base's source, grown by the tokens that the adapter's tokenizer has beyond its own."""
    trusts, source = config.processor.trust_remote_code, start.source
    if not (theirs := vocabulary_in(adapter, trusts)):
        return source
    added = sorted(theirs.keys() - load_tokenizer(source, trusts).get_vocab().keys(), key=theirs.__getitem__)
    if not added:
        return source
    checkpoint = start.weights if isinstance(start.weights, Checkpoint) else None
    source = open_model(config.with_values(add_tokens=added), source.name, checkpoint)
    if any(source.added_tokens[token] != theirs[token] for token in added):
        raise UserError(f"the tokenizer in {adapter} is not that of {source.name}. Give the base that it was made for.")
    return source


def _holder_of_processor(name: str, adapter: Path, source: HFSource) -> HFSource:
    """Prefers a processor that was saved with the adapter, which has the settings that it was trained with."""
    has_rest = not source.family.takes_media or any(adapter.glob("*processor_config.json"))
    if has_rest and (adapter / "tokenizer.json").exists():
        return replace(source, name=name, folder=adapter, tried=None)
    return source


def _with_adapter(model: Model, description: Path, store: Checkpoint | SafetensorsFolder) -> Model:
    entries = [entry for entry in store.entries if not entry.key.startswith("base_model.model.mtp.")]  # only trains
    if any(entry.key.startswith(f"base_model.model.{Classifier.path}.") for entry in entries):
        raise UserError(f"{model.name} {_CLASSIFIER}")
    lora, keys = read_adapter(description, entries, model.architecture)
    if beyond := [
        row for rows in lora.token_rows.values() for row in rows if row >= model.architecture.sizes.vocabulary
    ]:
        raise UserError(f"{model.name} has a row for the id {beyond[0]}, and no such token. Save its tokenizer there.")
    architecture = replace(model.architecture, lora=lora)
    return model._replace(architecture=architecture, on_top=OnTop(AdapterWeights, store, keys))
