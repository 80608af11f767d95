"""Chooses the tokens that transformers' `generate` would with `do_sample=False`, under the model's own settings."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import NoBadWordsLogitsProcessor, NoRepeatNGramLogitsProcessor, RepetitionPenaltyLogitsProcessor

from megamm.errors import UserError
from megamm.hf.source import HFSource
from megamm.kernels.upload import upload
from megamm.replies.engine import Reply
from megamm.replies.settings import generation_config

# The other settings that change a greedy reply, each with the value at which it does nothing.
_NOT_APPLIED = {
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "sequence_bias": None,
    "stop_strings": None,
    "watermarking_config": None,
}


def setting_not_applied(source: HFSource) -> str | None:
    """Returns the name of a setting of the model's that only transformers' `generate` applies, if it has one."""
    settings = generation_config(source)
    return next((x for x, idle in _NOT_APPLIED.items() if getattr(settings, x, None) not in (None, [], idle)), None)


class Greedy:
    def __init__(self, source: HFSource, flag: str) -> None:
        """Reads the model's generation config. `flag` is what messages call the user of it."""
        settings = generation_config(source)
        if name := setting_not_applied(source):
            raise UserError(
                f"{flag} does not apply `{name}`, which the generation_config.json of {source.name} sets. "
                "Remove it there, or remove the flag."
            )
        vocabulary = source.architecture.sizes.vocabulary
        self._penalty = float(settings.repetition_penalty or 1)
        self._suppressed = [x for x in settings.suppress_tokens or () if x < vocabulary]
        self._suppressed_first = [x for x in settings.begin_suppress_tokens or () if x < vocabulary]
        self._by_row: list[Callable[..., torch.Tensor]] = []  # They read a row's tokens in order, so none is padded.
        if settings.no_repeat_ngram_size:
            self._by_row.append(NoRepeatNGramLogitsProcessor(settings.no_repeat_ngram_size))
        if settings.bad_words_ids:
            self._by_row.append(_without_bad_words(settings, vocabulary, f"{flag}: {source.name}"))

    def __call__(self, logits: torch.Tensor, replies: Sequence[Reply]) -> torch.Tensor:
        return self.penalized(logits, replies).argmax(1)

    def penalized(self, logits: torch.Tensor, replies: Sequence[Reply]) -> torch.Tensor:
        device = logits.device
        if self._penalty != 1:
            logits = RepetitionPenaltyLogitsProcessor(self._penalty)(
                upload(_seen(replies, logits.shape[1]), device), logits
            )
        if self._by_row:
            logits = torch.cat([self._forbidden(row, x) for row, x in zip(logits.split(1), replies, strict=True)])
        if self._suppressed:
            logits = logits.index_fill(1, upload(torch.tensor(self._suppressed), device), -torch.inf)
        if self._suppressed_first and (rows := [row for row, reply in enumerate(replies) if not reply.tokens]):
            places = upload(torch.cartesian_prod(torch.tensor(rows), torch.tensor(self._suppressed_first)), device)
            logits = logits.index_put(places.unbind(1), logits.new_full((), -torch.inf))
        return logits

    def _forbidden(self, logits: torch.Tensor, reply: Reply) -> torch.Tensor:
        ids = upload(torch.cat([reply.prompt_ids, torch.tensor(reply.tokens, dtype=torch.long)])[None], logits.device)
        for processor in self._by_row:
            logits = processor(ids, logits)
        return logits


def _without_bad_words(settings: Any, vocabulary: int, subject: str) -> NoBadWordsLogitsProcessor:
    make = functools.partial(NoBadWordsLogitsProcessor, settings.bad_words_ids, settings.eos_token_id)
    try:
        make()(torch.zeros(1, 1, dtype=torch.long), torch.zeros(1, vocabulary))  # Only a call checks the ids.
    except ValueError as error:
        raise UserError(f"{subject} has wrong `bad_words_ids` ({error}). Mend its generation_config.json.") from None
    return make()  # anew, as it stays on the device of its first call


def _seen(replies: Sequence[Reply], vocabulary: int) -> torch.Tensor:
    """Returns each row's ids, padded with its own first, which is penalised only once all the same."""
    prompts = [reply.distinct_prompt_ids for reply in replies]
    rows = [np.append(ids[ids < vocabulary], reply.tokens) for ids, reply in zip(prompts, replies, strict=True)]
    seen = np.empty((len(rows), max(map(len, rows))), np.int64)
    for padded, ids in zip(seen, rows, strict=True):
        padded[: len(ids)], padded[len(ids) :] = ids, ids[0]
    return torch.from_numpy(seen)
