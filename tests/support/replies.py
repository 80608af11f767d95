"""Replies from plain transformers' `generate`, one unpadded row at a time. It imports nothing from megamm."""

import json
import shutil
import wave
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoProcessor, GenerationConfig

from tests.support import oracle

MOST = 14
GENERATING = (
    "--seq-length 256 --global-batch-size 4 --train-iters 1 --num-workers 0 --lr 3e-4 --lr-decay-style constant "
    f"--eval-generate exact-match --eval-max-new-tokens {MOST} --eval-generate-rows 3"
)


def with_many_ends(model, folder, **settings):
    """Returns a copy that stops at every tenth token, so that its replies end at different lengths."""
    shutil.copytree(model, folder)
    ends = list(range(5, AutoConfig.from_pretrained(model).get_text_config().vocab_size, 10))
    GenerationConfig(eos_token_id=ends, pad_token_id=0, **settings).save_pretrained(folder)
    return folder


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def prompt_inputs(processor, data):
    for row in read_lines(data):
        messages = row["messages"][:-1]
        for part in (part for message in messages for part in message["content"]):
            if "image" in part:
                part["image"] = Image.open(data.parent / part["image"]).convert("RGB")
            elif "audio" in part:
                with wave.open(str(data.parent / part["audio"])) as file:
                    part["audio"] = np.frombuffer(file.readframes(-1), np.int16).astype(np.float32) / 2**15
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        yield processor.apply_chat_template(oracle.as_taken(processor, messages), **options)


@torch.no_grad()
def plain_replies(folder, data, inputs=None, logits=None):
    """Returns each row's text, and whether it has ended. Each row's `logits`, if given, must be its own."""
    model, processor = oracle.load_model(folder, dtype=torch.float32).eval(), AutoProcessor.from_pretrained(folder)
    model, tokenizer = getattr(model, "thinker", model), getattr(processor, "tokenizer", processor)
    model.generation_config = settings = GenerationConfig.from_pretrained(folder)
    replies, lengths = [], set()
    options = {"do_sample": False, "max_new_tokens": MOST, "output_logits": True, "return_dict_in_generate": True}
    for row, one in enumerate(inputs or prompt_inputs(processor, data)):
        output = model.generate(**one, **options)
        if logits is not None:
            wanted = torch.cat(output.logits)
            torch.testing.assert_close(logits[row], wanted, rtol=0, atol=1e-5 * float(wanted.abs().max()))
        tokens = output.sequences[0, one["input_ids"].shape[1] :].tolist()
        has_ended = tokens[-1] in settings.eos_token_id
        replies.append((tokenizer.decode(tokens[:-1] if has_ended else tokens), has_ended))
        lengths.add(len(tokens))
    assert len(lengths) > 1 and len(set(replies)) > len(replies) / 2, f"too alike to show anything: {replies}"
    return replies


def assert_plain_replies(predictions, folder, data, inputs=None, logits=None):
    found = [(line["prediction"], line["ended"]) for line in read_lines(predictions)]
    assert found == plain_replies(folder, data, inputs, logits)


def longer(prediction, reference):
    """A user's metric, which also draws random numbers."""
    torch.rand(3)
    return len(prediction) > len(reference)
