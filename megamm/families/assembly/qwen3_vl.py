"""Qwen3-VL's tower. Its classes give positions three axes (M-RoPE), so the decoder becomes its twin that takes those.

On text alone the three axes are equal, and the twin computes what the language model did.
"""

from typing import Any

import transformers as tf

from megamm.errors import UserError
from megamm.families.assembly.design import Design, Parts, settings_for
from megamm.families.assembly.text import add_media_tokens, chat_template

TOWERS = ("qwen3_vl_vision", "qwen3_vl_moe_vision", "qwen3_5_vision", "qwen3_5_moe_vision")
# The language model's type -> those of the whole, of its tower and of its decoder. Cosmos3-Omni's class is Qwen3-VL's
# with a choice of decoder, and Qwen2.5-VL's decoder is Llama's with biases.
_CLASSES = {
    "qwen3": ("qwen3_vl", "qwen3_vl_vision", "qwen3_vl_text"),
    "qwen3_moe": ("qwen3_vl_moe", "qwen3_vl_moe_vision", "qwen3_vl_moe_text"),
    "qwen3_5_text": ("qwen3_5", "qwen3_5_vision", "qwen3_5_text"),
    "qwen3_5_moe_text": ("qwen3_5_moe", "qwen3_5_moe_vision", "qwen3_5_moe_text"),
    **dict.fromkeys(("qwen2", "llama", "mistral"), ("cosmos3_omni", "qwen3_vl_vision", "qwen2_5_vl_text")),
}
_TAKE_DEEPSTACK = ("qwen3_vl", "qwen3_vl_moe")
_TOKENS = ("vision_start_token", "vision_end_token", "image_token", "video_token")
_OTHERWISE = "Use SigLIP 2's tower, whose class takes any language model."


def design(parts: Parts) -> Design:
    if parts.text.model_type not in _CLASSES:
        raise UserError(
            f"no stock class joins Qwen3-VL's tower to a language model of type {parts.text.model_type!r}, only to: "
            f"{', '.join(_CLASSES)}. {_OTHERWISE}"
        )
    whole, tower, decoder = (tf.CONFIG_MAPPING[name] for name in _CLASSES[parts.text.model_type])
    text = parts.text if isinstance(parts.text, decoder) else _twin(decoder, parts.text)
    merge = parts.merge or parts.tower.spatial_merge_size
    vision = settings_for(tower, parts.tower) | {"out_hidden_size": text.hidden_size, "spatial_merge_size": merge}
    if hasattr(tower, "deepstack_visual_indexes"):
        taps = getattr(parts.tower, "deepstack_visual_indexes", ()) if whole.model_type in _TAKE_DEEPSTACK else ()
        vision["deepstack_visual_indexes"] = list(taps[: text.num_hidden_layers])

    images = tf.Qwen2VLImageProcessor.from_pretrained(parts.tower_folder, merge_size=merge)
    videos = tf.Qwen3VLVideoProcessor.from_pretrained(parts.tower_folder, merge_size=merge)
    processor = tf.Qwen3VLProcessor(images, parts.tokenizer, videos)
    start, end, image, video = tokens = [getattr(processor, name) for name in _TOKENS]
    ids = {f"{name}_id": index for name, index in zip(_TOKENS, add_media_tokens(parts.tokenizer, *tokens), strict=True)}
    placeholders = {"image": start + image + end, "video": start + video + end}
    processor.chat_template = chat_template(parts.tokenizer, placeholders)
    return Design(
        whole(text_config=text, vision_config=tower(**vision), **ids, tie_word_embeddings=parts.is_tied),
        processor,
        "patch_embed.proj.weight",
        zeros=("q_proj.bias", "k_proj.bias", "v_proj.bias"),
        transposes_experts=whole.model_type == "qwen3_vl_moe",
    )


def _twin(decoder: Any, text: Any) -> Any:
    settings = settings_for(decoder, text, "bos_token_id", "eos_token_id", "tie_word_embeddings")
    even_head = text.hidden_size // text.num_attention_heads
    head = getattr(text, "head_dim", None) or even_head
    unlike = {
        "sliding_window": getattr(text, "sliding_window", None),
        "norm_topk_prob": not getattr(text, "norm_topk_prob", True),
        "head_dim": head != even_head and "head_dim" not in settings,
        "attention_bias": getattr(text, "attention_bias", False) and "attention_bias" not in settings,
        "mlp_bias": getattr(text, "mlp_bias", False),
    }
    if name := next((name for name, is_unlike in unlike.items() if is_unlike), None):
        raise UserError(
            f"the language model's config has {name}={getattr(text, name)}, which no stock class keeps beside "
            f"Qwen3-VL's tower. {_OTHERWISE}"
        )
    # The frequencies are shared among time, height and width as in the published models, whose heads have 64.
    frequencies, is_interleaved = head // 2, decoder.model_type.startswith("qwen3")
    spatial = frequencies * (20 if is_interleaved else 24) // 64
    axes: dict[str, Any] = {"mrope_section": [frequencies - 2 * spatial, spatial, spatial]}
    if is_interleaved:
        axes["mrope_interleaved"] = True
    return decoder(**settings | {"rope_parameters": {**text.rope_parameters, **axes}})
