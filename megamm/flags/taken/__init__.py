"""Megatron's flags that only restate: what megamm does anyway, or what the model is. Each is checked."""

from collections.abc import Container

from megamm.config import Config
from megamm.flags.taken.anyway import ANYWAY
from megamm.flags.taken.model_flags import MODEL_FLAGS

TAKEN = ANYWAY.keys() | MODEL_FLAGS.keys()


def taken_notices(config: Config) -> list[str]:
    """Returns the one notice that lists them, if there are any."""
    reasons: dict[str, Container[str]] = {
        "as megamm does so anyway": ANYWAY,
        "as the model's config.json agrees": MODEL_FLAGS,
    }
    lists = {reason: [flag for flag in config.taken if flag in table] for reason, table in reasons.items()}
    parts = [f"{reason}: {' '.join(flags)}" for reason, flags in lists.items() if flags]
    return [f"taken, {'; and '.join(parts)}"] if parts else []
