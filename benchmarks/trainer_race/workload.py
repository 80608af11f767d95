"""The model and the generated conversations that every side trains, and the recipe that they follow."""

import json
import multiprocessing
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.trainer_race.protocol import Task

LR, EPSILON = 1e-5, 1e-5
# One tile of 256 pixels an image, so that a table takes minutes on two cores.
_TILE = {"longest_edge": 256}
SMOLVLM_PROCESSOR = {"do_image_splitting": False, "size": _TILE, "max_image_size": _TILE, "image_seq_len": 16}
_WORDS = ["the", "a", "red", "bird", "sits", "on", "old", "wall", "near", "two", "green", "doors", "and", "sings"]


def megamm_flags(task: Task, micro_batch: int | None, steps: int) -> list[str]:
    """The recipe as megamm's flags. The caller says how samples are packed."""
    flags = [
        *("--hf-model", task.model, "--train-data-path", task.data, "--no-shuffle"),
        *("--processor-kwargs", json.dumps(task.processor), "--num-workers", task.workers),
        *("--global-batch-size", task.global_batch, "--train-iters", steps),
        *("--lr", LR, "--lr-decay-style", "constant", "--adam-eps", EPSILON, "--weight-decay", 0),
    ]
    if micro_batch:
        flags += ["--micro-batch-size", micro_batch]
    if task.freezes_tower:
        flags += ["--freeze", "vision"]
    if task.bf16:
        flags += ["--bf16"]
    if task.adapter:
        flags += ["--lora-load", task.adapter]
    if task.pairs:
        flags += ["--task", "preference"]
    return list(map(str, flags))


def write_short_chats(folder: Path, samples: int, warm_up: int) -> Path:
    """Three of every eight samples have an image. Questions and replies have log-normal lengths.

    The first `warm_up` are cut short, since their step is not timed.
    """
    chance = random.Random(0)

    def text(most: int) -> str:
        return " ".join(chance.choices(_WORDS, k=min(400, 1 + int(24 * chance.lognormvariate(0, 0.8))))[:most])

    with (folder / "train.jsonl").open("w") as file:
        for index in range(samples):
            most = 4 if index < warm_up else 400
            question, images = text(most), [f"{index}.jpg"] * (index % 8 % 3 == 0)
            for name in images:
                Image.frombytes("RGB", (16, 12), chance.randbytes(576)).resize((640, 480)).save(folder / name)
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": text(most)}]
            file.write(json.dumps({"messages": messages, "images": images}) + "\n")
    return folder / "train.jsonl"


def write_pairs(folder: Path, pairs: int, warm_up: int) -> Path:
    """Each has an image, a short question, and two replies of log-normal lengths.

    The first `warm_up` are cut short and have one image among them, since their step is not timed.
    """
    chance = random.Random(0)

    def text(median: int) -> str:
        return " ".join(chance.choices(_WORDS, k=2 + int(median * chance.lognormvariate(0, 0.5))))

    with (folder / "pairs.jsonl").open("w") as file:
        for index in range(pairs):
            Image.frombytes("RGB", (16, 12), chance.randbytes(576)).resize((640, 480)).save(folder / f"{index}.jpg")
            replies = {side: text(2 if index < warm_up else 40) for side in ("chosen", "rejected")}
            images = [] if 0 < index < warm_up else [f"{index}.jpg"]
            file.write(json.dumps({"prompt": text(10), **replies, "images": images}) + "\n")
    return folder / "pairs.jsonl"


def in_own_process(function: Callable[..., None], *args: Any) -> None:
    """A child's peak memory starts at its parent's, so the parent must stay small."""
    (process := multiprocessing.get_context("spawn").Process(target=function, args=args)).start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"{function.__name__} failed")


def write_generated(folder: Path, samples: int, shrink: int) -> None:
    """Qwen3-VL-2B's shape with random weights, and conversations about photographs."""
    import torch
    import transformers as tf

    from benchmarks.photo_set import write_model, write_set

    tf.logging.disable_progress_bar()
    write_set(folder, samples, smaller=shrink, photos=min(samples, 256))
    config = tf.AutoConfig.from_pretrained(write_model(folder / "model", shrink, shrink))
    torch.manual_seed(0)
    tf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")


def write_adapter(model: str, folder: Path) -> None:
    """Of rank 16 on the decoder's linear layers. All sides start from it, so that their losses can agree."""
    import peft
    from transformers import AutoModelForImageTextToText

    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*(text|language)_model.*_proj")
    peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(model), config).save_pretrained(str(folder))
