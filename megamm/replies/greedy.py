"""Chooses the tokens that transformers' `generate` would with `do_sample=False`, under the model's own settings."""

from collections.abc import Sequence

import torch
from transformers import NoRepeatNGramLogitsProcessor, RepetitionPenaltyLogitsProcessor

from megamm.errors import UserError
from megamm.hf.source import HFSource
from megamm.kernels.upload import upload
from megamm.replies.engine import Reply
from megamm.replies.settings import generation_config

# The other settings that change a greedy reply, each with the value at which it does nothing.
_NOT_APPLIED = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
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
        ends = settings.eos_token_id
        self.end_tokens: set[int] = {ends} if isinstance(ends, int) else set(ends or ())
        self._penalty, self._ngram = float(settings.repetition_penalty or 1), settings.no_repeat_ngram_size
        self._suppressed = [x for x in settings.suppress_tokens or () if x < source.architecture.sizes.vocabulary]

    def __call__(self, logits: torch.Tensor, replies: Sequence[Reply]) -> torch.Tensor:
        return self.penalized(logits, replies).argmax(1)

    def penalized(self, logits: torch.Tensor, replies: Sequence[Reply]) -> torch.Tensor:
        if self._penalty != 1 or self._ngram:
            seen = [torch.cat([reply.prompt_ids, torch.tensor(reply.tokens, dtype=torch.long)]) for reply in replies]
        if self._penalty != 1:
            distinct = _padded([ids[ids < logits.shape[1]].unique() for ids in seen])
            logits = RepetitionPenaltyLogitsProcessor(self._penalty)(upload(distinct, logits.device), logits)
        if self._ngram:
            forbid, rows = NoRepeatNGramLogitsProcessor(self._ngram), zip(seen, logits.split(1), strict=True)
            logits = torch.cat([forbid(upload(ids[None], logits.device), row) for ids, row in rows])
        if self._suppressed:
            logits = logits.index_fill(1, upload(torch.tensor(self._suppressed), logits.device), -torch.inf)
        return logits


def _padded(rows: Sequence[torch.Tensor]) -> torch.Tensor:
    """Pads each row with its own first id, which is penalised only once all the same."""
    width = max(map(len, rows))
    return torch.stack([torch.cat([ids, ids[:1].expand(width - len(ids))]) for ids in rows])
