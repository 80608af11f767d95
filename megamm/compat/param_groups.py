"""Adds to the rules by which Megatron sorts parameters into optimizer groups. It has no hook for that."""

from collections.abc import Mapping
from typing import Any

import megatron.training.training as megatron_training
from megatron.core.optimizer import ParamKey, get_standard_config_overrides


def add_group_overrides(overrides: Mapping[ParamKey, dict[str, Any]]) -> None:
    """Replaces those of an earlier call."""
    standard = get_standard_config_overrides
    megatron_training.get_standard_config_overrides = lambda config: {**standard(config), **overrides}
