"""The tasks that `--task` offers, and their flags."""

import functools
import importlib
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, NamedTuple

from megamm.config.section import Section
from megamm.errors import UserError
from megamm.objectives.classification.flags import ClassificationFlags
from megamm.objectives.distillation.flags import DistillationFlags
from megamm.objectives.drafts.flags import DraftFlags
from megamm.objectives.mtp.flags import MtpFlags
from megamm.objectives.preference.flags import PreferenceFlags

if TYPE_CHECKING:
    from megamm.objectives.objective import Objective, Setup

type Build = Callable[[Objective, Setup], Objective]  # from that of next-token prediction


class Task(NamedTuple):
    build: Build | None = None  # registry.py has those of megamm's own tasks.
    flags: type[Section] = Section  # Other tasks refuse them, and their `CHANGES` hold only under this one.
    has_own_script: bool = False  # and so is no choice of --task


_TASKS = {
    "causal-lm": Task(),
    "classification": Task(flags=ClassificationFlags),
    "preference": Task(flags=PreferenceFlags),
    "draft": Task(flags=DraftFlags, has_own_script=True),
}
SHARED_FLAGS: list[type[Section]] = [MtpFlags, DistillationFlags]  # that more than one task reads


def register(name: str, build: Build, flags: type[Section] = Section) -> None:
    """Adds `--task name`. Call it before the flags are parsed."""
    if _TASKS.setdefault(name, Task(build, flags)) != Task(build, flags):
        raise UserError(f"--task {name} is registered already. Choose another name.")


def tasks() -> dict[str, Task]:
    _import_installed()
    return _TASKS


@functools.cache
def _import_installed() -> None:
    """Imports the module that each package's entry point names, which calls `register`."""
    for entry in entry_points(group="megamm.objectives"):
        importlib.import_module("megamm.compat.megatron_import")  # before the package can import Megatron itself
        try:
            entry.load()
        except (ImportError, AttributeError, UserError) as error:
            raise UserError(f"the megamm.objectives entry point {entry.value} fails: {error}") from None
