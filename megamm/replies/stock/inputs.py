"""Turns rows into batches for the stock model, through the stock processor."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from megamm.data.encoding.encoder import EncodedSample, Encoder
from megamm.data.media.kinds import READERS
from megamm.data.sample import Sample
from megamm.errors import BadSample
from megamm.families.family import Family
from megamm.replies.rows import Row, with_reply


@dataclass(frozen=True)
class EncodedRow:
    row: Row
    sample: Sample
    text: str  # with one placeholder for each media item
    encoded: EncodedSample
    space: str = ""  # that the template puts between a prompt and its reply

    @property
    def kinds(self) -> list[str]:
        return sorted({media.kind for media in self.sample.media})


def encode_prompt(encoder: Encoder, row: Row, prompt: Sample) -> EncodedRow:
    text, space = encoder.template.prompt(encoder.grounded(prompt))
    return EncodedRow(row, prompt, text, encoder.encode(with_reply(prompt, ".")), space)


def in_batches(items: Sequence[EncodedRow], size: int, family: Family) -> Iterator[list[EncodedRow]]:
    """Yields batches of like length, to save padding, and of the same kinds of media, as some processors insist."""
    ordered = sorted(items, key=lambda item: (item.kinds, len(item.encoded)))
    for kinds, alike in itertools.groupby(ordered, key=lambda item: item.kinds):
        # A processor's call has one frame rate, and counts a sound's tokens by how far it is padded.
        alone = {"video", "audio"} & set(kinds) or (kinds and not family.batches_media)
        yield from map(list, itertools.batched(alike, 1 if alone else size))


def model_inputs(encoder: Encoder, batch: Sequence[EncodedRow], side: str) -> tuple[list[EncodedRow], dict[str, Any]]:
    """Returns the items whose media can be decoded, and their inputs padded on `side`."""
    processor, items, contents = encoder.processor, [], []
    for item in batch:
        with item.row.failing():
            contents.append(_contents(encoder, item))
            items.append(item)
    if not items:
        return [], {}
    texts, tokenizer = [item.text for item in items], processor.tokenizer
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    media = {name: _joined(name, [one[name] for one in contents]) for name in contents[0]}
    options = {"padding": True, "padding_side": side, "return_tensors": "pt"}
    if not media:
        ids = []
        for item in items:
            adds = encoder.adds_special_tokens(item.sample, item.text)
            ids.append(tokenizer(item.text, add_special_tokens=adds, verbose=False)["input_ids"])
        return items, dict(tokenizer.pad({"input_ids": ids}, **options, return_attention_mask=True, verbose=False))
    options["add_special_tokens"] = encoder.adds_special_tokens(items[0].sample, items[0].text)
    try:
        return items, dict(processor(text=texts, **media, **options))
    except (ValueError, RuntimeError) as error:
        for item in items:
            item.row.fail(f"is in a batch that the processor rejects ({error}).")
        return [], {}


def on_device(inputs: dict[str, Any], device: torch.device, dtype: torch.dtype | None = None) -> dict[str, Any]:
    """Without a `dtype` it keeps fp32: a family's tower casts its pixels, and a video's timing must not be rounded."""
    return tree_map_only(torch.Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None), inputs)


def _contents(encoder: Encoder, item: EncodedRow) -> dict[str, Any]:
    """Returns the processor's arguments for this sample's media."""
    if len({placed.extent for placed in item.encoded.media}) != len(item.encoded.media):
        raise BadSample("has a video whose sound is heard, which only training takes. Give the sound as its own item.")
    if len({encoder.family.modalities[kind].inputs for kind in item.kinds}) < len(item.kinds):
        raise BadSample(f"has both {' and '.join(item.kinds)}, and the stock processor keeps only one. Split the row.")
    contents: dict[str, Any] = {}
    for media in item.sample.media:
        reader = READERS[media.kind]
        header = reader.header(encoder.processor, media)
        options = encoder.family.modalities[media.kind].options(encoder.processor, header)
        for name, value in (reader.content(media, header) | options).items():
            if isinstance(value, list):
                contents.setdefault(name, []).extend(value[0] if name == "videos" else value)
            elif name == "max_length":  # what sounds are padded to
                contents[name] = max(value, contents.get(name, 0))
            elif contents.setdefault(name, value) != value:
                raise BadSample(f"has media that differ in `{name}`, and the processor takes one. Make them alike.")
    return contents


def _joined(name: str, values: list[Any]) -> Any:
    """Joins the samples' arguments. Images and videos stay a list for each, and all else is one list or one value."""
    if name in ("images", "videos"):
        return values
    return [item for value in values for item in value] if isinstance(values[0], list) else values[0]
