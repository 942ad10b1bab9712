"""Cutting a ranking into bins that never split a tie and do not depend on the order of the rows."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.numerics.jit import kernel
from spark_uplift.numerics.rank_keys import LAST_KEY, rank_keys
from spark_uplift.tables.snapshot import Snapshot, Summary

EXACT_ROWS = 1_000_000  # Up to here, every distinct score is a point of the curve.
BIN_SHARE = 1 / 8192  # Beyond, a bin holds one distinct score or at most this share of the rows.
_STEP = "ranking the rows"
_FEW_BINS = 16_384
_FIRST_STARTS = np.arange(1 << 16, dtype=np.uint64) << np.uint64(48)


@kernel
def _search(keys: np.ndarray, starts: np.ndarray, found: np.ndarray) -> None:
    # A binary search, one level at a time over a run of rows, so that their memory reads overlap.
    for first in range(0, len(keys), 1024):
        run, at = keys[first : first + 1024], found[first : first + 1024]
        span = np.uint32(len(starts))
        while span > 1:
            half = np.uint32(span // 2)
            for row in range(len(run)):
                at[row] += half * np.uint32(starts[np.uint32(at[row] + half)] <= run[row])
            span = np.uint32(span - half)


@dataclass(frozen=True)
class Bins:
    """Consecutive ranges of rank keys, best scores first. None is empty."""

    starts: np.ndarray
    rows: np.ndarray
    pooled: np.ndarray  # Whether the bin holds more than one distinct score.

    def index(self, keys: np.ndarray) -> np.ndarray:
        found = np.zeros(len(keys), np.uint32)
        _search(keys, self.starts, found)
        return found

    def joined(self, firsts: np.ndarray) -> "Bins":
        """Wider bins, each beginning at one of `firsts`."""
        several = np.diff(firsts, append=len(self.rows)) > 1
        return Bins(self.starts[firsts], np.add.reduceat(self.rows, firsts), self.pooled[firsts] | several)


@dataclass(frozen=True)
class Keys:
    """The rank keys that a block holds under these names, as one ranking."""

    names: tuple[str, ...]
    fold: int | None = None  # To take one fold's alone.
    folds: tuple[Bins, ...] = ()  # To rank by the position among the keys of the row's own fold.

    def of(self, block: Block, name: str) -> np.ndarray:
        keys = block.extra[name]
        if not self.folds:
            return keys
        positions = np.zeros(len(keys))
        for fold, bins in enumerate(self.folds):
            if len(bins.rows):
                own, middles = block.extra["fold"] == fold, np.cumsum(bins.rows) - bins.rows / 2
                positions[own] = (middles / bins.rows.sum())[bins.index(keys[own])]
        return np.where(keys == LAST_KEY, keys, rank_keys(-positions))

    def __call__(self, block: Block) -> np.ndarray:
        """A copy of them all. LAST_KEY stands for none."""
        own = slice(None) if self.fold is None else block.extra["fold"] == self.fold
        keys = np.concatenate([self.of(block, name)[own] for name in self.names])
        return keys[keys != LAST_KEY] if keys.max(initial=0) == LAST_KEY else keys

    def within_folds(self, rows: Snapshot, n_folds: int) -> "Keys":
        """A fold's model learned from the other folds, so its scores run high where the fold's own effect runs
        low. Ranked across folds, even a model that has learned nothing would do worse than chance."""
        return replace(
            self, folds=tuple(fine_bins(rows, replace(self, fold=fold)) for fold in range(n_folds))
        )


def census(block: Block, keys_of: Keys, starts: np.ndarray = _FIRST_STARTS) -> Summary:
    """The rows and the extent of the keys in each bin."""
    (keys := keys_of(block)).sort()
    begin = np.searchsorted(keys, starts)
    rows = np.diff(begin, append=len(keys))
    lowest, highest = np.full(len(starts), LAST_KEY, np.uint64), np.zeros(len(starts), np.uint64)
    lowest[rows > 0], highest[rows > 0] = keys[begin[rows > 0]], keys[(begin + rows - 1)[rows > 0]]
    return {"rows": rows, "lowest": lowest, "highest": highest}


def _even_cuts(lowest: int, highest: int, parts: int) -> np.ndarray:
    step = (highest - lowest) // parts + 1
    return np.uint64(lowest) + np.uint64(step) * np.arange(1, (highest - lowest) // step + 1, dtype=np.uint64)


def _firsts_of_runs(rows: np.ndarray, limit: int) -> np.ndarray:
    firsts, held = [], limit
    for i, count in enumerate(rows.tolist()):
        held += count
        if held > limit:
            firsts.append(i)
            held = count
    return np.array(firsts)


def fine_bins(rows: Snapshot, keys_of: Keys, found: Summary | None = None) -> Bins:
    """One bin for each distinct key of a small table. In a large one, crowded bins are cut until none is left.

    `found` is the first census, if it has shared a pass with other work.
    """
    if rows.n_rows <= EXACT_ROWS:
        keys = rows.reduce(lambda block: [keys_of(block)], list.__add__, _STEP)
        starts, counts = np.unique(np.concatenate(keys), return_counts=True)
        return Bins(starts, counts, np.zeros(len(starts), bool))
    found = found or rows.summarise(partial(census, keys_of=keys_of), _STEP)
    limit = max(1, int(found["rows"].sum() * BIN_SHARE))
    while True:
        counts, lowest, highest = (found[key][found["rows"] > 0] for key in ("rows", "lowest", "highest"))
        crowded = np.flatnonzero((counts > limit) & (lowest < highest))
        if not len(crowded):
            bins = Bins(lowest, counts, lowest < highest)
            return bins if len(counts) <= _FEW_BINS else bins.joined(_firsts_of_runs(counts, limit))
        parts = np.maximum(4 * counts[crowded] // limit, (1 << 15) // len(crowded))
        cuts = map(_even_cuts, lowest[crowded].tolist(), highest[crowded].tolist(), parts.tolist())
        found = rows.summarise(
            partial(census, keys_of=keys_of, starts=np.sort(np.concatenate([lowest, *cuts]))), _STEP
        )


def nearest_firsts(rows: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Zero, and the bins whose beginnings lie nearest to these fractions of the rows."""
    middles = np.cumsum(rows) - rows / 2
    firsts = np.searchsorted(middles, fractions * rows.sum())
    return np.union1d([0], firsts[firsts < len(rows)])


def coarse_firsts(fine: Bins, smallest_arm: int) -> np.ndarray:
    """Where to join fine bins into about a hundred, on which variances are found.

    Each should hold some rows of every arm. Large ties stay apart, and the top is cut finer, since
    AUTOC weighs it most.
    """
    n_bins = 10 * int(np.clip(smallest_arm // 200, 1, 10))
    fractions = np.arange(1, n_bins) / n_bins
    top = 0.5 ** np.arange(1, 5) / n_bins
    firsts = nearest_firsts(fine.rows, np.concatenate([top[top * smallest_arm >= 10], fractions]))
    large = np.flatnonzero(fine.rows * n_bins >= fine.rows.sum())
    return np.union1d(firsts, np.concatenate([large, large[large + 1 < len(fine.rows)] + 1]))
