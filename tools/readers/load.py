"""Loads an export with plain transformers and prints what it found as JSON: given a row, also its loss."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers as tf


def main(export: str, row: str | None = None) -> None:
    has_tower = hasattr(tf.AutoConfig.from_pretrained(export), "vision_config")
    auto = tf.AutoModelForImageTextToText if has_tower else tf.AutoModelForCausalLM
    model, info = auto.from_pretrained(export, dtype="auto", output_loading_info=True)
    if any(info.values()):
        sys.exit(f"The weights do not fit the model: {info}")
    processor = tf.AutoProcessor.from_pretrained(export)
    found = {
        "version": tf.__version__,
        "model": type(model).__name__,
        "processor": type(processor).__name__,
        "dtype": str(model.dtype),
        "has_tower": has_tower,
    }
    if row is not None:
        _number_patches_in_order(model)
        found["loss"] = _loss(model, processor, json.loads(Path(row).read_text())["messages"])
    print(json.dumps(found))


def _number_patches_in_order(model: Any) -> None:
    """For SmolVLM and whole tiles. transformers 4.57 rounds each patch's row and column down by one, and 5 does not."""
    table = model.model.vision_model.embeddings.position_embedding
    table.register_forward_pre_hook(lambda _, args: torch.arange(table.num_embeddings).expand_as(args[0]))


@torch.no_grad()
def _loss(model: Any, processor: Any, messages: list[dict[str, Any]]) -> float:
    """Of the last message, from the generation prompt through the end token."""
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(messages, **options)
    start = processor.apply_chat_template(messages[:-1], add_generation_prompt=True, **options)["input_ids"].shape[1]
    ids = inputs["input_ids"][0]
    stop = ids.tolist().index(processor.tokenizer.eos_token_id, start) + 1
    logits = model(**inputs, use_cache=False).logits[0, start - 1 : stop - 1]
    return float(torch.nn.functional.cross_entropy(logits.double(), ids[start:stop]))


if __name__ == "__main__":
    main(*sys.argv[1:])
