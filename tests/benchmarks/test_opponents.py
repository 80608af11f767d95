"""The opponents take all of their settings in one process."""

import json
import weakref

import torch
import transformers

from benchmarks import photo_set
from benchmarks.gpu import models, opponents
from benchmarks.gpu.race import OUT_OF_MEMORY
from benchmarks.trainer_race import hf_side
from benchmarks.trainer_race.protocol import Setting, Task


def test_each_setting_starts_from_the_same_weights_with_all_memory_free_also_after_running_out(tmp_path, monkeypatch):
    token_ids = photo_set.write_processor(tmp_path / "processor", smaller=32)
    models.write(None, tmp_path / "model", "dense", True, tmp_path / "processor", token_ids)
    data = photo_set.write_set(tmp_path, rows=8, smaller=32)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "model")
    rows = map(json.loads, data.read_text().splitlines())
    lengths = [hf_side.encode(processor, row, tmp_path)["input_ids"].numel() for row in rows]
    packs = [lengths[start : start + 2] for start in range(0, 8, 2)]
    weights, held, train = [], [], hf_side.train

    def run_out(module, args, output):
        raise torch.OutOfMemoryError

    def watched(model, processor, task, setting, *rest):
        held.append(any(weight() is not None for weight in weights))
        weights.append(weakref.ref(model.lm_head.weight))
        if setting.micro_batch == 2:
            model.register_forward_hook(run_out)
        train(model, processor, task, setting, *rest)

    monkeypatch.setattr(hf_side, "train", watched)
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", lambda on: None)  # Other tests share the process.
    monkeypatch.setattr(transformers.logging, "set_verbosity_error", lambda: None)
    first, too_large, last = Setting("trl", 1), Setting("hf", 2), Setting("hf", 1)
    task, sent = Task(str(tmp_path / "model"), str(data), 2, {}, False, "", False, 0), []
    opponents.sweep(sent.append, task, [first, too_large, last, first], packs)

    assert [setting for setting, _ in sent] == [first, first, too_large, last, last, first, first]
    assert sent[2][1] == OUT_OF_MEMORY
    assert [step.loss for _, step in sent[:2]] == [step.loss for _, step in sent[-2:]]
    assert held == [False] * 4
