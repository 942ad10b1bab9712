"""Random numbers that belong to a row: a pure function of the seed, the row's id and the draw's turn."""

import math

import numpy as np

from spark_uplift.numerics.hashes import combine, hash_of
from spark_uplift.numerics.jit import inline, kernel

# Separate streams, so that equal seeds tie a table's rows neither to its structure nor to a model's samples.
ROWS, STRUCTURE, CALIBRATION = 0xD47A0001, 0xD47A0002, 0xD47A0003


@inline
def _unit(bits: np.uint64) -> float:
    """The top 52 bits as a number strictly between 0 and 1."""
    return (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52


@kernel
def _fill_uniform(rows: np.ndarray, turn: np.uint64, out: np.ndarray) -> None:
    for i in range(len(rows)):
        out[i] = _unit(combine(rows[i], turn))


@kernel
def _fill_normal(rows: np.ndarray, turn: np.uint64, out: np.ndarray) -> None:
    for i in range(len(rows)):  # Box-Muller.
        bits = combine(rows[i], turn)
        angle = 2 * math.pi * _unit(combine(bits, turn))
        out[i] = math.sqrt(-2 * math.log(_unit(bits))) * math.cos(angle)


class Draws:
    """Each call gives one new, independent number for every id.

    The order of the calls fixes the numbers, so it must not depend on the rows at hand.
    """

    def __init__(self, ids: np.ndarray, seed: int, stream: int = ROWS) -> None:
        self._rows = hash_of(hash_of(stream, seed), ids)
        self._turn = 0

    def uniform(self) -> np.ndarray:
        out = np.empty(len(self._rows))
        _fill_uniform(self._rows, self._next_turn(), out)
        return out

    def normal(self) -> np.ndarray:
        out = np.empty(len(self._rows))
        _fill_normal(self._rows, self._next_turn(), out)
        return out

    def bernoulli(self, chance: np.ndarray | float) -> np.ndarray:
        return (self.uniform() < chance).astype(np.int32)

    def choice(self, count: int) -> np.ndarray:
        """A whole number from 0 to count - 1, each as likely."""
        return (self.uniform() * count).astype(np.int32)

    def _next_turn(self) -> np.uint64:
        self._turn += 1
        return np.uint64(self._turn)
