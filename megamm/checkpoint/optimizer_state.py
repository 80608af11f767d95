"""The optimizer's master weights and moments as boxes of the model's whole tensors.

In that form plain, distributed and FSDP optimizers read each other's checkpoints in any layout, and no rank
gathers anything. Megatron's own optimizer state dicts do neither, and without Transformer Engine or Apex they
come back with one step counter shared by all parameters.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from megamm.models.stage import Stage
from megamm.parallel.pieces import Piece, flat_pieces, piece_of

from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

ADAM_MOMENTS, MOMENTUM = ("exp_avg", "exp_avg_sq"), "momentum_buffer"
MOMENTS = (*ADAM_MOMENTS, MOMENTUM)
Pieces = dict[str, list[Piece]]


@dataclass(frozen=True)
class Slot:
    """What this rank's optimizer holds of one parameter."""

    name: str
    master: torch.Tensor
    updater: torch.optim.Optimizer
    pieces: Callable[[torch.Tensor], list[Piece]]  # of any tensor that is laid out like `master`
    is_copy: bool  # the model computes with a copy of `master`
    answers: bool  # no other rank saves the same values

    @property
    def state(self) -> dict[str, torch.Tensor]:
        return self.updater.state[self.master]

    @property
    def gradient(self) -> torch.Tensor:
        """In fp32 and laid out like `master`, while Megatron's optimizer takes a step."""
        assert self.master.grad is not None, self.name
        return self.master.grad

    @functools.cached_property
    def group(self) -> dict[str, Any]:
        """The updater's group, which has the step's learning rate and weight decay."""
        return next(group for group in self.updater.param_groups if any(self.master is x for x in group["params"]))


class OptimizerState:
    def __init__(
        self, optimizer: Any, stages: Sequence[Stage], moments_of: Callable[[str], Mapping[str, torch.dtype]]
    ) -> None:
        """`moments_of` says which moments the parameter of a name has."""
        self._stages, self._moments_of = stages, moments_of
        parts = getattr(optimizer, "chained_optimizers", [optimizer])
        self._parts = [part for part in parts if not part.is_stub_optimizer]
        self.slots = [slot for part in self._parts for stage in stages for slot in _slots(part, stage)]

    def weights_to_save(self) -> Pieces:
        """Returns the pieces that this rank saves. Those of trained tensors come from their fp32 masters."""
        pieces = {slot.name: slot.pieces(slot.master) for slot in self.slots if slot.answers}
        for stage in self._stages:
            trained = {name for name, parameter in stage.hf.named_parameters() if parameter.requires_grad}
            for name, held in stage.pieces().items():
                if name not in trained and stage.answers_for(name):
                    pieces[name] = held
        return pieces

    def masters_to_load(self) -> Pieces:
        return _merged((slot.name, slot.pieces(slot.master)) for slot in self.slots if slot.is_copy)

    def moments_to_save(self, moment: str) -> Pieces:
        slots = (slot for slot in self._having(moment) if slot.answers)
        return {s.name: s.pieces(s.state[moment] if moment in s.state else self._zeros(s, moment)) for s in slots}

    def moments_to_load(self, moment: str) -> Pieces:
        for slot in self._having(moment):
            slot.state[moment] = self._zeros(slot, moment)
        return _merged((slot.name, slot.pieces(slot.state[moment])) for slot in self._having(moment))

    def set_adam_steps(self, steps: int) -> None:
        """A group's `missed_steps` are those that came before its parameters began to train."""
        of_master: dict[int, int] = {}
        for updater in {slot.updater for slot in self.slots} | {part.optimizer for part in self._parts}:
            for group in updater.param_groups:
                own_steps = steps - group.get("missed_steps", 0)
                of_master |= dict.fromkeys(map(id, group["params"]), own_steps)
                if not isinstance(updater, torch.optim.Adam | torch.optim.AdamW):
                    group["step"] = own_steps  # Transformer Engine and Apex count per group
        for slot in self._having(ADAM_MOMENTS[0]):
            if isinstance(slot.updater, torch.optim.Adam | torch.optim.AdamW):
                slot.state["step"] = torch.tensor(float(of_master[id(slot.master)]), device=slot.master.device)

    def _having(self, moment: str) -> list[Slot]:
        return [slot for slot in self.slots if moment in self._moments_of(slot.name)]

    def _zeros(self, slot: Slot, moment: str) -> torch.Tensor:
        return torch.zeros_like(slot.master, dtype=self._moments_of(slot.name)[moment])


def _slots(optimizer: Any, stage: Stage) -> Iterator[Slot]:
    """Yields what this optimizer holds. Experts have one of their own, and a distributed one holds only a part."""
    sharded = isinstance(optimizer, DistributedOptimizer)
    held = set(map(id, _masters(optimizer.optimizer)))
    for name, parameter in stage.hf.named_parameters():
        master = getattr(parameter, "main_param", parameter)
        is_held = parameter in optimizer.model_param_group_index_map if sharded else id(master) in held
        if is_held:
            yield _slot(optimizer, stage, name, parameter)


def _masters(optimizer: Any) -> Iterator[torch.Tensor]:
    return (master for group in optimizer.param_groups for master in group["params"])


def _slot(optimizer: Any, stage: Stage, name: str, parameter: torch.nn.Parameter) -> Slot:
    inner, cut = optimizer.optimizer, stage.cuts.get(name)
    is_copy = parameter.dtype != torch.float32
    if not isinstance(optimizer, DistributedOptimizer):
        master = getattr(parameter, "main_param", parameter)
        return Slot(name, master, inner, lambda x: piece_of(x, cut), is_copy, stage.answers_for(name))
    group, place = optimizer.model_param_group_index_map[parameter]
    master = inner.param_groups[group]["params"][place]
    if isinstance(inner, HybridDeviceOptimizer):  # Its parts update copies, on the host or on the device.
        master, is_copy = inner.param_to_inner_param[master], True
        inner = next(one for one in inner.sub_optimizers if any(master is x for x in _masters(one)))
    start, shape = optimizer._get_model_param_range_map(parameter)["param"].start, tuple(parameter.shape)

    def pieces(flat: torch.Tensor) -> list[Piece]:
        return flat_pieces(flat, start, shape, cut)

    in_first_instance = stage.replica_of(name).rank < optimizer.data_parallel_group.size()
    return Slot(name, master, inner, pieces, is_copy, stage.is_original(name) and in_first_instance)


def _merged(items: Iterator[tuple[str, list[Piece]]]) -> Pieces:
    merged: Pieces = {}
    for name, pieces in items:
        merged.setdefault(name, []).extend(pieces)
    return merged
