"""The data workers' jobs for an on-policy step, and how a reply of the student's joins its question."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from megamm.data.encoding.encoder import EncodedSample
from megamm.data.encoding.group import Group
from megamm.data.encoding.rows import EncodedRow, ready_to_send
from megamm.data.setup import DataSetup
from megamm.errors import BadSample, UserError
from megamm.parallel.layout import Layout
from megamm.replies.prompts import Prompt, make_prompt, question_and_reference


class Question(NamedTuple):
    """All that precedes a row's last trained reply."""

    prompts: tuple[EncodedSample, ...] = ()  # the student's and the teacher's, with their positions
    room: int = 0  # for the reply's tokens
    fault: str = ""  # why the row keeps its own text

    def answered(self, reply: Sequence[int]) -> list[Group]:
        """Returns each model's group. The reply's ids stay as they were drawn, and only they are supervised."""
        ids, groups = torch.tensor(reply), []
        for prompt in self.prompts:
            assert prompt.position_ids is not None
            further = prompt.position_ids[..., -1:] + torch.arange(1, len(ids) + 1)  # as in generation
            sample = replace(
                prompt,
                input_ids=torch.cat([prompt.input_ids, ids]),
                supervised=torch.arange(len(prompt) + len(ids)) >= len(prompt),
                position_ids=torch.cat([prompt.position_ids, further], -1),
            )
            groups.append(Group((sample,), is_generated=True))
        return groups


def find_question(setup: DataSetup, row: int, encoded: EncodedRow) -> Question:
    """Every rank of the row's replica comes to the same result. What may fail on only one of them is raised."""
    trained, prompts, room = encoded.groups(), list[EncodedSample](), setup.seq_length
    if trained[0].targets is not None:
        return _without(setup, row, "is not a question with a reply.")
    with _naming(setup, row):
        (sample,) = setup.encoder.read(setup.datasets["train"], row)
        _check_same(setup.encoder.encode(sample).input_ids[: len(trained[0])], trained[0].sequences[0])
        most_tokens = setup.seq_length, setup.encoders[1].steady_length
        for encoder, group, most in zip(setup.encoders, trained, most_tokens, strict=True):
            grounded = encoder.grounded(sample)
            try:
                question, _ = question_and_reference(encoder, grounded)
            except BadSample as error:
                return _without(setup, row, error)
            prompt = encoder.encode_whole(question, as_prompt=True)
            room = min(room, most - len(prompt)) if most else room
            if prompt.is_partial or room < 1:
                return _without(setup, row, "has a question that leaves no room for a reply.")
            if [len(x.tokens) for x in prompt.media] != [len(x.tokens) for x in group.media]:  # They are under way.
                return _without(setup, row, "has media after its last question.")
            prompts += ready_to_send(Group((prompt,)), encoder, setup.videos).sequences
    return Question(tuple(prompts), room)


def prompt_for(setup: DataSetup, row: int, found: EncodedSample, layout: Layout) -> Prompt:
    """Returns the student's prompt, which was `found` before, with this rank's share of its media decoded."""
    with _naming(setup, row):
        (sample,) = setup.encoder.read(setup.datasets["train"], row)
        prompt = make_prompt(setup, row, question_and_reference(setup.encoder, sample)[0], layout)
        _check_same(prompt.encoded.input_ids, found)
    return prompt


def _check_same(ids: torch.Tensor, earlier: EncodedSample) -> None:
    """A replica's ranks each read the row, and might otherwise differ."""
    if not ids.equal(earlier.input_ids):
        raise BadSample("has other tokens than when its step was built. A row must be the same each time it is read.")


def _without(setup: DataSetup, row: int, cause: object) -> Question:
    return Question(fault=str(setup.finding("train", row, "notice", cause)))


@contextlib.contextmanager
def _naming(setup: DataSetup, row: int) -> Iterator[None]:
    """The row was sound when its step was built, so it cannot be skipped any more."""
    try:
        yield
    except BadSample as error:
        raise UserError(
            f"--kd-on-policy cannot read a row again: {setup.finding('train', row, 'bad', error)}"
        ) from None
