"""Distils the real SmolVLM-256M into a copy with a fifth of its decoder layers, on a CPU.

The teacher writes replies about handwritten digits. One student learns from those replies alone, and one from the
teacher's probabilities too. Plain transformers then measures how far each is from the teacher on held-out images.
"""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

EXAMPLES = Path(__file__).resolve().parents[1]
OUT = Path("out/distill")
TEACHER = "HuggingFaceTB/SmolVLM-256M-Instruct"
KEPT_LAYERS = (0, 1, 2, 11, 28, 29)
TRAINING_ROWS, HELD_OUT_ROWS = 160, 24
# One tile of 128 x 128 pixels, which is 4 tokens, so that this takes minutes.
_TILE = {"longest_edge": 128}
SMALL_IMAGES = {"do_image_splitting": False, "size": _TILE, "max_image_size": _TILE, "image_seq_len": 4}
QUESTIONS = ("Describe this image.", "What do you see here?", "Write a caption for this.", "What could this be for?")


def run(*command: object) -> None:
    words = [sys.executable, *map(str, command)]
    print(f"$ {shlex.join(words)}", flush=True)
    if code := subprocess.run(words).returncode:
        sys.exit(code)


def load(name: object) -> Any:
    return transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)


def write_student(processor: Any) -> None:
    model = load(TEACHER)
    decoder = model.get_decoder()
    decoder.layers = torch.nn.ModuleList(decoder.layers[index] for index in KEPT_LAYERS)
    model.config.text_config.num_hidden_layers = len(KEPT_LAYERS)
    model.save_pretrained(OUT / "student")
    processor.save_pretrained(OUT / "student")


def label(name: str, numbers: range) -> Path:
    prompts = [
        {
            "messages": [{"role": "user", "content": f"<image>{QUESTIONS[n % len(QUESTIONS)]}"}],
            "images": [f"images/{n}.png"],
        }
        for n in numbers
    ]
    (path := OUT / f"data/{name}-prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts))
    flags = shlex.split("--generate --temperature 0.7 --max-new-tokens 24 --top-k 64 --micro-batch-size 32")
    inputs = ("--teacher-model", TEACHER, "--processor-kwargs", json.dumps(SMALL_IMAGES), "--data-path", path)
    run("-m", "megamm", "label", *inputs, *flags, "--output", OUT / name)
    return OUT / name


def train(name: str, labelled: Path, *objective: object) -> Path:
    flags = shlex.split("--seq-length 256 --train-epochs 2 --lr 2e-4 --freeze vision projector --log-interval 10")
    inputs = ("--hf-model", OUT / "student", "--train-data-path", labelled / "replies.jsonl")
    run(EXAMPLES.parent / "pretrain_vlm.py", *inputs, *flags, *objective, "--export-hf", OUT / name)
    return OUT / name


@torch.no_grad()
def reply_logprobs(name: object, processor: Any, rows: list[dict]) -> torch.Tensor:
    model, parts = load(name), []
    for row in rows:
        question, reply = row["messages"]
        content = [
            {**part, "image": Image.open(part["image"])} if "image" in part else part for part in question["content"]
        ]
        asked = [{"role": "user", "content": content}]
        prompt = processor.apply_chat_template(asked, tokenize=True, return_dict=True, add_generation_prompt=True)
        inputs = processor.apply_chat_template([*asked, reply], tokenize=True, return_dict=True, return_tensors="pt")
        # The last two tokens predict nothing of the reply: they are its end token and a newline.
        parts.append(model(**inputs).logits[0, len(prompt["input_ids"][0]) - 1 : -2].log_softmax(1))
    return torch.cat(parts)


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    processor = transformers.AutoProcessor.from_pretrained(TEACHER, **SMALL_IMAGES)
    run(EXAMPLES / "digits.py", OUT / "data")
    write_student(processor)
    labelled = label("train", range(TRAINING_ROWS))
    held_out = label("held-out", range(TRAINING_ROWS, TRAINING_ROWS + HELD_OUT_ROWS))
    students = {
        "cut down, untrained": OUT / "student",
        "trained on the replies": train("replies-only", labelled),
        "distilled": train("distilled", labelled, "--teacher-logits", labelled, "--kd-ratio", 0.9),
    }

    rows = [json.loads(line) for line in (held_out / "replies.jsonl").read_text().splitlines()]
    teacher = reply_logprobs(TEACHER, processor, rows)
    print(f"\nKL(teacher || student) over the whole vocabulary, in nats a token, on {len(teacher)} held-out tokens:")
    for name, folder in students.items():
        student = reply_logprobs(folder, processor, rows)
        print(f"  {name:<24}{(teacher.exp() * (teacher - student)).sum(1).mean():.3f}", flush=True)
    print("\nData: Optical Recognition of Handwritten Digits, E. Alpaydin and C. Kaynak, UCI (CC BY 4.0).")


if __name__ == "__main__":
    main()
