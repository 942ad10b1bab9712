"""The scan that finds a node's best split from one feature's histogram."""

from typing import Any, NamedTuple, Self

import numpy as np

from spark_uplift.bins.cuts import NO_DOMINANT_BIN, BinProfile
from spark_uplift.bins.layout import (
    MISSING_BIN,
    N_BINS,
    N_CHANNELS,
    NOTHING_RIGHT,
    ROWS,
    SPLIT,
    SQUARES,
    SUM,
    WEIGHT,
)
from spark_uplift.numerics.jit import inline, kernel
from spark_uplift.trees.criteria import BALANCE, CTS, Rules, mean, sorting_penalty, split_gain, total

_LEVEL_PRIOR_ROWS = 5.0  # Pulls a rare level towards the middle of the order.


class Search(NamedTuple):
    """Some nodes, the best split found so far for each, and room for the scan."""

    sums: np.ndarray  # int64 [node, arm, channel]
    priors: np.ndarray  # [node, arm]
    best: np.ndarray  # SPLIT [node]
    left_sums: np.ndarray  # int64 [node, arm, channel]
    units: np.ndarray
    occupied: np.ndarray  # The scan's input: the bins that hold rows, ascending.
    keys: np.ndarray
    running: np.ndarray
    real: np.ndarray  # The left child's, the right child's and the node's sums.

    @classmethod
    def begin(cls, sums: np.ndarray, priors: np.ndarray, units: tuple[float, ...]) -> Self:
        best = np.zeros(len(sums), SPLIT)
        best["gain"] = -np.inf
        shape = sums.shape[1:]
        room = np.empty(N_BINS, np.uint8), np.empty(N_BINS), np.empty(shape, np.int64), np.empty((3, *shape))
        return cls(sums, priors, best, np.zeros_like(sums), np.array(units), *room)


@inline
def _level_key(rules: Rules, histogram: Any, level: int, arm: int, node: Any, units: Any) -> float:
    """A level's effect for one arm, or what stands for it where the criterion has no effects."""
    key = weight = 0.0
    prior = _LEVEL_PRIOR_ROWS * total(node, WEIGHT) / total(node, ROWS)
    if rules.criterion == BALANCE:
        for group in range(len(node)):
            weight += histogram[group, level, WEIGHT] * units[WEIGHT]
        return (histogram[arm, level, WEIGHT] * units[WEIGHT] + prior * rules.shares[arm]) / (weight + prior)
    for group, sign in ((arm, 1.0), (0, -1.0 if arm else 0.0)):
        if node[group, WEIGHT] > 0:
            level_sum = histogram[group, level, SUM] * units[SUM] + prior * mean(node, group)
            key += sign * level_sum / (histogram[group, level, WEIGHT] * units[WEIGHT] + prior)
    return key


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
def _best_prefix(rules: Rules, search: Search, index: int, histogram: Any, order: Any, penalty: float) -> Any:
    """The gain and length of the best prefix of `order` to send left, noting its sums. 0 if none wins."""
    sums, running, units, prior = search.sums[index], search.running, search.units, search.priors[index]
    left, right, node = search.real[0], search.real[1], search.real[2]
    n_arms, n_rows, min_arm = len(sums), total(node, ROWS), rules.min_arm
    vetoes = rules.criterion != CTS  # In CTS a thin arm inherits its parent's estimate instead.
    for arm in range(n_arms):
        for channel in range(N_CHANNELS):
            running[arm, channel] = 0
    to_beat, length = max(search.best[index].gain, rules.min_gain), 0
    for position in range(len(order) - 1):
        n_left, allowed = 0, True
        for arm in range(n_arms):
            for channel in range(N_CHANNELS):
                running[arm, channel] += histogram[arm, order[position], channel]
            rows, weight = running[arm, ROWS], running[arm, WEIGHT]
            n_left += rows
            allowed &= (
                (min(rows, sums[arm, ROWS] - rows) >= min_arm) & (weight > 0) & (weight < sums[arm, WEIGHT])
            )
        if n_rows - n_left < rules.min_leaf:
            break
        if n_left < rules.min_leaf or (vetoes and not allowed):
            continue
        for arm in range(n_arms):
            for channel in range(N_CHANNELS):
                left[arm, channel] = running[arm, channel] * units[channel]
                right[arm, channel] = (sums[arm, channel] - running[arm, channel]) * units[channel]
        gain = split_gain(rules, left, right, node, prior) - penalty
        if gain > to_beat:
            to_beat, length = gain, position + 1
            for arm in range(n_arms):
                for channel in range(N_CHANNELS):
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


@kernel
def scan_feature(
    rules: Rules, search: Search, index: int, histogram: Any, n_occupied: int, feature: int, categorical: bool
) -> None:
    """Improve node `index`'s split from `histogram[arm, bin, channel]`. The first of equal gains wins."""
    order, node, best = search.occupied[:n_occupied], search.real[2], search.best[index]
    if n_occupied < 2:
        return
    for arm in range(len(node)):
        for channel in range(N_CHANNELS):
            node[arm, channel] = search.sums[index, arm, channel] * search.units[channel]
    # Levels are tried in the order of each treatment's effect; missing values first, and then last.
    n_orders = max(len(node) - 1, 1) if categorical else 1 + (order[0] == MISSING_BIN)
    for attempt in range(n_orders):
        penalty = 0.0
        if categorical:
            arm = min(attempt + 1, len(node) - 1)
            for level in order:
                search.keys[level] = _level_key(rules, histogram, level, arm, node, search.units)
            _sort_levels(order, search.keys)
            penalty = sorting_penalty(rules, node, arm, n_occupied)
        elif attempt:
            for position in range(n_occupied - 1):
                order[position] = order[position + 1]
            order[-1] = MISSING_BIN
        # Missing values alone against the rest was the first order's first candidate.
        candidates = order[:-1] if attempt and not categorical else order
        gain, length = _best_prefix(rules, search, index, histogram, candidates, penalty)
        if length:
            best.gain, best.feature = gain, feature
            mostly_right = 2 * total(search.left_sums[index], ROWS) < total(node, ROWS)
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
                rows, weight, outcomes, squares = search.sums[index, arm]
                for cell in histogram[arm, :n_bins]:
                    rows, weight = rows - cell[ROWS], weight - cell[WEIGHT]
                    outcomes, squares = outcomes - cell[SUM], squares - cell[SQUARES]
                for channel, rest in enumerate((rows, weight, outcomes, squares)):
                    histogram[arm, dominant, channel] = rest
            n_occupied = list_occupied(histogram, n_bins, search.occupied)
            scan_feature(rules, search, index, histogram, n_occupied, feature, profile.categorical[feature])
