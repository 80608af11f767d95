"""Turns the flags of the processor and of the precision into values."""

from typing import Any

import torch

from megamm.config.model import ProcessorFlags
from megamm.hf.added_tokens import add_to_tokenizer
from megamm.hf.processor import load_processor
from megamm.hf.source import HFSource


def processor_for(flags: ProcessorFlags, source: HFSource) -> Any:
    if source.tried and source.tried[0] == flags:  # A large tokenizer takes seconds to load.
        add_to_tokenizer((processor := source.tried[1]).tokenizer, list(source.added_tokens))
        return processor
    return load_processor(source, flags.kwargs, flags.max_pixels, flags.chat_template, flags.trust_remote_code)


def compute_dtype(bf16: bool) -> torch.dtype:
    return torch.bfloat16 if bf16 else torch.float32
