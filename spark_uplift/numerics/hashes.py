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
    arrays = np.broadcast_arrays(*keys)
    hashes = np.zeros(arrays[0].size, np.uint64)
    for array in arrays:
        _fold_in(hashes, array.astype(np.uint64, order="C").reshape(-1))
    return hashes.reshape(arrays[0].shape)
