"""What a split gains, for the sums of one outcome by arm: one function of a node and its two children.

`left`, `right` and `node` are `[arm, channel]` in real units. docs/methods.md derives the formulas.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from spark_uplift.bins.layout import ROWS, SQUARES, SUM, WEIGHT
from spark_uplift.numerics.jit import inline, kernel
from spark_uplift.settings import MAX_ARMS
from spark_uplift.trees.targets import Target

# The first nine are in the order of settings.CRITERIA. The last three are boosting's own.
CAUSAL, KL, ED, CHI2, CTS, DDP, IDDP, IT, CIT, REGRESSION, CONTRAST, BALANCE = range(12)
FOR_BINARY_OUTCOMES = (KL, ED, CHI2, DDP, IDDP)

FREE_LEVELS = 4  # Sorting this many levels gains no more by chance than an ordered feature does.
_TINY = 1e-300
_LEVEL_PRIOR_ROWS = 5.0  # Shrinks a rare level towards the middle of the order.


def arm_flags(arms: Sequence[int]) -> np.ndarray:
    return np.isin(np.arange(MAX_ARMS + 1), arms)


@inline
def total(sums: np.ndarray, channel: int) -> float:
    value = 0.0
    for arm in range(len(sums)):
        value += sums[arm, channel]
    return value


@inline
def mean(sums: np.ndarray, arm: int) -> float:
    return sums[arm, SUM] / sums[arm, WEIGHT]


@inline
def _effect(sums: np.ndarray, arm: int) -> float:
    return mean(sums, arm) - mean(sums, 0)


@inline
def _variance(sums: np.ndarray, arm: int) -> float:
    """Of one row, dividing by the number of rows."""
    if sums[arm, WEIGHT] <= 0:
        return 0.0
    return max(sums[arm, SQUARES] / sums[arm, WEIGHT] - mean(sums, arm) ** 2, 0.0)


@inline
def _effect_noise(sums: np.ndarray, arm: int, shares: np.ndarray) -> float:
    """What chance adds to weight · effect²: S₁²/p₁ + S₀²/p₀, for rows of the node's mean weight."""
    spread = _variance(sums, arm) / shares[arm] + _variance(sums, 0) / shares[0]
    return spread * total(sums, WEIGHT) / total(sums, ROWS)


@inline
def _on_both_sides(options: Any, left: np.ndarray, right: np.ndarray, arm: int) -> bool:
    enough = min(left[arm, ROWS], right[arm, ROWS]) >= options.min_arm
    return enough and min(left[arm, WEIGHT], right[arm, WEIGHT]) > 0


@inline
def _causal(options: Any, left: np.ndarray, right: np.ndarray, node: np.ndarray) -> float:
    """Athey and Imbens, with effects measured from the node's own, so that a constant effect gains nothing."""
    gain = 0.0
    for arm in range(1, len(node)):
        if options.optional[arm] and not _on_both_sides(options, left, right, arm):
            continue
        effect = _effect(node, arm)
        gain += total(left, WEIGHT) * (_effect(left, arm) - effect) ** 2
        gain += total(right, WEIGHT) * (_effect(right, arm) - effect) ** 2
        if options.variance_penalty:
            added = _effect_noise(left, arm, options.shares) + _effect_noise(right, arm, options.shares)
            gain -= options.variance_penalty * (added - _effect_noise(node, arm, options.shares))
    return gain


@inline
def _laplace(successes: float, trials: float) -> float:
    return (successes + 1) / (trials + 2)


@inline
def _divergence(criterion: int, p: float, q: float) -> float:
    if criterion == KL:
        return p * np.log2(p / q) + (1 - p) * np.log2((1 - p) / (1 - q))
    return 2 * (p - q) ** 2 if criterion == ED else (p - q) ** 2 / (q * (1 - q))


@inline
def _impurity(criterion: int, p: float) -> float:
    """Gini's for the squared divergences, and otherwise entropy in bits."""
    if criterion in (ED, CHI2):
        return 2 * p * (1 - p)
    return -p * np.log2(p + _TINY) - (1 - p) * np.log2(1 - p + _TINY)


@inline
def _rate(sums: np.ndarray, arm: int) -> float:
    return _laplace(min(mean(sums, arm), 1.0) * sums[arm, ROWS], sums[arm, ROWS])


@inline
def _arm_divergence(criterion: int, emphasis: float, sums: np.ndarray) -> float:
    """Rzepakowski and Jaroszewicz's divergence between the arms' outcomes, with uniform weights."""
    k = len(sums) - 1
    value = 0.0
    for arm in range(1, k + 1):
        value += emphasis / k * _divergence(criterion, _rate(sums, arm), _rate(sums, 0))
        for other in range(1, k + 1 if emphasis < 1 else 0):
            value += (1 - emphasis) / k**2 * _divergence(criterion, _rate(sums, arm), _rate(sums, other))
    return value


@inline
def _normaliser(criterion: int, emphasis: float, left: np.ndarray, node: np.ndarray) -> float:
    """Their I(A) or J(A): large for a split that is uneven, or that sends the arms different ways."""
    n, n_control = total(node, ROWS), node[0, ROWS]
    control_left = _laplace(left[0, ROWS], n_control)
    treated_left = _laplace(total(left, ROWS) - left[0, ROWS], n - n_control)
    value = 0.5 + n_control / n * _impurity(criterion, control_left)
    value += (
        emphasis * _impurity(criterion, n_control / n) * _divergence(criterion, treated_left, control_left)
    )
    for arm in range(1, len(node)):
        arm_left = _laplace(left[arm, ROWS], node[arm, ROWS])
        balance = _impurity(criterion, n_control / (n_control + node[arm, ROWS]))
        value += (1 - emphasis) * balance * _divergence(criterion, arm_left, control_left)
        value += node[arm, ROWS] / n * _impurity(criterion, arm_left)
    return value


@inline
def _divergence_gain(options: Any, left: np.ndarray, right: np.ndarray, node: np.ndarray) -> float:
    criterion, emphasis = options.code, options.control_emphasis
    share = total(left, WEIGHT) / total(node, WEIGHT)
    gain = share * _arm_divergence(criterion, emphasis, left) + (1 - share) * _arm_divergence(
        criterion, emphasis, right
    )
    gain -= _arm_divergence(criterion, emphasis, node)
    return gain / _normaliser(criterion, emphasis, left, node) if options.normalize else gain


@inline
def _ddp(left: np.ndarray, right: np.ndarray, node: np.ndarray) -> float:
    """Hansotia and Rukstales: the difference between the children's effects."""
    gain = 0.0
    for arm in range(1, len(node)):
        gain += abs(_effect(left, arm) - _effect(right, arm))
    return gain


@inline
def _iddp(options: Any, left: np.ndarray, right: np.ndarray, node: np.ndarray) -> float:
    """Rößler, Guse and Schoder: that difference less the node's own effect, normalised by entropies."""
    gain = 0.0
    for arm in range(1, len(node)):
        excess = abs(_effect(left, arm) - _effect(right, arm)) - abs(_effect(node, arm))
        treated = node[arm, ROWS] / (node[arm, ROWS] + node[0, ROWS])
        normaliser = 0.5 + _impurity(IDDP, treated) * 2 * (1 + excess) / 3
        normaliser += treated * _impurity(IDDP, left[arm, ROWS] / node[arm, ROWS])
        normaliser += (1 - treated) * _impurity(IDDP, left[0, ROWS] / node[0, ROWS])
        gain += excess / normaliser if options.normalize else excess
    return gain


@inline
def _it(left: np.ndarray, right: np.ndarray, node: np.ndarray) -> float:
    """Su and others' interaction tree: the squared t statistic of the interaction."""
    gain = 0.0
    for arm in range(1, len(node)):
        pooled = freedom = inverse_rows = 0.0
        for side in (left, right):
            for group in (0, arm):
                pooled += (side[group, ROWS] - 1) * _variance(side, group)
                freedom += side[group, ROWS] - 1
                inverse_rows += 1 / side[group, ROWS]
        gain += (_effect(left, arm) - _effect(right, arm)) ** 2 * freedom / max(pooled * inverse_rows, _TINY)
    return gain


@inline
def _log_likelihood(sums: np.ndarray, least_variance: float) -> float:
    n = total(sums, ROWS)
    errors = assignment = 0.0
    for arm in range(len(sums)):
        errors += sums[arm, ROWS] * _variance(sums, arm)
        assignment += sums[arm, ROWS] * math.log(sums[arm, ROWS])
    return assignment - n / 2 * math.log(n * max(errors, n * least_variance))


@inline
def _cit(left: np.ndarray, right: np.ndarray, node: np.ndarray) -> float:
    """Su and others' causal inference tree: the likelihood ratio of outcomes and assignment together."""
    # A child with one outcome throughout would have infinite likelihood.
    floor = max(1e-3 * _variance(node, 0), _TINY)
    return 2 * (_log_likelihood(left, floor) + _log_likelihood(right, floor) - _log_likelihood(node, floor))


@inline
def _explained(options: Any, sums: np.ndarray) -> float:
    """The fall in squared loss from a node's Newton step."""
    weight = total(sums, WEIGHT)
    value = 0.0
    if options.code == REGRESSION:
        return sums[0, SUM] ** 2 / (weight + options.shrinkage)
    if options.code == CONTRAST:  # Of the R-loss: only differences between the arms count.
        level = total(sums, SUM) / weight
        for arm in range(len(sums)):
            value += (sums[arm, SUM] - level * sums[arm, WEIGHT]) ** 2 / (
                sums[arm, WEIGHT] + options.shrinkage * options.shares[arm]
            )
        return value
    for arm in range(len(sums)):  # Of the imbalance between the arms' weights.
        value += (sums[arm, WEIGHT] - options.shares[arm] * weight) ** 2 / options.shares[arm]
    return value / (weight + options.shrinkage)


class ArmCriterion(NamedTuple):
    """A `splits.Criterion` for all that a default fit uses, so that the scan compiles once: causal, and boosting's."""

    code: int
    min_arm: int
    shares: np.ndarray  # Each arm's share of the whole experiment.
    variance_penalty: float = 0.0  # causal: 1 + structure rows / estimation rows if honest, else 0.
    normalize: bool = True
    control_emphasis: float = 1.0
    shrinkage: float = 0.0  # Boosting: the ridge, in weight. cts: the parent's weight, in rows.
    noise: float = 0.0  # Boosting: the gain that one fitted parameter makes by chance.
    # causal and boosting: the treatments that a child may lack, as they are scarce or ran in only some rows.
    optional: np.ndarray = arm_flags(())

    def splittable(self, sums: np.ndarray, target: Target) -> np.ndarray:
        enough = sums[..., ROWS] >= 2 * self.min_arm
        return (enough | self.optional[: sums.shape[1]]).all(axis=1)

    def priors(self, sums: np.ndarray, target: Target, parents: np.ndarray | None) -> np.ndarray:
        return np.empty((len(sums), 0))

    def allows(self, left: np.ndarray, node: np.ndarray) -> bool:
        allowed = True
        for arm in range(len(node)):
            rows, weight = left[arm, ROWS], left[arm, WEIGHT]
            enough = min(rows, node[arm, ROWS] - rows) >= self.min_arm
            allowed &= (enough & (weight > 0) & (weight < node[arm, WEIGHT])) | self.optional[arm]
        return allowed

    def gain(self, left: np.ndarray, right: np.ndarray, node: np.ndarray, prior: np.ndarray) -> float:
        if self.code == CAUSAL:
            return _causal(self, left, right, node)
        return _explained(self, left) + _explained(self, right) - _explained(self, node)

    def n_orders(self, node: np.ndarray) -> int:
        return max(len(node) - 1, 1)

    def level_key(self, level: np.ndarray, node: np.ndarray, order: int) -> float:
        """A level's effect for one treatment, or what stands for it where the criterion has no effects."""
        arm, key = min(order + 1, len(node) - 1), 0.0
        prior = _LEVEL_PRIOR_ROWS * total(node, WEIGHT) / total(node, ROWS)
        if self.code == BALANCE:
            return (level[arm, WEIGHT] + prior * self.shares[arm]) / (total(level, WEIGHT) + prior)
        for group, sign in ((arm, 1.0), (0, -1.0 if arm else 0.0)):
            if node[group, WEIGHT] > 0:
                key += sign * (level[group, SUM] + prior * mean(node, group)) / (level[group, WEIGHT] + prior)
        return key

    def sorting_penalty(self, node: np.ndarray, order: int, n_levels: int) -> float:
        """Halving normal noise at its middle explains 2/π of its variance. Without this, a string with
        hundreds of meaningless levels would win every split."""
        arm = min(order + 1, len(node) - 1)
        noise = _effect_noise(node, arm, self.shares) if self.code == CAUSAL else self.noise
        return 2 / math.pi * max(n_levels - FREE_LEVELS, 0) * noise


class ClassicCriterion(ArmCriterion):
    """The other published criteria but CTS. As a class of their own, only a fit that uses one compiles them."""

    def gain(self, left: np.ndarray, right: np.ndarray, node: np.ndarray, prior: np.ndarray) -> float:
        if self.code == DDP:
            return _ddp(left, right, node)
        if self.code == IDDP:
            return _iddp(self, left, right, node)
        if self.code == IT:
            return _it(left, right, node)
        if self.code == CIT:
            return _cit(left, right, node)
        return _divergence_gain(self, left, right, node)


@inline
def _shrunk_mean(sums: np.ndarray, arm: int, prior: float, min_rows: int, shrinkage: float) -> float:
    n = sums[arm, ROWS]
    if n < min_rows or sums[arm, WEIGHT] <= 0:
        return prior
    return (n * mean(sums, arm) + shrinkage * prior) / (n + shrinkage)


@kernel
def _shrink_means(sums: np.ndarray, means: np.ndarray, min_rows: int, shrinkage: float) -> None:
    for node in range(len(sums)):
        for arm in range(sums.shape[1]):
            means[node, arm] = _shrunk_mean(sums[node], arm, means[node, arm], min_rows, shrinkage)


def shrink_means(sums: np.ndarray, parents: np.ndarray, min_rows: int, shrinkage: float) -> np.ndarray:
    """CTS's estimates `[node, arm]`, from those of the nodes' parents."""
    means = parents.copy()
    _shrink_means(sums, means, min_rows, shrinkage)
    return means


class ExpectedResponse(ArmCriterion):
    """Zhao, Fang and Simchi-Levi's CTS: the rise in expected response when each child gets its best arm.

    A node's prior is its estimate for each arm. A thin arm inherits it, and so forbids no split.
    """

    def splittable(self, sums: np.ndarray, target: Target) -> np.ndarray:
        pooled = target.real(sums.sum(axis=1))
        varied = pooled[:, SQUARES] * pooled[:, WEIGHT] > pooled[:, SUM] ** 2
        return (sums[..., ROWS].max(axis=1) >= self.min_arm) & varied

    def priors(self, sums: np.ndarray, target: Target, parents: np.ndarray | None) -> np.ndarray:
        if parents is None:
            return shrink_means(target.real(sums), np.zeros(sums.shape[:2]), 1, 0.0)
        return shrink_means(target.real(sums), parents, self.min_arm, self.shrinkage)

    def allows(self, left: np.ndarray, node: np.ndarray) -> bool:
        return True

    def gain(self, left: np.ndarray, right: np.ndarray, node: np.ndarray, prior: np.ndarray) -> float:
        best_left = best_right = best = -np.inf
        for arm in range(len(node)):
            best_left = max(best_left, _shrunk_mean(left, arm, prior[arm], self.min_arm, self.shrinkage))
            best_right = max(best_right, _shrunk_mean(right, arm, prior[arm], self.min_arm, self.shrinkage))
            best = max(best, prior[arm])
        share = total(left, WEIGHT) / total(node, WEIGHT)
        return share * (best_left - best) + (1 - share) * (best_right - best)
