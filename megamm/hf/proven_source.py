"""Chooses between the two ways to train a model: megamm's restated `forward`, which is faster, and the model's own."""

import dataclasses

from megamm.config.model import ProcessorFlags
from megamm.errors import UserError
from megamm.hf.processor import load_processor
from megamm.hf.source import HFSource, with_own_forward
from megamm.hf.verify_family import WrongFamily


def proven_source(source: HFSource, flags: ProcessorFlags) -> HFSource:
    """Keeps an inferred family only if its trial passes."""
    if not source.family.inferred:
        return source
    try:
        processor = load_processor(source, flags.kwargs, flags.max_pixels, flags.chat_template, flags.trust_remote_code)
    except WrongFamily:
        return with_own_forward(source)
    except UserError:  # A command that needs the processor meets this error again, and `plan` needs none.
        return source
    return dataclasses.replace(source, needs_trial=False, tried=(flags, processor))
