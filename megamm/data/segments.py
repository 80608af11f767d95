"""Numbers the segments that `--on-long-sample split` makes of a row.

A pack lists samples by key. A whole row's key is its number. A segment's has its own number, from 1, in the bits above.
"""

_ROW_BITS = 64

type Length = int | tuple[int, ...]  # of a row, or of each of its segments


def sample_keys(row: int, samples: int) -> list[int]:
    """Returns the keys of a row that makes so many samples."""
    return [row] if samples == 1 else [key_of(row, segment) for segment in range(1, samples + 1)]


def key_of(row: int, segment: int) -> int:
    return row + (segment << _ROW_BITS)


def row_of(key: int) -> int:
    return int(key) % 2**_ROW_BITS


def segment_of(key: int) -> int:
    """Returns 0 for a whole row."""
    return int(key) >> _ROW_BITS


def with_segment(where: str, key: int) -> str:
    return f"{where}, segment {segment_of(key)}" if segment_of(key) else where
