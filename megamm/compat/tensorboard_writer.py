"""Puts a wrapper around Megatron's TensorBoard writer, whose failure would otherwise end the run."""

from collections.abc import Callable
from typing import Any

from megatron.training import global_vars


def wrap_tensorboard_writer(wrap: Callable[[Any], Any]) -> Any:
    """Returns the wrapper, or None on a rank that has no writer."""
    if (writer := global_vars.get_tensorboard_writer()) is not None:
        global_vars._GLOBAL_TENSORBOARD_WRITER = wrap(writer)
    return global_vars.get_tensorboard_writer()
