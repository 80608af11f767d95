"""Checks that all ranks that hold the same part of a weight hold the same bits, whatever made them copies."""

import socket
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megamm.errors import UserError
from megamm.training.saved_state import RunState
from megamm.training.tower_phases import TowerPhases

from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.training import force_param_sync

_MOST_NAMED = 8


class _Held(NamedTuple):
    name: str  # A tied head has the embedding's.
    box: tuple[tuple[int, int], ...]
    checksum: int


class ReplicaCheck(Callback):
    """It must follow the towers' phases among the callbacks. It comes before the step's save."""

    def __init__(self, state: RunState, towers: TowerPhases | None, interval: int) -> None:
        self._state, self._towers, self._interval = state, towers, interval

    def on_data_init_start(self, context: CallbackContext) -> None:
        """Has TP's ranks average the gradients that each computes in full, as kernels may round differently."""
        for stage in self._state.models.stages:
            for name, parameter in stage.hf.named_parameters():
                is_whole = name not in stage.cuts and name not in stage.expert_parameters
                is_summed = getattr(parameter, "sum_gradients_across_tp_domain", False)
                vars(parameter).setdefault("average_gradients_across_tp_domain", is_whole and not is_summed)

    def on_train_start(self, context: CallbackContext) -> None:
        self._check(context.train_state.iteration)

    def on_train_step_end(self, context: CallbackContext) -> None:
        if (step := context.train_state.iteration + 1) % self._interval == 0:
            if self._state.config.sharding.overlap_param_gather:
                force_param_sync(context.model, context.optimizer)
            self._check(step)

    def _check(self, step: int) -> None:
        job, group = self._state.job, self._state.group
        if self._towers:
            self._towers.update_copies()
        everyone: list[Any] = [None] * job.size
        own = socket.gethostname(), list(self._checksums())
        dist.gather_object(own, everyone if job.rank == 0 else None, dst=0, group=group)
        verdict = [_disagreement(everyone) if job.rank == 0 else None]
        dist.broadcast_object_list(verdict, src=0, group=group)
        if verdict[0]:  # Not an agreed error: these weights must not be saved.
            raise UserError(
                f"replicas disagree after step {step}: {verdict[0]}. Suspect the devices of the fewer ranks, or code "
                "of your own that writes to a weight. Then resume from a checkpoint that an earlier check has passed."
            )

    def _checksums(self) -> Iterator[_Held]:
        models = self._state.models
        for stage in (*models.stages, *(stage.tower_copy for stage in models.stages if stage.tower_copy)):
            for name, pieces in stage.pieces().items():
                for piece in pieces:
                    values = piece.data.cpu().contiguous().view(-1).view(torch.uint8).numpy()
                    yield _Held(name, tuple((x.start, x.stop) for x in piece.box), zlib.crc32(values.data))


def _disagreement(everyone: list[tuple[str, list[_Held]]]) -> str | None:
    """Names the first tensor whose copies differ, with the ranks on each side, and counts the other tensors."""
    sides: dict[tuple[str, Any], dict[int, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    for rank, (host, held) in enumerate(everyone):
        for name, box, checksum in held:
            sides[name, box][checksum][rank] = f"rank {rank} on {host}"
    differing = {name: sorted(ranks.values(), key=len) for (name, _), ranks in sides.items() if len(ranks) > 1}
    if not differing:
        return None
    name, (fewest, *others) = next(iter(differing.items()))
    rest = [rank for side in others for rank in side.values()]
    text = f"{name} of {_listed([*fewest.values()])} differs from that of {_listed(rest)}"
    return f"{text}, and {len(differing) - 1} more tensor(s) differ" if len(differing) > 1 else text


def _listed(ranks: list[str]) -> str:
    more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return ", ".join(ranks[:_MOST_NAMED]) + more
