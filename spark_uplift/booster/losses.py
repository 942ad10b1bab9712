"""The three things that the booster fits: the baseline outcome, the propensities and the effects.

Each loss turns its scores `[row, group]` into a weighted least-squares problem on the one histogram
layout. Its rows are a Block whose `arm` is the group, with float outcomes and weights of mean 1.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.layout import SUM, WEIGHT
from spark_uplift.numerics.jit import kernel
from spark_uplift.numerics.links import LINKS
from spark_uplift.numerics.statistics import ratio
from spark_uplift.trees.criteria import BALANCE, CONTRAST, REGRESSION

_LARGEST_SCORE = 30.0
_PRIOR_ROWS = 10
_LARGEST_STEP = 3.0  # On a log scale, Newton's method overshoots where events are rare.


class Loss(Protocol):
    @property
    def criterion(self) -> int: ...

    @property
    def shares(self) -> np.ndarray:
        """Each group's share of the weight."""

    @property
    def largest_step(self) -> float:
        """Infinite if the loss is quadratic, so that one solve is exact."""

    def linearised(self, rows: Block, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights and working outcomes."""

    def value(self, rows: Block, scores: np.ndarray) -> float:
        """On the scale of a negative log-likelihood of unit dispersion."""

    def steps(self, sums: np.ndarray, ridge: float) -> np.ndarray:
        """Each leaf's change of scores, from its `sums[leaf, group, channel]`."""


@kernel
def measure_problem(w: np.ndarray, y: np.ndarray) -> tuple[float, float, float, float, float]:
    """The largest w, |wy| and wy², the mean w, and `chance_gain`."""
    most_w = most_gradient = most_square = weight = squares = 0.0
    for i in range(len(w)):
        gradient = w[i] * y[i]
        most_w, most_gradient, most_square = (
            max(most_w, w[i]),
            max(most_gradient, abs(gradient)),
            max(most_square, gradient * y[i]),
        )
        weight, squares = weight + w[i], squares + gradient * gradient
    return most_w, most_gradient, most_square, weight / len(w), squares / max(weight, 1e-300)


def chance_gain(w: np.ndarray, y: np.ndarray) -> float:
    """What fitting one needless parameter takes off the weighted sum of squares."""
    return measure_problem(w, y)[-1]


def steadied(own: Any, weight: Any, w: np.ndarray, y: np.ndarray) -> Any:
    """A noise's variance that rests on some `weight` of the rows, with a few rows' worth of that of them all.

    A small arm's own residuals vanish as it is overfitted, which would invite more of the same.
    """
    prior = _PRIOR_ROWS * w.mean()
    return (own * weight + prior * chance_gain(w, y)) / (weight + prior + 1e-300)


def directions(loss: Loss) -> np.ndarray:
    """The ways `[direction, group]` in which one curve moves the scores: each arm against the mix of all."""
    n_groups = len(loss.shares)
    return (
        np.ones((1, 1)) if n_groups == 1 else (np.eye(n_groups) - loss.shares[:, None])[int(n_groups == 2) :]
    )


def weights_of(rows: Block) -> np.ndarray:
    return np.ones(len(rows)) if rows.weight is None else rows.weight


def with_mean_weight_one(rows: Block) -> Block:
    weights = weights_of(rows)
    return rows.with_values(weight=weights / weights.mean())


@kernel
def _newton_step(logistic: bool, outcome: Any, weight: Any, w: np.ndarray, y: np.ndarray) -> None:
    """`w` comes in as the exponential of the scores."""
    for i in range(len(w)):
        mean = w[i] / (1 + w[i]) if logistic else w[i]
        slope = max(mean * (1 - mean) if logistic else mean, 1e-6)
        w[i], y[i] = weight[i] * slope, (outcome[i] - mean) / slope


@dataclass(frozen=True)
class OutcomeLoss:
    """Squared, logistic or Poisson loss, by the link."""

    link: str
    criterion: ClassVar[int] = REGRESSION
    shares: ClassVar[np.ndarray] = np.ones(1)

    @property
    def largest_step(self) -> float:
        return np.inf if self.link == "identity" else _LARGEST_STEP

    def _bounded(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 0] if self.link == "identity" else scores[:, 0].clip(-_LARGEST_SCORE, _LARGEST_SCORE)

    def linearised(self, rows: Block, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.link == "identity":
            return weights_of(rows), rows.outcome - scores[:, 0]
        w, y = self._bounded(scores), np.empty(len(rows))
        _newton_step(self.link == "logit", rows.outcome, weights_of(rows), np.exp(w, out=w), y)
        return w, y

    def value(self, rows: Block, scores: np.ndarray) -> float:
        score = self._bounded(scores)
        return float(np.sum(weights_of(rows) * (LINKS[self.link].cumulant(score) - rows.outcome * score)))

    def steps(self, sums: np.ndarray, ridge: float) -> np.ndarray:
        return ratio(sums[..., SUM], sums[..., WEIGHT] + ridge).clip(-self.largest_step, self.largest_step)


@kernel
def _balance(
    scores: Any, arm: Any, shares: Any, odds: Any, received: Any, weight: Any, scarcest: Any
) -> None:
    ideal = 0.0
    for share in shares:
        ideal += 1 / share
    for i in range(len(arm)):
        total = inverse = 0.0
        least = np.inf
        for k in range(len(shares)):
            odds[k] = math.exp(min(max(scores[i, k], -_LARGEST_SCORE), _LARGEST_SCORE))
            total += shares[k] * odds[k]
            inverse += 1 / (shares[k] * odds[k])
            least = min(least, odds[k])
        received[i] = shares[arm[i]] * odds[arm[i]] / total
        weight[i] = ideal / (inverse * odds[arm[i]])
        scarcest[i] = least / total


def balance(scores: np.ndarray, arm: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """From scores that shift the arms' log shares, three values for each row.

    They are the propensity e of its arm; its overlap weight, which is share / e times a factor that is 1
    in a clean experiment and falls as any arm becomes scarce; and the least propensity / share of any arm.
    """
    values = np.empty((3, len(arm)))
    _balance(scores, arm, shares, np.empty(len(shares)), *values)
    return values


@dataclass(frozen=True)
class BalanceLoss:
    """Multinomial log loss. Each step moves the propensities until the weighted arms have their overall
    shares in every leaf, which for two arms is Newton's step."""

    shares: np.ndarray
    criterion: ClassVar[int] = BALANCE
    largest_step: ClassVar[float] = _LARGEST_STEP

    def linearised(self, rows: Block, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return weights_of(rows) * balance(scores, rows.arm, self.shares)[1], np.ones(len(rows))

    def value(self, rows: Block, scores: np.ndarray) -> float:
        return -float(np.sum(weights_of(rows) * np.log(balance(scores, rows.arm, self.shares)[0])))

    def steps(self, sums: np.ndarray, ridge: float) -> np.ndarray:
        logs = np.log(sums[..., WEIGHT] / self.shares + ridge + 1e-300)
        return (logs - logs.mean(axis=1, keepdims=True)).clip(-_LARGEST_STEP, _LARGEST_STEP)


@kernel
def _pick(scores: np.ndarray, arm: np.ndarray, own: np.ndarray) -> None:
    for i in range(len(own)):
        own[i] = scores[i, arm[i]]


def own_scores(rows: Block, scores: np.ndarray) -> np.ndarray:
    own = np.empty(len(rows))
    _pick(scores, rows.arm, own)
    return own


@dataclass(frozen=True)
class EffectLoss:
    """Nie and Wager's R-loss. The outcome is a residual from the baseline, and the scores are each arm's
    departure from it, which average to zero over the arms' shares."""

    shares: np.ndarray
    criterion: ClassVar[int] = CONTRAST
    largest_step: ClassVar[float] = np.inf

    def linearised(self, rows: Block, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own = own_scores(rows, scores)
        return weights_of(rows), np.subtract(rows.outcome, own, out=own)

    def value(self, rows: Block, scores: np.ndarray) -> float:
        weights, residuals = self.linearised(rows, scores)
        return float(np.sum(weights * residuals**2)) / 2

    def steps(self, sums: np.ndarray, ridge: float) -> np.ndarray:
        weights = sums[..., WEIGHT]
        level = ratio(sums[..., SUM].sum(axis=1, keepdims=True), weights.sum(axis=1, keepdims=True))
        means = ratio(sums[..., SUM] - level * weights, weights + ridge * self.shares)
        return means - (means * self.shares).sum(axis=1, keepdims=True)

    def constant(self, rows: Block) -> np.ndarray:
        """The best scores that are the same in every row."""
        weights = weights_of(rows)
        sums = [
            np.bincount(rows.arm, values, len(self.shares))
            for values in (None, weights, weights * rows.outcome)
        ]
        return self.steps(np.column_stack(sums)[None], 0.0)[0]
