"""The bytes that follow from a rank's parameters. Those of weights, gradients and optimizer state are exact."""

import functools
import itertools
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from megamm.commands.plan.layouts import Candidate
from megamm.commands.plan.muon import Matrices, MuonLoad, muon_load
from megamm.config import Config
from megamm.families.mixtures import find_mixtures
from megamm.models.stage import Stage
from megamm.parallel.fsdp.meshes import sharded_dimension
from megamm.training.optimizers.narrow_moments import WIDENED_VALUES
from megamm.training.optimizers.setup import matrices_of

from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer


class _Entry(NamedTuple):
    """A parameter as the distributed optimizer sees it."""

    values: int
    state_bytes: int  # of each value
    is_expert: bool
    is_shared: bool  # by two stages


class State(NamedTuple):
    """Bytes on the fullest of the ranks at one place in the pipeline."""

    weights: int
    gradients: int
    optimizer: int  # master weights and moments
    expert_gradients: int  # among the gradients
    tied_gradients: int  # the same, which the first and the last stage sum
    summed_gradients: int  # the same, which the tensor-parallel ranks sum: above all the towers'
    # For a while:
    gathered: int  # by FSDP, through a whole micro-batch
    in_layer: int  # in a layer's backward pass: its gradients before they join the buffer, and what FSDP gathers
    after_layers: int  # the same, at the end of the backward pass
    in_step: int  # the optimizer's working memory, or the flat copy of the gradients that are summed
    muon: MuonLoad
    # What it sends for FSDP:
    sent_a_micro_batch: float = 0
    sent_a_step: float = 0  # beside that


class _Tensor(NamedTuple):
    """A tensor-parallel rank's part of a parameter."""

    shape: tuple[int, ...]
    values: int
    trains: bool
    expert_dim: int | None  # the one that expert parallelism cuts
    is_embedding: bool
    is_summed: bool
    late_gradients: int  # how many whole ones it has at the end of the backward pass, outside the buffer
    unit: int  # under FSDP: 0 for the root, and another number for each layer
    in_decoder: bool
    matrices: Matrices | None  # of the whole parameter, if Muon updates it

    @property
    def is_expert(self) -> bool:
        return self.expert_dim is not None

    def of_one_in(self, ep: int) -> "_Tensor":
        shape = tuple(size // ep if dim == self.expert_dim else size for dim, size in enumerate(self.shape))
        return self._replace(shape=shape, values=self.values // ep)


class Inventory:
    """The parameters of a stage that holds a whole model, in Megatron's order, and where a pipeline puts each."""

    def __init__(self, stage: Stage, config: Config) -> None:
        model, parameters = stage.architecture, dict(stage.hf.named_parameters())
        muons = {name: Matrices(len(each), each[0].shape) for name, each in matrices_of(config, model).items()}
        layers = (name for name, x in stage.hf.named_modules() if isinstance(x, GradientCheckpointingLayer))
        in_decoder, embedding = f"{model.layers}.", f"{model.embedding}.weight"
        if own_forward := model.family.own_forward:  # Its towers are in FSDP's root.
            layers = (f"{in_decoder}{number}" for number in range(model.sizes.layers))
        units = {name: number for number, name in enumerate(layers, 1)}
        self.tied, self._depth = model.is_tied, model.sizes.layers
        head = stage.hf.get_submodule(model.head_table)
        self.head_gradient = head.weight.nbytes if stage.head_parameter.requires_grad else 0

        experts = tuple(f"{mixture.path}." for mixture in find_mixtures(stage.hf))
        late = {embedding: 1}
        if own_forward:  # Each sample makes a gradient of each table, which is added to that of the others.
            tables = (name for name, x in stage.hf.named_modules() if isinstance(x, torch.nn.Embedding))
            late = {f"{name}.weight": 2 for name in tables}

        def place(name: str) -> int | str:
            if name.startswith(in_decoder):
                return int(name.removeprefix(in_decoder).partition(".")[0])
            if name == embedding:
                return "both" if self.tied else "first"
            if own_forward:
                return "last" if name.startswith(f"{model.head}.") else "first"
            return "last" if model.family.component_of(name) == "language" else "first"

        def tensor(name: str) -> _Tensor:
            x, parents = parameters[name], itertools.accumulate(name.split("."), "{}.{}".format)
            unit, is_language = max(units.get(p, 0) for p in parents), model.family.component_of(name) == "language"
            expert_dim = None
            if name.startswith(experts) and is_language and x.ndim > 1:
                expert_dim = 1 if name.endswith("_lora.B") else 0
            is_reduced = x.sum_gradients_across_tp_domain or getattr(x, "average_gradients_across_tp_domain", False)
            roles = name == embedding, is_reduced and stage.layout.tp.size > 1, late.get(name, 0)
            shape, matrices = tuple(x.shape), muons.get(name) if x.requires_grad else None
            return _Tensor(shape, x.numel(), x.requires_grad, expert_dim, *roles, unit, is_language, matrices)

        in_towers = [x for name, x in parameters.items() if model.family.component_of(name) != "language"]
        self.tower_values = sum(x.numel() for x in in_towers)
        self.trained_tower_values = sum(x.numel() for x in in_towers if x.requires_grad)
        self._runs = [(where, list(map(tensor, names))) for where, names in itertools.groupby(parameters, place)]
        self._experts_are_apart = bool(stage.expert_parameters)  # by tensor parallelism alone
        self._states: dict[Any, list[State]] = {}

    def states(self, layout: Candidate, exact: bool) -> list[State]:
        """Returns each pipeline rank's. The distributed optimizer's padding is slow to find, and needs `exact`."""
        if (key := (*layout.stages, layout.pp, layout.ep, layout.config.sharding, exact)) not in self._states:
            chunks = [self._tensors(layout, chunk) for chunk in range(len(layout.stages))]
            if layout.config.sharding.fsdp:
                self._states[key] = [_sharded(layout, chunks[0], self._experts_are_apart or layout.ep > 1)]
            else:
                self._states[key] = [_replicated(layout, rank, chunks, self.tied, exact) for rank in range(layout.pp)]
        return self._states[key]

    def _tensors(self, layout: Candidate, chunk: int) -> list[_Tensor]:
        here: set[int | str] = {*layout.layers_of(chunk, self._depth)}
        if chunk == 0:
            here |= {"first", "both"}
        if chunk == len(layout.stages) - 1:
            here |= {"last", "both"}
        held = (x for where, run in self._runs if where in here for x in run)
        return [x.of_one_in(layout.ep) if x.is_expert else x for x in held]


def _replicated(layout: Candidate, rank: int, chunks: list[list[_Tensor]], tied: bool, exact: bool) -> State:
    config, width = layout.config, layout.value_bytes
    tensors = [x for chunk in layout.chunks_of(rank) for x in chunks[chunk]]
    trained = [x for x in tensors if x.trains]
    buffers, of_experts = sum(x.values for x in trained), sum(x.values for x in trained if x.is_expert)
    shards = [layout.optimizer_shards(x.is_expert) for x in trained]
    updated = round(sum(x.values / count for x, count in zip(trained, shards, strict=True)))
    state = sum(x.values * _state_bytes(config, x) / count for x, count in zip(trained, shards, strict=True))
    if config.sharding.distributed_optimizer and exact:
        parts = [_distributed(layout, chunk, chunks[chunk], tied) for chunk in layout.chunks_of(rank)]
        buffers = sum(size for size, _ in parts)
        updated, state = np.sum([shares for _, shares in parts], 0).max(1).tolist()
    muon, working = _update(layout, trained, shards)
    summed = sum(x.values for x in trained if x.is_summed) * layout.gradient_bytes
    on_device = 1 - config.kernels.offload_fraction if config.kernels.offload else 1
    return State(
        weights=(sum(x.values for x in tensors if not x.trains) + buffers) * width,
        gradients=buffers * layout.gradient_bytes,
        optimizer=round(state * on_device),
        expert_gradients=of_experts * layout.gradient_bytes,
        tied_gradients=sum(x.values for x in trained if x.is_embedding and tied) * layout.gradient_bytes,
        summed_gradients=summed,
        gathered=0,
        in_layer=max((x.values for x in trained if x.unit), default=0) * width,
        after_layers=sum(x.values * x.late_gradients for x in trained) * width if rank == 0 else 0,
        in_step=max(working + (updated * 4 if config.sharding.reduce_in_bf16 else 0), summed),
        muon=muon,
    )


def _sharded(layout: Candidate, tensors: list[_Tensor], experts_are_apart: bool) -> State:
    """Returns the state under FSDP, which pads rows to equal shards. Those that train are the fp32 master weights."""
    width, shards, whole, trained = layout.value_bytes, Counter[bool](), Counter[int](), Counter[int]()
    sharding, with_backward = layout.config.sharding, {x.unit for x in tensors if x.trains or x.in_decoder} - {0}
    reshards, gathers, scatters, across_replicas = sharding.reshard_after_forward, 0, 0, 0.0
    state, shard_counts = 0, []
    for x in tensors:
        ranks, replicas = layout.fsdp_shards, sharding.replicas
        if x.is_expert and experts_are_apart:
            ranks, replicas = layout.expert_shards, sharding.expert_replicas
        rows = x.shape[sharded_dimension(x.shape, ranks)] if x.shape else 1
        shards[x.trains] += (shard := -(-rows // ranks) * x.values // rows)
        whole[x.unit] += x.values
        trained[x.unit] += x.values if x.trains else 0
        gathers += shard * width * (ranks - 1) * (2 if reshards and x.unit in with_backward else 1)
        if x.trains:
            state += shard * _state_bytes(layout.config, x)
            shard_counts.append(ranks)
            scatters += shard * 4 * (ranks - 1)
            across_replicas += 2 * shard * 4 * (replicas - 1) / replicas
    root, root_trained = whole.pop(0, 0), trained.pop(0, 0)
    summed = sum(x.values for x in tensors if x.trains and x.is_summed) * 4
    muon, working = _update(layout, [x for x in tensors if x.trains], shard_counts)
    return State(
        weights=shards[False] * width + shards[True] * 4,
        gradients=shards[True] * 4,
        optimizer=state,
        expert_gradients=0,
        tied_gradients=0,
        summed_gradients=summed,
        gathered=(root + (0 if reshards else whole.total())) * width,
        # A layer and the next are gathered. Its gradients are copied to fp32 to be reduced.
        in_layer=(2 * width * max(whole.values(), default=0) if reshards else 0)
        + (width + 4) * max(trained.values(), default=0),
        after_layers=root_trained * 4,
        in_step=max(2 * summed, working),  # They are gathered first.
        muon=muon,
        sent_a_micro_batch=scatters + (gathers if reshards else 0),
        sent_a_step=across_replicas + (0 if reshards else gathers),
    )


def _state_bytes(config: Config, tensor: _Tensor) -> int:
    """Returns the optimizer's bytes for each value: its moments, and a master weight that is not the weight itself."""
    master = 4 if config.bf16 and not config.sharding.fsdp else 0
    if tensor.matrices:
        return master + 4
    if config.optimizer.has_adam:
        return master + sum(2 if dtype == "bf16" else 4 for dtype in config.moments.dtypes)
    return master + (4 if config.optimizer.sgd_momentum else 0)


def _update(layout: Candidate, trained: list[_Tensor], shards: list[int]) -> tuple[MuonLoad, int]:
    """Returns Muon's work, and the bytes that the update works in. `shards` says how many ranks share each tensor."""
    held = [(x, x.values / count) for x, count in zip(trained, shards, strict=True)]
    muon = muon_load(layout, [(x.matrices, values) for x, values in held if x.matrices])
    shares = [values for _, values in held]
    widened = max([min(WIDENED_VALUES, sum(shares)), *shares])
    return muon, round(muon.working + 4 * widened * layout.config.moments.dtypes.count("bf16"))


def _distributed(layout: Candidate, chunk: int, tensors: list[_Tensor], tied: bool) -> tuple[int, np.ndarray]:
    sharding, apart, shared = layout.config.sharding, layout.tp * layout.ep > 1, tied and layout.pp > 1
    entries = tuple(
        _Entry(x.values, _state_bytes(layout.config, x), x.is_expert and apart, x.is_embedding and shared)
        for x in tensors
        if x.trains
    )
    count = sharding.num_buckets
    buckets = {
        "overlap_grad_reduce": sharding.overlap_grad_reduce and chunk == 0,  # Any other chunk gets one bucket.
        "bucket_size": sum(x.values for x in tensors) // count if count else sharding.bucket_size,
        "pad_buckets_for_high_nccl_busbw": sharding.pad_buckets,
    }
    return _cut_buffers(entries, layout.ranks_a_stage // sharding.replicas, layout.tp, layout.ep, **buckets)


@functools.cache
def _cut_buffers(entries: tuple[_Entry, ...], ranks: int, tp: int, ep: int, **buckets: Any) -> tuple[int, np.ndarray]:
    """Returns the values in Megatron's padded buffers, and [2, ranks]: each rank's real values and bytes of state.

    `ranks` are those of a stage that share one copy of the state.
    """
    config = DistributedDataParallelConfig(use_distributed_optimizer=True, **buckets)
    dp = ranks // tp
    config.resolve_bucket_size(num_parameters=0, data_parallel_size=dp)
    parameters = [torch.empty(entry.values, device="meta", requires_grad=True) for entry in entries]
    for parameter, entry in zip(parameters, entries, strict=True):
        vars(parameter).update(allreduce=not entry.is_expert, shared_embedding=entry.is_shared, entry=entry)
    whole = DistributedOptimizer.compute_full_param_layout(parameters, config.bucket_size, dp, config, ranks // ep)
    total, shares = 0, np.zeros((2, ranks), dtype=np.int64)
    for key, buffer in whole.layouts.items():
        alike = ep if key.is_expert_parallel else tp  # neighbours that stand at the same place in their own groups
        placed = np.array(sorted((*span[:2], x.entry.state_bytes) for x, span in buffer.param_index_map.items()))
        spans, values = placed[:, :2], placed[:, 1] - placed[:, 0]
        for row, amounts in zip(shares, (values, values * placed[:, 2]), strict=True):
            real = np.concatenate([[0], amounts.cumsum()]).repeat(2)[1:-1]  # up to each end of each span
            for start, stop in buffer.bucket_indices:
                edges = np.arange(start, stop + 1, (stop - start) * alike // ranks)
                row += np.diff(np.interp(edges, spans.flatten(), real).round()).astype(np.int64).repeat(alike)
        total += buffer.bucket_indices[-1][1]
    return total, shares
