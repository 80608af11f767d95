"""Writes everything of a model but its weights: the source's files, changed only where the run changed something."""

import copy
from typing import Any

from megamm.checkpoint.export.resaved_files import find_source, has_resaved_files, mended_files
from megamm.checkpoint.manifest import DRAFT_CONFIG, is_checkpoint
from megamm.checkpoint.megatron_checkpoint import Checkpoint
from megamm.hf.added_tokens import vocabulary_fields
from megamm.hf.model_files import Files, editing, read_model_files
from megamm.hf.processor_files import with_settings_of
from megamm.hf.safetensors_folder import ADAPTER_CONFIG
from megamm.hf.source import HFSource
from megamm.models.architecture import Architecture

GENERATION_CONFIG = "generation_config.json"


def amended(config: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    config = copy.deepcopy(config)
    outer, text = _outer_and_text(config)
    if architecture.added_rows and text.get("vocab_size") != architecture.sizes.vocabulary:
        for part in (text, *(part for part in (config, outer) if part.get("vocab_size"))):
            part["vocab_size"] = architecture.sizes.vocabulary
        fields = vocabulary_fields(architecture.config.get_text_config())
        text.update(dict.fromkeys(fields, architecture.sizes.vocabulary))
    for addition in architecture.additions:
        addition.amend(config, text)
    if architecture.hf_class:
        config["architectures"] = [architecture.hf_class]
    return config


def files_of_run(source: HFSource, processor: Any, architecture: Architecture, trust_remote_code: bool) -> Files:
    """Returns the model's files. They are read now, as their folder may be in a checkpoint that is pruned later."""
    files = with_settings_of(processor, _files_of(source), trust_remote_code)
    with editing(files, "config.json") as config:
        changed = amended(config, architecture)
        config.clear()
        config.update(changed)
    return files


def stop_at(files: Files, config: Any, token: int, is_new_template: bool) -> None:
    """Makes generation stop at the token that ends a turn. A model that does so with its own template stays as it is.

    `config` is the loaded one, whose class supplies the ids that the file leaves out.
    """
    defaults = config.get_text_config()
    stops = getattr(config, "eos_token_id", None)
    stops = getattr(defaults, "eos_token_id", None) if stops is None else stops
    with editing(files, GENERATION_CONFIG) as generation:
        if token in _as_list(generation.get("eos_token_id") if generation else stops) and not is_new_template:
            return
        if not generation:  # Once there is such a file, the config's own ids are no longer read.
            ids = {name: getattr(defaults, name, None) for name in ("bos_token_id", "pad_token_id")}
            generation.update({name: value for name, value in ids.items() if value is not None})
        _add_stop(generation, stops, token)
    if not is_new_template:  # The run changed no setting, and generation reads only the file above.
        return
    with editing(files, "config.json") as stored:
        outer, text = _outer_and_text(stored)
        for part in (text, *(part for part in (stored, outer) if part.get("eos_token_id") is not None)):
            _add_stop(part, stops, token)


def _files_of(source: HFSource) -> Files:
    if is_checkpoint(source.folder.parent):
        checkpoint = Checkpoint(source.folder.parent)
        if has_resaved_files(checkpoint):
            files = mended_files(checkpoint, find_source(checkpoint))
            return {name: content for name, content in files.items() if name not in (ADAPTER_CONFIG, DRAFT_CONFIG)}
    return read_model_files(source.folder)


def _outer_and_text(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the sections of the model that writes text, and of its decoder. In a flat config both are the whole."""
    outer = config.get("thinker_config", config)
    return outer, outer.get("text_config", outer)


def _add_stop(section: dict[str, Any], default: int | list[int] | None, token: int) -> None:
    stops = _as_list(section.get("eos_token_id")) or _as_list(default)
    if token not in _as_list(section.get("eos_token_id")):
        stops = list(dict.fromkeys([*stops, token]))
        section["eos_token_id"] = stops if len(stops) > 1 else token


def _as_list(ids: int | list[int] | None) -> list[int]:
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else list(ids)
