"""Teaches SmolVLM-256M to read handwritten digits, and scores it before and after with plain transformers."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

EXAMPLES = Path(__file__).resolve().parents[1]
OUT = Path("out/quickstart")
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# One tile of 256 x 256 pixels, which is 16 tokens, in place of 17 tiles of 512 x 512.
SMALL_IMAGES = {
    "do_image_splitting": False,
    "size": {"longest_edge": 256},
    "max_image_size": {"longest_edge": 256},
    "image_seq_len": 16,
}
DIGIT = re.compile(r"\b(\d|zero|one|two|three|four|five|six|seven|eight|nine)\b")
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def train() -> None:
    command = [
        *(sys.executable, str(EXAMPLES.parent / "pretrain_vlm.py"), "--hf-model", MODEL),
        *("--train-data-path", f"{OUT}/data/train.jsonl", "--processor-kwargs", json.dumps(SMALL_IMAGES)),
        *shlex.split("--seq-length 260 --train-iters 18 --freeze vision projector"),
        *shlex.split("--lr 5e-5 --min-lr 1e-5"),
        *("--export-hf", f"{OUT}/model"),
    ]
    print(f"$ {shlex.join(command)}", flush=True)
    if code := subprocess.run(command).returncode:
        sys.exit(code)


def answers(name: str, processor: Any, rows: list[dict]) -> list[str]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).to(device)
    prompts = []
    for row in rows:
        image = Image.open(OUT / "data" / row["images"][0]).convert("RGB")
        question = row["messages"][0]["content"].removeprefix("<image>")
        content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
        prompts.append([{"role": "user", "content": content}])
    inputs = processor.apply_chat_template(
        prompts, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    ).to(device)
    generated = model.generate(**inputs, max_new_tokens=10, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    return [text.strip() for text in processor.batch_decode(generated, skip_special_tokens=True)]


def accuracy(replies: list[str], truths: list[str]) -> float:
    """A reply counts if the first digit that it names, as a figure or a word, is the right one."""
    named = [DIGIT.search(reply.lower()) for reply in replies]
    right = [n is not None and n[1] in (t, NAMES[int(t)]) for n, t in zip(named, truths, strict=True)]
    return sum(right) / len(right)


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    subprocess.run([sys.executable, EXAMPLES / "digits.py", OUT / "data"], check=True)
    train()

    rows = [json.loads(line) for line in (OUT / "data/held_out.jsonl").read_text().splitlines()]
    truths = [row["messages"][1]["content"].rstrip(".") for row in rows]
    processor = transformers.AutoProcessor.from_pretrained(OUT / "model")  # both models see the same small images
    print(f"\nAsking both models about {len(rows)} held-out digits, with plain transformers.", flush=True)
    before, after = answers(MODEL, processor, rows), answers(f"{OUT}/model", processor, rows)
    print(f"\n{'digit':<7}{'before':<50}after")
    for truth, old, new in list(zip(truths, before, after, strict=True))[:10]:
        print(f"{truth:<7}{old!r:<50}{new!r}")
    print(f"\naccuracy before: {accuracy(before, truths):.0%}\naccuracy after:  {accuracy(after, truths):.0%}")
    print("\nData: Optical Recognition of Handwritten Digits, E. Alpaydin and C. Kaynak, UCI (CC BY 4.0).")


if __name__ == "__main__":
    main()
