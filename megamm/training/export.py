"""`--export-hf`: gathers the trained tensors to rank 0, which writes them."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from megamm.checkpoint.adapter_weights import AdapterWeights
from megamm.checkpoint.draft_format import export_draft
from megamm.checkpoint.draft_weights import DraftWeights
from megamm.checkpoint.hf_export import export_model
from megamm.checkpoint.optimizer_state import Pieces
from megamm.checkpoint.run_weights import RunWeights
from megamm.parallel.transfer import gather_tensors


def export_run(
    args: Namespace,
    pieces: Pieces,
    weights: RunWeights,
    describe: Callable[[Path], None],
    group: dist.ProcessGroup,
) -> None:
    keys, placed = [entry.key for entry in weights.entries], weights.placements
    trained = gather_tensors(weights.by_key(pieces), [weights.saved_as(key) for key in keys if key in placed], group)
    if group.rank() > 0:
        list(trained)
        return
    entries, values = weights.entries, (next(trained) if key in placed else weights.carried[key] for key in keys)
    if isinstance(weights, AdapterWeights) and args.merge_lora:
        merged = weights.merged(dict(zip(keys, values, strict=True)).__getitem__)
        export_model(args.export_hf, describe, weights.base.entries, merged, args.export_dtype)
    elif isinstance(weights, DraftWeights):
        export_draft(args.export_hf, describe, entries, values, args.export_dtype, args.draft_format)
    else:
        export_model(args.export_hf, describe, entries, values, args.export_dtype)
