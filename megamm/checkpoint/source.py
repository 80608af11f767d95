"""The Hugging Face model that a run starts from: its folder, config and family."""

import functools
import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.utils import tqdm
from transformers import AutoConfig

from megamm.checkpoint.safetensors_folder import ADAPTER_CONFIG, ADAPTER_FILE
from megamm.errors import UserError
from megamm.families import family_for, plan_for
from megamm.families.decoder_plan import DecoderPlan
from megamm.families.family import Family
from megamm.families.skeleton import build_skeleton

VOICES = "spk_dict.pt"  # A model that speaks does not load without it. It is copied, and never unpickled.
_DESCRIPTION = ["*.json", "*.jinja", "*.txt", "*.model", "*.py", VOICES]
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

    @property
    def dtype(self) -> torch.dtype:
        return self.config.dtype or torch.float32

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


def fetch_weights(name: str) -> Path:
    """Downloads the weights if they are not here yet. Everything else is checked before that."""
    return _locate(name, _WEIGHTS)


def fetch_model(name: str) -> Path:
    return _locate(name, _DESCRIPTION + _WEIGHTS)


def fetch_adapter(name: str) -> Path:
    folder = _locate(name, [ADAPTER_CONFIG, ADAPTER_FILE])
    if not (folder / ADAPTER_FILE).is_file():
        raise UserError(f"{name} has no {ADAPTER_FILE}. Save the adapter with PEFT: pickled weights are never read.")
    return folder


def copy_description(source: Path, folder: Path) -> None:
    """Copies the configs and the processor's files as they are."""
    for pattern in (*_DESCRIPTION, "additional_chat_templates/*.jinja"):
        for path in source.glob(pattern):
            if not path.name.startswith(("model.safetensors", "pytorch_model", "megamm_")):
                copy = folder / path.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)


def open_source(name: str, trust_remote_code: bool = False) -> HFSource:
    folder = _locate(name, _DESCRIPTION)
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


class _Silent(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})


def _locate(name: str, patterns: list[str]) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    try:
        bars = None if _WEIGHTS[0] in patterns and sys.stderr.isatty() else _Silent
        return Path(
            huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=bars)
        )
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"{name} is neither a folder nor a model that could be fetched from the Hub ({reason}). "
            "Check the name, or download the model and give its folder."
        ) from None
