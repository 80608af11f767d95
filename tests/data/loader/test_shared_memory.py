"""A worker uses a block of shared memory again only once the trainer has dropped all that was in it."""

import gc
from types import SimpleNamespace

import torch

from megamm.data.loader.workers import Workers


def filled(setup, value):
    return {"first": torch.full((2**19,), float(value)), "second": torch.full((8,), value)}


def test_a_result_stays_whole_while_any_view_of_it_lives_and_its_block_is_then_used_again():
    workers = Workers(SimpleNamespace(datasets={}), 1)
    try:
        views = [workers.submit(filled, value).result()["second"][2:4] for value in range(3)]
        gc.collect()
        workers.submit(filled, 3).result()
        assert [view.tolist() for view in views] == [[0, 0], [1, 1], [2, 2]]

        # This mapping of the first block outlives the result, and so shows what the worker writes there next.
        mapped = torch.empty(0).set_(next(x for x in gc.get_objects() if is_block_of(x, views[0])).untyped_storage())
        del views[0]
        gc.collect()
        assert workers.submit(filled, 4).result()["first"].unique().tolist() == [4]
        assert mapped[0] == 4
        assert [view.tolist() for view in views] == [[1, 1], [2, 2]]
    finally:
        workers.kill()


def is_block_of(block, view):
    is_block = type(block) is torch.Tensor and block.dtype == torch.uint8 and block.is_cpu and block.is_shared()
    return is_block and 0 <= view.data_ptr() - block.data_ptr() < len(block)
