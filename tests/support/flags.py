"""The flags that the sections declare."""

from megamm.config import Config
from megamm.objectives.tasks import SHARED_FLAGS, tasks

EVERY_SECTION = Config(added=tuple(kind() for kind in (*SHARED_FLAGS, *(task.flags for task in tasks().values()))))
HONOURED = {flag.name for flag, _ in EVERY_SECTION.settings() if flag.is_megatrons}
