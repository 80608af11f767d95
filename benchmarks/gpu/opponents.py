"""The job that trains with HF Trainer and TRL on packs. It loads the model once, and each setting trains a copy."""

import copy
import gc
import itertools
import json
import os
import traceback
from pathlib import Path
from typing import Any

import torch
import transformers as tf

from benchmarks.gpu import liger, varlen
from benchmarks.gpu.jobs import Send
from benchmarks.gpu.race import OUT_OF_MEMORY
from benchmarks.gpu.steps import Step, Stopwatch
from benchmarks.trainer_race import hf_side
from benchmarks.trainer_race.protocol import Setting, Task


def sweep(send: Send, task: Task, settings: list[Setting], packs: list[list[int]]) -> None:
    """`packs` holds the lengths of the rows, in order. Sends (setting, `Step`), or (setting, why it failed)."""
    # With several in sight, Trainer would use them all.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    torch.backends.cuda.enable_cudnn_sdp(False)  # as megamm does: it builds a plan for each new length
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    processor, original = tf.AutoProcessor.from_pretrained(task.model), hf_side.load_model(task)
    backbone = _stock(original).model
    path = Path(task.data)
    lines = iter(path.read_text().splitlines())
    rows = [[json.loads(next(lines)) for _ in pack] for pack in packs]
    tokens = [sum(map(sum, step)) for step in itertools.batched(packs, task.global_batch)]

    def collator(items: list[dict[str, int]]) -> dict[str, Any]:
        samples = [hf_side.encode(processor, row, path.parent) for item in items for row in rows[item["pack"]]]
        lengths = [sample["input_ids"].shape[1] for sample in samples]
        assert lengths == [length for item in items for length in packs[item["pack"]]]
        return hf_side.collate(samples, True, backbone) | varlen.pack_inputs(lengths)

    items = [{"pack": number} for number in range(len(packs))]
    for setting in settings:
        try:
            reporter = _Reporter(send, setting, tokens)
            hf_side.train(_fresh_copy(original, setting), processor, task, setting, items, collator, reporter)
        except Exception as error:
            traceback.print_exc()
            full = isinstance(error, torch.OutOfMemoryError) or OUT_OF_MEMORY in str(error)
            send((setting, OUT_OF_MEMORY if full else f"{type(error).__name__}: {error}"))
        gc.collect()  # A trainer, its model and its optimizer refer to each other.
        torch.cuda.empty_cache()


def _stock(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "peft_config") else model


def _fresh_copy(original: Any, setting: Setting) -> Any:
    """The original stays on the host, with the starting weights and without any trainer's patches."""
    model = copy.deepcopy(original)
    varlen.use_in(_stock(model))
    if "tower-recomputed" in setting.options:
        _stock(model).model.visual.gradient_checkpointing_enable({"use_reentrant": False})
    if "liger" in setting.options:
        liger.patch_mlps(_stock(model))
        liger.require_kernels(model, setting.trainer)
    if "compiled" in setting.options:
        hf_side.compile_layers(model, whole=True)
        liger.use_only_loss(_stock(model), setting.trainer)
        liger.require_kernels(model, setting.trainer, in_layers=False)
    return model


class _Reporter(tf.TrainerCallback):
    def __init__(self, send: Send, setting: Setting, tokens: list[int]) -> None:
        self._send, self._setting, self._tokens = send, setting, tokens
        self._stopwatch = Stopwatch()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict, **_: Any) -> None:
        if "loss" not in logs:
            return
        seconds, peak = self._stopwatch.lap(), 0
        if torch.cuda.is_available():
            peak = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
        tokens = self._tokens[state.global_step - 1]
        self._send((self._setting, Step(tokens, seconds, logs["loss"], logs["grad_norm"], peak)))
