"""Trains a draft for the real SmolVLM-256M on a CPU, and decodes with it on images that it has not seen.

The task is narrow, which flatters a draft: one fixed question about a drawing of one shape.
"""

import json
import random
import shlex
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageDraw

ROOT = Path(__file__).resolve().parents[2]
OUT = Path("out/draft")
TARGET = "HuggingFaceTB/SmolVLM-256M-Instruct"
TRAINING_ROWS, HELD_OUT_ROWS = 48, 16
# One tile of 192 x 192 pixels, which is 9 tokens, so that this takes minutes.
_TILE = {"longest_edge": 192}
SMALL_IMAGES = {"do_image_splitting": False, "size": _TILE, "max_image_size": _TILE, "image_seq_len": 9}
PROCESSOR = ("--processor-kwargs", json.dumps(SMALL_IMAGES))
REPLY_LENGTH = ("--max-new-tokens", 32)
QUESTION = "Describe the shape in detail."
COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")


def run(*command: object) -> None:
    words = [sys.executable, *map(str, command)]
    print(f"$ {shlex.join(words)}", flush=True)
    if code := subprocess.run(words).returncode:
        sys.exit(code)


def write_prompts(name: str, numbers: range) -> Path:
    (OUT / "data").mkdir(parents=True, exist_ok=True)
    rows = []
    for number in numbers:
        chance = random.Random(number)
        image = Image.new("RGB", (256, 256), chance.choice(["white", "black"]))
        circle = chance.randint(100, 156), chance.randint(100, 156), chance.randint(55, 90)
        ImageDraw.Draw(image).regular_polygon(circle, chance.choice([3, 4, 100]), fill=chance.choice(COLOURS))
        image.save(OUT / f"data/{number}.png")
        question = {"role": "user", "content": f"<image>{QUESTION}"}
        rows.append(json.dumps({"messages": [question], "images": [f"{number}.png"]}) + "\n")
    (path := OUT / f"data/{name}.jsonl").write_text("".join(rows))
    return path


def label(prompts: Path) -> Path:
    inputs = ("--teacher-model", TARGET, *PROCESSOR, "--data-path", prompts, "--output", OUT / prompts.stem)
    run("-m", "megamm", "label", *inputs, "--generate", *REPLY_LENGTH, "--micro-batch-size", 48)
    return OUT / prompts.stem / "replies.jsonl"


def replies_in(path: Path) -> list[str]:
    return [json.dumps(json.loads(line)["messages"][-1]) for line in path.read_text().splitlines()]


def main() -> None:
    train = label(write_prompts("train", range(TRAINING_ROWS)))
    prompts = write_prompts("held-out", range(TRAINING_ROWS, TRAINING_ROWS + HELD_OUT_ROWS))
    held_out, metrics = label(prompts), OUT / "metrics.jsonl"
    flags = shlex.split(
        "--draft-layers 1 --draft-block-size 6 --draft-taps 1 14 27 --seq-length 96 --train-epochs 3 --lr 6e-4 "
        "--lr-decay-style cosine --lr-warmup-iters 10 --log-interval 20 --num-workers 0 --export-dtype float32"
    )
    inputs = ("--hf-model", TARGET, *PROCESSOR, "--train-data-path", train, "--valid-data-path", held_out)
    run(ROOT / "pretrain_draft.py", *inputs, *flags, "--metrics-file", metrics, "--export-hf", OUT / "model")
    models = ("--hf-model", TARGET, "--draft", OUT / "model")
    run("-m", "megamm", "evaluate-draft", *models, "--data-path", prompts, *REPLY_LENGTH)

    predicted = json.loads(metrics.read_text().splitlines()[-1])["valid_accepted_length"]
    known, asked = set(replies_in(train)), replies_in(held_out)
    print(f"\nValidation predicted {predicted:.2f} tokens a round.")
    print(
        f"Training saw {len(known)} different replies, and among them {sum(r in known for r in asked)} of the", end=" "
    )
    print(f"{len(asked)} to the held-out images.")


if __name__ == "__main__":
    main()
