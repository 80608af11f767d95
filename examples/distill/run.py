"""Distils the real SmolVLM-256M into a copy with a fifth of its decoder layers, on a CPU.

The teacher writes replies about handwritten digits. One student learns from those replies alone, two from the teacher's
probabilities too, and one writes the replies itself in half of its steps. All take the same steps on the same rows.
Plain transformers then measures how far each is from the teacher on held-out images.
"""

import json
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

EXAMPLES = Path(__file__).resolve().parents[1]
OUT = Path("out/distill")
TEACHER = "HuggingFaceTB/SmolVLM-256M-Instruct"
KEPT_LAYERS = (0, 1, 2, 11, 28, 29)
TRAINING_ROWS, HELD_OUT_ROWS, REPLY_TOKENS = 160, 24, 24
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
    flags = shlex.split(
        f"--generate --temperature 0.7 --max-new-tokens {REPLY_TOKENS} --top-k 64 --micro-batch-size 32"
    )
    inputs = ("--teacher-model", TEACHER, "--processor-kwargs", json.dumps(SMALL_IMAGES), "--data-path", path)
    run("-m", "megamm", "label", *inputs, *flags, "--output", OUT / name)
    return OUT / name


def train(name: str, labelled: Path, *objective: object) -> Path:
    flags = shlex.split("--seq-length 256 --train-epochs 2 --lr 2e-4 --freeze vision projector --log-interval 10")
    inputs = ("--hf-model", OUT / "student", "--train-data-path", labelled / "replies.jsonl")
    run(EXAMPLES.parent / "pretrain_vlm.py", *inputs, *flags, *objective, "--export-hf", OUT / name)
    return OUT / name


def prompt_and_reply(processor: Any, row: dict) -> tuple[Any, torch.Tensor]:
    question, reply = row["messages"]
    content = [
        {**part, "image": Image.open(part["image"])} if "image" in part else part for part in question["content"]
    ]
    asked, options = (
        [{"role": "user", "content": content}],
        {"tokenize": True, "return_dict": True, "return_tensors": "pt"},
    )
    prompt = processor.apply_chat_template(asked, add_generation_prompt=True, **options)
    whole = processor.apply_chat_template([*asked, reply], **options)["input_ids"]
    return prompt, whole[:, prompt["input_ids"].shape[1] : -1]  # A newline follows the reply's end token.


def own_reply(model: Any, prompt: Any) -> torch.Tensor:
    whole = model.generate(**prompt, do_sample=True, top_k=0, max_new_tokens=REPLY_TOKENS)
    return whole[:, prompt["input_ids"].shape[1] :]


@torch.no_grad()
def reply_logprobs(model: Any, prompts: Sequence[Any], replies: Sequence[torch.Tensor]) -> torch.Tensor:
    parts = []
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = torch.cat([prompt["input_ids"], reply[:, :-1]], 1)
        inputs = {**prompt, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
        parts.append(model(**inputs, logits_to_keep=reply.shape[1]).logits[0].log_softmax(1))
    return torch.cat(parts)


def kl(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((first.exp() * (first - second)).sum(1).mean())


def compare(students: dict[str, Path], processor: Any, held_out: Path) -> None:
    rows = [json.loads(line) for line in (held_out / "replies.jsonl").read_text().splitlines()]
    prompts, replies = zip(*(prompt_and_reply(processor, row) for row in rows), strict=True)
    teacher = load(TEACHER)
    known = reply_logprobs(teacher, prompts, replies)
    print(f"\nNats a token, over the whole vocabulary, on {len(rows)} held-out images:")
    print(f"  forward: KL(teacher || student) on the {len(known)} tokens of the teacher's replies")
    print("  reverse: KL(student || teacher) on replies that the student draws itself")
    for name, folder in students.items():
        student = load(folder)
        torch.manual_seed(0)
        own = [own_reply(student, prompt) for prompt in prompts]
        forward = kl(known, reply_logprobs(student, prompts, replies))
        reverse = kl(*(reply_logprobs(model, prompts, own) for model in (student, teacher)))
        print(f"  {name:<28}forward {forward:.2f}  reverse {reverse:.2f}", flush=True)


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    processor = transformers.AutoProcessor.from_pretrained(TEACHER, **SMALL_IMAGES)
    run(EXAMPLES / "digits.py", OUT / "data")
    write_student(processor)
    labelled = label("train", range(TRAINING_ROWS))
    held_out = label("held-out", range(TRAINING_ROWS, TRAINING_ROWS + HELD_OUT_ROWS))
    live = ("--teacher-model", TEACHER, "--teacher-processor-kwargs", json.dumps(SMALL_IMAGES), "--kd-ratio", 0.9)
    students = {
        "cut down, untrained": OUT / "student",
        "trained on the replies": train("replies-only", labelled),
        "from the stored top 64": train("distilled", labelled, "--teacher-logits", labelled, "--kd-ratio", 0.9),
        "from the teacher beside it": train("beside", labelled, *live),
        "the same, half on-policy": train(
            "on-policy", labelled, *live, "--kd-on-policy", 0.5, "--kd-max-new-tokens", REPLY_TOKENS
        ),
    }
    compare(students, processor, held_out)
    print("\nData: Optical Recognition of Handwritten Digits, E. Alpaydin and C. Kaynak, UCI (CC BY 4.0).")


if __name__ == "__main__":
    main()
