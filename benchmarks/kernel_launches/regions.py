"""Finds the H100 kernels of each compiled region that a run on the emulator called, for a pack of true length."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor.utils import fresh_cache
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.emulated_gpu import patching
from tests.support.sm90 import h100, tracing


@dataclass(frozen=True)
class _Tensor:
    """All that a compiler sees of one."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    varying: tuple[int, ...]

    @classmethod
    def of(cls, x: torch.Tensor) -> "_Tensor":
        varying = sorted(getattr(x, "_dynamo_weak_dynamic_indices", ()))
        return cls(tuple(x.shape), x.stride(), x.dtype, x.requires_grad, tuple(varying))

    def stretched(self, tokens: int, pack: int) -> torch.Tensor:
        """With `pack` tokens. No width may be a multiple of `tokens`."""

        def stretch(sizes: tuple[int, ...]) -> list[int]:
            return [size // tokens * pack if size % tokens == 0 else size for size in sizes]

        x = torch.empty_strided(stretch(self.shape), stretch(self.stride), dtype=self.dtype)
        for dimension in self.varying:
            torch._dynamo.maybe_mark_dynamic(x, dimension)
        return x.requires_grad_(self.requires_grad)


@dataclass(frozen=True)
class _Call:
    name: str
    function: Callable[..., Any]
    options: dict[str, Any]  # of torch.compile
    arguments: Any  # args and kwargs, with a _Tensor for each tensor
    with_grad: bool


class Regions:
    """Has the installed emulator tally each function, for each kind of call, under a name of its own."""

    def __init__(self) -> None:
        self._calls: dict[str, _Call] = {}
        self._emulated_compile = torch.compile
        torch.compile = self._compile  # type: ignore[assignment]

    def kernels(self, tokens: int, pack: int, names: set[str]) -> dict[str, list[str]]:
        """The launches that each of the tally's `names` stands for, if it is a region's. It ends the emulation."""
        with fresh_cache():  # A real GPU must not find this code.
            return _OutsideTheEmulator(functools.partial(self._kernels, tokens, pack, names)).result()

    def _kernels(self, tokens: int, pack: int, names: set[str]) -> dict[str, list[str]]:
        h100.install()
        found = {}
        for name, call in self._calls.items():
            forward, backward = f"compiled {name}", f"compiled {name} backward"
            if forward in names or backward in names:
                trace = _replay(call, tokens, pack)
                # A copy that autograd makes before a region, the emulator has counted already.
                for way, launches in ((forward, trace.forward), (backward, trace.backward)):
                    found[way] = [f"{call.name}: {launch.name}" for launch in launches if launch.in_region]
        return found

    def _compile(self, function: Any = None, **options: Any) -> Any:
        if function is None or patching.thread.unpatched:
            return self._emulated_compile(function, **options)
        # With the `kernels` package, transformers wraps some functions in a module.
        name = getattr(function, "__qualname__", None) or function.kernel_layer_name
        by_signature: dict[Any, Callable[..., Any]] = {}

        def run(*args: Any, **kwargs: Any) -> Any:
            arguments = tree_map_only(torch.Tensor, _Tensor.of, (args, kwargs))
            signature = (torch.is_grad_enabled(), *map(_kind, tree_leaves(arguments)))
            if signature not in by_signature:
                numbered = f"{name} {len(self._calls)}"
                self._calls[numbered] = _Call(name, function, options, arguments, torch.is_grad_enabled())
                with _named(function, numbered):
                    by_signature[signature] = self._emulated_compile(function, **options)
            return by_signature[signature](*args, **kwargs)

        return run


@contextlib.contextmanager
def _named(function: Any, name: str) -> Iterator[None]:
    before, function.__name__ = getattr(function, "__name__", None), name
    yield
    if before is None:
        del function.__name__
    else:
        function.__name__ = before


def _kind(argument: Any) -> Any:
    """Modules count by their class, so that all layers share their regions."""
    return argument if isinstance(argument, _Tensor | int | float | str | torch.dtype) else type(argument)


def _replay(call: _Call, tokens: int, pack: int) -> Any:
    torch._dynamo.reset()
    with tracing.NotingFakeMode(allow_non_fake_inputs=True), torch.set_grad_enabled(call.with_grad):
        args, kwargs = tree_map_only(_Tensor, lambda x: x.stretched(tokens, pack), call.arguments)
        with tracing.traced(ptx=False) as trace:
            tracing.forward_and_backward(torch.compile(call.function, **call.options), *args, **kwargs)
    assert trace.compilations == 1, f"{call.name} is {trace.compilations} graphs, which the tally cannot tell apart"
    return trace


class _OutsideTheEmulator(threading.Thread):
    """The emulator is a mode of each thread, which it enters in `Thread.run`."""

    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__()
        self._work = work
        self._context = contextvars.copy_context()  # with the compiler's settings
        self._future: Future[Any] = Future()

    def run(self) -> None:
        try:
            with patching.unpatched():
                self._future.set_result(self._context.run(self._work))
        except Exception as error:
            self._future.set_exception(error)

    def result(self) -> Any:
        self.start()
        return self._future.result()
