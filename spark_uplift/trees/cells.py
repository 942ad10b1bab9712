"""Making cells and adding them up."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from spark_uplift.bins.blocks import CHUNK_ROWS, Block
from spark_uplift.bins.layout import N_BAGS
from spark_uplift.numerics.jit import kernel
from spark_uplift.numerics.lanes import add_row
from spark_uplift.trees.targets import Target, fill_cells

_LINE_WORDS = 8  # In a cache line.
_spare = threading.local()


def _aligned_zeros(n_words: int) -> np.ndarray:
    raw = np.zeros(n_words + _LINE_WORDS, np.int64)
    return raw[-raw.ctypes.data // 8 % _LINE_WORDS :][:n_words]


def zero_cells(n_cells: int, target: Target) -> np.ndarray:
    """Aligned, so that a cell of four channels does not straddle two cache lines."""
    return _aligned_zeros(n_cells * len(target.units)).reshape(n_cells, len(target.units))


@contextmanager
def borrowed_cells(n_cells: int, target: Target) -> Iterator[np.ndarray]:
    """Zeroed cells, which the borrower leaves zeroed. Fresh pages would cost more than filling them does.

    After an exception they may be dirty, so they are not lent again.
    """
    words, n_words = vars(_spare).pop("words", None), n_cells * len(target.units)
    if words is None or len(words) < n_words:
        words = _aligned_zeros(n_words)
    yield words[:n_words].reshape(n_cells, len(target.units))
    _spare.words = words


@kernel
def _sum_bags(chunks: Any, arm: Any, values: Any, cells: np.ndarray, sums: np.ndarray, units: Any) -> None:
    for chunk in range(len(chunks.bag)):
        start, stop = chunks.start[chunk], chunks.start[chunk + 1]
        fill_cells(values, start, stop, cells)
        arms, bag_sums = arm[start:stop], sums[chunks.bag[chunk]]
        for i in range(len(arms)):  # Into four copies, or each addition would wait for the one before.
            add_row(bag_sums, 4 * np.int64(arms[i]) + (i & 3), cells, i, units)


def sum_bags(block: Block, target: Target, n_arms: int) -> np.ndarray:
    """Sums of shape [bag, arm, channel]."""
    sums = np.zeros((N_BAGS, 4 * n_arms, len(target.units)), np.int64)
    _sum_bags(block.chunks, block.arm, target.read(block), zero_cells(CHUNK_ROWS, target), sums, target.units)
    return sums.reshape(N_BAGS, n_arms, 4, -1).sum(axis=2)
