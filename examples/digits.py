"""Writes the handwritten digits that scikit-learn ships as conversations: `python examples/digits.py FOLDER`.

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, from the UCI Machine
Learning Repository (CC BY 4.0).
"""

import json
import sys
from pathlib import Path

from PIL import Image, ImageOps
from sklearn.datasets import load_digits

QUESTION = "Which digit is this?"
HELD_OUT = 30


def write_digits(folder: Path) -> None:
    """train.jsonl, and held_out.jsonl with the last 30 images."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    digits, rows = load_digits(), []
    for index, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        image = Image.fromarray((255 - pixels * 255 / 16).astype("uint8")).resize((64, 64), Image.Resampling.BICUBIC)
        ImageOps.expand(image, 48, fill=255).save(folder / f"images/{index}.png")
        messages = [{"role": "user", "content": f"<image>{QUESTION}"}, {"role": "assistant", "content": f"{digit}."}]
        rows.append(json.dumps({"messages": messages, "images": [f"images/{index}.png"]}) + "\n")
    (folder / "train.jsonl").write_text("".join(rows[:-HELD_OUT]))
    (folder / "held_out.jsonl").write_text("".join(rows[-HELD_OUT:]))


if __name__ == "__main__":
    write_digits(Path(sys.argv[1]))
