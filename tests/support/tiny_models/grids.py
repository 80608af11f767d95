"""Models whose images keep their size, and whose positions have several axes."""

import transformers as tf

from tests.support.labels import trl_template
from tests.support.tiny_models.parts import EXPERTS, VIT, decoder_config, template, token_ids, tokenizer


def qwen2_5_vl(**decoder):
    """Tied embeddings, two KV heads, and a sliding window in the last two layers."""
    special = [
        "<|im_end|>",
        "<|im_start|>",
        "<|vision_start|>",
        "<|vision_end|>",
        "<|image_pad|>",
        "<|video_pad|>",
    ]
    tokens = tokenizer(special)
    ids = dict(zip(special, tokens.convert_tokens_to_ids(special), strict=True))
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    window = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 2}
    config = tf.Qwen2_5_VLConfig(
        text_config=decoder_config(tokens, 4, 2, rope_parameters=rope, **window, **decoder),
        vision_config={
            "depth": 2,
            "hidden_size": 16,
            "intermediate_size": 24,
            "num_heads": 2,
            "out_hidden_size": 32,
            "window_size": 56,
            "fullatt_block_indexes": [1],
        },
        image_token_id=ids["<|image_pad|>"],
        video_token_id=ids["<|video_pad|>"],
        vision_start_token_id=ids["<|vision_start|>"],
        vision_end_token_id=ids["<|vision_end|>"],
        tie_word_embeddings=True,
    )
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    chat = template("", "<|im_start|>{{ message.role }}\n", image, "<|im_end|>\n", "<|im_start|>assistant\n")
    images = tf.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 140 * 140})
    videos = tf.Qwen2VLVideoProcessor(size={"shortest_edge": 28 * 28, "longest_edge": 84 * 84})
    return config, tf.Qwen2_5_VLProcessor(images, tokens, videos, chat_template=chat)


_QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}


def _rope(**settings):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], **settings}}


def _pixels(least, most):
    return {"size": {"shortest_edge": least, "longest_edge": most}}


def qwen2_vl(**decoder):
    tokens = tokenizer(["<|im_end|>", "<|im_start|>", *_QWEN_TOKENS.values()])
    config = tf.Qwen2VLConfig(
        text_config=decoder_config(tokens, 4, 2, **_rope() | decoder),
        vision_config={"depth": 2, "embed_dim": 16, "mlp_ratio": 2, "num_heads": 2, "hidden_size": 32},
        **token_ids(tokens, **_QWEN_TOKENS),
    )
    images = tf.Qwen2VLImageProcessor(**_pixels(56 * 56, 112 * 112))
    videos = tf.Qwen2VLVideoProcessor(**_pixels(28 * 28, 84 * 84))
    return config, tf.Qwen2VLProcessor(images, tokens, videos, chat_template=trl_template("qwen2_5_vl"))


def _qwen3(config_class, chat, text, tied=False, **tower):
    tokens = tokenizer(["<|im_end|>", "<|im_start|>", *_QWEN_TOKENS.values()])
    tokens.add_tokens(["<think>", "</think>"])
    config = config_class(
        text_config=decoder_config(tokens, 4, 2, tie_word_embeddings=tied, **text),
        vision_config={**_TOWER, "num_position_embeddings": 16, **tower},
        tie_word_embeddings=tied,
        **token_ids(tokens, **_QWEN_TOKENS),
    )
    images = tf.Qwen2VLImageProcessor(patch_size=16, **_pixels(64 * 64, 128 * 128))
    videos = tf.Qwen3VLVideoProcessor(**_pixels(32 * 32, 6 * 64 * 64))
    return config, tf.Qwen3VLProcessor(images, tokens, videos, chat_template=trl_template(chat))


_QWEN3 = {"head_dim": 8, **_rope(mrope_interleaved=True)}
_DEEPSTACK = {"depth": 3, "deepstack_visual_indexes": [0, 1]}
_HYBRID = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "initializer_range": 0.03,  # At 0.1, plain transformers in fp32 is itself up to 3e-4 off its fp64 gradients.
    **_rope(mrope_interleaved=True, partial_rotary_factor=0.5),
}


def qwen3_vl(**decoder):
    return _qwen3(tf.Qwen3VLConfig, "qwen3_vl", _QWEN3 | decoder, tied=True, **_DEEPSTACK)


def qwen3_vl_moe(**decoder):
    return _qwen3(tf.Qwen3VLMoeConfig, "qwen3_vl", _QWEN3 | EXPERTS | decoder, **_DEEPSTACK)


def cosmos3_omni(**decoder):
    """As `megamm assemble` fills it: with Qwen2.5-VL's decoder, which takes no deepstack."""
    text = {"model_type": "qwen2_5_vl_text", **_rope(), **decoder}
    return _qwen3(tf.Cosmos3OmniConfig, "qwen3_vl", text, model_type="qwen3_vl_vision", deepstack_visual_indexes=[])


def qwen3_5(**decoder):
    return _qwen3(tf.Qwen3_5Config, "qwen3_5_nothink", _HYBRID | decoder, tied=True)


def qwen3_5_moe(**decoder):
    text = _HYBRID | EXPERTS | {"shared_expert_intermediate_size": 19} | decoder
    config, processor = _qwen3(tf.Qwen3_5MoeConfig, "qwen3_5_think", text)
    del config.text_config.intermediate_size  # It has no dense layer, and the published configs no such size.
    return config, processor


def glm4v(config_class=tf.Glm4vConfig, **decoder):
    """No token ends a turn: the next role's does. Half of each head turns."""
    marks = {
        f"{kind}_{edge}_token_id": f"<|{word}_of_{kind}|>"
        for kind in ("image", "video")
        for edge, word in (("start", "begin"), ("end", "end"))
    }
    marks |= {"image_token_id": "<|image|>", "video_token_id": "<|video|>"}
    tokens = tokenizer(["<|endoftext|>", "[gMASK]", "<sop>", "<|user|>", "<|assistant|>", *marks.values()])
    config = config_class(
        text_config=decoder_config(tokens, 4, 2, **{"hidden_size": 64, **_rope(partial_rotary_factor=0.5), **decoder}),
        vision_config={**_TOWER, "out_hidden_size": 64, "image_size": 56},
        **token_ids(tokens, **marks),
    )
    image = "<|begin_of_image|><|image|><|end_of_image|>"
    chat = template("[gMASK]<sop>", "<|{{ message.role }}|>\n", image, "", "<|assistant|>\n", parts_from="user")
    images = tf.Glm4vImageProcessor(**_pixels(2 * 56 * 56, 2 * 112 * 112))
    videos = tf.Glm4vVideoProcessor(**_pixels(28 * 28, 6 * 56 * 56))
    return config, tf.Glm4vProcessor(images, tokens, videos, chat_template=chat)


def glm4v_moe(**decoder):
    """Its first layer is dense. The others have grouped sigmoid routers with a bias, and a shared expert."""
    experts = {"n_routed_experts": 8, "n_group": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 13}
    return glm4v(tf.Glm4vMoeConfig, **{**experts, "router_aux_loss_coef": 0.0, **decoder})


def hunyuan_vl(**decoder):
    """A role's token follows its text."""
    named = {"image_token": "<hy_image>", "image_start_token": "<hy_start>", "image_end_token": "<hy_end>"}
    tokens = tokenizer(["<hy_Assistant>", "<hy_User>", *named.values()], **named)
    rope = {"rope_type": "xdrope", "rope_theta": 1e4, "alpha": 1e3, "factor": 1.0, "xdrope_section": [1, 1, 1, 1]}
    config = tf.HunYuanVLConfig(
        text_config=decoder_config(tokens, 4, 2, **{"head_dim": 8, "rope_parameters": rope, **decoder}),
        vision_config={**VIT, "max_image_size": 128, "out_hidden_size": 32},
        **token_ids(tokens, image_token_id="<hy_image>", im_start_id="<hy_start>", im_end_id="<hy_end>"),
    )
    chat = template(
        "<s>", "", "<hy_start><hy_image><hy_end>", "<hy_{{ message.role | capitalize }}>", "", parts_from="user"
    )
    images = tf.HunYuanVLImageProcessor(**_pixels(64 * 64, 96 * 96))
    return config, tf.HunYuanVLProcessor(images, tokens, chat_template=chat)
