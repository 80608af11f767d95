"""Undoes what a training run leaves behind in its process, or says that it cannot."""

import gc
import logging
import os
import signal
import sys
import threading
from pathlib import Path

import torch

_PACKAGES = ("megamm", "megatron", "pretrain_draft", "pretrain_vlm")
_PATCHED_IN_TORCH = (torch, torch.cuda, torch.Tensor, torch.nn.Module)
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_THREAD_EXIT_SECONDS = 0.2
_ABSENT = object()


class ProcessState:
    """The process as it is now.

    It lists no single global or patch. It keeps every variable of every module and class of megamm and Megatron, so
    those that are added later are covered too.
    """

    def __init__(self):
        self._modules = _modules()
        owners = [sys.modules[name] for name in self._modules]
        owners += {value for owner in owners for value in vars(owner).values() if _is_own_class(value)}
        self._variables = [(owner, dict(vars(owner))) for owner in owners]
        self._torch = [(owner, dict(vars(owner))) for owner in _PATCHED_IN_TORCH]

        values = [value for _, variables in self._variables for name, value in variables.items() if name[:2] != "__"]
        self._containers = [(value, value.copy()) for value in values if type(value) in (dict, list, set)]
        caches = [value for value in values if type(value).__name__ == "_lru_cache_wrapper"]
        self._empty_caches = [cache for cache in caches if not cache.cache_info().currsize]

        self._environment = dict(os.environ)
        self._signal_handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        self._log_handlers = list(logging.getLogger("megatron").handlers)
        self._excepthook = sys.excepthook
        self._random = torch.get_rng_state()
        self._open_files = _open_files()

    def restore(self):
        for owner, variables in self._variables:
            for name in vars(owner).keys() - variables.keys():
                delattr(owner, name)
        for owner, variables in (*self._variables, *self._torch):  # What torch gains are submodules, which stay.
            current = vars(owner)
            for name, value in variables.items():
                if current.get(name, _ABSENT) is not value:
                    setattr(owner, name, value)
        for owner, variables in self._torch:
            if isinstance(owner, type):  # Here a new attribute hides an inherited one.
                for name in vars(owner).keys() - variables.keys():
                    delattr(owner, name)
        for container, content in self._containers:
            _refill(container, content)
        for cache in self._empty_caches:
            cache.cache_clear()

        os.environ.clear()
        os.environ.update(self._environment)
        for number, handler in self._signal_handlers.items():
            signal.signal(number, handler)
        logging.getLogger("megatron").handlers[:] = self._log_handlers
        sys.excepthook = self._excepthook
        torch.set_rng_state(self._random)
        gc.enable()
        gc.collect()  # ends the process groups and closes the files, which nothing names any longer

    def leftovers(self):
        """After `restore`: the reasons why another run should not use this process."""
        found = [f"imported {name}" for name in _modules() - self._modules]
        if torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            found.append("compiled code")
        if torch.cuda.is_initialized():
            found.append("a CUDA context")
        for thread in threading.enumerate():
            if thread is not threading.current_thread():
                thread.join(_THREAD_EXIT_SECONDS)
                if thread.is_alive():
                    found.append(f"the thread {thread.name}")
        if (count := _open_files() - self._open_files) > 0:  # such as the sockets of groups that DTensor has cached
            found.append(f"{count} open files")
        return found


def _modules():
    return {name for name in sys.modules if name.partition(".")[0] in _PACKAGES}


def _is_own_class(value):
    return issubclass(type(value), type) and str(value.__module__).partition(".")[0] in _PACKAGES


def _refill(container, content):
    container.clear()
    if isinstance(container, list):
        container.extend(content)
    else:
        container.update(content)


def _open_files():
    """But for the output, which a rank redirects, and pipes, of which libuv keeps one for good."""
    paths = [path for path in Path("/dev/fd").iterdir() if int(path.name) > 2]
    return sum(path.is_socket() or path.is_file() for path in paths)
