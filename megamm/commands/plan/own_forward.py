"""What differs in planning for a model that trains through its own `forward`. Without a processor, it runs on text."""

import contextlib
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from megamm.commands.plan.layouts import Candidate, changed
from megamm.commands.plan.meta_device import META
from megamm.data.batch import Batch
from megamm.data.model_inputs import ProcessedSamples
from megamm.errors import UserError
from megamm.models.architecture import Architecture
from megamm.models.own_forward.architecture import OwnForwardArchitecture
from megamm.models.own_forward.trace import Call, with_first
from megamm.objectives.own_forward import TAKES_FSDP, why_not
from megamm.training.setup.layout_rules import without_stage_flags


def takes(model: Architecture, layout: Candidate) -> bool:
    """Says whether training would accept the layout, by what the model's trial has shown."""
    if not isinstance(model, OwnForwardArchitecture):
        return True
    if layout.config.sharding.fsdp and not TAKES_FSDP:
        return False
    sizes = {"TP": layout.tp, "PP": layout.pp, "CP": layout.cp, "EP": layout.ep}
    return not any(reason and sizes[kind] > 1 for kind, reason in why_not(model).items())


def kind_of_layer(layer: nn.Module) -> Hashable:
    """Layers of one kind have the same weights' shapes and the same switches, such as whether they share their keys."""
    switches = (x for module in layer.modules() for x in vars(module).items() if isinstance(x[1], bool | str))
    return type(layer), *switches, *((name, x.shape, x.requires_grad) for name, x in layer.named_parameters())


def handed_on(call: Call) -> int:
    """Counts what a layer's arguments hold in dictionaries. A layer that adds to those may be needed by a later one."""
    return sum(len(value) for value in (*call[0], *call[1].values()) if isinstance(value, Mapping))


def run_one_layer_of_each_kind(layers: Iterable[nn.Module]) -> None:
    """Has a layer return its input, if an earlier one of its kind has run. The layers must take packs."""
    earlier: dict[Hashable, list[Any]] = {}

    def forward(kind: Hashable, stock: Any, thread: torch.Tensor, hidden: list[torch.Tensor], held: Any) -> Any:
        if kind in earlier and len(earlier[kind]) == len(hidden):
            return list(map(with_first, earlier[kind], hidden)), thread
        before = sum(map(handed_on, held.calls.values()))
        outputs, thread = stock(thread, hidden, held)
        if sum(map(handed_on, held.calls.values())) == before:
            earlier[kind] = outputs
        return outputs, thread

    for layer in layers:
        layer.forward = functools.partial(forward, kind_of_layer(layer), layer.forward)


def with_text(batch: Batch) -> Batch:
    samples = ({"input_ids": torch.zeros(1, length, dtype=torch.long, device=META)} for length in batch.split.lengths)
    return batch.with_part(ProcessedSamples(tuple(samples)))


def as_one_stage(layout: Candidate) -> Candidate:
    """What one stage sends the next holds a description, and a tensor on the meta device can hold none."""
    config = changed(without_stage_flags(layout.config), pipeline_model_parallel_size=1)
    return Candidate(replace(config, world_size=layout.ranks_a_stage), [sum(layout.stages)])


@contextlib.contextmanager
def needing_no_values(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, NotImplementedError, TypeError) as error:
        raise UserError(
            f"megamm plan cannot run the `forward` of {name} without values ({error}). Use megamm check, and measure "
            "a short run."
        ) from None
