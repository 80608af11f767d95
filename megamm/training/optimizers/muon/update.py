"""Muon's step. A rank keeps the momentum of what it holds, and one rank orthogonalises each whole matrix."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from megamm.checkpoint.optimizer_state import MOMENTUM, Slot
from megamm.config.optimizers import MuonFlags
from megamm.parallel.agreement import gather_objects
from megamm.training.optimizers.muon.matrices import Matrix
from megamm.training.optimizers.muon.newton_schulz import iteration_dtype, orthogonalise, update_scale
from megamm.training.optimizers.muon.routes import Block, Exchange, Key, Round, plan_rounds

type _Index = tuple[int | slice, ...]
type _Wholes = dict[Key, torch.Tensor]


class _Place(NamedTuple):
    """Where a block lies on this rank: in which of its parameter's pieces, and where in that."""

    piece: int
    within: _Index


class _Views(NamedTuple):
    """The pieces of a parameter, valid for one step."""

    weights: list[torch.Tensor]
    gradients: list[torch.Tensor]
    momenta: list[torch.Tensor]
    lr: float


class Muon:
    def __init__(
        self,
        slots: Sequence[Slot],
        matrices: Mapping[str, list[Matrix]],
        flags: MuonFlags,
        bf16: bool,
        stage: dist.ProcessGroup,
        host: dist.ProcessGroup,
        device: torch.device,
    ) -> None:
        """`stage` has the ranks of this pipeline stage, and `host` is a gloo group of all. Every rank must call it."""
        self._slots = [slot for slot in slots if slot.name in matrices]
        self._matrices, self._flags, self._bf16, self._group, self._device = matrices, flags, bf16, stage, device
        self._places = {block: place for slot in self._slots for block, place in _blocks(slot, matrices[slot.name])}
        everyone = gather_objects(list(self._places), host)
        held = [everyone[rank] for rank in dist.get_process_group_ranks(stage)]
        self._shapes = {(name, number): one.shape for name in matrices for number, one in enumerate(matrices[name])}
        self._rounds = plan_rounds(held, self._shapes, stage.rank())

    @torch.no_grad()
    def step(self) -> None:
        """Updates the master weights from their clipped gradients. Every rank must call it."""
        views = {slot.name: self._decay_and_accumulate(slot) for slot in self._slots}
        for part in self._rounds:
            results = self._orthogonalised(part, views)
            for block in part.own_blocks:
                self._apply(views, block, _within(results, block))
            for exchange in part.returns:
                dtype, read = iteration_dtype(self._flags, self._bf16), functools.partial(_within, results)
                for block, values in self._exchange(exchange, read, dtype):
                    self._apply(views, block, values)
            results.clear()

    def _decay_and_accumulate(self, slot: Slot) -> _Views:
        if MOMENTUM not in slot.state:
            slot.state[MOMENTUM] = torch.zeros_like(slot.master)
        tensors, group = (slot.master, slot.gradient, slot.state[MOMENTUM]), slot.group
        weights, gradients, momenta = ([piece.data for piece in slot.pieces(tensor)] for tensor in tensors)
        if weights:
            torch._foreach_lerp_(momenta, gradients, 1 - self._flags.momentum)
            if group["weight_decay"]:
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        return _Views(weights, gradients, momenta, group["lr"])

    def _orthogonalised(self, part: Round, views: Mapping[str, _Views]) -> _Wholes:
        """Returns this rank's matrices of the round. Those of one shape go through the iteration together."""
        batches = [list(keys) for _, keys in itertools.groupby(part.matrices, self._shapes.__getitem__)]
        stacks = [torch.empty(len(keys), *self._shapes[keys[0]], device=self._device) for keys in batches]
        wholes = dict(zip(part.matrices, itertools.chain(*stacks), strict=True))
        direction = functools.partial(self._direction, views)
        for block in part.own_blocks:
            _within(wholes, block).copy_(direction(block))
        for exchange in part.gathers:
            for block, values in self._exchange(exchange, direction, torch.float32):
                _within(wholes, block).copy_(values)
        results = [orthogonalise(stack, self._flags, self._bf16) for stack in stacks]
        return dict(zip(part.matrices, itertools.chain(*results), strict=True))

    def _direction(self, views: Mapping[str, _Views], block: Block) -> torch.Tensor:
        own, (piece, index) = views[block.matrix[0]], self._places[block]
        momentum = own.momenta[piece][index]
        return own.gradients[piece][index].lerp(momentum, self._flags.momentum) if self._flags.nesterov else momentum

    def _apply(self, views: Mapping[str, _Views], block: Block, result: torch.Tensor) -> None:
        (name, number), (piece, index) = block.matrix, self._places[block]
        scale = update_scale(self._matrices[name][number], self._flags)
        # From a contiguous fp32 copy, so that each replica takes the same kernel and gets the same bits.
        views[name].weights[piece][index].add_(result.contiguous().float(), alpha=-views[name].lr * scale)

    def _exchange(
        self, exchange: Exchange, read: Callable[[Block], torch.Tensor], dtype: torch.dtype
    ) -> list[tuple[Block, torch.Tensor]]:
        """Sends what `read` gives for each block that leaves, and returns those that have come."""
        to_each, from_each = [0] * self._group.size(), [0] * self._group.size()
        for move in exchange.sent:
            to_each[move.target] += move.block.values
        for move in exchange.received:
            from_each[move.source] += move.block.values
        sent, received = (torch.empty(sum(sizes), dtype=dtype, device=self._device) for sizes in (to_each, from_each))
        for block, room in _laid_out(sent, [move.block for move in exchange.sent]):
            room.copy_(read(block))
        dist.all_to_all_single(received, sent, from_each, to_each, self._group)
        return _laid_out(received, [move.block for move in exchange.received])


def _laid_out(flat: torch.Tensor, blocks: list[Block]) -> list[tuple[Block, torch.Tensor]]:
    parts = flat.split([block.values for block in blocks])
    return [(block, part.view(block.shape)) for block, part in zip(blocks, parts, strict=True)]


def _within(wholes: _Wholes, block: Block) -> torch.Tensor:
    return wholes[block.matrix][block.rows.start : block.rows.stop, block.columns.start : block.columns.stop]


def _blocks(slot: Slot, matrices: list[Matrix]) -> Iterator[tuple[Block, _Place]]:
    """Yields what this rank holds of each of a parameter's matrices."""
    for (number, matrix), (at, piece) in itertools.product(enumerate(matrices), enumerate(slot.pieces(slot.master))):
        stacked: _Index = ()
        if matrix.expert is not None:
            if not piece.box[0].start <= matrix.expert < piece.box[0].stop:
                continue
            stacked = (matrix.expert - piece.box[0].start,)
        rows, columns = _overlap(matrix.rows, piece.box[-2]), _overlap(matrix.columns, piece.box[-1])
        if rows and columns:
            index = _local(matrix.rows, rows, piece.box[-2]), _local(matrix.columns, columns, piece.box[-1])
            yield Block((slot.name, number), rows, columns), _Place(at, (*stacked, *index))


def _overlap(side: range, held: slice) -> range:
    """Returns which of a matrix's rows or columns, by their numbers in the matrix, lie in the `held` ones."""
    return range(bisect.bisect_left(side, held.start), bisect.bisect_left(side, held.stop))


def _local(side: range, overlap: range, held: slice) -> slice:
    return slice(side[overlap[0]] - held.start, side[overlap[-1]] + 1 - held.start, side.step)
