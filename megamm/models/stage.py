"""One pipeline stage of the stock model: embed and merge, run the decoder, score the supervised tokens."""

import functools
import zlib
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from megamm.data.batch import Batch, MediaBatch
from megamm.errors import UserError
from megamm.families.family import Family
from megamm.losses.cross_entropy import linear_cross_entropy
from megamm.models.attention import Packing
from megamm.parallel.layout import Layout
from megamm.parallel.pieces import Cut, Piece, piece_of
from megamm.parallel.regions import enter_region, leave_region
from megamm.parallel.tensor import look_up

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.mappings import all_to_all
from megatron.core.transformer.module import MegatronModule
from megatron.core.utils import ensure_params_ready


class Stage(MegatronModule):
    """`hf` is the stock model less the modules of other stages, so its parameters keep their names."""

    def __init__(
        self,
        config: Any,
        hf: Any,
        family: Family,
        groups: ProcessGroupCollection,
        layout: Layout,
        *,
        pre_process: bool,
        post_process: bool,
        embedding_path: str,
        tied: bool,
        vocabulary: range,
        cuts: dict[str, Cut],
        recompute_attention: bool,
        accumulates_in_place: bool,
    ) -> None:
        super().__init__(config)
        self.hf, self.family, self.layout = hf, family, layout
        self.pg_collection = groups
        self.pre_process, self.post_process = pre_process, post_process
        self.embedding_path, self.tied = embedding_path, tied
        self.vocabulary = vocabulary  # the token ids whose rows this rank holds
        self.cuts = cuts
        self.recompute_attention = recompute_attention
        self.accumulates_in_place = accumulates_in_place
        self.input_tensor: torch.Tensor | None = None
        self.placed = False

    def forward(self, batch: Batch) -> torch.Tensor:
        """Token losses [N] on the last stage; hidden states [1, S or S / TP, H] on the others."""
        hidden = self._embed(batch)[None] if self.pre_process else self.input_tensor
        packing = Packing(batch.split, self.pg_collection.cp, self.layout.cp_comm_type, self.recompute_attention)
        hidden = self.hf.get_submodule(self.family.decoder)(
            inputs_embeds=hidden, position_ids=batch.position_ids, use_cache=False, packing=packing
        ).last_hidden_state
        return self._token_losses(hidden.squeeze(0), batch) if self.post_process else hidden

    def _embed(self, batch: Batch) -> torch.Tensor:
        # Ranks may skip the tower, and must not differ in the order of overlapped parameter gathers.
        ensure_params_ready(self.tower_parameters)
        input_ids = batch.input_ids
        for media in batch.media:
            input_ids = input_ids.index_fill(0, media.placeholders, -1)
        part = look_up(self.hf.get_submodule(self.embedding_path), input_ids, self.vocabulary)  # [S, H]
        for media in batch.media:
            part = part.index_copy(0, media.route.slots, self._features(media, like=part))
        return leave_region(part, self.pg_collection.tp, self.layout.sequence_parallel)

    def _features(self, media: MediaBatch, like: torch.Tensor) -> torch.Tensor:
        """The rows that fill `media.route.slots`."""
        route = media.route
        if media.inputs:
            backbone = self.hf.get_submodule(self.family.backbone)
            method = self.family.modalities[media.kind].features
            encode = getattr(backbone, method) if isinstance(method, str) else functools.partial(method, backbone)
            items = encode(**media.inputs, return_dict=True).pooler_output
            features = torch.cat([item.reshape(-1, like.shape[-1]) for item in items]).to(like.dtype)
            _check_rows(media, len(features))
        else:  # It needs a gradient when the other ranks' features do, to join their backward collectives.
            trained = any(parameter.requires_grad for parameter in self.tower_parameters)
            features = like.new_zeros(0, like.shape[-1]).requires_grad_(trained)
        features = features.index_select(0, route.send_order)
        return all_to_all(self.pg_collection.cp, features, route.receive_counts, route.send_counts)

    def _token_losses(self, hidden: torch.Tensor, batch: Batch) -> torch.Tensor:
        group, weight = self.pg_collection.tp, self.head_weight
        ensure_params_ready([weight])
        if self.layout.sequence_parallel:
            rows = enter_region(hidden, group, sequence_parallel=True).index_select(0, batch.predicting)
        else:
            rows = enter_region(hidden.index_select(0, batch.predicting), group, sequence_parallel=False)
        sink = getattr(weight, "main_grad", None) if self.accumulates_in_place else None
        return linear_cross_entropy(rows, weight, batch.targets, self.vocabulary, group, sink)

    @property
    def head_weight(self) -> nn.Parameter:
        return self.hf.get_submodule(self.embedding_path if self.tied else self.family.head).weight

    @property
    def tower_parameters(self) -> list[nn.Parameter]:
        """Those of the towers and the projector, which a micro-batch of text does not use."""
        paths = [path for paths in self.family.components.values() for path in paths if self.pre_process]
        return [parameter for path in paths for parameter in self.hf.get_submodule(path).parameters()]

    def pieces(self) -> dict[str, list[Piece]]:
        """What this rank holds of each tensor, under its name in the stock model."""
        tensors = self.hf.state_dict(keep_vars=True)
        return {name: piece_of(tensor, self.cuts.get(name)) for name, tensor in tensors.items()}

    def is_original(self, name: str) -> bool:
        """False where this stage, or this tensor-parallel rank, holds only a copy of `name`."""
        tied_copy = name == f"{self.embedding_path}.weight" and not self.pre_process
        return not tied_copy and (name in self.cuts or self.layout.tp.rank == 0)

    def answers_for(self, name: str) -> bool:
        """Of all ranks that hold the same piece of `name`, exactly one says yes. Replicas share that work."""
        group = self.pg_collection.dp_cp
        sharded = self.layout.fsdp and isinstance(self.hf.get_parameter_or_buffer(name), nn.Parameter)
        replicas = self.layout.fsdp_replicas if sharded else group.size()
        replica = group.rank() * replicas // group.size()
        return self.is_original(name) and replica == zlib.crc32(name.encode()) % replicas

    # What Megatron asks of a model.

    def set_input_tensor(self, tensors: list[torch.Tensor | None]) -> None:
        (self.input_tensor,) = tensors

    @property
    def share_embeddings_and_output_weights(self) -> bool:
        return self.tied and (self.pre_process or self.post_process) and self.head_weight.requires_grad

    def shared_embedding_or_output_weight(self) -> nn.Parameter:
        return self.head_weight

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        """Once placed, ignores Megatron's move and cast, which would turn RoPE's frequencies to bf16."""
        return self if self.placed else super()._apply(fn, recurse)


def _check_rows(media: MediaBatch, rows: int) -> None:
    expected = len(media.route.send_order)
    if expected and rows != expected:  # None are expected of the blank that keeps FSDP's ranks in step.
        raise UserError(
            f"the model makes {rows} {media.kind} features where the processor writes {expected} placeholder "
            "tokens. The processor's settings do not fit the model: check --processor-kwargs."
        )
