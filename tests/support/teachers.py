"""A teacher's top k and replies in plain transformers, one unpadded sample at a time, and ours beside them."""

import json

import torch
from PIL import Image
from transformers import AutoProcessor

from megamm.data.encoding.encoder import Encoder
from megamm.data.sources.paths import open_dataset
from megamm.families.skeleton import DecoderSizes
from megamm.hf.processor import load_processor
from megamm.hf.source import open_source
from megamm.objectives.distillation.stored import open_teacher_logits
from tests.support import oracle


class Student:
    """Reads stored logits as training does."""

    def __init__(self, model, data, train_on_prompt=False, **settings):
        source = open_source(str(model))
        model = load_processor(source, **settings), source.family, source.skeleton
        self.encoder = Encoder(*model, train_on_prompt=train_on_prompt)
        self.dataset, self.vocabulary = open_dataset("data", [str(data)]), DecoderSizes.of(source.config).vocabulary

    def open(self, logits, temperature=1.0):
        return open_teacher_logits(logits, self.dataset, self.encoder, temperature, self.vocabulary)

    def targets(self, row):
        encoded = self.encoder.encode(self.dataset[row])
        return encoded.input_ids[encoded.supervised]

    def lookup(self, logits, row):
        return logits.lookup(self.dataset[row], self.targets(row), row)

    def read(self, logits, temperature=1.0):
        opened = self.open(logits, temperature)
        opened.check_rows()
        return [self.lookup(opened, row) for row in range(len(self.dataset))]


@torch.no_grad()
def assert_top_k_equals_hf(model, data, logits, k, temperature=1.0, tolerance=1e-5):
    plain = oracle.load_model(model)
    for sample, top in zip(
        oracle.load_samples(model, data), Student(model, data).read(logits, temperature), strict=True
    ):
        scores = plain(**{name: x for name, x in sample.items() if name != "labels"}).logits[0, :-1]
        exact = (scores[sample["labels"][0, 1:] != -100].double() / temperature).log_softmax(1).float()
        for wanted in (exact.topk(k).values, exact.gather(1, top.ids)):
            torch.testing.assert_close(top.logprobs, wanted, rtol=tolerance, atol=0)
        torch.testing.assert_close(top.tail.exp(), exact.exp().scatter(1, top.ids, 0).sum(1), rtol=tolerance, atol=0)


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def replies_in(path):
    return [row["messages"][-1]["content"][0]["text"] for row in rows_of(path)]


def greedy_replies(model, data, tokens):
    plain, processor, replies = oracle.load_model(model), AutoProcessor.from_pretrained(model), []
    for row in rows_of(data):
        messages = row["messages"][:-1]
        for part in (part for message in messages for part in message["content"] if "image" in part):
            part["image"] = Image.open(data.parent / part["image"]).convert("RGB")
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(messages, **options)
        written = plain.generate(**inputs, do_sample=False, max_new_tokens=tokens)[0, inputs["input_ids"].shape[1] :]
        ends = torch.tensor(plain.generation_config.eos_token_id)
        text = processor.decode(written[~torch.isin(written, ends)])
        for kind in ("image", "video"):
            text = text.replace(str(getattr(processor, f"{kind}_token", "")), "")
        replies.append(text)
    return replies
