"""The logistic model of Zhao, Zhang, Harinen and Yung's paper on feature selection for uplift.

    log-odds of arm 0 = intercept + sum of weight * transform(baseline feature) + noise
    log-odds of arm t = that + shift_t + 1/2 * sum of transform(uplift feature of arm t)

Features are standard normal. Each transform is standardised by its exact moments, not a sample's, so that
a row does not depend on the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import exp, pi, sqrt
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np

from spark_uplift.datasets.curves import expit, solve
from spark_uplift.datasets.draws import CALIBRATION, STRUCTURE, Draws
from spark_uplift.datasets.tables import Columns, checked_seed, experiment, generate, number, whole
from spark_uplift.errors import InputError
from spark_uplift.settings import MAX_ARMS, MAX_FEATURES

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_RIPPLE = exp(-(pi**2))
_TRANSFORMS: tuple[Callable[[np.ndarray], np.ndarray], ...] = (
    lambda x: x,
    lambda x: (x * x - 1) / sqrt(2),
    lambda x: x * x * x / sqrt(15),
    lambda x: (x.clip(0) - 1 / sqrt(2 * pi)) / sqrt(0.5 - 0.5 / pi),
    lambda x: np.sin(pi * x) / sqrt((1 - _RIPPLE**2) / 2),
    lambda x: (np.cos(pi * x) - sqrt(_RIPPLE)) / sqrt((1 + _RIPPLE**2) / 2 - _RIPPLE),
)
_UPLIFT_WEIGHT, _SMALLEST_WEIGHT = 0.5, 0.1
_RAREST_RATE = 0.001
_CALIBRATION_ROWS, _CALIBRATION_GROUPS = 2**18, 2**12
_NOISE_POINTS, _NOISE_WEIGHTS = np.polynomial.hermite_e.hermegauss(15)


@dataclass(frozen=True)
class _Model:
    weights: tuple[float, ...]  # By baseline feature.
    n_uplift: int
    n_irrelevant: int
    noise: float
    effects: tuple[float, ...]
    intercepts: tuple[float, ...] = ()  # By arm, control first.

    def scores(self, x: Iterable[np.ndarray]) -> list[np.ndarray]:
        """Each arm's log-odds without its intercept. Takes from `x` only the features that matter."""
        features = iter(x)
        baseline = _transformed_sum(self.weights, features, first=0)
        scores = [baseline]
        for arm, effect in enumerate(self.effects):
            uplift = _transformed_sum([_UPLIFT_WEIGHT] * self.n_uplift, features, first=arm * self.n_uplift)
            scores.append(baseline + uplift if effect else baseline)
        return scores

    def rate(self, log_odds: np.ndarray) -> np.ndarray:
        """The chance of the outcome given the features: the noise, which no model sees, is averaged out."""
        terms = zip(_NOISE_POINTS, _NOISE_WEIGHTS / _NOISE_WEIGHTS.sum(), strict=True)
        return np.asarray(sum(weight * expit(log_odds + self.noise * point) for point, weight in terms))

    def intercept_for(self, score: np.ndarray, rate: float) -> float:
        groups = np.sort(score).reshape(_CALIBRATION_GROUPS, -1).mean(axis=1)  # As good, and far quicker.
        return solve(lambda intercept: self.rate(intercept + groups).mean(), rate, -500, 500)


def _transformed_sum(weights: Sequence[float], features: Iterable[np.ndarray], first: int) -> np.ndarray:
    """Takes one feature for each weight. The transforms follow each other, starting from number `first`."""
    terms = enumerate(zip(weights, features, strict=False), first)
    return np.asarray(sum(weight * _TRANSFORMS[j % len(_TRANSFORMS)](x) for j, (weight, x) in terms))


def _baseline_weights(count: int, structure_seed: int) -> tuple[float, ...]:
    """N(0, 1 / count), given that none is smaller than _SMALLEST_WEIGHT in size."""
    draws, normal = Draws(np.arange(count), structure_seed, STRUCTURE), NormalDist(0, count**-0.5)
    tails = draws.uniform() * normal.cdf(-_SMALLEST_WEIGHT)
    signs = 2 * draws.bernoulli(0.5) - 1
    return tuple(float(sign * normal.inv_cdf(tail)) for sign, tail in zip(signs, tails, strict=True))


@lru_cache(maxsize=64)
def _calibrated(model: _Model, base_rate: float) -> _Model:
    draws = Draws(np.arange(_CALIBRATION_ROWS), 0, CALIBRATION)
    scores = model.scores(draws.normal() for _ in range(MAX_FEATURES))
    rates = [base_rate + effect for effect in (0, *model.effects)]
    return replace(model, intercepts=tuple(map(model.intercept_for, scores, rates)))


def _rows(model: _Model, draws: Draws) -> Columns:
    n_arms = len(model.intercepts)
    n_features = len(model.weights) + (n_arms - 1) * model.n_uplift + model.n_irrelevant
    x = [draws.normal() for _ in range(n_features)]
    rates = np.array(
        [model.rate(shift + score) for shift, score in zip(model.intercepts, model.scores(x), strict=True)]
    )
    arm = draws.choice(n_arms)
    return experiment(
        x,
        treatment=arm,
        outcome=draws.bernoulli(rates[arm, np.arange(len(arm))]),
        propensity=1 / n_arms,
        uplifts=list(rates[1:] - rates[0]),
    )


def _checked_effects(effects: Sequence[float], base_rate: float) -> tuple[float, ...]:
    if isinstance(effects, str) or not hasattr(effects, "__len__") or not 0 < len(effects) < MAX_ARMS:
        raise InputError(
            f"effects must list the average effects of 1 to {MAX_ARMS - 1} treatments, such as [0.05, -0.02]."
        )
    checked = tuple(number("Each of effects", effect, -1, 1) for effect in effects)
    for effect in checked:
        if not _RAREST_RATE <= base_rate + effect <= 1 - _RAREST_RATE:
            raise InputError(
                f"base_rate {base_rate} and the effect {effect} give a rate of {base_rate + effect:.4g}. "
                f"Keep their sum from {_RAREST_RATE} to {1 - _RAREST_RATE}."
            )
    return checked


def logistic(
    spark: SparkSession,
    n: int,
    *,
    effects: Sequence[float] = (0.1,),
    base_rate: float = 0.2,
    n_baseline: int = 10,
    n_uplift: int = 6,
    n_irrelevant: int = 20,
    noise: float = 0.05,
    structure_seed: int = 0,
    seed: int = 0,
    partitions: int | None = None,
) -> DataFrame:
    """A randomized experiment with a binary outcome, and features of three known kinds.

    `effects` has each treatment's average effect over the control's `base_rate`; an effect of 0 is none on
    any row. The features are, in order, `n_baseline` that move every arm, `n_uplift` for each treatment that
    move it alone, and `n_irrelevant`. `noise` is a standard deviation on the log-odds. `structure_seed`
    draws the baseline's weights; `seed` draws the rows.
    """
    base_rate = number("base_rate", base_rate, _RAREST_RATE, 1 - _RAREST_RATE)
    model = _Model(
        _baseline_weights(
            whole("n_baseline", n_baseline, 1, 1_000), checked_seed("structure_seed", structure_seed)
        ),
        whole("n_uplift", n_uplift, 0, 1_000),
        whole("n_irrelevant", n_irrelevant, 0, MAX_FEATURES),
        number("noise", noise, 0, 2),
        _checked_effects(effects, base_rate),
    )
    if (n_features := n_baseline + len(effects) * n_uplift + n_irrelevant) > MAX_FEATURES:
        raise InputError(
            f"That is {n_features:,} features, and the most is {MAX_FEATURES:,}. "
            "Lower n_baseline, n_uplift or n_irrelevant."
        )
    return generate(spark, n, partial(_rows, _calibrated(model, base_rate)), seed, partitions)
