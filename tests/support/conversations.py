"""Generated conversations with noise images."""

import json
import random
import wave

from PIL import Image

from tests.support.tiny_models import WORDS

# With packing off, every other micro-batch is text, and in the third step one of two ranks gets no image.
MIXED = (1, 0, 2, 0, 1, 0, 3, 0, 0, 0, 1, 0)
TEXT_ONLY = (0,) * len(MIXED)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def noise_image(path, size, seed=0):
    Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1])).save(path)
    return path


def noise_sound(path, samples, seed=0):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(random.Random(seed).randbytes(2 * samples))
    return path


def chat(question, answer, *media):
    kinds = ("audio" if str(item).endswith(".wav") else "image" for item in media)
    shown = [{"type": kind, kind: str(item)} for kind, item in zip(kinds, media, strict=True)]
    return {
        "messages": [
            {"role": "user", "content": [*shown, {"type": "text", "text": question}]},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]
    }


def write_conversations(path, images_per_row=MIXED, seed=0, suffix="png"):
    """With the suffix "wav", sounds take the place of the images."""
    chance = random.Random(seed)

    def words(most):
        return " ".join(chance.choices(WORDS, k=chance.randint(1, most)))

    rows = []
    for row, count in enumerate(images_per_row):
        names = [f"{path.stem}-{row}-{index}.{suffix}" for index in range(count)]
        for name in names:
            if suffix == "wav":
                noise_sound(path.with_name(name), chance.randint(2000, 40_000), chance.random())
            else:
                noise_image(path.with_name(name), (chance.randint(30, 120), chance.randint(30, 120)), chance.random())
        messages = chat(words(8), words(16), *names[:2])["messages"]
        if row % 3 == 0:
            messages += chat(words(8), words(8), *names[2:])["messages"]
        rows.append({"messages": messages})
    return write_rows(path, rows)
