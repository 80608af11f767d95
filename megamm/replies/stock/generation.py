"""Calls transformers' own `generate`, for the models and the settings that the engine does not take."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import LogitsProcessorList

from megamm.data.encoding.encoder import Encoder


@torch.no_grad()
def generate(
    model: Any,
    inputs: dict[str, Any],
    encoder: Encoder,
    end_tokens: Sequence[int],
    max_new_tokens: int,
    draw: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
    in_step: bool = False,
) -> list[list[int]]:
    """Returns each row's tokens, through its end token. `inputs` are padded on the left.

    `draw` is a last logits processor. With `in_step`, the ranks run the model equally often.
    """
    ids = inputs["input_ids"]
    if len(ids) > 1:  # A repetition penalty counts padding too, so it repeats a token that the prompt has anyway.
        inputs = inputs | {"input_ids": ids.where(inputs["attention_mask"].bool(), ids[:, -1:])}
    if model.generation_config.stop_strings:
        inputs = inputs | {"tokenizer": encoder.processor.tokenizer}
    written = model.generate(
        **inputs,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        return_dict_in_generate=False,
        use_cache=True,
        max_new_tokens=max_new_tokens,
        eos_token_id=list(end_tokens) or None,
        pad_token_id=end_tokens[0] if end_tokens else 0,
        logits_processor=LogitsProcessorList([draw] if draw else []),
        synced_gpus=in_step,
    )
    rows = written[:, ids.shape[1] :].tolist()
    return [row[: next((n for n, token in enumerate(row, 1) if token in end_tokens), None)] for row in rows]
