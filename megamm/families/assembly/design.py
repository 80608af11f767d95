"""What goes into an assembly, and what the writer must know of its result."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class Parts:
    tower: Any  # its config
    tower_folder: Path
    text: Any  # the decoder's config
    is_tied: bool
    tokenizer: Any  # which gains the media's tokens
    merge: int | None
    window_seconds: int | None


@dataclass(frozen=True)
class Design:
    config: Any
    processor: Any
    landmark: str  # the name of one tensor within the tower. What precedes it in the files precedes the others too.
    # (a name within the tower, the stored tensor) -> the same values, laid out for the new class.
    carry: Callable[[str, torch.Tensor], torch.Tensor] = lambda name, tensor: tensor
    zeros: tuple[str, ...] = ()  # how the names end of the biases that the new decoder has and the old one may lack
    transposes_experts: bool = False  # as the class's published files do


def settings_for(kind: type, config: Any, *more: str) -> dict[str, Any]:
    """Returns the settings of `config` that the config class `kind` declares, and those in `more`."""
    names = {field.name for field in dataclasses.fields(kind)} - {"architectures", "transformers_version"}
    return {name: getattr(config, name) for name in sorted(names.union(more)) if hasattr(config, name)}
