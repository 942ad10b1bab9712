"""Numbering the copies of each row as the rows stream past."""

import numpy as np

from spark_uplift.numerics.jit import kernel


@kernel
def _count_in(keys: np.ndarray, amounts: np.ndarray, table: np.ndarray, before: np.ndarray) -> int:
    """Add to an open-addressed table of (key, count), noting each count before. Returns the new keys."""
    mask = np.uint64(len(table) - 1)
    added = 0
    for i in range(len(keys)):
        slot = (keys[i] >> np.uint64(1)) & mask
        while table[slot, 0] != 0 and table[slot, 0] != keys[i]:
            slot = (slot + np.uint64(1)) & mask
        added += table[slot, 0] == 0
        table[slot, 0] = keys[i]
        before[i] = table[slot, 1]
        table[slot, 1] += amounts[i]
    return added


class CopyCounter:
    """Counts uint64 hashes, all but their lowest bit."""

    def __init__(self) -> None:
        self._table, self._n_keys = np.zeros((1, 2), np.uint64), 0

    def _add(self, keys: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        before = np.empty_like(keys)
        self._n_keys += _count_in(keys, amounts, self._table, before)
        return before

    def count(self, hashes: np.ndarray, amount: int = 1) -> np.ndarray:
        """How often each hash has been counted before."""
        if (needed := 3 * (self._n_keys + len(hashes)) // 2) >= len(self._table):
            keys, counts = self._table[self._table[:, 0] != 0].T.copy()
            self._table, self._n_keys = np.zeros((1 << needed.bit_length(), 2), np.uint64), 0
            self._add(keys, counts)
        return self._add(hashes | np.uint64(1), np.full(len(hashes), amount, np.uint64))  # 0 is a free slot.
