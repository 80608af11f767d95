"""The Hugging Face model that a run starts from: its folder, config and family."""

import functools
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from megamm.checkpoint.hub import DESCRIPTION, VOICES, fetch_description
from megamm.checkpoint.safetensors_folder import ADAPTER_CONFIG
from megamm.errors import UserError
from megamm.families import family_for, plan_for
from megamm.families.decoder_plan import DecoderPlan
from megamm.families.family import Family
from megamm.models.architecture import Architecture


@dataclass(frozen=True)
class HFSource:
    name: str
    folder: Path
    config: Any
    family: Family
    plan: DecoderPlan

    @functools.cached_property
    def architecture(self) -> Architecture:
        """The stock model, with nothing added."""
        return Architecture(self.config, self.family, self.plan)

    @property
    def skeleton(self) -> Any:
        """The whole model, without weights. Read it; do not change it."""
        return self.architecture.skeleton

    def describer(self, processor: Any) -> Callable[[Path], None]:
        """A function that writes everything but the weights into a folder.

        The configs keep their bytes, so that older releases still read them. They are read now, because their
        folder may be a checkpoint that is pruned later.
        """
        paths = (self.folder / name for name in ("config.json", "generation_config.json", VOICES))
        configs = {path.name: path.read_bytes() for path in paths if path.exists()}

        def describe(folder: Path) -> None:
            processor.save_pretrained(folder)
            for name, content in configs.items():
                (folder / name).write_bytes(content)

        return describe


def copy_description(source: Path, folder: Path) -> None:
    """Copies the configs and the processor's files as they are."""
    for pattern in (*DESCRIPTION, "additional_chat_templates/*.jinja"):
        for path in source.glob(pattern):
            if not path.name.startswith(("model.safetensors", "pytorch_model", "megamm_")):
                copy = folder / path.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)


def open_source(name: str, trust_remote_code: bool = False) -> HFSource:
    folder = fetch_description(name)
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
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if getattr(config, "quantization_config", None):
            raise UserError("it is quantized. Use the unquantized model.")
        return HFSource(name, folder, config, family_for(config), plan_for(config))
    except (UserError, OSError, ValueError) as error:
        raise UserError(f"{name}: {error}") from None
