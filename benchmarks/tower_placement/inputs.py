"""The models, the data and the flags of each run."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import transformers as tf
from PIL import Image

from benchmarks import photo_set

RANKS, SMALLER, LAYERS, SEQ_LENGTH, MICRO_BATCHES = 2, 8, 8, 384, 8
# A frozen tower has no backward pass, so it takes more layers to make a quarter of the FLOPs.
TOWER_LAYERS = {"frozen": 13, "trained": 3}
_FROZEN = "--freeze vision projector"


class Setting(NamedTuple):
    towers: str  # "frozen" or "trained"
    label: str
    flags: str
    data: str = "train.jsonl"

    @property
    def name(self) -> str:
        return f"{self.towers}, {self.label}" if self.data == "train.jsonl" else self.label

    def words(self, folder: Path, steps: int) -> list[str]:
        """Returns the whole command line, for inputs in `folder`."""
        flags = f"--seq-length {SEQ_LENGTH} --train-iters {steps} --random-init --lr 1e-5 --num-workers 1 {self.flags}"
        flags += " --cpu-matmul onednn"  # The runs start together, so their own timings could choose differently.
        flags += f" {_FROZEN}" if self.towers == "frozen" else ""
        return ["--hf-model", str(folder / self.towers), "--train-data-path", str(folder / self.data), *flags.split()]


_PIPELINE = f"--pipeline-model-parallel-size {RANKS} --global-batch-size {MICRO_BATCHES}"
TEXT = Setting("frozen", "text", f"{_PIPELINE} --tower-placement first-stage", "text.jsonl")
RATES = [Setting(towers, "no pipeline", f"--global-batch-size {RANKS}") for towers in TOWER_LAYERS]


def placements(first_layers: Sequence[int]) -> list[Setting]:
    """`first_layers` are the splits that the first-stage placement is given, besides the even one."""
    settings, on_all = [], f"{_PIPELINE} --tower-placement all-stages"
    for towers in TOWER_LAYERS:
        settings.append(Setting(towers, "all stages", on_all))
        if towers == "trained":
            settings.append(Setting(towers, "all stages, recomputed", f"{on_all} --tower-memory 0"))
        for layers in (LAYERS // RANKS, *first_layers):
            flags = f"{_PIPELINE} --tower-placement first-stage --decoder-first-pipeline-num-layers {layers}"
            settings.append(Setting(towers, f"first stage, layers {layers}+{LAYERS - layers}", flags))
    return settings


def write_inputs(folder: Path) -> list[list[int]]:
    """Writes the models and both sets, and returns the tokens of each row's images.

    The set of text has a word in its prompts for each token of an image. So both have the same lengths and replies.
    """
    for towers, depth in TOWER_LAYERS.items():
        config: Any = tf.AutoConfig.from_pretrained(photo_set.write_model(folder / towers, SMALLER))
        config.text_config.update({"num_hidden_layers": LAYERS, "vocab_size": 2056})
        config.vision_config.update({"depth": depth, "deepstack_visual_indexes": [0, depth // 2, depth - 1]})
        config.save_pretrained(folder / towers)
    processor = tf.AutoProcessor.from_pretrained(folder / "frozen")
    word = next(one for one in photo_set.WORDS if len(processor.tokenizer.tokenize(f" {one}")) == 1)
    with_media, as_text, images = [], [], []
    for line in photo_set.write_set(folder, 1024, SMALLER).read_text().splitlines():
        row = json.loads(line)
        question, reply = row["messages"]
        sizes = [Image.open(folder / name).size[::-1] for name in row["images"]]
        tokens = [processor.image_processor.get_number_of_image_patches(*size, {}) // 4 for size in sizes]
        words = question["content"].split()
        if sum(tokens) + len(words) + len(reply["content"].split()) + 40 > SEQ_LENGTH:  # 40: the template's tokens
            continue
        filler = f" {word}" * sum(count + 2 for count in tokens)  # Two tokens frame an image.
        question["content"] = f" {question['content']}"
        with_media.append(json.dumps(row) + "\n")
        as_text.append(json.dumps({"messages": [question | {"content": filler + question["content"]}, reply]}) + "\n")
        images.append(tokens)
    (folder / "train.jsonl").write_text("".join(with_media))
    (folder / "text.jsonl").write_text("".join(as_text))
    return images
