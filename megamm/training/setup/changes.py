"""Says what differs between a run and the checkpoint that it would continue."""

import dataclasses
import hashlib
import json
from typing import Any

from megamm.checkpoint.export.description import amended
from megamm.checkpoint.megatron_checkpoint import Checkpoint
from megamm.config import Config
from megamm.data.loader.loader import Loader
from megamm.data.sources.dataset import Dataset
from megamm.errors import UserError
from megamm.hf.safetensors_folder import fingerprint_of
from megamm.hf.source import HFSource
from megamm.models.architecture import Architecture
from megamm.objectives.objective import Objective
from megamm.objectives.stored import additions_of, describe_model
from megamm.training.setup.datasets import columns_from

_WRITER_FIELDS = ("transformers_version", "_name_or_path")
_OF_A_STAGE = {
    "sources",
    "seq_length",
    "packing",
    "truncate",
    "splits",
    "global_batch_size",
    "max_pixels",
    "processor_kwargs",
}


def check_same_model(config: Config, source: HFSource, architecture: Architecture, resumed: Checkpoint) -> None:
    earlier = describe_model(additions_of(resumed), resumed.has_lora)
    if changes := differences(earlier, describe_model(architecture.additions, bool(architecture.lora))):
        raise UserError(
            f"these flags do not give the model of {resumed.folder}: {_joined(changes)}. Undo that, or start a new "
            "run with --finetune and another --save folder."
        )
    saved = json.loads((resumed.description / "config.json").read_bytes())
    given = json.loads((source.folder / "config.json").read_bytes())
    # The run adds the end of a turn to those ids, and no weight depends on them.
    changes = [line for line in differences(saved, amended(given, architecture)) if "eos_token_id was" not in line]
    origin = resumed.manifest["origin"]
    # A resumed run does not need the weights of --hf-model, so they may be absent. One rank's error ends all.
    compares = config.rank == 0 and not changes and origin["is_hf_model"]
    if compares and fingerprint_of(source.folder) not in (None, origin["fingerprint"]):
        changes = ["its weights are not those that the run began with"]
    if changes:
        raise UserError(
            f"--hf-model {config.model.name} is not the model of {resumed.folder}: {_joined(changes)}. Leave "
            "--hf-model out to resume the checkpoint's model, or start a new run in another --save folder."
        )


def describe_loss(config: Config, objective: Objective) -> dict[str, str]:
    """Returns a manifest's `teacher`: the flags that define the loss."""
    names = *objective.loss_flags, *objective.step_flags
    return {name: str(value) for name in names if (value := config.value_of(name)) is not None}


def loss_notices(config: Config, objective: Objective, resumed: Checkpoint | None) -> list[str]:
    """Gives notice if a resumed run has another loss, as with another teacher. That may be an accident."""
    if resumed and (changes := differences(resumed.manifest.get("teacher", {}), describe_loss(config, objective))):
        return [f"the loss is not that of the checkpoint's run: {_joined(changes)}"]
    return []


def inherit_processor_flags(config: Config, resumed: Checkpoint) -> Config:
    """Fills in the processor's flags that are left out, as the checkpoint's own processor has them built in."""
    left_out = [name for name, value in _processor_flags(config).items() if value is None and config.model.name is None]
    return config.with_values(**{name: resumed.manifest["data"].get(name) for name in left_out})


def _processor_flags(config: Config) -> dict[str, Any]:
    return {"processor_kwargs": config.processor.kwargs, "max_pixels": config.processor.max_pixels}


def describe_data(config: Config, dataset: Dataset, loader: Loader, processor: Any) -> dict[str, Any]:
    """Returns everything that decides which samples a step gets."""
    description = {
        "sources": dataset.describe(),
        **dataclasses.asdict(loader.options),
        "splits": config.data.on_long_sample == "split",
        "global_batch_size": config.global_batch_size,
        "step_batch_size_schedule": config.steps.batch_size_schedule,
        "train_on_prompt": config.loss.train_on_prompt,
        "reduced_decoding": config.data.reduced_decoding,
        **_processor_flags(config),
        "streaming": config.data.streaming,
        "streaming_shards": config.data.streaming_shards,
        "streaming_buffer_rows": config.data.streaming_rows,
        "columns": columns_from(config.data).describe(),
        "chat_template": hashlib.sha256(str(processor.chat_template).encode()).hexdigest(),
    }
    return json.loads(json.dumps(description))


def keeps_position(config: Config, data: dict[str, Any], resumed: Checkpoint) -> bool:
    """Says whether the run goes on from the checkpoint's place in the data."""
    # A checkpoint from before these flags had no mapping and no prompt, and ignored columns without being told to.
    ignored = {flag: value for flag, value in data["columns"].items() if flag == "--ignore-columns"}
    earlier = {
        "columns": ignored,
        "train_on_prompt": False,
        "splits": False,
        "streaming": False,
        "reduced_decoding": False,
    }
    saved, now = _by_name(earlier | resumed.manifest["data"]), _by_name(data)
    if saved["streaming"] != now["streaming"] and config.checkpoints.on_changed_data != "restart":
        raise UserError(
            f"{resumed.folder} was saved {'with' if saved['streaming'] else 'without'} --streaming, which orders the "
            "rows in its own way. Do the same, or pass --on-changed-data restart to read the data from its start."
        )
    common = saved.keys() & now.keys()  # A setting that a later release adds was at its default before.
    if config.stages.begins_after(resumed.iteration):
        common -= _OF_A_STAGE
    changes = differences({key: saved[key] for key in common}, {key: now[key] for key in common})
    if changes and config.checkpoints.on_changed_data == "error":
        raise UserError(
            f"the data is not that of {resumed.folder}: {_joined(changes)}. Undo that, or pass --on-changed-data "
            "continue to go on with the rows that have not trained, or restart to read the data from its start."
        )
    if changes and config.checkpoints.on_changed_data == "restart" and config.steps.epochs is not None:
        raise UserError(
            "--on-changed-data restart keeps the step count, so --train-epochs would not cover the new data. "
            "Use --train-iters, or --finetune with another --save folder."
        )
    return not changes or config.checkpoints.on_changed_data == "continue"


def differences(before: Any, after: Any, path: str = "") -> list[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        keys = sorted((before.keys() | after.keys()) - set(_WRITER_FIELDS))
        return [line for key in keys for line in differences(before.get(key), after.get(key), f"{path} {key}".strip())]
    if before == after:
        return []
    if path.endswith(("digest", "chat_template")):
        return [f"{path.replace('digest', 'content')} changed"]
    if isinstance(before or after, dict) and not (before and after):
        return [f"{path} {'is gone' if before else 'is new'}"]
    return [f"{path} was {before} and is {after}"]


def _by_name(data: dict[str, Any]) -> dict[str, Any]:
    return {**data, "sources": {f"{n}, {source['name']},": source for n, source in enumerate(data["sources"], 1)}}


def _joined(changes: list[str]) -> str:
    return "; ".join(changes[:6]) + (f"; and {len(changes) - 6} more" if len(changes) > 6 else "")
