"""The ways of training, each in a folder of its own. `__all__` is the public API of docs/extending.md."""

import importlib
from typing import TYPE_CHECKING, Any

from megamm.config.section import Section, flag
from megamm.objectives.tasks import register

if TYPE_CHECKING:
    from megamm.models.outputs import Outputs, Scores, weighted
    from megamm.models.streams import Needs
    from megamm.objectives.objective import Objective, Setup

__all__ = ["Needs", "Objective", "Outputs", "Scores", "Section", "Setup", "flag", "register", "weighted"]

# These import torch, which the objectives' flags must do without. So each is imported when it is asked for.
_MODULES = {
    **dict.fromkeys(("Outputs", "Scores", "weighted"), "megamm.models.outputs"),
    "Needs": "megamm.models.streams",
    **dict.fromkeys(("Objective", "Setup"), "megamm.objectives.objective"),
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
