"""Generated conversations of mixed lengths, and the recipe that both sides follow."""

import json
import random
from pathlib import Path

from PIL import Image

SAMPLES_A_STEP = 8
LR, EPSILON = 1e-5, 1e-5
# One tile of 256 pixels an image, so that the whole benchmark takes minutes on two cores.
_TILE = {"longest_edge": 256}
PROCESSOR = {"do_image_splitting": False, "size": _TILE, "max_image_size": _TILE, "image_seq_len": 16}
_WORDS = ["the", "a", "red", "bird", "sits", "on", "old", "wall", "near", "two", "green", "doors", "and", "sings"]


def write_workload(folder: Path, samples: int) -> Path:
    """Three of every eight samples have an image. Questions and replies have log-normal lengths."""
    chance = random.Random(0)

    def text(median_words: int) -> dict[str, str]:
        words = min(400, 1 + int(median_words * chance.lognormvariate(0, 0.8)))
        return {"type": "text", "text": " ".join(chance.choices(_WORDS, k=words))}

    with (folder / "train.jsonl").open("w") as file:
        for index in range(samples):
            question = [text(24)]
            if index % SAMPLES_A_STEP % 3 == 0:
                path = folder / f"{index}.jpg"
                Image.frombytes("RGB", (16, 12), chance.randbytes(576)).resize((640, 480)).save(path)
                question.insert(0, {"type": "image", "image": str(path)})
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": [text(24)]}]
            file.write(json.dumps({"messages": messages}) + "\n")
    return folder / "train.jsonl"
