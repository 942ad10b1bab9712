"""What boosting the effects asks of every shard, and the rows in the form that the R-loss takes them."""

from typing import NamedTuple

import numpy as np

from spark_uplift.adjustment.stage import FEATURES_BASELINE
from spark_uplift.bins.blocks import Block
from spark_uplift.booster.losses import weights_of
from spark_uplift.booster.outcomes import OutcomeScale
from spark_uplift.numerics.links import LINKS
from spark_uplift.numerics.statistics import ratio
from spark_uplift.settings import BoostingSettings

_LEAST_SLOPE = 1e-3  # As a share of the mean slope.


class Problem(NamedTuple):
    settings: BoostingSettings
    shares: np.ndarray
    level: float  # What the rows' baselines, or zero if they have none, are measured from.
    link: str
    scale: OutcomeScale | None  # None without `adjust`.
    n_shards: int
    n_folds: int
    folds: list[int]  # Each is held out of one member, in every shard.
    optional: tuple[int, ...] = ()  # The treatments that ran in only some rows.
    grows_trees: bool = True  # If not, a shard fits only the constant and the curves.

    @property
    def thorough(self) -> bool:
        """Small data affords every fold and every way. Large data needs neither."""
        return self.n_folds == FEW_FOLDS


FEW_FOLDS, MANY_FOLDS = 4, 8


class Residuals(NamedTuple):
    rows: Block  # Their outcomes are residuals of variance 1, and their weights include their precision.
    unit: float
    slopes: np.ndarray | None  # Of the link at each row's baseline, in that unit. None for the identity.


def _precisions(residuals: np.ndarray, slopes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Inverse variances, from a power law between the residuals' variance and the baseline's slope."""
    logs = np.log(slopes)
    tenth = np.searchsorted(np.quantile(logs, np.arange(1, 10) / 10), logs)
    mass = np.bincount(tenth, weights)
    variance, position = (
        ratio(np.bincount(tenth, weights * values), mass) for values in (residuals**2, logs)
    )
    mass *= variance > 0
    position -= np.sum(mass * position) / mass.sum()
    # The prior of 1 is the binomial's and Poisson's law, and holds where the slopes hardly vary.
    strength = 0.02 * mass.sum()
    power = (np.sum(mass * position * np.log(variance + 1e-300)) + strength) / (
        np.sum(mass * position**2) + strength
    )
    return 1 / ((slopes / slopes.mean()) ** np.clip(power, 0, 2) + 0.1)


def slopes_of(rows: Block, problem: Problem) -> np.ndarray:
    """Of the link, at the baseline that the model will know when it scores."""
    known = np.asarray(rows.extra.get(FEATURES_BASELINE, rows.baseline), np.float64)
    return LINKS[problem.link].slope(problem.level + known)


def residuals_of(rows: Block, problem: Problem) -> Residuals:
    baseline = problem.level + (0.0 if rows.baseline is None else rows.baseline.astype(np.float64))
    residuals, weights, slopes = rows.outcome - np.float64(baseline), weights_of(rows), None
    unit = float(np.sqrt(np.average(residuals**2, weights=weights))) or 1.0
    if problem.link != "identity" and residuals.any():
        slopes = slopes_of(rows, problem)
        slopes = np.maximum(slopes, _LEAST_SLOPE * slopes.mean())
        weights = weights * _precisions(residuals / unit, slopes, weights)
        slopes /= unit
    return Residuals(
        rows.with_values(outcome=residuals / unit, weight=weights / weights.mean(), baseline=None),
        unit,
        slopes,
    )
