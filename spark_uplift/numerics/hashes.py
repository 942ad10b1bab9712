"""Stateless pseudo-random numbers: the same inputs give the same bits on every machine."""

import numpy as np
import numpy.typing as npt

from spark_uplift.numerics.jit import inline, kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@inline
def combine(state: np.uint64, value: np.uint64) -> np.uint64:
    """Fold a value into a hash with the SplitMix64 finaliser."""
    bits = (state ^ value) + _GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def _fold_in(hashes: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(hashes)):
        hashes[i] = combine(hashes[i], values[i])


def hash_of(*keys: npt.ArrayLike) -> np.ndarray:
    """Uniform uint64 hashes of integer keys, which broadcast against each other."""
    hashes = np.zeros((), np.uint64)
    for key in keys:
        shape = np.broadcast(hashes, key).shape
        hashes = hashes if hashes.shape == shape else np.full(shape, hashes)
        _fold_in(hashes.reshape(-1), np.broadcast_to(key, shape).astype(np.uint64, order="C").reshape(-1))
    return hashes
