"""Holds the flags that describe a model to what the model says."""

import math
from collections.abc import Iterator
from typing import Any

from megamm.config import Config
from megamm.flags.taken.model_facts import ModelFacts
from megamm.flags.taken.model_flags import MODEL_FLAGS, SAYS
from megamm.models.architecture import Architecture


def disagreements(config: Config, architecture: Architecture) -> Iterator[str]:
    asked = {flag: value for flag, value in config.taken.items() if flag in MODEL_FLAGS}
    if not asked:
        return
    model = ModelFacts(architecture)
    for flag, value in asked.items():
        read, asks_for, also = MODEL_FLAGS[flag]
        if _is_same(asks_for or value, actual := read(model)) or also(value, model, config):
            continue
        claim = f"asks for {asks_for}" if asks_for else f"is {_shown(value)}"
        if actual is None:
            yield f"{flag} {claim}, and megamm finds no such setting in the model's config.json. Remove it."
        else:
            says = SAYS.get(flag, "the model's config.json gives")
            yield f"{flag} {claim}, and {says} {_shown(actual)}. {'Remove' if asks_for else 'Correct or remove'} it."


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, int | float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-9)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return list(one) == list(other)
    return one == other


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_shown, value))
    return str(int(value) if isinstance(value, float) and value >= 10 and value.is_integer() else value)
