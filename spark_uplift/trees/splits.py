"""The scan that finds a node's best split from one feature's histogram."""

from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from spark_uplift.bins.cuts import NO_DOMINANT_BIN, BinProfile
from spark_uplift.bins.layout import MISSING_BIN, N_BINS, NOTHING_RIGHT, ROWS, SPLIT
from spark_uplift.numerics.jit import inline, kernel, method
from spark_uplift.trees.targets import Target


class Criterion(Protocol):
    """What makes a split good: a named tuple whose methods, but for the first two, the scan compiles.

    Those two take many nodes' integer sums. The others take one node's real sums `[arm, channel]`.
    """

    def splittable(self, sums: np.ndarray, target: Target) -> np.ndarray:
        """Whether each node is worth a search."""

    def priors(self, sums: np.ndarray, target: Target, parents: np.ndarray | None) -> np.ndarray:
        """Floats `[node, any]` that a node hands down to its children, and to `gain`. Roots have no parents."""

    def allows(self, left: np.ndarray, node: np.ndarray) -> bool:
        """Whether both children have enough to estimate from. These sums are integers, so that 0 is exact."""

    def gain(self, left: np.ndarray, right: np.ndarray, node: np.ndarray, prior: np.ndarray) -> float: ...

    def n_orders(self, node: np.ndarray) -> int:
        """How many orders of a category's levels to try."""

    def level_key(self, level: np.ndarray, node: np.ndarray, order: int) -> float:
        """A level's place in one of those orders."""

    def sorting_penalty(self, node: np.ndarray, order: int, n_levels: int) -> float:
        """What sorting so many levels gains by chance, beyond what any ordered feature does."""


_allows, _gain, _n_orders = method("allows"), method("gain"), method("n_orders")
_level_key, _sorting_penalty = method("level_key"), method("sorting_penalty")


class Rules(NamedTuple):
    min_leaf: int
    min_gain: float
    criterion: Criterion  # Last, because its type varies: see `kernel`.


class Search(NamedTuple):
    """Some nodes, the best split found so far for each, and room for the scan."""

    sums: np.ndarray  # int64 [node, arm, channel]
    priors: np.ndarray  # [node, any]
    best: np.ndarray  # SPLIT [node]
    left_sums: np.ndarray  # int64 [node, arm, channel]
    occupied: np.ndarray  # The scan's input: the bins that hold rows, ascending.
    keys: np.ndarray
    running: np.ndarray
    real: np.ndarray  # The left child's, the right child's and the node's sums.
    units: tuple[float, ...]  # A tuple, so that the loops over channels unroll.

    @classmethod
    def begin(cls, sums: np.ndarray, priors: np.ndarray, units: tuple[float, ...]) -> Self:
        best = np.zeros(len(sums), SPLIT)
        best["gain"] = -np.inf
        shape = sums.shape[1:]
        room = np.empty(N_BINS, np.uint8), np.empty(N_BINS), np.empty(shape, np.int64), np.empty((3, *shape))
        return cls(sums, priors, best, np.zeros_like(sums), *room, units)


@inline
def _n_rows(sums: np.ndarray) -> int:
    n_rows = 0
    for arm in range(len(sums)):
        n_rows += sums[arm, ROWS]
    return n_rows


@inline
def _write_real(sums: np.ndarray, units: Any, real: np.ndarray) -> None:
    for arm in range(len(real)):
        for channel in range(len(units)):
            real[arm, channel] = sums[arm, channel] * units[channel]


@inline
def _sort_levels(order: np.ndarray, keys: np.ndarray) -> None:
    """Shell's sort by (key, bin), in place: a kernel cannot allocate."""
    for gap in (57, 23, 10, 4, 1):
        for end in range(gap, len(order)):
            level, at = order[end], end
            while at >= gap and (keys[order[at - gap]], order[at - gap]) > (keys[level], level):
                order[at] = order[at - gap]
                at -= gap
            order[at] = level


@inline
def _best_prefix(
    rules: Rules, search: Search, index: int, histogram: Any, order: Any, penalty: float, discount: float
) -> Any:
    """The gain and length of the best prefix of `order` to send left, noting its sums. 0 if none wins."""
    sums, running, units, prior = search.sums[index], search.running, search.units, search.priors[index]
    left, right, node = search.real[0], search.real[1], search.real[2]
    n_arms, n_rows = len(sums), _n_rows(sums)
    for arm in range(n_arms):
        for channel in range(len(units)):
            running[arm, channel] = 0
    to_beat, length = max(search.best[index].gain, rules.min_gain), 0
    for position in range(len(order) - 1):
        n_left = 0
        for arm in range(n_arms):
            for channel in range(len(units)):
                running[arm, channel] += histogram[arm, order[position], channel]
            n_left += running[arm, ROWS]
        if n_rows - n_left < rules.min_leaf:
            break
        if n_left < rules.min_leaf or not _allows(rules.criterion, running, sums):
            continue
        for arm in range(n_arms):
            for channel in range(len(units)):
                left[arm, channel] = running[arm, channel] * units[channel]
                right[arm, channel] = (sums[arm, channel] - running[arm, channel]) * units[channel]
        gain = (_gain(rules.criterion, left, right, node, prior) - penalty) * discount
        if gain > to_beat:
            to_beat, length = gain, position + 1
            for arm in range(n_arms):
                for channel in range(len(units)):
                    search.left_sums[index, arm, channel] = running[arm, channel]
    return to_beat, length


@inline
def _record(best: Any, order: np.ndarray, length: int, categorical: bool, mostly_right: bool) -> None:
    """Bins that the node never saw go with the larger child, or, if ordered, with the nearer one."""
    for byte in range(len(best.right_levels)):
        best.right_levels[byte] = 255 if categorical and mostly_right else 0
    if categorical:
        best.shift, best.threshold = 0, NOTHING_RIGHT
        for level in order[:length] if mostly_right else order[length:]:
            best.right_levels[level >> 3] ^= 1 << (level & 7)
        return
    last, following = np.int64(order[length - 1]), np.int64(order[length])
    best.shift = order[0] != MISSING_BIN and (order[-1] == MISSING_BIN or mostly_right)
    best.threshold = (MISSING_BIN if last == MISSING_BIN else (last + following - 1) // 2) - best.shift


@inline
def scan_feature(
    rules: Rules,
    search: Search,
    index: int,
    histogram: Any,
    n_occupied: int,
    feature: int,
    profile: BinProfile,
) -> None:
    """Improve node `index`'s split from `histogram[arm, bin, channel]`. The first of equal gains wins."""
    order, node, best = search.occupied[:n_occupied], search.real[2], search.best[index]
    if n_occupied < 2:
        return
    categorical, discount = profile.categorical[feature], 1 / profile.inflation[feature]
    _write_real(search.sums[index], search.units, node)
    # Levels are tried in the criterion's orders; missing values first, and then last.
    n_orders = _n_orders(rules.criterion, node) if categorical else 1 + (order[0] == MISSING_BIN)
    for attempt in range(n_orders):
        penalty = 0.0
        if categorical:
            for level in order:
                _write_real(histogram[:, level], search.units, search.real[0])
                search.keys[level] = _level_key(rules.criterion, search.real[0], node, attempt)
            _sort_levels(order, search.keys)
            penalty = _sorting_penalty(rules.criterion, node, attempt, n_occupied)
        elif attempt:
            for position in range(n_occupied - 1):
                order[position] = order[position + 1]
            order[-1] = MISSING_BIN
        # Missing values alone against the rest was the first order's first candidate.
        candidates = order[:-1] if attempt and not categorical else order
        gain, length = _best_prefix(rules, search, index, histogram, candidates, penalty, discount)
        if length:
            best.gain, best.feature = gain, feature
            mostly_right = 2 * _n_rows(search.left_sums[index]) < _n_rows(search.sums[index])
            _record(best, order, length, categorical, mostly_right)


@inline
def list_occupied(histogram: np.ndarray, n_bins: int, occupied: np.ndarray) -> int:
    count = 0
    for value in range(n_bins):
        rows = 0
        for arm in range(len(histogram)):
            rows |= histogram[arm, value, ROWS]
        occupied[count] = value
        count += rows != 0
    return count


@kernel
def scan_swept(
    rules: Rules, search: Search, histograms: Any, at: Any, features: Any, profile: BinProfile
) -> None:
    """Scan `histograms[at[node], feature, arm, bin, channel]`, first restoring each dominant bin."""
    for index in range(len(at)):
        for slot in range(len(features)):
            histogram, feature = histograms[at[index], slot], np.int64(features[slot])
            n_bins, dominant = profile.n_bins[feature], profile.dominant[feature]
            for arm in range(len(histogram) if dominant != NO_DOMINANT_BIN else 0):
                for channel in range(len(search.units)):
                    rest = search.sums[index, arm, channel]
                    for value in range(n_bins):
                        rest -= histogram[arm, value, channel]
                    histogram[arm, dominant, channel] = rest
            n_occupied = list_occupied(histogram, n_bins, search.occupied)
            scan_feature(rules, search, index, histogram, n_occupied, feature, profile)
