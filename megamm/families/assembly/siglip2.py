"""SigLIP's towers at native resolution, in LFM2-VL's class: it takes any decoder, and merges by any factor."""

import torch
import transformers as tf

from megamm.families.assembly.design import Design, Parts, settings_for
from megamm.families.assembly.text import add_media_tokens, chat_template

TOWERS = ("siglip2_vision_model", "siglip_vision_model")
_MOST_PATCHES = 1024  # the longest sequence on which the NaFlex towers were trained
_LEAST_TOKENS = 4
_PIXELS = ("image_mean", "image_std", "do_normalize", "do_rescale", "rescale_factor", "resample")


def design(parts: Parts) -> Design:
    merge, tokenizer = parts.merge or 2, parts.tokenizer
    vision = tf.Siglip2VisionConfig(**settings_for(tf.Siglip2VisionConfig, parts.tower) | {"vision_use_head": False})
    if hasattr(parts.tower, "image_size"):
        vision.num_patches = (parts.tower.image_size // vision.patch_size) ** 2
    stored = tf.AutoImageProcessor.from_pretrained(parts.tower_folder, trust_remote_code=False)
    images = tf.Lfm2VlImageProcessor(
        **{name: getattr(stored, name) for name in _PIXELS},
        encoder_patch_size=vision.patch_size,
        downsample_factor=merge,
        min_image_tokens=_LEAST_TOKENS,
        max_image_tokens=max(_MOST_PATCHES // merge**2, 4 * _LEAST_TOKENS),
        do_image_splitting=False,
        do_convert_rgb=True,
    )
    processor = tf.Lfm2VlProcessor(images, tokenizer)
    # The processor adds no token of its own accord, so a plain template must write the one that opens a text.
    opens = tokenizer.bos_token and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    processor.chat_template = chat_template(
        tokenizer, {"image": processor.image_token}, "{{ bos_token }}" if opens else ""
    )
    image, *_ = add_media_tokens(
        tokenizer, processor.image_token, processor.image_start_token, processor.image_end_token
    )
    config = tf.Lfm2VlConfig(
        vision_config=vision,
        text_config=parts.text,
        image_token_id=image,
        downsample_factor=merge,
        projector_hidden_size=parts.text.hidden_size,
        tie_word_embeddings=parts.is_tied,
    )
    return Design(config, processor, "embeddings.patch_embedding.weight", _carry)


def _carry(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """A fixed tower's convolution, [width, colour, y, x], becomes a matrix for patches in the order y, x, colour."""
    return tensor.permute(0, 2, 3, 1).flatten(1) if tensor.ndim == 4 else tensor
