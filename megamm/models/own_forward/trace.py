"""Runs a model's `forward` on one sample up to its head, and puts off its layers.

The towers, the embedding, the masks and the positions are computed at once. A layer's call is only noted, and returns a
`Pending` tensor. So is each operation on such a tensor, such as the final norm. The notes are a `Trace`, which can be
run a layer at a time beside other samples', and handed to the next pipeline stage with all that it still needs.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

type Call = tuple[tuple[Any, ...], dict[str, Any]]  # positional and named arguments

_READS_VALUES = {"item", "tolist", "numpy", "equal", "allclose", "nonzero", "argwhere", "unique", "masked_select"}
_READS_VALUES |= {"__bool__", "__int__", "__float__", "__index__", "__contains__"}
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class Untraceable(Exception):
    """The model's `forward` does something with a layer's output that cannot be put off."""


class Slot:
    """Holds a step's result, once that has run."""

    value: Any


@dataclass
class Step:
    action: int | Callable[..., Any]  # a layer's number, or a function of torch
    call: Call  # with a `Slot` for each earlier result
    results: list[Slot]
    has_gradient: bool = field(default_factory=torch.is_grad_enabled)

    def arguments(self) -> Call:
        return _replaced(self.call, Slot, lambda slot: slot.value)

    def keep(self, values: Sequence[Any]) -> None:
        for slot, value in zip(self.results, values, strict=False):
            slot.value = value


@dataclass
class Trace:
    steps: deque[Step] = field(default_factory=deque)
    hidden: Any = None  # the head's input [1, n, H], or its slot

    def run_to_layer(self) -> Step | None:
        """Runs the operations before the next layer, and returns that layer's step."""
        while self.steps and not isinstance(action := self.steps[0].action, int):
            step = self.steps.popleft()
            args, kwargs = step.arguments()
            with torch.set_grad_enabled(step.has_gradient):
                step.keep([x for x in tree_leaves(action(*args, **kwargs)) if isinstance(x, torch.Tensor)])
        return self.steps[0] if self.steps else None

    def finish(self) -> torch.Tensor:
        if step := self.run_to_layer():
            raise Untraceable(f"it calls its layer {step.action} again, or out of order")
        return self.hidden.value if isinstance(self.hidden, Slot) else self.hidden

    def pending(self, step: Step, like: torch.Tensor) -> "Pending":
        """Returns a further result of the step."""
        tensor = like.as_subclass(Pending)
        tensor.slot, tensor.owner = Slot(), self
        step.results.append(tensor.slot)
        return tensor

    def note(self, action: int | Callable[..., Any], args: Any, kwargs: Any) -> Step:
        self.steps.append(Step(action, _replaced((args, kwargs), Pending, lambda tensor: tensor.slot), []))
        return self.steps[-1]


class Pending(torch.Tensor):
    """Has the shape of a result that is yet to be computed. Its own values mean nothing."""

    slot: Slot
    owner: Trace

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        if name in _READS_VALUES:
            raise Untraceable(f"between its layers it decides by the values of their outputs (`{name}`)")
        if writes and not isinstance(args[0], Pending):
            raise Untraceable(f"between its layers it writes their outputs into an earlier tensor (`{name}`)")
        with torch._C.DisableTorchFunctionSubclass():
            with torch.no_grad():
                result = function(*args, **kwargs)
            if not writes and not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):
                return result  # a shape, a dtype or a device
            trace = next(leaf.owner for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Pending))
            step = trace.note(function, args, kwargs)
            return tree_map_only(torch.Tensor, lambda like: trace.pending(step, like.detach()), result)


class _AtHead(Exception):
    """Ends the model's `forward` before it makes any logits."""


def stock_name(layer: nn.Module) -> str:
    """Returns the name under which the trial saw the layer's class. FSDP gives the layer a subclass."""
    return type(layer).__name__.removeprefix("FSDP")


def trace_forward(
    model: nn.Module, inputs: Mapping[str, Any], head: nn.Module, layers: Sequence[nn.Module], tuples: Mapping[str, int]
) -> Trace:
    """Puts off `layers`. `tuples` has the length of the output of each class of layer that returns a tuple."""
    trace = Trace()

    def at_layer(number: int, *args: Any, **kwargs: Any) -> Any:
        step, hidden = trace.note(number, args, kwargs), hidden_of((args, kwargs))
        output = trace.pending(step, torch.zeros(hidden.shape, dtype=hidden.dtype, device=hidden.device))
        if (length := tuples.get(stock_name(layers[number]))) is None:
            return output
        return output, *(trace.pending(step, torch.zeros(())) for _ in range(length - 1))

    def at_head(hidden: torch.Tensor) -> None:
        trace.hidden = hidden.slot if isinstance(hidden, Pending) else hidden
        raise _AtHead

    calls = {layer: functools.partial(at_layer, number) for number, layer in enumerate(layers)}
    with intercepting({**calls, head: at_head}), contextlib.suppress(_AtHead):
        model(**inputs, use_cache=False)
    if trace.hidden is None:
        raise Untraceable("its `forward` does not call its head")
    return trace


@contextlib.contextmanager
def intercepting(calls: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Answers each module's calls with its function. Its hooks do not run, so FSDP does not gather its weights."""
    for module, call in calls.items():
        vars(module)["_call_impl"] = call
    try:
        yield
    finally:
        for module in calls:
            del vars(module)["_call_impl"]


def hidden_of(call: Call) -> Any:
    """Returns the first argument of a layer or a block."""
    args, kwargs = call
    return args[0] if args else kwargs.get("hidden_states", next(iter(kwargs.values()), None))


def with_hidden(call: Call, hidden: torch.Tensor) -> Call:
    args, kwargs = call
    if args:
        return (hidden, *args[1:]), kwargs
    return args, {**kwargs, "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs)): hidden}


def first_of(output: Any) -> torch.Tensor:
    return output[0] if isinstance(output, tuple) else output


def with_first(output: Any, first: torch.Tensor) -> Any:
    return (first, *output[1:]) if isinstance(output, tuple) else first


def _replaced(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A dictionary without such a value stays the same object, as layers pass keys and values on by writing to one."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(_replaced(item, kind, change) for item in value)
    if type(value) is dict and any(isinstance(leaf, kind) for leaf in tree_leaves(value)):
        return {key: _replaced(item, kind, change) for key, item in value.items()}
    return value
