"""The start of a streamed set as an ordinary one, for the commands that look at data without training on it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megamm.data.sources.dataset import Dataset, File, Source
from megamm.data.stream.packs import StreamOptions
from megamm.data.streaming.buffers import Filling
from megamm.data.streaming.pieces import fetch_piece, reopened
from megamm.data.streaming.shard_list import StreamedSet
from megamm.data.streaming.shard_order import Cursor, Piece, ShardOrder
from megamm.data.streaming.shard_stream import stream_sources
from megamm.errors import UserError


@dataclass
class _PieceRows:
    dataset: StreamedSet
    piece: Piece
    name: str
    digest: str = ""

    def __len__(self) -> int:
        return len(self.piece.rows)

    def __getitem__(self, index: int) -> Any:
        with reopened(self.dataset, self.piece, is_expected=False) as file:
            return file[index]

    def where(self, index: int) -> str:
        with reopened(self.dataset, self.piece, is_expected=False) as file:
            return file.where(index)


def first_rows(dataset: StreamedSet, options: StreamOptions, by_source: bool, whole: bool = False) -> Dataset:
    """Returns each stream's first buffer, whose packs are then the run's own, or with `whole` all of them."""

    def fetch(cursors: Sequence[Cursor]) -> Callable[[], list[Piece]]:
        return lambda: [fetch_piece(dataset, cursor)[0] for cursor in cursors]

    pieces: list[Piece] = []
    for number, sources in enumerate(stream_sources(dataset, by_source)):
        order = ShardOrder(dataset, sources, options, number)
        frontier = order.start(0)
        while frontier.cursors:
            frontier, _, more = Filling(dataset, order, fetch, frontier, options.window_rows).finish(0)
            pieces += more
            if not whole:
                break
    files = defaultdict(list)
    for piece in sorted(pieces, key=lambda piece: piece.rows.start):
        shard, selected = dataset.shards[piece.cursor.shard], np.flatnonzero(dataset.in_split(piece.rows))
        rows, locator = _PieceRows(dataset, piece, shard.path.name), shard.options.locator(shard.path.parent)
        files[dataset.source_of(piece.cursor.shard)].append(File(rows, locator, 0, selected, shard.options.columns))
    found = Dataset(
        [Source(x.name, tuple(files[n]), x.weight, x.share, x.weighs_rows) for n, x in enumerate(dataset.sources)]
    )
    if not found:
        raise UserError(dataset.explain_no_rows(range(len(dataset.sources))))
    return found
