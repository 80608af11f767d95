"""Joins a tower of one image size and a language model, both in memory, into a stock LLaVA with a fresh projector."""

from typing import Any

import torch
import transformers as tf

from megamm.families.assembly.text import add_media_tokens, chat_template
from megamm.families.skeleton import build_skeleton

IMAGE_TOKEN = "<image>"
# Tower type -> the tokens that it puts in front of the patches.
CLASS_TOKENS = {"clip_vision_model": 1, "dinov2": 1, "siglip_vision_model": 0}


def join_processors(images: Any, tokenizer: Any, vision: Any) -> Any:
    add_media_tokens(tokenizer, IMAGE_TOKEN)
    extra = CLASS_TOKENS[vision.model_type]
    return tf.LlavaProcessor(
        images,
        tokenizer,
        patch_size=vision.patch_size,
        vision_feature_select_strategy="default" if extra else "full",
        num_additional_image_tokens=extra,
        chat_template=chat_template(tokenizer, {"image": IMAGE_TOKEN}),
    )


def join_models(tower: Any, language: Any, processor: Any) -> Any:
    """Draws the projector from torch's global generator."""
    _grow_vocabulary(language, len(processor.tokenizer))
    config = tf.LlavaConfig(
        vision_config=tower.config,
        text_config=language.config,
        image_token_index=processor.tokenizer.convert_tokens_to_ids(IMAGE_TOKEN),
        vision_feature_select_strategy=processor.vision_feature_select_strategy,
        tie_word_embeddings=language.config.tie_word_embeddings,
    )
    model = build_skeleton(config)
    model.model.vision_tower, model.model.language_model, model.lm_head = tower, language.model, language.lm_head
    projector = model.model.multi_modal_projector.to_empty(device="cpu")
    projector.apply(model._init_weights).to(language.dtype)
    model.generation_config = language.generation_config
    for part in (model.config, model.config.text_config, model.config.vision_config):
        part.dtype = language.dtype
    return model


@torch.no_grad()
def _grow_vocabulary(language: Any, size: int) -> None:
    """Grows the vocabulary to `size`. New rows are the mean of the old, so they are never the likeliest token."""
    known = language.get_input_embeddings().num_embeddings
    if size > known:
        language.resize_token_embeddings(size, mean_resizing=False)
        for module in (language.get_input_embeddings(), language.get_output_embeddings()):
            module.weight[known:] = module.weight[:known].float().mean(0)
