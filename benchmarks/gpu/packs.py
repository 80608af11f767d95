"""Conversations about photographs, in an order that fills the packs of a trainer that takes them as they come."""

import functools
import json
import multiprocessing
from pathlib import Path
from typing import Any

import torch
import transformers as tf

from benchmarks import photo_set
from benchmarks.gpu.bench import Scale
from benchmarks.gpu.jobs import Send
from benchmarks.trainer_race.hf_side import encode

_TOKENS_A_ROW = 500  # fewer than the mean, so that rows are left over to fill the last packs
_TINY_TOKENS_A_ROW, _TINY_SMALLER = 12, 32
_PHOTOS = 127  # Every fourth row has none, so a multiple of 4 would leave some unused.


def write(send: Send, folder: Path, scale: Scale, workers: int) -> None:
    """A job. Writes a processor, train.jsonl with its images, and packs.json."""
    tf.logging.set_verbosity_error()
    folder.mkdir(exist_ok=True)
    smaller, tokens_a_row = (_TINY_SMALLER, _TINY_TOKENS_A_ROW) if scale.tiny else (1, _TOKENS_A_ROW)
    wanted = scale.steps * scale.packs_a_step
    count = wanted * scale.pack_tokens // tokens_a_row
    token_ids = photo_set.write_processor(folder / "processor", smaller)
    path = photo_set.write_set(folder, count, smaller, min(count, _PHOTOS))
    lines = path.read_text().splitlines()
    _processor(folder)  # before the fork, so that it loads once
    with multiprocessing.Pool(workers, torch.set_num_threads, (1,)) as pool:
        measured = pool.map(functools.partial(_measure, folder, token_ids["image_token_id"]), lines)
    lengths = [length for length, _ in measured]
    packs = first_fit(lengths, scale.pack_tokens)[:wanted]
    assert len(packs) == wanted, f"{count} rows filled only {len(packs)} of {wanted} packs"
    rows = [row for pack in packs for row in pack]
    path.write_text("".join(lines[row] + "\n" for row in rows))
    contents = {
        "packs": [[lengths[row] for row in pack] for pack in packs],
        "media_share": sum(measured[row][1] for row in rows) / sum(lengths[row] for row in rows),
        "token_ids": token_ids,
    }
    (folder / "packs.json").write_text(json.dumps(contents))


def first_fit(lengths: list[int], capacity: int) -> list[list[int]]:
    """Packs of indexes. A pack's first sample fits in no earlier pack, so packing in that order gives them again."""
    packs: list[list[int]] = []
    rooms: list[int] = []
    for index, length in enumerate(lengths):
        if length > capacity:
            continue
        place = next((place for place, room in enumerate(rooms) if length <= room), len(packs))
        if place == len(packs):
            packs.append([])
            rooms.append(capacity)
        packs[place].append(index)
        rooms[place] -= length
    return packs


@functools.cache
def _processor(folder: Path) -> Any:
    return tf.AutoProcessor.from_pretrained(folder / "processor")


def _measure(folder: Path, image_token: int, line: str) -> tuple[int, int]:
    tokens = encode(_processor(folder), json.loads(line), folder)["input_ids"]
    return tokens.numel(), int((tokens == image_token).sum())
