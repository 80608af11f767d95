"""Restarted ranks meet under new keys, also when their nodes have counted the restarts differently."""

import torch.distributed as dist

from megamm.training.ranks.attempts import join_attempt


def test_nodes_find_each_other_after_one_has_restarted_more_often(monkeypatch):
    store, abandoned = dist.HashStore(), []

    def join(rank, restarts):
        monkeypatch.setenv("GROUP_RANK", str(rank // 2))
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        return join_attempt(store, rank, abandoned.append)

    (first,) = {join(rank, 0) for rank in (0, 1, 2)}  # Rank 3 dies in its imports, and in its next start both do.
    assert abandoned == []
    (second,) = {join(3, 2), join(2, 2), join(0, 1), join(1, 1)}
    assert abandoned == [first] and second != first
    (third,) = {join(0, 1), join(1, 1), join(2, 3), join(3, 3)}  # A restart for a new node is not counted.
    assert abandoned == [first, second] and third not in (first, second)
