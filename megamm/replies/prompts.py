"""A sample's question as the engine takes it, and the reply that the sample gives to it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from megamm.data.encoding.encoder import EncodedSample, Encoder
from megamm.data.encoding.media_encoder import Decoded
from megamm.data.sample import Media, Sample
from megamm.data.setup import DataSetup
from megamm.errors import BadSample
from megamm.parallel.layout import Layout


@dataclass(frozen=True)
class Prompt:
    key: int  # the caller's number for it, such as its row's
    encoded: EncodedSample  # with its positions. Its last token predicts, and its media has no content.
    decoded: Mapping[int, Decoded]  # those of its media that this rank's towers take, by their numbers


def owner_of(key: int, number: int, layout: Layout) -> int:
    """Returns the tensor-parallel rank of the first stage that encodes that media item of a prompt."""
    return (key + number) % layout.tp.size


def question_and_reference(encoder: Encoder, sample: Sample) -> tuple[Sample, str]:
    """Returns all that precedes the last trained reply, and that reply's text, with boxes as the model writes them."""
    sample = encoder.grounded(sample)
    replies = [place for place, turn in enumerate(sample.turns) if turn.role == "assistant" and turn.trained]
    if not replies or replies[-1] == 0:
        raise BadSample("is not a question with a reply.")
    *asked, reply = sample.turns[: replies[-1] + 1]
    reference = "".join(part for part in reply.parts if isinstance(part, str))
    if reply.tool_calls:  # Only the template knows how the model writes them.
        text, supervised, _ = encoder.template.render(replace(sample, turns=(*asked, reply)))
        reference = text[slice(*supervised[-1])].removesuffix(encoder.template.end_token)
    return replace(sample, turns=tuple(asked)), reference


def encode_question(setup: DataSetup, question: Sample) -> EncodedSample:
    encoded = setup.encoder.encode_whole(question, as_prompt=True)
    if encoded.is_partial or len(encoded) > setup.seq_length:
        raise BadSample(f"has a prompt of {encoded.size}, more than --seq-length {setup.seq_length}.")
    return encoded


def make_prompt(setup: DataSetup, key: int, question: Sample, layout: Layout) -> Prompt:
    """Encodes the question, and decodes this rank's share of its media. A data worker can run it."""
    encoder, encoded = setup.encoder, encode_question(setup, question)
    decoded = {
        number: encoder.media.decoded(item.media, setup.dtype, reduces=setup.reduced_decoding)
        for number, item in enumerate(encoded.media)
        if layout.pp.rank == 0 and owner_of(key, number, layout) == layout.tp.rank
    }
    media = tuple(replace(item, media=Media(item.media.kind, b"")) for item in encoded.media)
    # A token predicts where the next one is supervised, and the first counts as the one after the last.
    first_only = torch.arange(len(encoded)) == 0
    sample = EncodedSample(encoded.input_ids, first_only, media, position_ids=encoder.positions(encoded))
    return Prompt(key, sample, decoded)
