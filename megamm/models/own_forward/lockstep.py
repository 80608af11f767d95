"""Runs the traces of a pack's samples a layer at a time. Each sample has its own call, so none can see another.

A layer's hooks run once a micro-batch, even if no sample needs it. So FSDP's ranks stay in step whatever they hold.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from megamm.models.own_forward.trace import Call, Trace, hidden_of, with_hidden

type Around = Callable[[int], AbstractContextManager[Any]]  # a layer's call, for the trace of that number


class _Calls:
    """FSDP copies the containers among a module's arguments, but does not look into this one."""

    def __init__(self, calls: dict[int, Call], around: Around) -> None:
        self.calls, self.around = calls, around


def take_packs(layer: nn.Module, reaches_all: bool = False) -> None:
    """Makes the layer take the call that `run_layers` makes, in place of the stock one.

    With `reaches_all`, each of its parameters gets a gradient whatever the samples use, and in one order on all ranks.
    Megatron's overlapped reduction counts on both.
    """
    layer.forward = functools.partial(_forward, layer.forward, layer.parameters if reaches_all else tuple)


def run_layers(
    traces: Sequence[Trace], layers: Any, numbers: Iterable[int], thread: torch.Tensor, around: Around = nullcontext
) -> torch.Tensor:
    """Returns `thread`, a zero that has passed through each layer. Added to the result, it leads backward to all."""
    for number in numbers:
        due = (place for place, trace in enumerate(traces) if (step := trace.run_to_layer()) and step.action == number)
        steps = {place: traces[place].steps.popleft() for place in due}
        calls = {place: step.arguments() for place, step in steps.items()}
        outputs, thread = layers[number](thread, list(map(hidden_of, calls.values())), _Calls(calls, around))
        for step, output in zip(steps.values(), outputs, strict=True):
            step.keep(output if isinstance(output, tuple) else [output])
    return thread


def _forward(
    stock: Callable[..., Any],
    reached: Callable[[], Iterable[nn.Parameter]],
    thread: torch.Tensor,
    hidden: list[torch.Tensor],
    held: _Calls,
) -> tuple[list[Any], torch.Tensor]:
    for parameter in reached():  # Autograd runs the latest node first, so these complete each parameter's gradient.
        thread = thread + parameter.flatten()[:0].sum()
    outputs = []
    for (place, call), states in zip(held.calls.items(), hidden, strict=True):
        args, kwargs = with_hidden(call, states)
        with held.around(place):
            outputs.append(stock(*args, **kwargs))
    return outputs, thread.clone()
