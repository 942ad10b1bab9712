"""The simulation designs of Nie and Wager, and of Athey and Imbens.

Both have Y = baseline + (W - 1/2) * effect + noise, with W = 1 for the treated.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from spark_uplift.datasets.draws import Draws
from spark_uplift.datasets.tables import Columns, experiment, generate, number, whole
from spark_uplift.errors import InputError
from spark_uplift.settings import MAX_FEATURES

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

# The baseline, the chance of treatment and the effect.
Surfaces = tuple[np.ndarray, np.ndarray | float, np.ndarray]


def _setup_a(x: list[np.ndarray]) -> Surfaces:
    wave = np.sin(np.pi * x[0] * x[1])
    return wave + 2 * (x[2] - 0.5) ** 2 + x[3] + x[4] / 2, wave.clip(0.1, 0.9), (x[0] + x[1]) / 2


def _setup_b(x: list[np.ndarray]) -> Surfaces:
    baseline = np.maximum(x[0] + x[1], x[2]).clip(0) + (x[3] + x[4]).clip(0)
    return baseline, 0.5, x[0] + np.logaddexp(0, x[1])


def _setup_c(x: list[np.ndarray]) -> Surfaces:
    return 2 * np.logaddexp(0, x[0] + x[1] + x[2]), 1 / (1 + np.exp(x[1] + x[2])), np.ones_like(x[0])


def _setup_d(x: list[np.ndarray]) -> Surfaces:
    gain, loss = (x[0] + x[1] + x[2]).clip(0), (x[3] + x[4]).clip(0)
    return (gain + loss) / 2, 1 / (1 + np.exp(-x[0]) + np.exp(-x[1])), gain - loss


_SETUPS = {"A": _setup_a, "B": _setup_b, "C": _setup_c, "D": _setup_d}


def _observe(draws: Draws, x: list[np.ndarray], surfaces: Surfaces, noise: float) -> Columns:
    baseline, chance, effect = surfaces
    treated = draws.bernoulli(chance)
    return experiment(
        x,
        treatment=treated,
        outcome=baseline + (treated - 0.5) * effect + noise * draws.normal(),
        propensity=np.where(treated, chance, 1 - chance),
        uplifts=[effect],
    )


def _nie_wager_rows(setup: str, n_features: int, noise: float, draws: Draws) -> Columns:
    x = [draws.uniform() if setup == "A" else draws.normal() for _ in range(n_features)]
    return _observe(draws, x, _SETUPS[setup](x), noise)


def nie_wager(
    spark: SparkSession,
    n: int,
    setup: str = "A",
    *,
    n_features: int = 6,
    noise: float = 1.0,
    seed: int = 0,
    partitions: int | None = None,
) -> DataFrame:
    """Nie and Wager's setups A to D: a continuous outcome, confounded in all but B.

    A has a hard baseline and an easy effect, B is randomized, C has a constant effect, and D has
    unrelated arms. Only x1 to x5 matter. `noise` is the standard deviation of the outcome's error.
    """
    if setup not in list(_SETUPS):
        raise InputError(f"setup must be 'A', 'B', 'C' or 'D', not {setup!r}.")
    n_features, noise = whole("n_features", n_features, 5, MAX_FEATURES), number("noise", noise, 0, 10**6)
    return generate(spark, n, partial(_nie_wager_rows, setup, n_features, noise), seed, partitions)


def _athey_imbens_rows(design: int, noise: float, draws: Draws) -> Columns:
    x = [draws.normal() for _ in range({1: 2, 2: 10, 3: 20}[design])]
    if design == 1:
        return _observe(draws, x, (x[0] / 2 + x[1], 0.5, x[0] / 2), noise)
    k = 2 if design == 2 else 4  # The features that move the effect; four more move only the baseline.
    baseline = np.asarray(sum(x[:k]) / 2 + sum(x[k : k + 4]))
    effect = np.asarray(sum(feature.clip(0) for feature in x[:k]))
    return _observe(draws, x, (baseline, 0.5, effect), noise)


def athey_imbens(
    spark: SparkSession,
    n: int,
    design: int = 1,
    *,
    noise: float = 0.1,
    seed: int = 0,
    partitions: int | None = None,
) -> DataFrame:
    """Athey and Imbens's designs 1 to 3: randomized, continuous, with 2, 10 and 20 normal features.

    `noise` is the standard deviation of the outcome's error; the default is the paper's.
    """
    recipe = partial(_athey_imbens_rows, whole("design", design, 1, 3), number("noise", noise, 0, 10**6))
    return generate(spark, n, recipe, seed, partitions)
