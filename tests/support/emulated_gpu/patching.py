"""Replaces torch's functions, except for Dynamo, which must trace the real ones."""

import contextlib
import functools
import threading

import torch


class _Thread(threading.local):
    unpatched = False


thread = _Thread()


@contextlib.contextmanager
def unpatched():
    """This thread gets torch's own functions. Operators still pass through the dispatch mode."""
    before, thread.unpatched = thread.unpatched, True
    try:
        yield
    finally:
        thread.unpatched = before


@contextlib.contextmanager
def unseen():
    """For the emulator's own arithmetic, which is neither checked nor counted."""
    with unpatched(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def replace(owner, **functions):
    for name, emulated in functions.items():
        setattr(owner, name, _either(getattr(owner, name), emulated))


def replace_properties(owner, **getters):
    for name, emulated in getters.items():
        setattr(owner, name, property(_either(getattr(owner, name).__get__, emulated)))


def _either(real, emulated):
    @functools.wraps(real)
    def call(*args, **kwargs):
        if torch.compiler.is_dynamo_compiling() or thread.unpatched:
            return real(*args, **kwargs)
        return emulated(*args, **kwargs)

    return call
