"""A synthetic table shaped like the Criteo uplift benchmark, version 2.1.

The benchmark is by Diemert, Betlei, Renaudin and Amini. Only summary statistics of it are used here.
Every feature sits at a dominant value, one end of its range, on many rows; on the others it is *active*.
A row's *depth* in a feature is 0 at that value, and otherwise its quantile among the active rows.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from spark_uplift.datasets.curves import expit
from spark_uplift.datasets.draws import Draws
from spark_uplift.datasets.tables import Columns, generate

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

CRITEO_ROWS = 13_979_592
TREATED_SHARE = 0.85


@dataclass(frozen=True)
class _Levels:
    """A feature with few values, spaced like the logarithms of counts.

    Level k has a chance in proportion to (k + offset) ** -decay. Those two fit the published mean and
    standard deviation.
    """

    mode: float
    far_end: float
    count: int
    offset: float
    decay: float

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By level: the greatest depth, the value and the middle depth."""
        level = np.arange(self.count)
        chance = (1 + level[:-1] / (1 + self.offset)) ** -self.decay
        chance = chance / chance.sum() + _RAREST_LEVEL / self.count
        edges = np.concatenate([[0], chance.cumsum()])
        edges /= edges[-1]
        values = self.mode + (self.far_end - self.mode) * (np.log1p(level) / np.log(self.count)) ** 1.275
        return edges, values, np.concatenate([[0], (edges[:-1] + edges[1:]) / 2])

    def at(self, depth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values, and the depths as far as those values reveal them."""
        edges, values, middles = self._table
        level = np.searchsorted(edges, depth)
        return values[level], middles[level]


@dataclass(frozen=True)
class _Continuous:
    """A Kumaraswamy(a, b) feature on a fine grid; a and b fit the published mean and standard deviation."""

    mode: float
    far_end: float
    a: float
    b: float

    def at(self, active: np.ndarray, quantile: np.ndarray) -> np.ndarray:
        values = np.full(len(active), self.mode)
        rows = np.flatnonzero(active)
        on_grid = np.ceil(quantile[rows] * _GRID) / _GRID
        values[rows] += (self.far_end - self.mode) * (1 - (1 - on_grid) ** (1 / self.b)) ** (1 / self.a)
        return values


# Together these give about the published numbers of distinct values at the published size.
_GRID = 2_300_000
_RAREST_LEVEL = 1e-3  # The share of active rows that is spread evenly over the levels.

_CONTINUOUS = {
    "f0": _Continuous(12.616365, 26.745, 1.288, 0.6042),
    "f2": _Continuous(8.214383, 9.052, 0.9829, 0.71),
    "f7": _Continuous(4.833815, 11.998, 1.737, 0.6912),
    "f10": _Continuous(5.300375, 6.474, 1.314, 0.7015),
}
_LEVELS = {
    "f1": _Levels(10.059654, 16.344, 60, 1.249, 4.238),
    "f3": _Levels(4.679882, -8.398, 552, 6.038, 2.595),
    "f4": _Levels(10.280525, 21.124, 260, 1.131, 2.807),
    "f5": _Levels(4.115453, -9.012, 132, 1.326, 3.57),
    "f6": _Levels(0.294443, -31.43, 1645, 5.471, 2.31),
    "f8": _Levels(3.971858, 3.635, 3743, 4.826, 1.758),
    "f9": _Levels(13.190056, 75.295, 1594, 7.776, 2.276),
    "f11": _Levels(-0.168679, -1.384, 136, 1.131, 3.084),
}
# A continuous feature is active on exactly the rows where its partner is, and is lower the deeper
# the partner. Feature: (partner, tie).
_PARTNERS = {"f0": ("f6", 0.5), "f2": ("f8", 0.35), "f7": ("f5", 0.05), "f10": ("f4", 0.25)}
_ACTIVE_SHARE = {
    "f1": 0.012,
    "f3": 0.181,
    "f4": 0.043,
    "f5": 0.053,
    "f6": 0.735,
    "f8": 0.478,
    "f9": 0.205,
    "f11": 0.014,
}
# Child: (parent, tie). A child is active only where its parent is, and likelier the deeper the parent.
_NESTING = {
    "f3": ("f6", 0.42),
    "f5": ("f6", 0.35),
    "f1": ("f5", 0.45),
    "f9": ("f8", 0.5),
    "f4": ("f8", 0.3),
    "f11": ("f4", 0.5),
}

# Log-odds, solved so that visits, conversions and exposures have the published rate in each arm.
_VISIT, _EXPOSURE, _AD_ON_VISIT, _CONVERSION, _AD_ON_CONVERSION = -7.020, -5.840, 2.885, -3.794, 0.822


def _blend(parent: np.ndarray, fresh: np.ndarray, tie: float) -> np.ndarray:
    """A uniform number that leans on `parent`: the quantile of a weighted sum of two. Needs tie <= 1/2."""
    total = tie * parent + (1 - tie) * fresh
    corners = (tie - total).clip(0) ** 2 - (total - 1 + tie).clip(0) ** 2
    return (total - tie / 2 + corners / (2 * tie)) / (1 - tie)


def _top(quantile: np.ndarray, share: float) -> np.ndarray:
    """The depth within the top `share` of a uniform number; 0 below it."""
    return ((quantile - 1) / share + 1).clip(0, 1)


def _depths(draws: Draws) -> Columns:
    # As in the benchmark, every row is active in f6 or f8, and as few as possible in both.
    side, depths = draws.uniform(), {}
    depths["f6"] = (side < _ACTIVE_SHARE["f6"]) * draws.uniform()
    depths["f8"] = (side > 1 - _ACTIVE_SHARE["f8"]) * draws.uniform()
    for child, (parent, tie) in _NESTING.items():
        quantile = _blend(depths[parent], draws.uniform(), tie)
        depths[child] = (depths[parent] > 0) * _top(quantile, _ACTIVE_SHARE[child] / _ACTIVE_SHARE[parent])
    return depths


def _features(draws: Draws) -> tuple[Columns, Columns]:
    """The features, and each one's signal from 0 to 1, which is a function of its value alone."""
    depths, values, signals = _depths(draws), {}, {}
    for name, depth in depths.items():
        values[name], signals[name] = _LEVELS[name].at(depth)
    for name, shape in _CONTINUOUS.items():
        partner, tie = _PARTNERS[name]
        values[name] = shape.at(depths[partner] > 0, _blend(1 - depths[partner], draws.uniform(), tie))
        signals[name] = (values[name] - shape.mode) / (shape.far_end - shape.mode)
    return {f"f{j}": values[f"f{j}"] for j in range(12)}, signals


def _log_odds(s: Columns) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Of a visit, of exposure if treated, of the ad's push to visit, and of a visitor's conversion.

    The weights are invented. As in the benchmark, f8 and f9 lead for visits, and f3 and f6 for exposure.
    """
    visit = 2.2 * (s["f8"] > 0) + 3.2 * s["f8"] + 1.5 * s["f9"] + 0.7 * s["f4"] + 0.8 * s["f11"]
    visit += 1.8 * s["f3"] + 0.9 * s["f5"] - 1.2 * s["f2"] ** 2 - 0.5 * s["f0"]
    exposure = 2.4 * s["f6"] + 3.2 * s["f3"] + 2.2 * s["f8"] + 0.8 * s["f5"] + 0.5 * s["f1"] - 0.6 * s["f0"]
    push = 0.8 * s["f2"] - 1.0 * s["f9"] + 0.6 * s["f3"] * s["f8"] - 0.5 * s["f7"] + 0.4 * s["f10"]
    conversion = 1.6 * s["f4"] + 1.2 * s["f11"] + 0.7 * s["f3"] + 0.5 * s["f10"]
    return visit, exposure, push, conversion


def _rows(draws: Draws) -> Columns:
    features, signals = _features(draws)
    visit, exposure, push, conversion = _log_odds(signals)
    without_ad = expit(_VISIT + visit)
    with_ad = expit(_VISIT + visit + _AD_ON_VISIT + push)
    reach = expit(_EXPOSURE + exposure)

    # Treatment only lets the ad be shown, so it acts through exposure alone.
    treated = draws.bernoulli(TREATED_SHARE)
    exposed = treated * draws.bernoulli(reach)
    visited = draws.bernoulli(np.where(exposed, with_ad, without_ad))
    converted = visited * draws.bernoulli(expit(_CONVERSION + conversion + _AD_ON_CONVERSION * exposed))
    return {
        **features,
        "treatment": treated,
        "conversion": converted,
        "visit": visited,
        "exposure": exposed,
        "true_uplift": reach * (with_ad - without_ad),
    }


def criteo_like(
    spark: SparkSession, n: int = CRITEO_ROWS, *, seed: int = 0, partitions: int | None = None
) -> DataFrame:
    """A synthetic ad experiment with the size, columns and summary statistics of Criteo's benchmark.

    85% of the rows are treated, at random. `true_uplift` is the effect on `visit`. `exposure` follows
    the treatment, so it is never a feature.
    """
    return generate(spark, n, _rows, seed, partitions)
