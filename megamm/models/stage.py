"""One pipeline stage of the stock model: embed and merge, run the decoder, score the supervised tokens."""

import contextlib
import functools
import zlib
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from megamm.data.batch import Batch
from megamm.losses.head import Head
from megamm.models.architecture import Architecture
from megamm.models.layers.cache import Cache
from megamm.models.layers.entry import entering_with
from megamm.models.layers.residual import tapping
from megamm.models.layers.routing import Routing
from megamm.models.lora.token_rows import ROWS, trainable_part, weight_with_rows
from megamm.models.outputs import Outputs, Scores
from megamm.models.packing import Packing
from megamm.models.streams import HIDDEN, INPUTS, TOKENS, Needs, Streams, deepstack, join_streams, split_streams, tap
from megamm.models.towers.merging import merge_inputs
from megamm.models.towers.towers import Towers
from megamm.parallel.layout import Axis, Layout
from megamm.parallel.pieces import Cut, Piece, piece_of
from megamm.parallel.regions import leave_region
from megamm.parallel.tensor import look_up

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import MegatronModule
from megatron.core.utils import ensure_params_ready


class Stage(MegatronModule):
    """A pipeline stage. `hf` is the stock model less other stages' modules, so its parameters keep their names."""

    reference: "Stage | None" = None  # the same stage of a frozen model, which runs beside this one
    tower_copy: "Stage | None" = None  # on a later stage's first chunk, if the towers are on all stages
    shares_inputs = False  # of a reference: its first layer takes the model's own embeddings

    # The objective sets these. A reference keeps the defaults.
    needs = Needs(dropout=False)
    score: Callable[[Outputs], Scores]
    routing: Routing | None = None

    def __init__(
        self,
        megatron: Any,  # its TransformerConfig
        hf: Any,
        architecture: Architecture,
        layers: range,
        pre_process: bool,
        post_process: bool,
        groups: ProcessGroupCollection,
        layout: Layout,
    ) -> None:
        super().__init__(megatron)
        self.hf, self.architecture, self.layers = hf, architecture, layers
        self.pre_process, self.post_process = pre_process, post_process
        self.pg_collection, self.layout = groups, layout
        self.additions = architecture.additions if post_process else ()
        self.holds_towers = pre_process  # A later stage's copy of them is a stage of its own, with nothing else.
        self.input_tensor: torch.Tensor | None = None

        # `build_stage` sets these.
        self.vocabulary = range(architecture.sizes.vocabulary)  # the token ids whose rows this rank holds
        self.cuts: dict[str, Cut] = {}
        self.expert_parameters: set[str] = set()  # Their replicas are Megatron's expert-data-parallel group.
        self.recompute_attention = self.accumulates_in_place = self.placed = False

    def run_beside(self, reference: "Stage") -> None:
        object.__setattr__(self, "reference", reference)  # not as a child, so that no optimizer or checkpoint sees it

    def hold_towers_in(self, copy: "Stage") -> None:
        object.__setattr__(self, "tower_copy", copy)  # not as a child either

    def forward(self, batch: Batch) -> Scores | torch.Tensor:
        """Returns the scores on the last stage, and on the others the streams as one tensor."""
        reference, its_batch = self.reference, batch.reference or batch
        streams, theirs = self._received(batch)
        if reference is not None:
            if self.pre_process and reference.shares_inputs:
                streams = theirs = self._embed(batch)
            with torch.no_grad():
                theirs = reference(its_batch, theirs)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.architecture.is_frozen):
            streams = self.advance(batch, streams)
        if not self.post_process:
            return join_streams([streams, theirs])
        ensure_params_ready([self.head_parameter])
        return self.score(Outputs(self, batch, streams, Outputs(reference, its_batch, theirs) if reference else None))

    def predict(self, batch: Batch, streams: Streams, cache: Cache) -> Streams | torch.Tensor:
        """Runs a pass of generation. The last stage returns this rank's logits [N, V / TP], and others the streams."""
        streams = self.advance(batch, streams, cache)
        if not self.post_process:
            return streams
        ensure_params_ready([self.head_parameter])
        return self.head.logits(Outputs(self, batch, streams).rows(), slice(None))

    def advance(self, batch: Batch, streams: Streams, cache: Cache | None = None) -> Streams:
        """Runs this stage's layers. The first stage makes the streams itself, unless it is given any."""
        streams, needs, layers = dict(streams or self._embed(batch)), Needs() if cache else self.needs, self.layers
        if self.pre_process and needs.input_embeddings:
            streams[INPUTS] = streams[HIDDEN]
        if self.pre_process and needs.tokens:
            part = look_up(self.hf_embedding, needs.tokens(batch), self.vocabulary)
            streams[TOKENS] = leave_region(part, self.pg_collection.tp, sequence_parallel=False)
        packing = Packing(
            cache.split if cache else batch.split,
            None if cache else self.pg_collection.cp,
            self.layout.cp_comm_type,
            self.recompute_attention and not cache,
            cache=cache,
            two_way=batch.two_way,
            predicting=batch.predicting,
            additions={layer: streams.pop(deepstack(layer)) for layer in layers if deepstack(layer) in streams},
        )
        decoder = self.hf_decoder
        with contextlib.ExitStack() as during:
            taps = during.enter_context(tapping(decoder.layers, (layer for layer in needs.taps if layer in layers)))
            if self.routing and not cache:
                during.enter_context(self.routing.watching(batch))
            if self.architecture.plan.changes_embeddings and not self.pre_process:
                during.enter_context(entering_with(decoder, streams[HIDDEN]))
            streams[HIDDEN] = decoder(
                inputs_embeds=streams[HIDDEN], position_ids=batch.position_ids, use_cache=False, packing=packing
            ).last_hidden_state
        return streams | {tap(layer): output for layer, output in taps.items()}

    def input_shapes(self, batch: Batch, needs: Needs | None = None) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the streams that the stage before sends."""
        sizes, needs, start = self.architecture.sizes, needs or self.needs, self.layers.start
        names = [HIDDEN, *(tap(layer) for layer in needs.taps if layer < start)]
        if batch.work.media_tokens:
            names += map(deepstack, range(start, sizes.deepstack))
        if needs.input_embeddings:
            names.append(INPUTS)
        parts = self.layout.tp.size if self.layout.sequence_parallel else 1
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(names, (1, batch.split.width // parts, sizes.hidden))
        if needs.tokens:
            shapes[TOKENS] = len(needs.tokens(batch)), sizes.hidden
        return shapes

    def _received(self, batch: Batch) -> tuple[Streams, Streams]:
        """Returns the model's streams and its reference's, which on the first stage are empty."""
        if (joined := self.input_tensor) is None:
            return {}, {}
        if self.architecture.is_frozen:
            # Megatron keeps its input until it has sent the gradient back. Nothing there trains, so one zero will do.
            joined, kept = joined.data, joined
            kept.data = joined.new_zeros(1, 1, 1)
            kept.grad = joined.new_zeros(1, 1, 1)
        of_reference = self.reference.input_shapes(batch.reference or batch) if self.reference else {}
        streams, theirs = split_streams(joined, [self.input_shapes(batch), of_reference])
        return streams, {name: x.detach() for name, x in theirs.items()}

    def _embed(self, batch: Batch) -> Streams:
        # Ranks may skip the tower, and must not differ in the order of overlapped parameter gathers.
        ensure_params_ready(self.tower_parameters)
        sizes, groups = self.architecture.sizes, self.pg_collection
        embedding = self.hf_embedding
        trains = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.tower_parameters)
        if batch.towers is not None:
            self.towers.run(batch.towers, embedding.weight, trains)
        part = merge_inputs(batch, embedding, self.vocabulary, self.towers, groups.cp)
        if trains and self.layout.ep.size > 1 and not part.requires_grad:
            part.requires_grad_()  # This rank's experts serve the backward pass of ranks that do have media.
        states = leave_region(part, groups.tp, self.layout.sequence_parallel)[None]
        hidden, *additions = states.split(sizes.hidden, -1) if states.shape[-1] > sizes.hidden else [states]
        return {HIDDEN: hidden} | {deepstack(layer): x for layer, x in enumerate(additions)}

    @property
    def hf_decoder(self) -> Any:
        return self.hf.get_submodule(self.architecture.family.decoder)

    @property
    def hf_embedding(self) -> Any:
        return self.hf.get_submodule(self.architecture.embedding)

    @property
    def head(self) -> Head:
        module = self.hf.get_submodule(self.architecture.head_table)
        main_grad = getattr(module.weight, "main_grad", None) if self.accumulates_in_place else None
        plan, weight = self.architecture.plan, weight_with_rows(module)
        scale, cap = (plan.logit_scale, plan.logit_cap) if self.architecture.has_language_head else (1.0, None)
        return Head(weight, self.vocabulary, self.pg_collection.tp, scale, cap, main_grad)

    @property
    def head_parameter(self) -> nn.Parameter:
        """The head's weight, or under LoRA the rows of added tokens in it."""
        return trainable_part(self.hf.get_submodule(self.architecture.head_table))

    @functools.cached_property
    def towers(self) -> Towers:
        return Towers(self.hf, self.architecture, self.pg_collection.dp)

    @functools.cached_property
    def tower_parameters(self) -> list[nn.Parameter]:
        """Those of the towers and the projector, which a micro-batch of text does not use."""
        component_of = self.architecture.family.component_of
        return [parameter for name, parameter in self.hf.named_parameters() if component_of(name) != "language"]

    def trained_tower_blocks(self) -> list[nn.Module]:
        """Returns those of the towers' layers that have a parameter that trains."""
        return [
            module
            for name, module in self.hf.named_modules()
            if isinstance(module, GradientCheckpointingLayer)
            and self.architecture.family.component_of(name) != "language"
            if any(parameter.requires_grad for parameter in module.parameters())
        ]

    def pieces(self) -> dict[str, list[Piece]]:
        """Returns what this rank holds of each tensor, under its name in the stock model."""
        tensors = self.hf.state_dict(keep_vars=True)
        return {name: piece_of(tensor, self.cuts.get(name)) for name, tensor in tensors.items()}

    def is_original(self, name: str) -> bool:
        """Returns False where this stage, or this tensor-parallel rank, holds only a copy of `name`."""
        embedding = self.architecture.embedding
        tied_copy = not self.pre_process and name in (f"{embedding}.weight", f"{embedding}.{ROWS}")
        return not tied_copy and (name in self.cuts or self.layout.tp.rank == 0)

    def replica_of(self, name: str) -> Axis:
        """Returns which of the data-parallel copies of `name` this rank holds, or under FSDP holds a shard of."""
        if name in self.expert_parameters:
            group, replicas = self.pg_collection.expt_dp, self.layout.expert_replicas
        else:
            group, replicas = self.pg_collection.dp_cp, self.layout.fsdp_replicas
        if not (self.layout.fsdp and isinstance(self.hf.get_parameter_or_buffer(name), nn.Parameter)):
            replicas = group.size()
        return Axis(group.rank() * replicas // group.size(), replicas)

    def answers_for(self, name: str) -> bool:
        """Says whether this rank saves its piece of `name`. Of those that hold it one does, and replicas take turns."""
        replica, replicas = self.replica_of(name)
        return self.is_original(name) and replica == zlib.crc32(name.encode()) % replicas

    # What Megatron asks of a model.

    def set_input_tensor(self, tensors: list[torch.Tensor | None]) -> None:
        (self.input_tensor,) = tensors

    @property
    def share_embeddings_and_output_weights(self) -> bool:
        has_an_end = self.pre_process or self.post_process
        return self.architecture.is_tied and has_an_end and self.head_parameter.requires_grad

    def shared_embedding_or_output_weight(self) -> nn.Parameter:
        return self.head_parameter

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and self.needs.dropout)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        """Once placed, ignores Megatron's move and cast, which would turn RoPE's frequencies to bf16."""
        return self if self.placed else super()._apply(fn, recurse)
