"""The trees whose leaves' best actions earn most (Athey and Wager, 2021), for each number of leaves.

A row has a gain for each treatment, and gains nothing under the control. One pass adds the rows to a histogram for
each pair of features. Every split of the first feature is then tried with every split of the second on each of its
sides, which is exact at depth 2. A deeper tree keeps the root of the best such tree, and searches each side again.

A cell is (rows, each treatment's gain). The gains are rounded so that every sum is exact, whatever its order.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.cuts import BinProfile
from spark_uplift.bins.layout import LEVEL_SET_BYTES, MISSING_BIN, N_BINS, NODE
from spark_uplift.numerics.jit import inline, kernel
from spark_uplift.tables.snapshot import Snapshot
from spark_uplift.trees.routing import Trees

FEW_LEVELS = 8  # Every subset of a category with no more levels is tried.
NO_FOLD = 255

_ROWS_AT_ONCE = 1 << 14
_JOB_BYTES = 32 << 20


class Node(NamedTuple):
    """A split. A leaf is None."""

    feature: int
    goes_left: np.ndarray  # By bin.
    left: "Node | None" = None
    right: "Node | None" = None


Family = list[tuple[float, Node | None]]  # The best tree and its gain, with at most 1, 2, ... leaves.
Path = tuple[tuple[int, np.ndarray], ...]  # Features, each with the bins that a row must be in.


class Walk(NamedTuple):
    """Splits of a feature as steps that each move one bin to the left (+1) or back (-1)."""

    bin: np.ndarray
    sign: np.ndarray
    charge: (
        np.ndarray
    )  # Taken off the split's gain. Infinite at a step on the way from one split to the next.

    @classmethod
    def through(cls, lefts: np.ndarray, charges: np.ndarray | float = 0.0) -> Self:
        """`lefts[split, bin]`"""
        moves = np.diff(lefts.astype(float), axis=0, prepend=0)
        split, moved = np.nonzero(moves)
        arrives = np.diff(split, append=len(lefts)) > 0
        charge = np.where(arrives, np.broadcast_to(charges, len(lefts))[split], np.inf)
        return cls(np.ascontiguousarray(moved), moves[split, moved], charge)


@lru_cache(maxsize=1024)
def _every_split(occupied: bytes, categorical: bool) -> Walk:
    bins = np.flatnonzero(np.frombuffer(occupied, bool))
    if categorical:  # In Gray's order, with the last level always on the right.
        codes = np.arange(1, 1 << max(len(bins) - 1, 0))[:, None]
        chosen: np.ndarray = (codes ^ codes >> 1) >> np.arange(len(bins)) & 1
    else:
        chosen = np.tri(max(len(bins) - 1, 0), len(bins))
        if occupied[MISSING_BIN]:  # And back again, with the missing values on the right.
            chosen = np.vstack([chosen, chosen[:0:-1] * (bins != MISSING_BIN)])
    lefts = np.zeros((len(chosen), len(occupied)), bool)
    lefts[:, bins] = chosen
    return Walk.through(lefts)


def _likely_splits(cells: np.ndarray, noise: float) -> Walk:
    """Of many levels: each alone, and those that most prefer some action to the one that is best overall.

    The luckiest of many levels gain much by chance, so such a set is charged a standard error for each.
    """
    bins = np.flatnonzero(cells[:, 0])
    gains, errors = cells[bins] * (np.arange(cells.shape[1]) > 0), np.sqrt(cells[bins, 0])
    best = gains.sum(axis=0).argmax()
    preferences = np.delete(gains - gains[:, best, None], best, axis=1) / errors[:, None]
    ranks = preferences.argsort(axis=0, kind="stable").argsort(axis=0)
    sets = np.vstack([rank <= np.arange(len(bins) - 1)[:, None] for rank in ranks.T])
    lefts = np.zeros((len(bins) + len(sets), len(cells)), bool)
    lefts[:, bins] = np.vstack([np.eye(len(bins), dtype=bool), sets])
    charges = noise * np.minimum((sets * errors).sum(axis=1), (~sets * errors).sum(axis=1))
    return Walk.through(lefts, np.append(np.zeros(len(bins)), charges))


@kernel
def _add_pairs(
    bins: np.ndarray, rows: np.ndarray, first: np.ndarray, cells: np.ndarray, histogram: np.ndarray
) -> None:
    """`histogram` is [a row's `first`, feature, bin, channel]."""
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        for feature in range(len(bins)):
            column = bins[feature]
            for i in range(start, min(start + _ROWS_AT_ONCE, len(rows))):
                cell = histogram[first[i], feature, column[rows[i]]]
                for channel in range(len(cell)):
                    cell[channel] += cells[i, channel]


@inline
def _best_split(
    side: np.ndarray, whole: np.ndarray, walk: Walk, ends: np.ndarray, min_leaf: int, left: np.ndarray
) -> tuple[float, int]:
    """The gain and the step of the best split of `side[feature, bin, channel]`."""
    best, chosen = -np.inf, -1
    for feature in range(len(ends) - 1):
        for channel in range(len(left)):
            left[channel] = 0
        for step in range(ends[feature], ends[feature + 1]):
            cell, sign = side[feature, walk.bin[step]], walk.sign[step]
            left[0] += sign * cell[0]
            on_left = on_right = 0.0
            for channel in range(1, len(left)):
                left[channel] += sign * cell[channel]
                on_left, on_right = max(on_left, left[channel]), max(on_right, whole[channel] - left[channel])
            gain = on_left + on_right - walk.charge[step]
            if gain > best and min_leaf <= left[0] <= whole[0] - min_leaf:
                best, chosen = gain, step
    return best, chosen


@kernel
def _scan(
    histogram: np.ndarray,
    root: Walk,
    walk: Walk,
    ends: np.ndarray,
    min_leaf: int,
    sides: np.ndarray,
    room: np.ndarray,
    gains: np.ndarray,
    chosen: np.ndarray,
) -> None:
    """For each step of the root, fills `gains[step, side, (as a leaf, split)]` and the `chosen[step, side]` step of
    `walk`, which joins the features' walks at `ends`. All rows begin on the right of `sides[side, feature, bin]`."""
    whole = room[0]
    for step in range(len(root.bin)):
        moved, sign = histogram[root.bin[step]], root.sign[step]
        for feature in range(moved.shape[0]):
            for position in range(moved.shape[1]):
                for channel in range(moved.shape[2]):
                    sides[0, feature, position, channel] += sign * moved[feature, position, channel]
                    sides[1, feature, position, channel] -= sign * moved[feature, position, channel]
        for side in range(2 if root.charge[step] < np.inf else 0):
            best = 0.0
            for channel in range(len(whole)):
                whole[channel] = 0
                for position in range(moved.shape[1]):
                    whole[channel] += sides[side, 0, position, channel]
                best = max(best, whole[channel] * (channel > 0))
            if whole[0] >= min_leaf:
                split, chosen[step, side] = _best_split(sides[side], whole, walk, ends, min_leaf, room[1])
                gains[step, side, 0], gains[step, side, 1] = best, split


def _best_of(families: Iterable[Family]) -> Family:
    """Among equals the smaller tree wins, and then the first."""
    families, best = list(families), Family()
    for size in range(max(map(len, families))):
        options = [*best[-1:], *(family[size] for family in families if size < len(family))]
        best.append(max(options, key=lambda option: option[0]))
    return best


@dataclass(frozen=True)
class Search:
    profile: BinProfile
    cells: Callable[[Block], np.ndarray]  # [channel, row]
    n_channels: int
    min_leaf: int
    noise: float  # The standard deviation of a row's gain.

    def _walk(self, feature: int, cells: np.ndarray) -> Walk:
        categorical = bool(self.profile.categorical[feature])
        if categorical and self.profile.n_bins[feature] - 2 > FEW_LEVELS and cells[:, 0].any():
            return _likely_splits(cells, self.noise)
        return _every_split((cells[:, 0] > 0).tobytes(), categorical)

    def _node(self, feature: int, walk: Walk, step: int, rows: np.ndarray) -> Node:
        """Values that these `rows` by bin lack go with the larger side, unless their order places them."""
        left = np.bincount(walk.bin[: step + 1], walk.sign[: step + 1], N_BINS) > 0
        rows = np.append(rows, np.zeros(N_BINS - len(rows)))
        unplaced = rows == 0
        if not self.profile.categorical[feature]:
            unplaced[1:], left[1:] = False, np.arange(1, N_BINS) <= np.flatnonzero(left)[-1]
        return Node(feature, np.where(unplaced, 2 * rows[left].sum() >= rows.sum(), left))

    def family(self, root: int, histogram: np.ndarray, depth: int) -> Family:
        """Of the trees that begin with a split of `root`, from `histogram[its bin, feature, bin, channel]`."""
        totals, first = histogram.sum(axis=0), self._walk(root, histogram[:, 0].sum(axis=1))
        walks = [self._walk(feature, cells) for feature, cells in enumerate(totals)] if depth > 1 else []
        ends = np.cumsum([0, *(len(walk.bin) for walk in walks)])
        joined = Walk(*map(np.concatenate, zip(*walks or [first], strict=True)))
        gains, chosen = np.full((len(first.bin), 2, 2), -np.inf), np.zeros((len(first.bin), 2), np.int64)
        sides, room = np.stack([0 * totals, totals]), np.empty((2, self.n_channels))
        _scan(histogram, first, joined, ends, self.min_leaf, sides, room, gains, chosen)

        def tree(step: int, splits: tuple[int, int]) -> Node:
            top = self._node(root, first, step, histogram[:, 0, :, 0].sum(axis=1))
            children: list[Node | None] = [None, None]
            for side in np.flatnonzero(splits):
                feature = int(np.searchsorted(ends, chosen[step, side], "right")) - 1
                rows = histogram[top.goes_left[: len(histogram)] != side, feature, :, 0].sum(axis=0)
                children[side] = self._node(feature, walks[feature], chosen[step, side] - ends[feature], rows)
            return top._replace(left=children[0], right=children[1])

        family: Family = [(max(totals[0, :, 1:].sum(axis=0).max(), 0), None)]
        for shapes in [[(0, 0)], [(1, 0), (0, 1)], [(1, 1)]][: 2**depth - 1]:
            family.append(family[-1])
            for splits in shapes:
                earned = gains[:, 0, splits[0]] + gains[:, 1, splits[1]] - first.charge
                if earned.max(initial=-np.inf) > family[-1][0]:
                    family[-1] = earned.max(), tree(int(earned.argmax()), splits)
        return family

    def run(self, snapshot: Snapshot, folds: np.ndarray, max_depth: int) -> list[Family]:
        """`folds` gives each bag's fold, or NO_FOLD. The families of all the folds' rows, and then of those that
        leave out each fold. There is none of these if all are one fold."""
        n_folds = int(folds[folds != NO_FOLD].max()) + 1
        (families,) = self._level(snapshot, [((), folds)], min(max_depth, 2))
        bags = [np.where((folds == NO_FOLD) | (folds == out), NO_FOLD, 0) for out in range(-1, n_folds)]
        return self._deepened(snapshot, [((), own) for own in bags[: len(families)]], families, max_depth)

    def _deepened(
        self, snapshot: Snapshot, places: list[tuple[Path, np.ndarray]], families: list[Family], depth: int
    ) -> list[Family]:
        roots = {i: root for i, family in enumerate(families) if depth > 2 and (root := family[-1][1])}
        if not roots:
            return families
        sides = [
            ((*places[i][0], (root.feature, allowed)), places[i][1])
            for i, root in roots.items()
            for allowed in (root.goes_left, ~root.goes_left)
        ]
        found = [family for (family,) in self._level(snapshot, sides, 2)]
        found, families = self._deepened(snapshot, sides, found, depth - 1), families.copy()
        for (i, root), lefts, rights in zip(roots.items(), found[::2], found[1::2], strict=True):
            joined: list[Any] = [
                [(-np.inf, None)] * size
                + [(gain + more, root._replace(left=left, right=right)) for more, right in rights]
                for size, (gain, left) in enumerate(lefts, 1)
            ]
            families[i] = _best_of([families[i], *joined])
        return families

    def n_bytes(self, n_folds: int, depth: int) -> int:
        """Of one root's histogram."""
        width, n_bins = len(self.profile.n_bins) if depth > 1 else 1, int(self.profile.n_bins.max())
        return n_folds * width * n_bins**2 * self.n_channels * 8

    def _level(
        self, snapshot: Snapshot, places: Sequence[tuple[Path, np.ndarray]], depth: int
    ) -> list[list[Family]]:
        """One pass. For each place, the families of its rows and of those that leave out each of its folds."""
        n_features, jobs = len(self.profile.n_bins), []
        n_folds = int(places[0][1][places[0][1] != NO_FOLD].max()) + 1
        n_jobs = max(
            -(-snapshot.n_workers // len(places)), n_features * self.n_bytes(n_folds, depth) // _JOB_BYTES
        )
        shares = np.array_split(np.arange(n_features), min(n_jobs, n_features))
        for path, folds in places:
            jobs += [_Job(self, path, folds, n_folds, depth, roots.tolist()) for roots in shares]
        by_root = [found for job in snapshot.aggregate(jobs, "searching for rules") for found in job]
        return [
            [_best_of(families) for families in zip(*by_root[first : first + n_features], strict=True)]
            for first in range(0, len(by_root), n_features)
        ]


class _Job(NamedTuple):
    """A piece is the histogram of one root feature with every other."""

    search: Search
    path: Path
    folds: np.ndarray
    n_folds: int
    depth: int
    roots: list[int]

    @property
    def most_bytes(self) -> int:
        return len(self.roots) * self.search.n_bytes(self.n_folds, self.depth)

    def _empty(self, root: int) -> np.ndarray:
        """[fold, the root's bin, feature, bin, channel]"""
        n_bins = self.search.profile.n_bins
        inner = n_bins if self.depth > 1 else n_bins[[root]]
        return np.zeros((self.n_folds, n_bins[root], len(inner), inner.max(), self.search.n_channels))

    def partials(self, partition: Sequence[Block]) -> list[bytes]:
        histograms = list(map(self._empty, self.roots))
        for block in partition:
            fold = self.folds.astype(np.uint32).take(block.bag)
            kept = fold != NO_FOLD
            for feature, allowed in self.path:
                kept &= allowed.take(block.bins[feature])
            rows = np.flatnonzero(kept).astype(np.uint32)
            cells, fold = self.search.cells(block).T.take(rows, axis=0), fold.take(rows)
            for root, histogram in zip(self.roots, histograms, strict=True):
                first = fold * np.uint32(histogram.shape[1]) + block.bins[root].take(rows)
                inner = block.bins if self.depth > 1 else block.bins[root : root + 1]
                _add_pairs(inner, rows, first, cells, histogram.reshape(-1, *histogram.shape[2:]))
        return [histogram.tobytes() for histogram in histograms]

    def finish(self, piece: int, partials: Iterable[bytes]) -> list[Family]:
        by_fold = self._empty(root := self.roots[piece])
        for partial in partials:
            by_fold += np.frombuffer(partial).reshape(by_fold.shape)
        whole, left_out = by_fold.sum(axis=0), by_fold if self.n_folds > 1 else ()
        return [self.search.family(root, whole - fold, self.depth) for fold in (0, *left_out)]


def flattened(root: Node | None, categorical: np.ndarray) -> Trees:
    found, left = [root], []
    for node in found:
        left.append(len(found) if node else -1)
        found += [node.left, node.right] if node else []
    nodes, level_sets = np.zeros(len(found), NODE), np.zeros((len(found) + 1, LEVEL_SET_BYTES), np.uint8)
    for i, node in enumerate(found):
        if node and categorical[node.feature]:
            nodes[i], level_sets[i + 1] = (
                (0, i + 1, node.feature, 0, N_BINS - 1),
                np.packbits(~node.goes_left, bitorder="little"),
            )
        elif node:
            shift = int(not node.goes_left[MISSING_BIN])
            nodes[i] = 0, 0, node.feature, shift, np.flatnonzero(node.goes_left)[-1] - shift
    return Trees.arranged(nodes, np.array(left), level_sets, np.zeros(1, np.int64))[0]
