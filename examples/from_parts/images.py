"""Joins SigLIP 2 to SmolLM2 and teaches the projector handwritten digits of several sizes. Flags go to the training.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, from the UCI Machine
Learning Repository (CC BY 4.0), as scikit-learn ships it.
"""

import itertools
from pathlib import Path

from PIL import Image
from recipe import run_recipe
from sklearn.datasets import load_digits

OUT = Path("out/from_parts/images")
TOWER = "--vision-model google/siglip2-base-patch16-224 --native-resolution --merge 2"
SIZES = [(64, 64), (64, 96), (96, 64)]  # 4 or 6 tokens
HELD_OUT = 100


def write_digits() -> list[tuple[Path, int]]:
    (OUT / "media").mkdir(parents=True, exist_ok=True)
    digits, rows = load_digits(), []
    for index, (pixels, digit, size) in enumerate(zip(digits.images, digits.target, itertools.cycle(SIZES))):
        image = Image.fromarray((255 - pixels * 255 / 16).astype("uint8")).resize(size, Image.Resampling.BICUBIC)
        image.save(file := OUT / f"media/{index}.png")
        rows.append((file, int(digit)))
    return rows


if __name__ == "__main__":
    rows = write_digits()
    run_recipe(OUT, "image", TOWER, rows[:-HELD_OUT], rows[-HELD_OUT:], lambda file: Image.open(file).convert("RGB"))
