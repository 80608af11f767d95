"""A drawn token is what transformers' warpers and `torch.multinomial` give from the reply's own stream."""

import pytest
import torch

from megamm.replies.engine import Reply
from megamm.replies.sampling import Sampler, row_seed

LOGITS = 2 * torch.randn(5, 12, 300, generator=torch.Generator().manual_seed(0))  # [rows, places, vocabulary]


def written(sampler, starts):
    """Row r joins the batch in pass `starts[r]`."""
    replies = {row: Reply(row, torch.zeros(1), torch.zeros(())) for row in starts}
    for now in range(max(starts.values()) + 12):
        running = [reply for row, reply in replies.items() if 0 <= now - starts[row] < 12]
        logits = torch.stack([LOGITS[reply.key, len(reply.tokens)] for reply in running])
        for reply, token in zip(running, sampler(logits, running).tolist(), strict=True):
            reply.tokens.append(token)
    return {row: reply.tokens for row, reply in replies.items()}


def plain(row, temperature, top_k, top_p):
    stream, tokens = torch.Generator().manual_seed(row_seed(7, row)), []
    for logits in LOGITS[row] / temperature:
        ordered = logits.sort(descending=True).values[:top_k]
        before = ordered.softmax(0).cumsum(0) - ordered.softmax(0)
        least = ordered[before < (top_p or 2)][-1]
        chances = logits.masked_fill(logits < least, -torch.inf).softmax(0)
        tokens.append(int(torch.multinomial(chances, 1, generator=stream)))
    return tokens


@pytest.mark.parametrize("settings", [(1, None, None), (0.7, 5, None), (1.5, None, 0.6), (2.0, 40, 0.8)])
def test_a_reply_is_drawn_from_its_own_stream_whatever_runs_beside_it(settings):
    sampler, state = Sampler(7, *settings), torch.get_rng_state()
    expected = {row: plain(row, *settings) for row in range(5)}
    assert written(sampler, dict.fromkeys(range(5), 0)) == expected
    assert written(sampler, {4: 0, 1: 3, 0: 3, 3: 9, 2: 14}) == expected
    assert written(Sampler(8, *settings), dict.fromkeys(range(5), 0)) != expected
    assert torch.equal(state, torch.get_rng_state())


def test_what_is_penalized_away_is_never_drawn():
    sampler = Sampler(7, 5.0, penalized=lambda logits, _: logits.index_fill(1, torch.arange(3, 300), -torch.inf))
    assert set(written(sampler, {0: 0})[0]) <= {0, 1, 2}
