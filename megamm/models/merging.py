"""The first stage's work: embeds this rank's tokens, encodes its media, and puts the features in their places."""

import functools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from megamm.data.batch import Batch, MediaBatch
from megamm.errors import UserError
from megamm.families.family import Family
from megamm.parallel.tensor import look_up

from megatron.core.tensor_parallel.mappings import all_to_all


def merge_inputs(
    batch: Batch,
    embedding: nn.Module,
    vocabulary: range,
    backbone: nn.Module,
    family: Family,
    cp_group: dist.ProcessGroup,
    deepstack: int,
    tower_trains: bool,
) -> torch.Tensor:
    """This rank's part of a sum over TP, [S, H]. With media, H more for each layer that deepstack adds to."""
    input_ids = batch.input_ids
    for media in batch.media:
        input_ids = input_ids.index_fill(0, media.placeholders, -1)
    part = look_up(embedding, input_ids, vocabulary)
    hidden = part.shape[1]
    part = F.pad(part, (0, deepstack * hidden)) if batch.media and deepstack else part
    for media in batch.media:
        if media.inputs:
            features = _encode(backbone, family.modalities[media.kind].features, media, hidden)
            features = F.pad(features.to(part.dtype), (0, part.shape[1] - features.shape[1]))
        else:  # It needs a gradient when the other ranks' features do, to join their backward collectives.
            features = part.new_zeros(0, part.shape[1])
        features = features if features.requires_grad else features.requires_grad_(tower_trains)
        route = media.route
        arrived = all_to_all(
            cp_group, features.index_select(0, route.send_order), route.receive_counts, route.send_counts
        )
        part = part.index_copy(0, route.slots, arrived)
    return part


def _encode(backbone: nn.Module, method: Any, media: MediaBatch, hidden: int) -> torch.Tensor:
    tower = getattr(backbone, method) if isinstance(method, str) else functools.partial(method, backbone)
    output = tower(**media.inputs, return_dict=True)
    streams = (output.pooler_output, *(getattr(output, "deepstack_features", None) or ()))
    features = torch.cat([_rows(items, hidden) for items in streams], 1)
    expected = len(media.route.send_order)
    if expected and len(features) != expected:  # None are expected of the blank that keeps FSDP's ranks in step.
        raise UserError(
            f"the model makes {len(features)} {media.kind} features where the processor writes {expected} placeholder "
            "tokens. The processor's settings do not fit the model: check --processor-kwargs."
        )
    return features


def _rows(items: Any, hidden: int) -> torch.Tensor:
    if isinstance(items, torch.Tensor):
        return items.reshape(-1, hidden)
    return torch.cat([item.reshape(-1, hidden) for item in items])
