"""Writes token ids with Megatron's own builder."""

import numpy as np
import torch

from megamm.compat import megatron_import  # noqa: F401

from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder


def write_tokens(prefix, documents, dtype=np.int32, sentence=None, ends_documents=True):
    """With `sentence`, a document is sequences of so many tokens, as under --split-sentences."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for ids in documents:
        for sequence in torch.tensor(ids).split(sentence or len(ids)) if ids else ():
            builder.add_item(sequence)
        if ends_documents:
            builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return prefix
