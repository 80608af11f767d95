"""A rank's `Batch` of the assumed samples, built as in training but without a processor."""

import dataclasses
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from megamm.commands.plan.meta_device import META
from megamm.commands.plan.own_forward import with_text
from megamm.commands.plan.packs.micro_batch import MicroBatch
from megamm.data.batch import Batch, map_tensors
from megamm.data.batch_parts import BatchInputs, BatchPart, BatchRequest
from megamm.data.collate import build_batch
from megamm.data.setup import DataSetup


def batch_for(stage: Any, shape: MicroBatch, parts: Sequence[BatchPart] = ()) -> Batch:
    """How many tokens an image makes depends on the processor, so a first stage is left features to take."""
    reference = batch_for(stage.reference, shape) if stage.reference else None
    model, layout, dtype = stage.architecture, stage.layout, stage.config.params_dtype
    if model.family.own_forward:  # Text takes the place of media.
        shape, parts = shape._replace(media=0), ()
    elif not model.family.modalities:
        shape = shape._replace(length=shape.length - shape.media, media=0)
    row, owners = shape.row(), {}
    if stage.pre_process and shape.media:
        owners["image"] = [image % (layout.tp.size * layout.cp.size) for image in range(shape.rows)]
    backbone = model.skeleton.get_submodule(model.family.backbone)
    positions = model.family.positions(backbone, row.sequences[0].input_ids, [])
    encoder: Any = SimpleNamespace(family=model.family, positions=lambda sample: positions)
    inputs = BatchInputs(BatchRequest("train", tuple(range(shape.rows))), [row] * shape.rows, layout, refuse=print)
    batch = build_batch(DataSetup({}, encoder, len(row), "token", dtype, parts=tuple(parts)), inputs, owners)
    if batch.media:
        features = torch.empty(batch.media[0].rows, (1 + model.sizes.deepstack) * model.sizes.hidden, device=META)
        trains = any(parameter.requires_grad for parameter in stage.tower_parameters)
        stage.towers = SimpleNamespace(take=features.to(dtype).requires_grad_(trains).clone)
    if model.family.own_forward:
        batch = with_text(batch)
    return dataclasses.replace(map_tensors(lambda x: x.to(META), batch), reference=reference, step=batch.work)
