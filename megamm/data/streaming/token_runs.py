"""Divides Megatron's token ids into runs of documents, and copies one run as a small `.bin` and `.idx`."""

import functools
from pathlib import Path

from megamm.data.sources.containers.token_rows import TokenIndex, has_index
from megamm.data.streaming.row_groups import Run
from megamm.data.streaming.shard_bytes import ShardBytes
from megamm.storage import AnyPath, RemotePath


class TokenRuns:
    """A file may have a billion documents, so its runs are made as they are asked for."""

    def __init__(self, index: TokenIndex, piece_rows: int) -> None:
        self._index, self._firsts = index, range(0, max(len(index), 1), piece_rows)

    def __len__(self) -> int:
        return len(self._firsts)

    def __getitem__(self, number: int) -> Run:
        first = self._firsts[number]
        documents = range(first, min(first + self._firsts.step, len(self._index)))
        bounds = self._index.bounds(documents)
        return Run(documents, first, int(bounds[0]), int(bounds[-1]))

    def copy(self, shard: ShardBytes, run: Run, path: Path) -> None:
        path.with_suffix(".idx").write_bytes(self._index.excerpt(self._index.bounds(run.groups)))
        with path.open("wb") as file:
            shard.copy(run.start, run.stop, file)


def token_runs(shard: ShardBytes, piece_rows: int) -> TokenRuns | None:
    """Returns None for any other kind of shard."""
    index = _index_of(shard.path, shard.size, shard.identity)
    return None if index is None else TokenRuns(index, piece_rows)


@functools.lru_cache(maxsize=256)
def _index_of(path: AnyPath, size: int, identity: str) -> TokenIndex | None:
    if not has_index(path):
        return None
    beside = path.with_suffix(".idx")
    index = TokenIndex(beside.pinned() if isinstance(beside, RemotePath) else beside)
    index.check_tokens(path, size)
    return index
