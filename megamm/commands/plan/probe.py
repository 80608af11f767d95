"""Runs the real layers, cut by the real sharder, on the meta device, and counts the bytes that they hold."""

import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from megamm.commands.plan.layouts import Candidate
from megamm.commands.plan.meta_batch import batch_for
from megamm.commands.plan.meta_device import META, megatron_on_meta, tensors_in
from megamm.commands.plan.meta_stages import fake_stage, megatron_config, prepare_to_run, with_reference
from megamm.commands.plan.own_forward import needing_no_values
from megamm.commands.plan.packs.micro_batch import SHORTEST_SAMPLE, MicroBatch
from megamm.commands.plan.state import Inventory
from megamm.commands.plan.workload import Workload
from megamm.errors import UserError
from megamm.models.layers.residual import summed
from megamm.models.own_forward.lockstep import run_layers
from megamm.models.own_forward.stage import OwnForwardStage
from megamm.models.own_forward.trace import hidden_of, trace_forward, with_hidden
from megamm.models.stage import Stage
from megamm.training.setup.layout_rules import without_stage_flags

_CHUNK = 64  # Linear attention pads a sample to a multiple of this.


class Footprint(NamedTuple):
    """Bytes of activations."""

    kept: float = 0  # from the forward pass until the backward pass
    working: float = 0  # at most, on top of that, while they are being made or used


class Probed(NamedTuple):
    """One tensor-parallel rank's part of a whole model, with all its experts."""

    inventory: Inventory
    layers: list[Footprint]  # for each token of a context-parallel rank
    slot: Footprint | None  # of the objective's own layers, for each of their slots


def probe(workload: Workload, like: Candidate, recomputed: bool) -> list[Probed]:
    """Probes the model and any reference at that layout's tensor parallelism. Other axes only divide the result."""
    config = replace(without_stage_flags(like.config), world_size=like.tp)
    alone = ("pipeline_model_parallel_size", "context_parallel_size", "expert_model_parallel_size")
    ones = dict.fromkeys((*alone, "num_distributed_optimizer_instances", "recompute_num_layers"), 1)
    config = config.with_values(**ones, use_torch_fsdp2=False, recompute_method="uniform")
    config = config.with_values(fixed_shapes=False, fp8=None)  # They would pad the probe's short batch.
    if config.recompute.granularity == "full" and not recomputed:
        config = config.with_values(recompute_granularity=None)
    layout = Candidate(config, [workload.sizes.layers])
    with megatron_on_meta(like.tp), fake_stage(workload, layout, megatron_config(workload, layout), 0, 0) as stage:
        if isinstance(stage, OwnForwardStage):
            with needing_no_values(workload.name):
                return [_probe_own_forward(stage, _short_batch(workload, stage).length)]
        return _probe_stages(workload, stage, _short_batch(workload, stage))


def _short_batch(workload: Workload, stage: Stage) -> MicroBatch:
    """Returns a batch of a length that no weight has, so that a tensor with a weight's shape does not grow with it."""
    real, tp, chosen = workload.micro_batch, stage.layout.tp.size, max(1, workload.model.sizes.experts_per_token)
    samples, taken = min(real.rows, 2) * real.group, {size for x in stage.parameters() for size in x.shape}
    lengths = (factor * math.lcm(_CHUNK, tp) for factor in itertools.count(3, 2))
    length = next(n for n in lengths if taken.isdisjoint((n * samples, n * samples // tp, n * samples // tp * chosen)))
    # A prompt takes the image's place, so that the share of the reply, on which slots lie, stays.
    prompt = min(real.media * length // real.length, length - SHORTEST_SAMPLE)
    return MicroBatch(samples, length, 0, real.group, prompt)


def _probe_stages(workload: Workload, trained: Stage, shape: MicroBatch) -> list[Probed]:
    stages, calls = with_reference(trained), dict[nn.Module, Any]()
    inventories = list(map(Inventory, stages))
    kinds = prepare_to_run(trained)
    decoders = [stage.hf.get_submodule(stage.architecture.family.decoder) for stage in stages]
    on_slots = [trained.hf.get_submodule(one.path) for one in workload.model.additions if one.slot_layers()]

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        calls[module] = args, kwargs, torch.is_grad_enabled()  # A reference with the same modules runs first.

    for module in (*(layer for decoder in decoders for layer in decoder.layers), *on_slots):
        module.register_forward_pre_hook(note, with_kwargs=True, prepend=True)
    parts = [part.scaled(shape.length / workload.micro_batch.length) for part in workload.objective.parts]
    trained(batch := batch_for(trained, shape, parts))
    noted = calls.copy()

    of_slot = _replay(on_slots[0], noted[on_slots[0]], int(batch.work.slots)) if on_slots else None
    found = []
    for inventory, kept, decoder in zip(inventories, kinds, decoders, strict=True):
        layers = {i: _replay(decoder.layers[i], noted[decoder.layers[i]], shape.tokens) for i in set(kept.values())}
        found.append(Probed(inventory, [layers[index] for index in kept.values()], of_slot))
    return found


def _probe_own_forward(stage: OwnForwardStage, length: int) -> Probed:
    """Runs each layer on one sample of text. A layer that text does not reach counts as the one before."""
    inventory, model, layers, found = Inventory(stage), stage.architecture, list(stage.hf_layers), [Footprint()]
    if isinstance(tuples := model.proven.tuples, str):
        raise UserError(f"megamm plan cannot measure this model's layers apart: {tuples}. Measure a short run.")
    prepare_to_run(stage)
    inputs = {"input_ids": torch.zeros(1, length, dtype=torch.long, device=META)}
    trace = trace_forward(stage.hf, inputs, stage.hf.get_submodule(model.head), layers, tuples)
    for number, layer in enumerate(layers):
        if not (step := trace.run_to_layer()) or step.action != number:
            found.append(found[-1])
            continue
        hidden = hidden_of(step.arguments()).detach().requires_grad_()
        step.call = with_hidden(step.call, hidden)
        with _LiveBytes(layer) as live:
            run_layers([trace], layers, [number], torch.zeros(()))
            kept, output = live.count(), step.results[0].value
            torch.autograd.grad(output, hidden, torch.empty_like(output))
        found.append(Footprint(kept / length, (live.peak - kept) / length))
    return Probed(inventory, found[1:], None)


def _replay(module: nn.Module, call: tuple[Any, Any, bool], rows: int) -> Footprint:
    """Returns the bytes a row. `call` is the arguments, hidden states first, and whether a backward pass follows."""
    args, kwargs, trains = tree_map_only(torch.Tensor, torch.Tensor.detach, call)
    hidden = summed(args[0]).requires_grad_(trains)
    with _LiveBytes(module) as live, torch.set_grad_enabled(trains):
        output = summed(module(hidden, *args[1:], **kwargs))
        kept = live.count() if trains else 0
        if trains:
            output.backward(torch.empty_like(output))
    return Footprint(kept / rows, (live.peak - kept) / rows)


class _LiveBytes(TorchDispatchMode):
    """Counts the bytes of the tensors that are made under it, except those in the shape of a weight."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.peak = 0
        self._weights = {tuple(sorted(x.shape)) for x in module.parameters()}
        self._storages: set[StorageWeakRef] = set()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = operation(*args, **(kwargs or {}))
        given = {StorageWeakRef(x.untyped_storage()) for x in tensors_in((args, kwargs))}
        new = (x for x in tensors_in(output) if x.is_meta and tuple(sorted(x.shape)) not in self._weights)
        if made := {StorageWeakRef(x.untyped_storage()) for x in new} - given:
            self._storages |= made
            self.peak = max(self.peak, self.count())
        return output

    def count(self) -> int:
        """Returns the bytes that are live. Sizes are read anew, as --tp-regather empties a storage in place."""
        self._storages = {storage for storage in self._storages if not storage.expired()}
        return sum(torch.UntypedStorage._new_with_weak_ptr(one.cdata).nbytes() for one in self._storages)
