"""What the two recipes share: assemble, train, and score the model before and after with plain transformers."""

import json
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import torch
import transformers

HERE = Path(__file__).resolve().parent
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_DIGIT = re.compile(rf"\b(\d|{'|'.join(NAMES)})\b")


def conversation(kind: str, item: Any, digit: int) -> list[dict[str, Any]]:
    # Without a system message, SmolLM2's template would write one as long as the rest. speech.yaml has another.
    system = [{"role": "system", "content": [{"type": "text", "text": "Which digit?"}]}] if kind == "image" else []
    return [
        *system,
        {"role": "user", "content": [{"type": kind, kind: item}]},
        {"role": "assistant", "content": [{"type": "text", "text": str(digit)}]},
    ]


def write_rows(path: Path, kind: str, rows: Sequence[tuple[Path, int]]) -> None:
    lines = ({"messages": conversation(kind, str(file.relative_to(path.parent)), digit)} for file, digit in rows)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def run_recipe(
    out: Path,
    kind: str,
    tower_flags: str,
    train: Sequence[tuple[Path, int]],
    held_out: Sequence[tuple[Path, int]],
    load: Callable[[Path], Any],
) -> None:
    """`train` and `held_out` are files with their digits. The script's own flags go to the training."""
    write_rows(out / "train.jsonl", kind, train)
    write_rows(out / "held_out.jsonl", kind, held_out)
    before, after = out / "assembled", out / "trained"
    _run("-m", "megamm", "assemble", *tower_flags.split(), "--language-model", LANGUAGE_MODEL, "--output", before)
    _run(
        *(HERE.parents[1] / "pretrain_vlm.py", "--config", HERE / f"{out.name}.yaml", "--hf-model", before),
        *("--train-data-path", out / "train.jsonl", "--valid-data-path", out / "held_out.jsonl"),
        *("--export-hf", after),
        *sys.argv[1:],
    )

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    processor = transformers.AutoProcessor.from_pretrained(after)  # Both models see the media as it was trained.
    processor.tokenizer.padding_side = "left"
    conversations = [conversation(kind, load(file), digit) for file, digit in held_out]
    print(f"\nScoring {len(held_out)} held-out rows with plain transformers.\n{'':<8}{'loss':>7}{'accuracy':>10}")
    for name, folder in (("before", before), ("after", after)):
        loss, accuracy = _score(folder, processor, conversations)
        print(f"{name:<8}{loss:>7.3f}{accuracy:>10.0%}", flush=True)


def _run(*arguments: object) -> None:
    command = [sys.executable, *map(str, arguments)]
    print(f"$ {shlex.join(command)}", flush=True)
    if code := subprocess.run(command).returncode:
        sys.exit(code)


@torch.no_grad()
def _score(folder: Path, processor: Any, conversations: list[list[dict[str, Any]]]) -> tuple[float, float]:
    """Returns the loss of the replies, and the share of generated ones whose first digit is right."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForMultimodalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    tensors = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": {"padding": True}}
    loss, right = 0.0, 0
    for batch in batched(conversations, 25):
        whole = processor.apply_chat_template(list(batch), **tensors).to(device)
        # Each conversation ends with the digit, the end of the turn and a line break. The first two are the reply.
        logits, reply = model(**whole, logits_to_keep=4).logits[:, :2], whole["input_ids"][:, -3:-1]
        loss += torch.nn.functional.cross_entropy(logits.mT, reply).item() * len(batch)

        asked = processor.apply_chat_template([one[:-1] for one in batch], add_generation_prompt=True, **tensors)
        generated = model.generate(**asked.to(device), max_new_tokens=8, do_sample=False)
        texts = processor.tokenizer.batch_decode(generated[:, asked["input_ids"].shape[1] :], skip_special_tokens=True)
        for text, messages in zip(texts, batch, strict=True):
            named, truth = _DIGIT.search(text.lower()), messages[-1]["content"][0]["text"]
            right += named is not None and named[1] in (truth, NAMES[int(truth)])
    return loss / len(conversations), right / len(conversations)
