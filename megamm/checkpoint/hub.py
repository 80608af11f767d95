"""Turns a folder or a Hub name into a folder on this machine, downloading only the files that are asked for."""

import sys
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils import tqdm

from megamm.checkpoint.safetensors_folder import ADAPTER_CONFIG, ADAPTER_FILE
from megamm.errors import UserError

VOICES = "spk_dict.pt"  # A model that speaks does not load without it. It is copied, and never unpickled.
DESCRIPTION = ["*.json", "*.jinja", "*.txt", "*.model", "*.py", VOICES]  # all of a model but its weights
_WEIGHTS = ["model*.safetensors"]


def fetch_description(name: str) -> Path:
    return _locate(name, DESCRIPTION)


def fetch_weights(name: str) -> Path:
    """Downloads the weights if they are not here yet. Everything else is checked before that."""
    return _locate(name, _WEIGHTS)


def fetch_model(name: str) -> Path:
    return _locate(name, DESCRIPTION + _WEIGHTS)


def fetch_adapter(name: str) -> Path:
    folder = _locate(name, [ADAPTER_CONFIG, ADAPTER_FILE])
    if not (folder / ADAPTER_FILE).is_file():
        raise UserError(f"{name} has no {ADAPTER_FILE}. Save the adapter with PEFT: pickled weights are never read.")
    return folder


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
