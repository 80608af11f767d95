"""Trains a draft for the real SmolVLM-256M on a CPU, and decodes with it on pages whose text it has not seen.

Each page has sentences that are drawn at random from a small grammar, so a reply cannot be known without its page.
"""

import json
import random
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from sentences import random_sentences

ROOT = Path(__file__).resolve().parents[2]
OUT = Path("out/draft")
TARGET = "HuggingFaceTB/SmolVLM-256M-Instruct"
TRAINING_ROWS, HELD_OUT_ROWS = 48, 8
PROCESSOR = ("--processor-kwargs", json.dumps({"do_image_splitting": False, "size": {"longest_edge": 512}}))
REPLY_LENGTH = ("--max-new-tokens", 64)
SENTENCES_A_PAGE = 4


def run(*command: object) -> None:
    words = [sys.executable, *map(str, command)]
    print(f"$ {shlex.join(words)}", flush=True)
    if code := subprocess.run(words).returncode:
        sys.exit(code)


def write_pages() -> Path:
    (OUT / "data").mkdir(parents=True, exist_ok=True)
    chance, font, rows = random.Random(0), ImageFont.load_default(30), []
    for number in range(TRAINING_ROWS + HELD_OUT_ROWS):
        text = random_sentences(chance, SENTENCES_A_PAGE)
        page = Image.new("RGB", (512, 512), "white")
        ImageDraw.Draw(page).multiline_text((16, 16), textwrap.fill(text, 32), "black", font, spacing=24)
        page.save(OUT / f"data/{number}.png")
        question = {"role": "user", "content": "<image>Extract the text."}
        rows.append(json.dumps({"messages": [question], "images": [f"{number}.png"]}) + "\n")
    (path := OUT / "data/pages.jsonl").write_text("".join(rows))
    return path


def label(pages: Path) -> tuple[Path, Path]:
    """Returns the files of the target's replies for training, and of those that are held out."""
    inputs = ("--teacher-model", TARGET, *PROCESSOR, "--data-path", pages, "--output", OUT / "replies")
    run("-m", "megamm", "label", *inputs, "--generate", *REPLY_LENGTH, "--micro-batch-size", 32)
    lines = (OUT / "replies/replies.jsonl").read_text().splitlines(keepends=True)
    (train := OUT / "replies/train.jsonl").write_text("".join(lines[:TRAINING_ROWS]))
    (held_out := OUT / "replies/held-out.jsonl").write_text("".join(lines[TRAINING_ROWS:]))
    return train, held_out


def replies_in(path: Path) -> list[str]:
    contents = (json.loads(line)["messages"][-1]["content"] for line in path.read_text().splitlines())
    return [x if isinstance(x, str) else "".join(part["text"] for part in x) for x in contents]


def check_new(train: Path, held_out: Path) -> str:
    """Stops if a held-out reply also occurs in training. Returns how many of their sentences do."""

    def sentences(replies: list[str]) -> list[str]:
        return [one.strip() for reply in replies for one in reply.split(".") if one.strip()]

    known, asked = replies_in(train), replies_in(held_out)
    if repeated := set(known) & set(asked):
        sys.exit(f"A held-out reply also occurs in training, which would flatter the draft: {min(repeated)!r}")
    seen = [sentence in sentences(known) for sentence in sentences(asked)]
    return f"No held-out reply occurs in training, and {sum(seen)} of their {len(seen)} sentences do."


def main() -> None:
    train, held_out = label(write_pages())
    novelty, metrics = check_new(train, held_out), OUT / "metrics.jsonl"
    flags = shlex.split(
        "--draft-layers 1 --draft-block-size 4 --draft-taps 1 14 27 --seq-length 160 --train-epochs 4 --lr 6e-4 "
        "--lr-decay-style cosine --lr-warmup-iters 10 --log-interval 24 --num-workers 0 --export-dtype float32 "
        "--tower-cache-gib 1"
    )
    inputs = ("--hf-model", TARGET, *PROCESSOR, "--train-data-path", train, "--valid-data-path", held_out)
    run(ROOT / "pretrain_draft.py", *inputs, *flags, "--metrics-file", metrics, "--export-hf", OUT / "model")
    models = ("--hf-model", TARGET, "--draft", OUT / "model")
    run("-m", "megamm", "evaluate-draft", *models, "--data-path", held_out, *REPLY_LENGTH)

    predicted = json.loads(metrics.read_text().splitlines()[-1])["valid_accepted_length"]
    print(f"\nValidation predicted {predicted:.2f} tokens a round. {novelty}")


if __name__ == "__main__":
    main()
