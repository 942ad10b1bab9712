"""A reconstruction of the four-arm model of Zhao, Fang and Simchi-Levi (arXiv 1705.08492).

    Y = f(X) + U[0, 0.4 * x_(arm + 1)] + N(0, 0.8 ** 2),    X ~ U[0, 10] ** 50
    f(x) = sum over i of a_i * exp(-sum over j of b_ij * |x_j - c_ij|)

The paper does not say how a, b and c are drawn. Here a ~ N(0, 1), b ~ U[0, 0.1] and c ~ U[0, 10], and f is
then shifted and scaled to the paper's anchors: a fixed arm yields 5.18, and 0.4 is 5% of the mean of |f|.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np

from spark_uplift.datasets.curves import solve
from spark_uplift.datasets.draws import CALIBRATION, STRUCTURE, Draws
from spark_uplift.datasets.tables import Columns, checked_seed, experiment, generate
from spark_uplift.numerics.jit import kernel

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_N_FEATURES, _N_PEAKS, _N_ARMS = 50, 50, 4
_MEAN, _MEAN_ABSOLUTE = 4.18, 8.0
_CALIBRATION_ROWS = 50_000


@kernel
def _add_peaks(
    x: np.ndarray,
    heights: np.ndarray,
    rates: np.ndarray,
    centres: np.ndarray,
    work: np.ndarray,
    out: np.ndarray,
) -> None:
    for i in range(len(out)):
        work[:] = 0.0
        for j in range(x.shape[1]):
            for peak in range(len(heights)):  # Innermost, so that it vectorises without reordering a sum.
                work[peak] += rates[j, peak] * abs(x[i, j] - centres[j, peak])
        for peak in range(len(heights)):
            out[i] += heights[peak] * math.exp(-work[peak])


@dataclass(frozen=True)
class _Baseline:
    heights: np.ndarray  # (peaks,)
    rates: np.ndarray  # (features, peaks)
    centres: np.ndarray  # (features, peaks)
    shift: float = 0.0

    def at(self, x: np.ndarray) -> np.ndarray:
        out = np.full(len(x), self.shift)
        _add_peaks(x, self.heights, self.rates, self.centres, np.empty(_N_PEAKS), out)
        return out

    def mean(self) -> float:
        """Exact, because a peak is a product of integrals over independent features."""
        sides = np.expm1(-self.rates * self.centres) + np.expm1(-self.rates * (10 - self.centres))
        return self.shift + float((self.heights * (-sides / (10 * self.rates)).prod(axis=0)).sum())


def _uniform_matrix(draws: Draws, high: float) -> np.ndarray:
    """(features, ids)"""
    return np.array([high * draws.uniform() for _ in range(_N_FEATURES)])


@lru_cache(maxsize=16)
def _baseline(structure_seed: int) -> _Baseline:
    draws = Draws(np.arange(_N_PEAKS), structure_seed, STRUCTURE)
    raw = _Baseline(draws.normal(), _uniform_matrix(draws, 0.1), _uniform_matrix(draws, 10))
    sample = raw.at(_uniform_matrix(Draws(np.arange(_CALIBRATION_ROWS), 0, CALIBRATION), 10).T)
    mean = raw.mean()
    scale = solve(
        lambda by: np.abs(_MEAN + by * (sample - mean)).mean(), _MEAN_ABSOLUTE, 0, 100 / sample.std()
    )
    return replace(raw, heights=scale * raw.heights, shift=_MEAN - scale * mean)


def _rows(baseline: _Baseline, draws: Draws) -> Columns:
    x = _uniform_matrix(draws, 10)
    arm = draws.choice(_N_ARMS)
    response = 0.4 * np.choose(arm, x[:_N_ARMS]) * draws.uniform()
    return experiment(
        list(x),
        treatment=arm,
        outcome=baseline.at(x.T) + response + 0.8 * draws.normal(),
        propensity=1 / _N_ARMS,
        uplifts=[0.2 * (x[other] - x[0]) for other in range(1, _N_ARMS)],
    )


def cts(
    spark: SparkSession, n: int, *, structure_seed: int = 0, seed: int = 0, partitions: int | None = None
) -> DataFrame:
    """The CTS paper's model, reconstructed: four randomized arms, 50 features and a dominant baseline.

    Effects are against arm 0. The best arm is the largest of x1 to x4, and beats any fixed arm by 0.6 on
    average. `structure_seed` draws the baseline; `seed` draws the rows.
    """
    baseline = _baseline(checked_seed("structure_seed", structure_seed))
    return generate(spark, n, partial(_rows, baseline), seed, partitions)
