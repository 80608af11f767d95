"""Encodes a row for a reference model that has a processor of its own, such as a teacher."""

from collections.abc import Sequence

import torch

from megamm.data.encoding.encoder import EncodedSample, Encoder
from megamm.data.encoding.group import Group
from megamm.data.encoding.splitting import same_segment
from megamm.data.sample import Sample
from megamm.errors import BadSample


def encode_for_reference(groups: Sequence[Group], own: Encoder, reference: Encoder, truncate: bool) -> list[Group]:
    """Returns the reference's version of a row's groups. Its prompts may be others, but not its replies' tokens."""

    def encode(encoder: Encoder, sample: Sample, trained: Sequence[EncodedSample]) -> EncodedSample:
        encoded, wanted = encoder.encode(sample), torch.cat([one.input_ids[one.supervised] for one in trained])
        places = encoded.supervised.nonzero()[:, 0]
        places = places[: len(wanted)] if truncate else places
        cut = encoded.cut(int(places[-1]) + 1)
        if cut is None or not encoded.input_ids[places].equal(wanted):
            if sample.objects and reference.grounded(sample).turns != own.grounded(sample).turns:
                raise BadSample(
                    "has `objects` that are written otherwise than for the model that trains. Both need the same "
                    "convention for boxes and, where that counts pixels, the same image size."
                )
            raise BadSample(
                "has other reply tokens than for the model that trains. Give both one template with --chat-template."
            )
        return cut

    samples, is_split = groups[0].samples, groups[0].targets is not None
    encoder, bos = reference.unlimited() if is_split else reference, reference.processor.tokenizer.bos_token_id
    try:
        trained = zip(*(group.sequences for group in groups), strict=True)
        whole = Group(tuple(encode(encoder, *pair) for pair in zip(samples, trained, strict=True)), samples)
        found = [whole if group.targets is None else same_segment(whole, group.targets, bos) for group in groups]
        for sequence in (sequence for group in found for sequence in group.sequences):
            reference.check_positions(sequence)
    except BadSample as error:
        raise BadSample(f"for the {reference.role}, it {error}") from None
    return found
