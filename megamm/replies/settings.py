"""What a model's generation config and chat template say of its replies."""

from typing import Any

from transformers import GenerationConfig

from megamm.data.encoding.encoder import Encoder
from megamm.errors import UserError
from megamm.hf.source import HFSource


def generation_config(source: HFSource) -> Any:
    if not (path := source.folder / "generation_config.json").exists():
        return GenerationConfig.from_model_config(source.config)
    try:
        return GenerationConfig.from_pretrained(source.folder)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} is not a valid generation config ({error}). Restore it.") from None


def end_tokens(source: HFSource, encoder: Encoder, with_eos: bool = False) -> list[int]:
    """Returns the generation config's and the chat template's, as an export lists them.

    `with_eos` adds the tokenizer's, at which transformers' `generate` would go on.
    """
    tokenizer, own = encoder.processor.tokenizer, generation_config(source).eos_token_id
    ends = [*(own if isinstance(own, list) else [own]), tokenizer.get_vocab().get(encoder.template.end_token)]
    if with_eos:
        ends.append(tokenizer.eos_token_id)
    return sorted({end for end in ends if end is not None})
