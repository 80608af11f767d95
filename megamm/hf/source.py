"""The Hugging Face model that a run starts from: its folder, config and family."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from megamm.config.model import ProcessorFlags
from megamm.errors import UserError
from megamm.families import family_for, is_registered, unsupported
from megamm.families.decoder_plan import DecoderPlan
from megamm.families.family import Family
from megamm.families.structure import family_by_structure
from megamm.hf.hub import fetch_description, pinned
from megamm.hf.quantized.config import quantization_of, read_config, remove_quantization
from megamm.hf.safetensors_folder import ADAPTER_CONFIG
from megamm.hf.verify_decoder import proven_plan
from megamm.models.architecture import Architecture
from megamm.models.own_forward.architecture import OwnForwardArchitecture


@dataclass(frozen=True)
class HFSource:
    name: str
    folder: Path
    config: Any
    family: Family
    plan: DecoderPlan
    added_tokens: Mapping[str, int] = field(default_factory=dict)  # with their ids; `config` has room for them
    added_rows: tuple[int, ...] = ()  # those ids, and any others that the embedding grew by
    needs_trial: bool = True  # if the family is inferred
    tried: tuple[ProcessorFlags, Any] | None = field(default=None, compare=False)  # the processor of that trial

    @property
    def address(self) -> str:
        """Returns the folder's name, or the Hub's with the commit that was read."""
        return pinned(self.name, self.folder)

    @functools.cached_property
    def architecture(self) -> Architecture:
        """Returns the stock model, with no module added."""
        kind = OwnForwardArchitecture if self.family.own_forward else Architecture
        return kind(self.config, self.family, self.plan, added_rows=self.added_rows)

    @property
    def skeleton(self) -> Any:
        """Returns the whole model, without weights. Read it; do not change it."""
        return self.architecture.skeleton


def open_source(name: str, trust_remote_code: bool = False, revision: str | None = None) -> HFSource:
    folder = fetch_description(name, revision)
    try:
        model_type = json.loads((folder / "config.json").read_bytes()).get("model_type")
    except FileNotFoundError:
        remedy = "Give a folder written by save_pretrained."
        if (folder / ADAPTER_CONFIG).exists():
            remedy = "It is an adapter: merge it into its model, or train it on with --lora-load."
        raise UserError(f"{name} has no config.json. {remedy}") from None
    except (ValueError, AttributeError) as error:
        raise UserError(f"{folder / 'config.json'} is not a valid config ({error}). Restore it.") from None
    try:
        if model_type is None:
            raise UserError("its config.json names no model_type. Give a folder written by save_pretrained.")
        quantization_of(read_config(folder))  # refuses a method that cannot be read, before any weight is fetched
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        remove_quantization(config)
        return HFSource(name, folder, config, *_describe(config))
    except (UserError, OSError, ValueError) as error:
        raise UserError(f"{name}: {error}") from None


def with_own_forward(source: HFSource) -> HFSource:
    try:
        family, plan = _by_structure(source.config)
    except UserError as error:
        raise UserError(f"{source.name}: {error}") from None
    return dataclasses.replace(source, family=family, plan=plan)


def refuse_own_forward(source: HFSource, user: str) -> None:
    """`user` is the command or the flag that needs a model whose `forward` megamm restates."""
    if source.family.own_forward:
        raise UserError(
            f"{user} cannot take {source.name}, which runs only through its own `forward`. Use a model that has a "
            "family; docs/reference/models.md lists them."
        )


def _describe(config: Any) -> tuple[Family, DecoderPlan]:
    has_description = is_registered(config)
    try:
        family, plan = family_for(config), proven_plan(config)
    except UserError:  # megamm cannot restate its `forward`.
        if has_description:
            raise
        return _by_structure(config)
    has_hidden_towers = family.inferred and not family.modalities and config.sub_configs
    return _by_structure(config) if has_hidden_towers else (family, plan)


def _by_structure(config: Any) -> tuple[Family, DecoderPlan]:
    try:
        return family_by_structure(config), DecoderPlan((config.model_type,))
    except UserError as error:
        raise UserError(unsupported(config, str(error))) from None
