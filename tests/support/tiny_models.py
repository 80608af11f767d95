"""Stock model and processor classes at tiny size, saved the way the published checkpoints are."""

import tokenizers
import torch
import transformers as tf

WORDS = [
    "the",
    "cat",
    "dog",
    "sits",
    "runs",
    "red",
    "blue",
    "near",
    "a",
    "small",
    "house",
    "tree",
    "what",
    "is",
]


def _parts(image):
    return (
        "{% for part in message.content %}{% if part.type == 'image' %}" + image
        + "{% elif part.type == 'video' %}" + image.replace("image", "video")
        + "{% else %}{{ part.text }}{% endif %}{% endfor %}"
    )  # fmt: skip


def _template(start, header, image, end, prompt):
    turns = "{% for message in messages %}" + header + _parts(image) + end + "{% endfor %}"
    return start + turns + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


def tokenizer(special_tokens, add_bos=False):
    """Byte-level, with a few merges. Like the real ones, it merges runs of newlines."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    core.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\n+| ?\w+| ?[^\w\s]+|\s+"), "isolated"),
            byte_level(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=360,
        initial_alphabet=byte_level.alphabet(),
        special_tokens=["<pad>", "<s>"],
        show_progress=False,
    )
    core.train_from_iterator([" ".join([*WORDS, *WORDS]) + "\n\nuser\n\nassistant\n"], trainer)
    if add_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    core.add_special_tokens(special_tokens)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token=special_tokens[0]
    )


def _decoder(tokens, heads, kv_heads, **settings):
    return {
        "vocab_size": len(tokens) + (1 - len(tokens)) % 6,  # neither 2 nor 3 divides it
        "hidden_size": 8 * heads,
        "intermediate_size": 61,
        "num_hidden_layers": 4,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "initializer_range": 0.1,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": tokens.eos_token_id,
        **settings,
    }


_VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def _tiled(config_class, make_processor, **decoder):
    """9 heads and 3 KV heads, as in SmolVLM-256M."""
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokens = tokenizer(["<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>", *grid])
    config = config_class(
        text_config={"model_type": "llama", **_decoder(tokens, 9, 3, **decoder)},
        vision_config={**_VIT, "image_size": 32, "patch_size": 8},
        scale_factor=2,
        image_token_id=tokens.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
        tie_word_embeddings=False,
    )
    template = _template("<s>", "{{ message.role | capitalize }}: ", "<image>", "<end_of_utterance>\n", "Assistant:")
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    return config, make_processor(sizes, tokens, image_seq_len=4, chat_template=template)


def idefics3(**decoder):
    def make(sizes, tokens, **settings):
        return tf.Idefics3Processor(tf.Idefics3ImageProcessor(**sizes), tokens, **settings)

    return _tiled(tf.Idefics3Config, make, **decoder)


def smolvlm(**decoder):
    def make(sizes, tokens, **settings):
        videos = tf.SmolVLMVideoProcessor(**sizes, fps=1, num_frames=4)
        return tf.SmolVLMProcessor(tf.SmolVLMImageProcessor(**sizes), tokens, videos, **settings)

    return _tiled(tf.SmolVLMConfig, make, attention_bias=True, mlp_bias=True, **decoder)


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
        text_config=_decoder(tokens, 4, 2, rope_parameters=rope, **window, **decoder),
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
    template = _template("", "<|im_start|>{{ message.role }}\n", image, "<|im_end|>\n", "<|im_start|>assistant\n")
    images = tf.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 140 * 140})
    videos = tf.Qwen2VLVideoProcessor(size={"shortest_edge": 28 * 28, "longest_edge": 84 * 84})
    return config, tf.Qwen2_5_VLProcessor(images, tokens, videos, chat_template=template)


def llava(model_type="llama", **decoder):
    """The tokenizer adds the BOS token, and the tower's last layer is never read."""
    tokens = tokenizer(["</s>", "<image>"], add_bos=True)
    config = tf.LlavaConfig(
        text_config={"model_type": model_type, **_decoder(tokens, 4, 1, head_dim=8, **decoder)},
        vision_config={"model_type": "clip_vision_model", **_VIT, "image_size": 28, "patch_size": 7},
        image_token_index=tokens.convert_tokens_to_ids("<image>"),
    )
    template = _template("", "{{ message.role | upper }}: ", "<image>\n", "</s>", "ASSISTANT:")
    images = tf.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size={"height": 28, "width": 28})
    settings = {
        "patch_size": 7,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    }
    return config, tf.LlavaProcessor(images, tokens, chat_template=template, **settings)


BUILDERS = {
    "idefics3": idefics3,
    "smolvlm": smolvlm,
    "qwen2_5_vl": qwen2_5_vl,
    "llava": llava,
    "llava_qwen2": lambda **decoder: llava("qwen2", **decoder),
    "llava_qwen3": lambda **decoder: llava("qwen3", **decoder),
    "llava_mistral": lambda **decoder: llava("mistral", sliding_window=12, **decoder),
}


def save(name, folder, dtype=torch.float32, max_shard_size="1GB", **decoder):
    config, processor = BUILDERS[name](**decoder)
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    processor.save_pretrained(folder)
    return folder
