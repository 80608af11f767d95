"""Runs the real layers, cut by the real sharder, on the meta device, and counts the bytes that they hold."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from megamm.commands.plan.layouts import Candidate
from megamm.commands.plan.meta_batch import batch_for
from megamm.commands.plan.meta_device import META, megatron_on_meta, tensors_in
from megamm.commands.plan.meta_stages import fake_stage, megatron_config, prepare_to_run, with_reference
from megamm.commands.plan.own_forward import kind_of_layer, needing_no_values
from megamm.commands.plan.packs.micro_batch import SHORTEST_SAMPLE, MicroBatch
from megamm.commands.plan.state import Inventory
from megamm.commands.plan.workload import Workload
from megamm.errors import UserError
from megamm.models.layers.residual import summed
from megamm.models.own_forward.lockstep import run_layers
from megamm.models.own_forward.stage import OwnForwardStage
from megamm.models.own_forward.trace import Trace, hidden_of, trace_forward, with_hidden
from megamm.models.stage import Stage
from megamm.training.setup.layout_rules import without_stage_flags

_CHUNK = 64  # Linear attention pads a sample to a multiple of this.


class Footprint(NamedTuple):
    """Bytes of activations."""

    kept: float = 0  # from the forward pass until the backward pass
    working: float = 0  # at most, on top of that, while they are being made or used
    offloaded: float = 0  # kept too, but on the host
    tensors: tuple[float, ...] = ()  # the sizes that make up what one layer keeps

    @property
    def total(self) -> float:
        return self.kept + self.working


class Cut(NamedTuple):
    """What tensor and context parallelism leave a rank of an average layer that keeps its own code, for each token."""

    computed: float  # the multiplications of the forward pass, or their share of the whole layer's
    tensor: float  # the bytes that it sends in a pass, forward or backward
    context: float


class Probed(NamedTuple):
    """One tensor-parallel rank's part of a whole model, with all its experts."""

    inventory: Inventory
    layers: list[Footprint]  # for each token of a context-parallel rank
    slot: Footprint | None  # of the objective's own layers, for each of their slots
    cut: Cut | None = None  # of a model that trains through its own `forward`


def probed_context(workload: Workload, layout: Candidate) -> int:
    """Returns the context parallelism to probe at. In a layer that keeps its own code, it does not divide all."""
    return layout.cp if workload.model.family.own_forward else 1


def probe(workload: Workload, like: Candidate, recomputed: bool) -> list[Probed]:
    """Probes the model and any reference at that layout's tensor parallelism. Other axes only divide the result."""
    cp = probed_context(workload, like)
    config = replace(without_stage_flags(like.config), world_size=like.tp * cp).with_values(context_parallel_size=cp)
    alone = ("pipeline_model_parallel_size", "expert_model_parallel_size")
    ones = dict.fromkeys((*alone, "num_distributed_optimizer_instances", "recompute_num_layers"), 1)
    config = config.with_values(**ones, use_torch_fsdp2=False, recompute_method="uniform")
    config = config.with_values(fixed_shapes=False, fp8=None)  # They would pad the probe's short batch.
    if config.recompute.granularity == "full" and not recomputed:
        config = config.with_values(recompute_granularity=None)
    layout, ranks = Candidate(config, [workload.sizes.layers]), config.world_size
    with megatron_on_meta(ranks), fake_stage(workload, layout, megatron_config(workload, layout), 0, 0) as stage:
        if isinstance(stage, OwnForwardStage):
            with needing_no_values(workload.name):
                return [_probe_own_forward(workload, stage, _sample_length(workload, stage))]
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


def _sample_length(workload: Workload, stage: OwnForwardStage) -> int:
    """Returns a length that no weight has. Eager attention keeps each pair's score, so it gets about a sample's."""
    cp, chosen = stage.layout.cp.size, max(1, workload.model.sizes.experts_per_token)
    is_eager = stage.hf.config.get_text_config()._attn_implementation == "eager"
    step, taken = math.lcm(_CHUNK, cp), {size for x in stage.parameters() for size in x.shape}
    lengths = itertools.count(max(3, -(-workload.micro_batch.length // step) if is_eager else 0) * step, step)
    return next(n for n in lengths if taken.isdisjoint((n, n // cp, n // cp * chosen)))


def _probe_stages(workload: Workload, trained: Stage, shape: MicroBatch) -> list[Probed]:
    stages, calls = with_reference(trained), dict[nn.Module, Any]()
    inventories = [Inventory(stage, workload.config) for stage in stages]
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


def _probe_own_forward(workload: Workload, stage: OwnForwardStage, length: int) -> Probed:
    """Runs a layer of each kind on one sample of text. A layer that text does not reach counts as the one before."""
    inventory, model, layers = Inventory(stage, workload.config), stage.architecture, list(stage.hf_layers)
    if isinstance(tuples := model.proven.tuples, str):
        raise UserError(f"megamm plan cannot measure this model's layers apart: {tuples}. Measure a short run.")
    prepare_to_run(stage)
    inputs = {"input_ids": torch.zeros(1, length, dtype=torch.long, device=META)}
    with _LiveBytes(stage.hf) as live:
        trace = trace_forward(stage.hf, inputs, stage.hf.get_submodule(model.head), layers, tuples)
        side_inputs = max(0, sum(live.sizes()) - length * model.sizes.hidden * stage.config.params_dtype.itemsize)
    kinds, found = dict[Hashable, tuple[Footprint, Cut]](), [(Footprint(), Cut(0, 0, 0))]
    for number, layer in enumerate(layers):
        if not (step := trace.run_to_layer()) or step.action != number:
            found.append(found[-1])
            continue
        if (kind := kind_of_layer(layer)) in kinds:
            run_layers([trace], layers, [number], torch.zeros(()))
        else:
            kinds[kind] = _run_layer(stage, trace, number, length)
        found.append(kinds[kind])
    (first, *others), cuts = zip(*found[1:], strict=True)
    first = first._replace(kept=first.kept + side_inputs * stage.layout.cp.size / length)
    return Probed(inventory, [first, *others], None, Cut(*map(statistics.fmean, zip(*cuts, strict=True))))


def _run_layer(stage: OwnForwardStage, trace: Trace, number: int, length: int) -> tuple[Footprint, Cut]:
    """Runs the trace's next step, which is that layer, forward and backward."""
    step, cp, groups = trace.steps[0], stage.layout.cp.size, stage.pg_collection
    hidden = hidden_of(step.arguments()).detach().requires_grad_()
    step.call = with_hidden(step.call, hidden)
    with _Work() as work, _LiveBytes(stage.hf_layers[number]) as live:
        run_layers([trace], stage.hf_layers, [number], torch.zeros(()))
        sizes, output, multiplications = live.sizes(), step.results[0].value, work.multiplications
        torch.autograd.grad(output, hidden, torch.empty_like(output))
    # Under CP the next layer keeps a copy of this rank's tokens, as this one has.
    kept, tensors = sum(sizes) - (output.nbytes if cp > 1 else 0), tuple(size * cp / length for size in sizes)
    tensor, context = (work.sent[group.group_name] / 2 / length for group in (groups.tp, groups.cp))
    footprint = Footprint(kept * cp / length, (live.peak - kept) * cp / length, tensors=tensors)
    return footprint, Cut(multiplications / length, tensor, context)


def _replay(module: nn.Module, call: tuple[Any, Any, bool], rows: int) -> Footprint:
    """Returns the bytes a row. `call` is the arguments, hidden states first, and whether a backward pass follows."""
    args, kwargs, trains = tree_map_only(torch.Tensor, torch.Tensor.detach, call)
    hidden = summed(args[0]).requires_grad_(trains)
    with _LiveBytes(module) as live, torch.set_grad_enabled(trains):
        output = summed(module(hidden, *args[1:], **kwargs))
        sizes = live.sizes() if trains else []
        if trains:
            output.backward(torch.empty_like(output))
    return Footprint(sum(sizes) / rows, (live.peak - sum(sizes)) / rows, tensors=tuple(size / rows for size in sizes))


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
            self.peak = max(self.peak, sum(self.sizes()))
        return output

    def sizes(self) -> list[int]:
        """Returns the bytes of each live storage. They are read anew, as --tp-regather empties a storage in place."""
        self._storages = {storage for storage in self._storages if not storage.expired()}
        return [torch.UntypedStorage._new_with_weak_ptr(one.cdata).nbytes() for one in self._storages]


class _Work(TorchDispatchMode):
    """Counts the multiplications of matrices and of causal attention, and the bytes that a ring sends in each group."""

    def __init__(self) -> None:
        super().__init__()
        self.multiplications, self.sent = 0, defaultdict[str, float](float)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation.overloadpacket.__name__
        if name in ("mm", "bmm", "_grouped_mm"):
            self.multiplications += args[0].numel() * args[1].shape[-1]
        elif name in ("addmm", "baddbmm"):
            self.multiplications += args[1].numel() * args[2].shape[-1]
        elif name == "_scaled_dot_product_flash_attention_for_cpu":
            self.multiplications += args[0].numel() * args[1].shape[-2]
        elif operation.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
            away = max(x.nbytes for x in tensors_in(args)) * (group.size() - 1) / group.size()
            self.sent[group.group_name] += 2 * away if "allreduce" in name else away
        return operation(*args, **(kwargs or {}))
