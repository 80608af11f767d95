"""Models whose tower takes squares of one size."""

import transformers as tf

from tests.support.labels import trl_template
from tests.support.tiny_models.parts import VIT, decoder_config, template, token_ids, tokenizer


def _tiled(config_class, make_processor, **decoder):
    """9 heads and 3 KV heads, as in SmolVLM-256M."""
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokens = tokenizer(["<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>", *grid])
    config = config_class(
        text_config={"model_type": "llama", **decoder_config(tokens, 9, 3, **decoder)},
        vision_config={**VIT, "image_size": 32, "patch_size": 8},
        scale_factor=2,
        image_token_id=tokens.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
        tie_word_embeddings=False,
    )
    chat = template("<s>", "{{ message.role | capitalize }}: ", "<image>", "<end_of_utterance>\n", "Assistant:")
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    return config, make_processor(sizes, tokens, image_seq_len=4, chat_template=chat)


def idefics3(**decoder):
    def make(sizes, tokens, **settings):
        return tf.Idefics3Processor(tf.Idefics3ImageProcessor(**sizes), tokens, **settings)

    return _tiled(tf.Idefics3Config, make, **decoder)


def smolvlm(**decoder):
    def make(sizes, tokens, **settings):
        videos = tf.SmolVLMVideoProcessor(**sizes, fps=1, num_frames=4)
        return tf.SmolVLMProcessor(tf.SmolVLMImageProcessor(**sizes), tokens, videos, **settings)

    return _tiled(tf.SmolVLMConfig, make, attention_bias=True, mlp_bias=True, **decoder)


def llava(model_type="llama", **decoder):
    """The tokenizer adds the BOS token, and the tower's last layer is never read."""
    tokens = tokenizer(["</s>", "<image>"], add_bos=True)
    config = tf.LlavaConfig(
        text_config={"model_type": model_type, **decoder_config(tokens, 4, 1, head_dim=8, **decoder)},
        vision_config={"model_type": "clip_vision_model", **VIT, "image_size": 28, "patch_size": 7},
        image_token_index=tokens.convert_tokens_to_ids("<image>"),
    )
    chat = template("", "{{ message.role | upper }}: ", "<image>\n", "</s>", "ASSISTANT:")
    images = tf.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28})
    settings = {
        "patch_size": 7,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    }
    return config, tf.LlavaProcessor(images, tokens, chat_template=chat, **settings)


def lfm2_vl(**decoder):
    """With Llama's decoder. Large images are tiled. The tokenizer would add a BOS, but the processor stops it."""
    tokens = tokenizer(["</s>", "<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"], add_bos=True)
    tokens.add_tokens([f"<|img_row_{row}_col_{column}|>" for row in (1, 2) for column in (1, 2)], special_tokens=True)
    config = tf.Lfm2VlConfig(
        text_config={"model_type": "llama", **decoder_config(tokens, 4, 2, **decoder)},
        vision_config={"model_type": "siglip2_vision_model", **VIT, "num_patches": 16, "vision_use_head": False},
        image_token_id=tokens.convert_tokens_to_ids("<image>"),
        projector_hidden_size=24,
    )
    sizes = {"min_image_tokens": 1, "max_image_tokens": 6, "max_pixels_tolerance": 1.0, "tile_size": 64, "max_tiles": 2}
    chat = template("", "{{ message.role | upper }}: ", "<image>\n", "</s>", "ASSISTANT:")
    return config, tf.Lfm2VlProcessor(tf.Lfm2VlImageProcessor(**sizes), tokens, chat_template=chat)


def gemma3(**decoder):
    """Local and global layers take turns, and the window is shorter than an image's tokens."""
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokens = tokenizer(["<end_of_turn>", "<start_of_turn>", *named.values()], add_bos=True, **named)
    layers = {"sliding_window": 7, "sliding_window_pattern": 2, "head_dim": 8, "query_pre_attn_scalar": 6}
    config = tf.Gemma3Config(
        text_config=decoder_config(tokens, 4, 2, **layers | decoder),
        vision_config={**VIT, "image_size": 42, "patch_size": 7, "vision_use_head": False},
        mm_tokens_per_image=9,
        **token_ids(tokens, **{f"{name}_index": token for name, token in named.items()}),
    )
    images = tf.Gemma3ImageProcessor(size={"height": 42, "width": 42})
    return config, tf.Gemma3Processor(images, tokens, trl_template("gemma3"), image_seq_length=9)


def _chatml(image, video):
    return template("", "<|im_start|>{{ message.role }}\n", image, "<|im_end|>\n", "<|im_start|>assistant\n", video)


def internvl(**decoder):
    named = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
        "video_token": "<video>",
    }
    tokens = tokenizer(["<|im_end|>", "<|im_start|>", *named.values()], **named)
    config = tf.InternVLConfig(
        text_config={"model_type": "qwen2", **decoder_config(tokens, 4, 2, **decoder)},
        vision_config={**VIT, "image_size": 28, "patch_size": 7},
        image_seq_length=4,
        tie_word_embeddings=False,
        **token_ids(tokens, image_token_id="<IMG_CONTEXT>"),
    )
    size = {"height": 28, "width": 28}
    images, videos = tf.GotOcr2ImageProcessor(size=size, max_patches=3), tf.InternVLVideoProcessor(size=size)
    chat = _chatml("<IMG_CONTEXT>\n", "<video>\n")
    return config, tf.InternVLProcessor(images, tokens, videos, image_seq_length=4, chat_template=chat)


def llava_onevision(**decoder):
    tokens = tokenizer(["<|im_end|>", "<|im_start|>", "<image>", "<video>"])
    grids, size = [[28, 28], [28, 56], [56, 28], [56, 56]], {"height": 28, "width": 28}
    config = tf.LlavaOnevisionConfig(
        text_config={"model_type": "qwen2", **decoder_config(tokens, 4, 2, **decoder)},
        vision_config={
            "model_type": "siglip_vision_model",
            **VIT,
            "image_size": 28,
            "patch_size": 14,
            "vision_use_head": False,
        },
        image_grid_pinpoints=grids,
        **token_ids(tokens, image_token_index="<image>", video_token_index="<video>"),
    )
    images = tf.LlavaOnevisionImageProcessor(size=size, image_grid_pinpoints=grids)
    settings = {"num_image_tokens": 4, "vision_feature_select_strategy": "full"}
    videos, chat = tf.LlavaOnevisionVideoProcessor(size=size), _chatml("<image>\n", "<video>\n")
    return config, tf.LlavaOnevisionProcessor(images, tokens, videos, chat_template=chat, **settings)


# The models below have no family of their own.


def _on_clip(config_class, **settings):
    tokens = tokenizer(["</s>", "<image>"], add_bos=True)
    config = config_class(
        text_config={"model_type": "llama", **decoder_config(tokens, 4, 2)},
        vision_config={"model_type": "clip_vision_model", **VIT, "image_size": 28, "patch_size": 14},
        **token_ids(tokens, image_token_index="<image>"),
        **settings,
    )
    chat = template("", "{{ message.role | upper }}: ", "<image>\n", "</s>", "ASSISTANT:")
    options = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return config, {"tokenizer": tokens, "chat_template": chat, **options}


_CROP = {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}


def llava_next():
    grids = {"image_grid_pinpoints": [[28, 56], [56, 28], [56, 56]]}
    config, options = _on_clip(tf.LlavaNextConfig, **grids)
    return config, tf.LlavaNextProcessor(tf.LlavaNextImageProcessor(**_CROP, **grids), **options)


def vipllava():
    config, options = _on_clip(tf.VipLlavaConfig, vision_feature_layers=[-2, 0])
    return config, tf.LlavaProcessor(tf.CLIPImageProcessor(**_CROP), **options)


def mistral3():
    tokens = tokenizer(["</s>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    config = tf.Mistral3Config(
        text_config={"model_type": "mistral", **decoder_config(tokens, 4, 2, head_dim=8)},
        vision_config={"model_type": "pixtral", **VIT, "head_dim": 8, "image_size": 84, "patch_size": 14},
        **token_ids(tokens, image_token_index="[IMG]"),
    )
    chat = template("<s>", "{{ message.role }}: ", "[IMG]", "</s>", "assistant:")
    images = tf.PixtralImageProcessor(size={"longest_edge": 84}, patch_size=14)
    return config, tf.PixtralProcessor(images, tokens, patch_size=14, spatial_merge_size=2, chat_template=chat)
