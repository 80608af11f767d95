"""Qwen3-VL-2B without the Hub, at any scale, and generated conversations about photographs of skewed sizes."""

import io
import json
import math
import random
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
import transformers as tf
from PIL import Image

from benchmarks.shapes import true_config

NAME = "Qwen/Qwen3-VL-2B-Instruct"
SEQ_LENGTH, MAX_PIXELS = 8192, 1280 * 32 * 32  # as in examples/qwen3_vl/2b.yaml
_SPECIAL = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["".join(random.Random(word).choices(string.ascii_lowercase, k=2 + word % 6)) for word in range(500)]


def write_processor(folder: Path, smaller: int = 1, words: Sequence[str] = WORDS) -> dict[str, int]:
    """Returns the token ids that a config needs. Each of `words` is a token. Images are as in the published model."""
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator([" ".join(words)] * 2, vocab_size=2048, show_progress=False)
    core.add_special_tokens(["<|im_start|>", "<|im_end|>", *_SPECIAL.values()])
    tokens = tf.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="<|im_end|>")
    size = {"shortest_edge": 256 * 256 // smaller, "longest_edge": MAX_PIXELS // smaller}
    images = tf.Qwen2VLImageProcessor(patch_size=16, size=size, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    tf.Qwen3VLProcessor(images, tokens, tf.Qwen3VLVideoProcessor(), chat_template=_TEMPLATE).save_pretrained(folder)
    return {name: tokens.convert_tokens_to_ids(token) for name, token in _SPECIAL.items()}


def write_model(folder: Path, narrower: int = 1, shallower: int = 1, words: Sequence[str] = WORDS) -> Path:
    """A config and a processor, for --random-init."""
    config: Any = true_config(NAME)
    config.update(write_processor(folder, narrower, words))
    text, tower = config.text_config, config.vision_config
    for part, names in ((text, "num_attention_heads vocab_size"), (tower, "num_heads out_hidden_size")):
        for name in ("hidden_size", "intermediate_size", *names.split()):
            setattr(part, name, getattr(part, name) // narrower)
    text.num_key_value_heads = max(1, text.num_key_value_heads // narrower)
    text.num_hidden_layers, tower.depth = text.num_hidden_layers // shallower, tower.depth // shallower
    tower.deepstack_visual_indexes = sorted({index // shallower for index in tower.deepstack_visual_indexes})
    config.save_pretrained(folder)
    return folder


def write_set(
    folder: Path, rows: int, smaller: int = 1, photos: int | None = None, size: tuple[int, int] | None = None
) -> Path:
    """Three rows in four have a JPEG. Its area is log-normal around 640 x 480, and the text around 170 words.

    `smaller` divides both. With fewer `photos` than rows, rows share them. A `size` is that of every photo.
    """
    chance, photos = random.Random(0), photos or rows
    for number in range(photos):
        area = min(12e6, 640 * 480 * chance.lognormvariate(0, 1)) / smaller
        aspect = chance.choice((4 / 3, 3 / 2, 3 / 4))
        width, height = size or (int(math.sqrt(area * x)) for x in (aspect, 1 / aspect))
        (folder / f"{number}.jpg").write_bytes(photo(chance, width, height))

    def words(median: int) -> str:
        return " ".join(chance.choices(WORDS, k=1 + min(2000, int(median * chance.lognormvariate(0, 1))) // smaller))

    with (folder / "train.jsonl").open("w") as file:
        for row in range(rows):
            messages = [{"role": "user", "content": words(20)}, {"role": "assistant", "content": words(150)}]
            file.write(json.dumps({"messages": messages, "images": [f"{row % photos}.jpg"] * bool(row % 4)}) + "\n")
    return folder / "train.jsonl"


def photo(chance: random.Random, width: int, height: int) -> bytes:
    """Smooth shapes with grain, which compress to about the two bits a pixel of a photograph."""
    coarse, fine = (
        Image.frombytes("RGB", size, chance.randbytes(3 * size[0] * size[1])).resize(
            (width, height), Image.Resampling.BICUBIC
        )
        for size in ((8, 6), (width // 2, height // 2))
    )
    Image.blend(coarse, fine, 0.15).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
