"""Muon's routes bring each block to one owner and back to all its holders, with the work spread evenly."""

import itertools
from collections import Counter

import pytest

from megamm.training.optimizers.muon import routes
from megamm.training.optimizers.muon.routes import Block, plan_rounds

RANKS, KEYS = 8, [("weight", number) for number in range(32)]
SHAPES = dict.fromkeys(KEYS, (8, 4))


def planned(shards):
    """Each matrix is cut into that many blocks of rows. The other ranks are replicas."""
    rows = [range(rank % shards * 8 // shards, (rank % shards + 1) * 8 // shards) for rank in range(RANKS)]
    held = [[Block(key, rows[rank], range(4)) for key in KEYS] for rank in range(RANKS)]
    return held, [plan_rounds(held, SHAPES, rank) for rank in range(RANKS)]


@pytest.mark.parametrize(("shards", "limit"), list(itertools.product((1, 2, 8), (64, 2**26))))
def test_ranks_agree_share_the_work_and_keep_their_buffers_small(monkeypatch, shards, limit):
    monkeypatch.setattr(routes, "BATCH_VALUES", limit)
    held, plans = planned(shards)
    for own, rounds in zip(held, plans, strict=True):
        assert sum(len(one.matrices) for one in rounds) == len(KEYS) // RANKS
        updated = [block for one in rounds for block in one.own_blocks]
        updated += [move.block for one in rounds for exchange in one.returns for move in exchange.received]
        assert Counter(updated) == Counter(own)
        for one in rounds:
            gathered = {*one.own_blocks, *(move.block for exchange in one.gathers for move in exchange.received)}
            assert sum(block.values for block in gathered) == 32 * len(one.matrices) <= limit

    collectives = [[x for one in rounds for x in (*one.gathers, *one.returns)] for rounds in plans]
    if limit > 64:
        assert len(collectives[0]) == (1 if shards == 1 else 2)
    for exchanges in zip(*collectives, strict=True):
        for rank, exchange in enumerate(exchanges):
            assert exchange.received == [move for other in exchanges for move in other.sent if move.target == rank]
            assert max(sum(move.block.values for move in moves) for moves in exchange) <= limit


def test_a_matrix_that_one_rank_holds_alone_does_not_travel():
    held = [[Block(key, range(8), range(4)) for key in KEYS[rank::RANKS]] for rank in range(RANKS)]
    (only,) = plan_rounds(held, SHAPES, 3)
    assert (only.own_blocks, only.gathers, only.returns) == (held[3], [], [])
