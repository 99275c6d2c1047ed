"""Randomness as a pure function of counters, so that any row of any epoch can be drawn without the ones before it."""

import numpy as np

_FEISTEL_ROUNDS = 6


def random_bits(first: np.ndarray | int, *others: np.ndarray | int) -> np.ndarray:
    """Return 64 bits for each combination of the keys, by SplitMix64's finaliser and without NumPy's RNG."""
    bits = np.zeros(1, np.uint64)
    for key in (first, *others):
        bits = (bits ^ np.asarray(key).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
        bits ^= bits >> 31
    return bits


def below(bits: np.ndarray, limit: np.ndarray | int) -> np.ndarray:
    """Return integers from 0 up to but not including `limit`, and 0 where the limit is not positive."""
    return (bits >> 1).astype(np.int64) % np.maximum(limit, 1)


def chance(bits: np.ndarray, probability: float) -> np.ndarray:
    return (bits >> 11) < int(probability * 2**53)


def shuffled(indices: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
    """Return where each index lands in its key's permutation of `range(size)`, by a cycle-walking Feistel network."""
    half = max((size - 1).bit_length() + 1, 4) // 2
    mask = np.uint64(2**half - 1)
    round_keys = random_bits(keys, np.arange(_FEISTEL_ROUNDS)[:, None])
    values = indices.astype(np.uint64)
    pending: np.ndarray = np.arange(len(indices))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for key in round_keys[:, pending]:
            left, right = right, left ^ (random_bits(key ^ right) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)
