"""Reads an encoded sample back as text."""

import importlib.metadata
import itertools

from megamm.data.formats.locate import Locator
from megamm.data.formats.rows import parse_row


def encode_row(encoder, row):
    return encoder.encode(parse_row(row, Locator()))


def supervised_texts(encoder, row):
    """Each unbroken run of supervised tokens."""
    sample = encode_row(encoder, row)
    runs = itertools.groupby(zip(sample.input_ids.tolist(), sample.supervised.tolist(), strict=True), lambda x: x[1])
    return [encoder.processor.tokenizer.decode([token for token, _ in run]) for marked, run in runs if marked]


def dialogue(*texts, **fields):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": next(roles), "content": text} for text in texts], **fields}


def trl_template(name):
    return importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()
