"""Turns a Megatron checkpoint into a folder that plain `from_pretrained` loads, one tensor at a time."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from megamm.checkpoint.export.description import stop_at
from megamm.checkpoint.export.dtypes import choose_dtypes, holds_exactly
from megamm.checkpoint.export.folder import check_destination, export_merged, what_it_holds
from megamm.checkpoint.export.resaved_files import find_source, has_resaved_files, mended_files
from megamm.checkpoint.megatron_checkpoint import Checkpoint, find_checkpoint
from megamm.checkpoint.weights.adapter import AdapterWeights
from megamm.checkpoint.weights.base_model import base_of, check_base, open_store, revision_for
from megamm.checkpoint.weights.on_top import OnTop
from megamm.checkpoint.weights.peft_format import read_adapter
from megamm.checkpoint.weights.whole import Weights, with_additions_apart
from megamm.commands.export_flags import ExportFlags, parse_flags
from megamm.data.encoding.chat import ChatTemplate
from megamm.errors import UserError
from megamm.hf.hub import fetch_description, pinned
from megamm.hf.model_files import Files, read_all_files, write_files
from megamm.hf.processor import load_processor
from megamm.hf.source import open_source
from megamm.models.architecture import Architecture
from megamm.objectives.stored import additions_of, exporter_of
from megamm.storage import as_path, is_url


def run(argv: Sequence[str]) -> None:
    flags = parse_flags(argv)
    checkpoint = find_checkpoint(flags.load, flags.step)
    if checkpoint is None:
        raise UserError(f"--load {flags.load} holds no Megatron checkpoint. Give the --save folder of a run.")
    _check_flags(flags, checkpoint)
    export = exporter_of(checkpoint, flags.draft_format)
    base = (checkpoint.manifest.get("base") or {}).get("weights") or ""
    read = [flags.load, *([as_path(base)] if is_url(base) else [])]  # A local base is known by its fingerprint.
    check_destination("--output", flags.output, read, checkpoint.origin)
    checkpoint.verify()
    given = None
    if flags.model:
        given = fetch_description(flags.model, revision_for(flags.model, flags.revision, checkpoint))
    describe, trained = functools.partial(write_files, _files(checkpoint, given)), _trained_in_fp32(checkpoint)
    if flags.merge_lora:
        weights = _adapter_on_base(checkpoint, pinned(flags.model, given) if flags.model and given else None)
        adapter = functools.lru_cache(4)(checkpoint.read)
        export_merged(flags.output, describe, weights, adapter, flags.dtype, trained is not None)
    else:
        entries = checkpoint.entries
        if any(addition.file for addition in additions_of(checkpoint)) and not checkpoint.is_adapter:
            entries = with_additions_apart(entries, _stock(checkpoint))
        entries, dtype = choose_dtypes(
            entries, flags.dtype, trained, lambda entry: holds_exactly(entry, checkpoint.read(entry.key))
        )
        values = (checkpoint.read(entry.key) for entry in entries)
        export(flags.output, describe, entries, values, dtype)
    print(f"exported {checkpoint.folder} to {flags.output}{what_it_holds(flags.output)}")


def _check_flags(flags: ExportFlags, checkpoint: Checkpoint) -> None:
    if flags.merge_lora and not checkpoint.has_lora:
        raise UserError(f"--merge-lora: {checkpoint.folder} is not from a run with LoRA. Remove the flag.")
    if flags.model and not (flags.merge_lora or has_resaved_files(checkpoint)):
        raise UserError("--hf-model needs --merge-lora.")
    if flags.revision and not flags.model:
        raise UserError("--hf-revision needs --hf-model.")


def _files(checkpoint: Checkpoint, given: Path | None) -> Files:
    if not has_resaved_files(checkpoint):
        return read_all_files(checkpoint.description)
    source = given if given and (given / "config.json").exists() else find_source(checkpoint)
    if source is None:
        print("notice: this checkpoint lacks its source's own tokenizer files. --hf-model SOURCE restores them")
    files = mended_files(checkpoint, source)
    if any(word.startswith("--chat-template") for word in checkpoint.manifest["flags"]):
        _stop_at_end_of_turn(files, checkpoint)
    return files


def _stop_at_end_of_turn(files: Files, checkpoint: Checkpoint) -> None:
    """Release 0.1.0 left a base model's `eos_token_id` as it was."""
    if not _stock(checkpoint).learns_to_generate:
        return
    source = open_source(str(checkpoint.description))
    processor = load_processor(dataclasses.replace(source, needs_trial=False))
    end = processor.tokenizer.get_vocab().get(ChatTemplate(processor, source.family.closing).end_token)
    if end is not None:
        stop_at(files, source.config, end, is_new_template=True)


def _trained_in_fp32(checkpoint: Checkpoint) -> list[str] | None:
    if "export" in checkpoint.manifest:
        return checkpoint.manifest["export"]["trained_in_fp32"]
    # Release 0.1.0 did not list them, so each tensor's values decide.
    return [] if checkpoint.iteration and "--bf16" not in checkpoint.manifest["flags"] else None


def _stock(checkpoint: Checkpoint) -> Architecture:
    """The run's model, without its adapter."""
    stock = open_source(str(checkpoint.description)).architecture
    rows = checkpoint.manifest.get("added_tokens", {}).get("rows", ())
    return dataclasses.replace(stock, additions=additions_of(checkpoint), added_rows=tuple(rows))


def _adapter_on_base(checkpoint: Checkpoint, moved: str | None) -> AdapterWeights:
    stock = _stock(checkpoint)
    store, fingerprint = open_store(base_of(checkpoint, moved))
    check_base(checkpoint, store, fingerprint)
    if isinstance(store, Checkpoint):
        store.verify()
    lora, _ = read_adapter(checkpoint.description, checkpoint.entries, stock)
    base = Weights(store, stock, checkpoint.manifest["base"]["seed"])
    return AdapterWeights(base, dataclasses.replace(stock, lora=lora), OnTop(AdapterWeights), seed=0)
