import itertools
import math
import random

import torch

from megamm.parallel.pieces import Cut, flat_pieces


def test_any_runs_of_padded_shards_cover_the_whole_tensor_once():
    chance = random.Random(0)
    for _ in range(300):
        shape = [chance.randint(1, 5) for _ in range(chance.randint(1, 4))]
        whole, dim, ranks = torch.randn(shape), chance.randrange(len(shape)), chance.randint(1, 4)
        width = -(-shape[dim] // ranks)
        padded = torch.cat([whole, torch.zeros(*shape[:dim], width * ranks - shape[dim], *shape[dim + 1 :])], dim)
        rebuilt, counts = torch.zeros(shape), torch.zeros(shape)
        for rank, part in enumerate(padded.split(width, dim)):
            cut = Cut(dim, shape[dim], ((0, range(rank * width, min((rank + 1) * width, shape[dim]))),))
            bounds = sorted({0, part.numel(), *(chance.randrange(math.prod(part.shape)) for _ in range(3))})
            for start, stop in itertools.pairwise(bounds):
                for piece in flat_pieces(part.reshape(-1)[start:stop], start, tuple(part.shape), cut):
                    rebuilt[piece.box] = piece.data
                    counts[piece.box] += 1
        assert torch.equal(rebuilt, whole)
        assert counts.eq(1).all()
