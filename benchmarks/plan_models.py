"""The models and packs of plan_accuracy.py: published architectures with random weights, narrow enough for a CPU."""

from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers as tf
from PIL import Image

from benchmarks.shapes import true_config


class Model(NamedTuple):
    name: str
    text: dict[str, Any]
    tower: dict[str, Any]
    rope: list[int] | None = None
    samples: int = 4  # in a pack
    length: int = 256  # of each
    media: int = 128  # of its tokens
    image: tuple[int, int] = (256, 512)  # that makes so many


def _text(*sizes: int, **more: Any) -> dict[str, Any]:
    keys = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"
    return dict(zip(keys.split(), sizes, strict=True), **more)


_TEXT = _text(8, 256, 768, 4, 2, 64, 8192)
_TOWER = {"depth": 4, "hidden_size": 128, "intermediate_size": 512, "num_heads": 2}
_DEEPSTACK = _TOWER | {"deepstack_visual_indexes": [0, 1]}
_LINEAR = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
MODELS = {
    "dense": Model("Qwen/Qwen3-VL-2B-Instruct", _TEXT, _DEEPSTACK, [12, 10, 10]),
    "experts": Model(
        "Qwen/Qwen3-VL-30B-A3B-Instruct",
        _TEXT | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 192},
        _DEEPSTACK,
        [12, 10, 10],
    ),
    "hybrid": Model("Qwen/Qwen3.5-27B", _TEXT | _LINEAR, _TOWER, [4, 2, 2]),
    "windows": Model(
        "Qwen/Qwen2.5-VL-7B-Instruct",
        _text(6, 384, 1024, 6, 2, 64, 16384),
        {"depth": 6, "hidden_size": 192, "intermediate_size": 512, "num_heads": 3, "fullatt_block_indexes": [2, 5]},
        [8, 12, 12],
        samples=3,
        length=512,
        image=(224, 448),
    ),
    "tiles": Model(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        _text(12, 192, 512, 6, 2, 32, 4096),
        {"num_hidden_layers": 3, "hidden_size": 96, "intermediate_size": 384, "num_attention_heads": 3}
        | {"image_size": 384},
        samples=6,
        length=192,
        media=144,
        image=(384, 384),
    ),
    "shared expert": Model(
        "Qwen/Qwen3.5-35B-A3B",
        _text(4, 320, 128, 4, 1, 64, 12288, **_LINEAR, shared_expert_intermediate_size=128)
        | {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 128},
        _TOWER,
        [4, 2, 2],
        length=128,
        media=32,
        image=(128, 256),
    ),
}
_GRID_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
_TILE_TOKENS = ("<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>")
_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}{% if part.type == 'image' %}IMAGE"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>{% endfor %}"
)


def write_model(model: Model, folder: Path) -> Path:
    config = true_config(model.name)
    text, tower = config.text_config, config.vision_config
    text.update(model.text | {"bos_token_id": None, "eos_token_id": 0})
    vars(tower).update(model.tower)
    if hasattr(text, "layer_types"):
        text.layer_types = text.layer_types[: text.num_hidden_layers]
    processor: Any
    if model.rope:
        text.rope_parameters["mrope_section"], tower.out_hidden_size = model.rope, text.hidden_size
        config.vision_start_token_id, config.vision_end_token_id = 2, 3
        config.image_token_id, config.video_token_id = 4, 5
        processor = _grid_processor(tower)
    else:
        config.image_token_id, config.scale_factor = 4, 2
        images = tf.Idefics3ImageProcessor(do_image_splitting=False, max_image_size={"longest_edge": tower.image_size})
        chat = _TEMPLATE.replace("IMAGE", "<image>")
        processor = tf.Idefics3Processor(
            images, _tokenizer(_TILE_TOKENS), image_seq_len=model.media, chat_template=chat
        )
    processor.save_pretrained(folder)
    torch.manual_seed(0)
    tf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


def row_for(model: Model) -> dict[str, Any]:
    """A conversation of exactly `model.length` tokens."""
    framing = 4 if model.rope else 5  # around the image, and after each message
    reply = {"role": "assistant", "content": "word" * (model.length - model.media - framing)}
    return {"messages": [{"role": "user", "content": "<image>"}, reply], "images": [Image.new("RGB", model.image)]}


def _grid_processor(tower: Any) -> Any:
    older = hasattr(tower, "window_size")
    videos = tf.Qwen2VLVideoProcessor() if older else tf.Qwen3VLVideoProcessor()
    # Under transformers 5.17, the default size is what the process last gave as `min_pixels` and `max_pixels`.
    size = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}
    parts = tf.Qwen2VLImageProcessor(patch_size=tower.patch_size, size=size), _tokenizer(_GRID_TOKENS), videos
    chat = _TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    return (tf.Qwen2_5_VLProcessor if older else tf.Qwen3VLProcessor)(*parts, chat_template=chat)


def _tokenizer(special: tuple[str, ...]) -> Any:
    numbers = {word: number for number, word in enumerate(("<|im_end|>", "word", *special))}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "word"))
    words.add_tokens(["word"])  # Some model types get their own tokenizer class, which keeps only added tokens.
    words.add_special_tokens(["<|im_end|>", *special])
    return tf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<|im_end|>")
