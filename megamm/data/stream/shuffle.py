"""Permutations from a hash: NumPy's generators may change between releases, and a saved position must not."""

import numpy as np

_SORTED_UP_TO = 2**16
_ROUNDS = 6


def permutation(count: int, *key: int) -> np.ndarray:
    return np.argsort(hashed(np.arange(count), *key), kind="stable")


def hashed(values: np.ndarray, *key: int) -> np.ndarray:
    return _splitmix64(values.astype(np.uint64) + _salt(*key))


def permuted(places: np.ndarray, count: int, *key: int) -> np.ndarray:
    """Returns some places of a permutation of `count`, without the time and memory for all of it.

    A Feistel network permutes the next even power of two. What lands beyond `count` goes through it again.
    """
    if count <= _SORTED_UP_TO:
        return permutation(count, *key)[places]
    half = ((count - 1).bit_length() + 1) // 2
    shift, mask = np.uint64(half), np.uint64(2**half - 1)
    salts = [_salt(*key, number) for number in range(_ROUNDS)]
    values, pending = places.astype(np.uint64), np.ones(len(places), dtype=bool)
    while pending.any():
        left, right = values[pending] >> shift, values[pending] & mask
        for salt in salts:
            left, right = right, left ^ (_splitmix64(right + salt) & mask)
        values[pending] = left << shift | right
        pending = values >= count
    return values.astype(np.int64)


def _salt(*key: int) -> np.ndarray:
    salt = np.zeros(1, dtype=np.uint64)
    for number in key:
        salt = _splitmix64(salt + np.uint64(number))
    return salt


def _splitmix64(x: np.ndarray) -> np.ndarray:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
