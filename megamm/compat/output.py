"""Keeps Megatron's output, over a thousand lines at start-up, off the console."""

import contextlib
import functools
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import TextIO


@contextlib.contextmanager
def hidden_import_warnings() -> Iterator[None]:
    """Hides the warning that Megatron's import gives for each absent kernel. The summary names what is in use."""
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            before = list(warnings.filters)
            yield
            added = [rule for rule in warnings.filters if rule[0] == "ignore" and rule not in before]
        warnings.filters[:0] = added  # type: ignore[index]  # what a module hides for good, as it is imported
    finally:
        logging.disable(logging.NOTSET)
        root.handlers[:] = handlers  # It also sets every library's logging to INFO.
        root.setLevel(level)


def send_megatron_output_to(log: TextIO) -> None:
    """Redirects Megatron's modules only, so that a `print` in the user's own code still shows."""
    for name in list(sys.modules):
        if name.startswith("megatron."):
            vars(sys.modules[name])["print"] = functools.partial(print, file=log)
    logger = logging.getLogger("megatron")
    logger.handlers[:] = [logging.StreamHandler(log)]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    hide_megatron_warnings()


def hide_megatron_warnings() -> None:
    for category in (UserWarning, FutureWarning):
        warnings.filterwarnings("ignore", category=category, module=r"megatron\.")
    # torch 2.14 deprecates two collectives that Megatron calls, and blames its own wrapper for the call.
    collectives = r"`torch\.distributed\.(all_gather_into_tensor|reduce_scatter_tensor)` is deprecated"
    warnings.filterwarnings("ignore", collectives, FutureWarning)
