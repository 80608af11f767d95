"""The Hugging Face model that a run starts from: its folder, config and family."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from transformers import AutoConfig

from megamm.errors import UserError
from megamm.families import family_for, plan_for
from megamm.families.family import DecoderPlan, Family
from megamm.families.skeleton import build_skeleton

_DESCRIPTION = ["*.json", "*.jinja", "*.txt", "*.model", "*.py"]
_WEIGHTS = ["model*.safetensors"]


@dataclass(frozen=True)
class HFSource:
    name: str
    folder: Path
    config: Any
    family: Family
    plan: DecoderPlan

    @functools.cached_property
    def skeleton(self) -> Any:
        """The whole model, without weights. Read it; do not change it."""
        return build_skeleton(self.config)

    def weights_folder(self) -> Path:
        """Downloads the weights if they are not here yet. Everything else is checked before that."""
        return _locate(self.name, _WEIGHTS)


def open_source(name: str, trust_remote_code: bool = False) -> HFSource:
    folder = _locate(name, _DESCRIPTION)
    try:
        model_type = json.loads((folder / "config.json").read_bytes()).get("model_type")
    except FileNotFoundError:
        raise UserError(f"{name} has no config.json. Give a folder written by save_pretrained.") from None
    except (ValueError, AttributeError) as error:
        raise UserError(f"{folder / 'config.json'} is not a valid config ({error}). Restore it.") from None
    try:
        family = family_for(model_type)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if getattr(config, "quantization_config", None):
            raise UserError("it is quantized. Use the unquantized model.")
        return HFSource(name, folder, config, family, plan_for(config))
    except (UserError, OSError, ValueError) as error:
        raise UserError(f"{name}: {error}") from None


def _locate(name: str, patterns: list[str]) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"{name} is neither a folder nor a model that could be fetched from the Hub ({reason}). "
            "Check the name, or download the model and give its folder."
        ) from None
