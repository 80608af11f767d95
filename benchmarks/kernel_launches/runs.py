"""The runs that are counted. Each trains three layers in bf16, with the kernels that megamm chooses by itself."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.kernel_launches.rank import STEP, Counts, Job, count
from benchmarks.shapes import true_config
from megamm.families.skeleton import build_random
from tests.support import conversations, launch, tiny_models

DENSE_MODEL = "Qwen/Qwen3-VL-2B-Instruct"
_WIDTHS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
_SMALL = dict(zip(_WIDTHS, (128, 256, 4, 2, 32), strict=True))
_FLAGS = "--bf16 --no-shuffle --num-workers 0 --lr 1e-5"
# Of the micro-batches that run. The factor 37 tells them from every width when a region is stretched to a full pack.
FEW_TOKENS, MORE_TOKENS = 2 * 37, 8 * 37


class Runs:
    """A `tree` is a folder with another megamm and its pretrain_vlm.py. None means this one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._model = functools.cache(self._save_model)

    def dense_layer(self, tree: Path | None, true_widths: bool = True) -> Counts:
        true = true_config(DENSE_MODEL).text_config
        widths = {name: getattr(true, name) for name in _WIDTHS} if true_widths else _SMALL
        return self._layer(tree, self._model("qwen3_vl", **widths), FEW_TOKENS)

    def linear_attention_layer(self, tree: Path | None, tokens: int, **options: bool) -> Counts:
        heads = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
        layers = ("linear_attention", "linear_attention", "full_attention")
        return self._layer(tree, self._model("qwen3_5", **_SMALL, **heads, layer_types=layers), tokens, **options)

    def expert_layer(self, tree: Path | None, experts: int, per_token: int, **options: bool) -> Counts:
        sizes = {"num_experts": experts, "num_experts_per_tok": per_token, "moe_intermediate_size": 64}
        model = self._model("qwen3_vl_moe", **_SMALL, **sizes)
        return self._layer(tree, model, FEW_TOKENS, **options)

    def step(self, tree: Path | None) -> Counts:
        """Of a small Qwen3-VL on images: two data-parallel ranks, with two micro-batches each."""
        data = conversations.write_conversations(self._new_folder() / "rows.jsonl", (1, 2) * 6)
        model = self._model("qwen3_vl", **_SMALL)
        steps = STEP + 1  # so that the counted one ends as most do
        sizes = f"--train-iters {steps} --global-batch-size 4 --seq-length 140"
        flags = launch.words("--hf-model", model, "--train-data-path", data, _FLAGS, sizes)
        return self._count(Job(flags, tree, generates_kernels=False), ranks=2)

    def _layer(self, tree: Path | None, model: Path, tokens: int, **options: bool) -> Counts:
        """A step is one pack of two samples of text. `options` are those of a `Job`."""
        data = conversations.write_rows(self._new_folder() / "rows.jsonl", [_row(model, tokens // 2)] * 2 * STEP)
        sizes = f"--train-iters {STEP} --global-batch-size 1 --seq-length {tokens}"
        flags = launch.words("--hf-model", model, "--train-data-path", data, _FLAGS, sizes)
        counts = self._count(Job(flags, tree, **options), ranks=1)
        assert counts.tokens == tokens, f"a micro-batch has {counts.tokens} tokens, not {tokens}"
        return counts

    def _count(self, job: Job, ranks: int) -> Counts:
        run = launch.launch(functools.partial(count, job), self._folder, ranks, timeout=1200)
        return Counts.load(run.succeeded().folder)

    def _save_model(self, name: str, **decoder: Any) -> Path:
        """The tower and the vocabulary stay tiny."""
        settings = {key: list(value) if isinstance(value, tuple) else value for key, value in decoder.items()}
        config, processor = tiny_models.BUILDERS[name](num_hidden_layers=3, initializer_range=0.02, **settings)
        config.vision_config.out_hidden_size = config.text_config.hidden_size
        folder = self._new_folder()
        build_random(config).to(torch.bfloat16).save_pretrained(folder)
        processor.save_pretrained(folder)
        return folder

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))


def _row(model: Path, tokens: int) -> dict[str, Any]:
    processor = transformers.AutoProcessor.from_pretrained(model)
    one_word = processor.apply_chat_template(conversations.chat("what", " cat")["messages"])
    return conversations.chat("what", " cat" * (1 + tokens - len(processor.tokenizer.encode(one_word))))
