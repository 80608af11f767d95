"""The most that each rank of a pipeline holds in a step."""

import functools
from typing import NamedTuple

import numpy as np

from megamm.commands.plan.layer_stack import stacked
from megamm.commands.plan.layouts import Candidate
from megamm.commands.plan.probe import Cut, Footprint, Probed, probe, probed_context
from megamm.commands.plan.reply_cache import cache_bytes
from megamm.commands.plan.simulator.schedule import FORWARD, passes_of
from megamm.commands.plan.state import Inventory, State
from megamm.commands.plan.towers import Share, TowerBytes, share_bytes, tower_bytes
from megamm.commands.plan.workload import Workload
from megamm.families.family import COMPONENTS
from megamm.models.architecture import Architecture
from megamm.models.build import ends_accumulate_in_place
from megamm.models.streams import Needs
from megamm.training.setup.towers import on_all_stages, rows_a_call, tower_options

_LOGIT_COPIES = 3  # in fp32: the ranks' parts, the whole, and that after any penalty


class Memory(NamedTuple):
    """A rank's bytes. Each part is at its own peak, and `total` adds only those that are live together."""

    total: int
    weights: int
    gradients: int
    optimizer: int
    teacher: int  # or any other reference model: its weights and its forward pass
    decoder: int  # activations, also of added layers
    towers: int  # activations
    loss: int
    temporary: int  # in the shape of weights: what FSDP gathers, and gradients before they join their buffer
    offloaded: int  # activations on the host, which are no part of the total
    cache: int  # of --eval-generate, which is there only between two steps


class MemoryModel:
    """Probes the model once for each way of cutting a layer, and scales that to the layouts."""

    def __init__(self, workload: Workload) -> None:
        config, reference = workload.config, workload.objective.reference
        self._workload = workload
        self._probes: dict[tuple[int, int, bool, bool], list[Probed]] = {}
        self._tower_round = config.towers.micro_batches  # None for a whole step
        tower_options(config, workload.objective)  # for its refusals
        towers = functools.partial(tower_bytes, width=2 if config.bf16 else 4, offloads=bool(config.offload.layers))
        self._own_towers = {again: towers(workload.model, config.optimizer.freeze, again) for again in (False, True)}
        self._reference_towers = towers(reference.architecture, COMPONENTS, False) if reference else TowerBytes()

    def states(self, layout: Candidate, exact: bool) -> list[State]:
        return self._inventory(layout, 0).states(layout, exact)

    def cut(self, layout: Candidate) -> Cut | None:
        """Returns a rank's share of a layer's work, and its traffic, where those follow no formula and are measured."""
        if not self._workload.model.family.own_forward or layout.tp * layout.cp == 1:
            return None
        uncut = Candidate(
            layout.config.with_values(tensor_model_parallel_size=1, context_parallel_size=1), layout.stages
        )
        own, whole = (self._probed(one, recomputed=False)[0].cut for one in (layout, uncut))
        return own and whole and own._replace(computed=own.computed / whole.computed)

    def offloaded(self, layout: Candidate, chunk: int) -> float:
        """Returns the bytes that a rank's chunk sends to the host, for each token of a micro-batch."""
        return self._decoder(layout, chunk).offloaded / self._workload.micro_batch.tokens

    def __call__(self, layout: Candidate, exact: bool) -> list[Memory]:
        """Returns the memory of each pipeline rank."""
        return [self._of_rank(layout, rank, state) for rank, state in enumerate(self.states(layout, exact))]

    def _of_rank(self, layout: Candidate, rank: int, state: State) -> Memory:
        first, last, fsdp = rank == 0, rank == layout.pp - 1, layout.config.sharding.fsdp
        decoders = [self._decoder(layout, chunk) for chunk in layout.chunks_of(rank)]
        in_flight = _in_flight(layout.pp, rank, len(decoders), layout.micro_batches)
        kept, offloaded = (in_flight @ np.array([(one.kept, one.offloaded) for one in decoders])).max(0).tolist()
        working = max(one.working for one in decoders)
        towers, all_stages = Footprint(), on_all_stages(layout.config, self._workload.model)
        if all_stages:
            towers = self._tower_share(layout, self._own_towers[layout.recomputes], rank)
            state = self._with_tower_copy(layout, 0, rank, state)
        elif first:
            towers = self._towers(layout, self._own_towers[layout.recomputes], int(in_flight[:, 0].max()))
        loss, reference = self._loss(layout) if last else 0, self._reference(layout, rank)

        # A head's gradient waits for that of an embedding that it is tied to, and under FSDP for the pass's end.
        inventory = self._inventory(layout, 0)
        in_place = ends_accumulate_in_place(layout.config, self._workload.flags.device_type)
        of_head = inventory.head_gradient if last and not in_place else 0
        waiting = of_head if fsdp or (inventory.tied and first) else 0
        # FSDP makes the gradients in the first backward pass.
        not_yet_made = state.gradients if fsdp and layout.micro_batches == 1 else 0
        around = max((0 if all_stages else towers.working) + state.in_layer, state.after_layers, reference.working)
        moments = (
            kept + working + state.in_layer + waiting - not_yet_made,  # in the last layer's backward pass
            kept + loss + of_head - not_yet_made,  # in the loss's
            kept - decoders[0].kept + waiting + around,  # before and after a micro-batch's time in the decoder
            towers.working + state.in_layer if all_stages else 0,  # before and after the pipeline
        )
        held, peak = state[:3], max(max(moments) + towers.kept + state.gathered, state.in_step)
        cache = cache_bytes(self._workload, layout, rank) if layout.config.generation.metrics else 0
        if cache:
            peak = max(peak, cache + self._prompt_pass(layout, rank) + state.gathered + state.in_layer)
        temporary = max(state.gathered + max(of_head, waiting + max(state.in_layer, state.after_layers)), state.in_step)
        parts = *held, reference.total, kept + working, towers.total, loss, temporary, offloaded + towers.offloaded
        return Memory(*map(round, (sum(held) + reference.kept + peak, *parts, cache)))

    def _prompt_pass(self, layout: Candidate, rank: int) -> float:
        """Returns what generation works in: at most what training does for one layer, or else the logits."""
        workload, config = self._workload, layout.config
        tokens = min(config.data.seq_length, config.generation.rows * workload.steps.longest)
        layer = max(one.total for one in self._probed(layout, recomputed=False)[0].layers) * tokens
        towers, media = self._own_towers[False], workload.busiest_media(layout.tp) / config.steps.micro_batch_size
        logits = _LOGIT_COPIES * 4 * config.generation.rows * workload.model.sizes.vocabulary
        if rank > 0:
            return max(layer, logits)
        # The latest training step and the latest validation step are still on the host, which on a CPU counts.
        on_host = 2 * layout.micro_batches * workload.most.media_tokens if workload.flags.device_type == "cpu" else 0
        return max(layer, (towers.working + towers.inputs) * media, logits) + towers.inputs * on_host

    def _inventory(self, layout: Candidate, model: int) -> Inventory:
        """Returns the inventory of the model (0) or its reference (1). Any probe at this tensor parallelism has it."""
        found = (probes for (tp, *_), probes in self._probes.items() if tp == layout.tp)
        return (next(found, None) or self._probed(layout))[model].inventory

    def _probed(self, layout: Candidate, recomputed: bool | None = None) -> list[Probed]:
        recomputed = layout.recomputes if recomputed is None else recomputed
        key = layout.tp, probed_context(self._workload, layout), layout.config.parallel.sequence_parallel, recomputed
        if key not in self._probes:
            self._probes[key] = probe(self._workload, layout, recomputed)
        return self._probes[key]

    def _decoder(self, layout: Candidate, chunk: int) -> Footprint:
        """Returns the activations of one micro-batch in that chunk."""
        workload, model, config = self._workload, self._workload.model, layout.config
        sizes, tokens, last = model.sizes, workload.micro_batch.tokens, chunk == len(layout.stages) - 1
        layers = layout.layers_of(chunk, sizes.layers)
        keys = 0  # and values, of the whole context in place of this rank's own
        if config.parallel.cp_comm_type == "all_gather" and not model.is_frozen and not model.family.own_forward:
            keys = 2 * -(-sizes.kv_heads // layout.tp) * sizes.head_dim * layout.value_bytes * (layout.cp - 1)
        in_ring = 0  # Other ranks' keys and values, and in fp32 the gradients of those, its own and its queries.
        if config.parallel.has_ring:
            queries, pairs = (-(-n // layout.tp) * sizes.head_dim for n in (sizes.heads, 2 * sizes.kv_heads))
            in_ring = min(layout.cp - 1, 2) * pairs * layout.value_bytes + 4 * (queries + min(layout.cp + 1, 4) * pairs)

        def footprint(index: int, recomputed: bool) -> Footprint:
            own = self._probed(layout, recomputed)[0].layers[min(index, sizes.layers - 1)]
            kept_keys = 0 if recomputed or layout.recomputes_attention else keys
            return Footprint(own.kept + kept_keys, own.working + 2 * keys + in_ring, tensors=(*own.tensors, kept_keys))

        runs = config.recompute.runs(layers)
        moved = config.offload.divide(layers, config.recompute, last)[0] if config.offload.layers else []
        if last:  # Added decoder layers are like the decoder's last.
            layers = range(layers.start, sizes.layers + model.added_layers)
            if runs:
                runs += [[index] for index in range(sizes.layers, layers.stop)]
        own_tokens = tokens / layout.cp
        stack = stacked(layers, runs, moved, config.offload.least_values * layout.value_bytes / own_tokens, footprint)
        around = self._around_layers(layout, chunk, model, workload.objective.needs)
        parts = 1 if model.family.own_forward else layout.token_parts
        kept = stack.kept * own_tokens + around * tokens / parts
        found = Footprint(kept, stack.working * own_tokens, stack.offloaded * own_tokens)
        if not last or (slot := self._probed(layout)[0].slot) is None:
            return found
        # Context parallelism divides the slots, and not the context, whose cost the probe has put down to them.
        slots = min(workload.slots, max(workload.slots / layout.cp, tokens))
        return found._replace(kept=kept + slot.kept * slots, working=max(found.working, slot.working * slots))

    def _around_layers(self, layout: Candidate, chunk: int, model: Architecture, needs: Needs) -> int:
        """Returns the bytes a token that a chunk keeps around its layers."""
        sizes, start = model.sizes, layout.layers_of(chunk, model.sizes.layers).start
        copies = 2 if needs.input_embeddings else 1
        if self._workload.micro_batch.media:
            copies += max(0, sizes.deepstack - start)
        if chunk == len(layout.stages) - 1:  # The final norm keeps fp32 values, and an added layer has three norms.
            copies += (2 + 4 // layout.value_bytes) * (1 + 3 * model.added_layers) + 2 * len(needs.taps)
        return copies * sizes.hidden * layout.value_bytes

    def _towers(self, layout: Candidate, own: TowerBytes, in_flight: int) -> Footprint:
        """Returns their activations. Towers take a round's micro-batches at once, and keep them to its end."""
        at_once = min(self._tower_round or layout.micro_batches, layout.micro_batches)
        held = min(layout.micro_batches, -(-(in_flight + at_once - 1) // at_once) * at_once)
        tokens = self._workload.busiest_media(1 if self._workload.model.family.own_forward else layout.tp * layout.cp)
        # A GPU is sent one round ahead. A CPU holds the whole step's.
        is_cpu = self._workload.flags.device_type == "cpu"
        inputs = layout.micro_batches if is_cpu else min(layout.micro_batches, held + at_once)
        kept = (own.kept * held + own.inputs * inputs) * tokens
        return Footprint(kept, own.working * tokens * at_once, own.offloaded * held * tokens)

    def _tower_share(self, layout: Candidate, own: TowerBytes, rank: int) -> Footprint:
        """Returns the same with the towers on all stages, for a step in which every micro-batch has the most media."""
        workload, sharing, config = self._workload, layout.tp * layout.cp, layout.config
        in_step = workload.most.media_tokens * layout.micro_batches
        largest = workload.busiest_media(sharing, layout.pp)
        encoded = max(in_step / (sharing * layout.pp), largest)
        in_call = max(min(encoded, rows_a_call(config) or encoded), largest)
        share = Share(encoded, max(in_step / sharing, largest) if rank == 0 else 0, in_call)
        kept, working = share_bytes(own, share, config.towers.memory_bytes, workload.flags.device_type == "cpu")
        return Footprint(kept, working, own.offloaded * encoded)

    def _with_tower_copy(self, layout: Candidate, model: int, rank: int, state: State) -> State:
        """Adds a later stage's copy of the towers, which has no optimizer state."""
        if rank == 0:
            return state
        inventory = self._inventory(layout, model)
        return state._replace(
            weights=state.weights + inventory.tower_values * layout.value_bytes,
            gradients=state.gradients + inventory.trained_tower_values * layout.gradient_bytes,
        )

    def _loss(self, layout: Candidate) -> float:
        workload, model = self._workload, self._workload.model
        tokens = (workload.slots or int(workload.most.supervised_tokens)) // layout.cp
        rows = model.sizes.vocabulary // (1 if model.family.own_forward else layout.tp)
        budget = layout.config.kernels.loss_memory and layout.config.kernels.loss_memory * 2**20
        return workload.objective.loss_bytes(tokens, rows, model.sizes.hidden, workload.flags.device_type, budget)

    def _reference(self, layout: Candidate, rank: int) -> Footprint:
        """Returns a reference model's weights and pixels, and the most that its forward pass takes."""
        if (reference := self._workload.objective.reference) is None:
            return Footprint()
        tokens = self._workload.micro_batch.tokens
        around = self._around_layers(layout, rank, reference.architecture, Needs()) * tokens / layout.token_parts
        if reference.start is None:  # The model's own pass over the same modules takes more, but for what is handed on.
            return Footprint(0, around)
        working = max(one.working for one in self._probed(layout)[1].layers) * tokens / layout.cp
        towers = self._towers(layout, self._reference_towers, 1) if rank == 0 else Footprint()
        state = self._inventory(layout, 1).states(layout, exact=False)[rank]
        if on_all_stages(layout.config, self._workload.model):
            towers = self._tower_share(layout, self._reference_towers, rank)
            state = self._with_tower_copy(layout, 1, rank, state)
        kept = state.weights + state.gathered + (towers.kept if reference.encoder else 0)
        return Footprint(kept, max(working, towers.working) + around + state.in_layer)


@functools.cache
def _in_flight(pp: int, rank: int, chunks: int, micro_batches: int) -> np.ndarray:
    """Returns [moments, chunks]: how many micro-batches each of a rank's chunks holds after a forward pass."""
    held, seen = [0] * chunks, set()
    for one in passes_of(rank, pp, chunks, min(micro_batches, 4 * pp))[0]:  # More would only repeat the pattern.
        held[one.chunk // pp] += 1 if one.direction == FORWARD else -1
        if one.direction == FORWARD:
            seen.add(tuple(held))
    return np.array(list(seen))
