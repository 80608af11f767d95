"""`--export-hf`: gathers the trained tensors to rank 0, which writes them."""

from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist

from megamm.checkpoint.hf_export import export_model, trained_names
from megamm.checkpoint.hf_weights import HFWeights
from megamm.checkpoint.source import HFSource
from megamm.models.stage import Stage
from megamm.parallel.pieces import gather_tensors


def export_run(
    args: Namespace,
    stages: list[Stage],
    source: HFSource,
    weights: HFWeights,
    processor: Any,
    group: dist.ProcessGroup,
) -> None:
    pieces = {name: piece for stage in stages for name, piece in stage.pieces().items() if stage.is_first_holder(name)}
    tensors = gather_tensors(pieces, trained_names(weights), group)
    if group.rank() == 0:
        dtype = getattr(torch, args.export_dtype) if args.export_dtype else None
        export_model(args.export_hf, source.folder, processor, weights, tensors, dtype)
    else:
        list(tensors)
