"""The sums that the filters need, for all features in one pass over the raw rows.

Training keeps binned rows for many passes. A filter needs one pass, and two of them need the features'
own values, so here each batch is summed and dropped.
"""

from dataclasses import dataclass
from math import comb, isfinite
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from spark_uplift.bins.features import Feature, InputColumn, feature_values
from spark_uplift.bins.layout import MISSING_BIN
from spark_uplift.errors import SOURCE_CHANGED, InputError
from spark_uplift.numerics.jit import kernel
from spark_uplift.numerics.statistics import ratio
from spark_uplift.numerics.sums import sums_by
from spark_uplift.tables.table import Batch


@kernel
def _sum_powers(x: np.ndarray, y: np.ndarray, arm: np.ndarray, order: int, sums: np.ndarray) -> float:
    """Returns the centre that the powers are taken from: the first finite value."""
    centre = np.nan
    for i in range(len(x)):
        if np.isfinite(x[i]):
            centre = x[i] if np.isnan(centre) else centre
            d, plain, by_outcome = x[i] - centre, sums[arm[i], 0], sums[arm[i], 1]
            plain[0] += 1
            plain[1] += d
            plain[2] += d * d
            by_outcome[0] += y[i]
            by_outcome[1] += y[i] * d
            power = d
            for k in range(2, order + 1):
                power *= d
                by_outcome[k] += y[i] * power
                plain[2 * k - 1] += power * power / d if d else 0.0
                plain[2 * k] += power * power
    return 0.0 if np.isnan(centre) else centre


class Moments(NamedTuple):
    """Sums of (x - centre)^k and of y (x - centre)^k over the rows where x is finite."""

    centres: np.ndarray  # [feature]
    sums: np.ndarray  # [feature, arm, without or with y, k]

    def about(self, centres: np.ndarray) -> Self:
        moved, gap = np.zeros_like(self.sums), (self.centres - centres)[:, None, None]
        for k in range(moved.shape[-1]):
            for j in range(k + 1):
                moved[..., k] += comb(k, j) * gap ** (k - j) * self.sums[..., j]
        return type(self)(centres, moved)

    def plus(self, other: Self) -> Self:
        """About the joint mean, since powers about a distant point would lose their digits."""
        (n1, s1), (n2, s2) = (part.sums[:, :, 0, :2].sum(axis=1).T for part in (self, other))
        near = np.where(n1 > 0, self.centres, other.centres)
        means = near + ratio(s1 + s2 + n2 * (other.centres - near), n1 + n2)
        return type(self)(means, self.about(means).sums + other.about(means).sums)


class Sums(NamedTuple):
    outcomes: np.ndarray  # [arm, k]: the sums of y^k, to k = 2
    by_bin: np.ndarray  # [binned feature, group, bin, k]: the sums of a value's powers, to k = 2
    moments: Moments  # Of the features that are not binned.

    def plus(self, other: Self) -> Self:
        return type(self)(
            self.outcomes + other.outcomes, self.by_bin + other.by_bin, self.moments.plus(other.moments)
        )


def _numbers(values: pa.Array) -> np.ndarray:
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


@dataclass(frozen=True)
class Summer:
    """Reads batches whose first columns are the features, followed by `arm` and `outcome`.

    In `by_bin`, a group is an arm and the value is y, the outcome less `centre`. If `logistic`, a group is
    an arm and an outcome, and the value is the feature less its middle cut.
    """

    columns: tuple[InputColumn, ...]
    binned: dict[int, Feature]  # By position among all the features.
    n_arms: int
    centre: float
    order: int
    logistic: bool

    @property
    def bin_shape(self) -> tuple[int, ...]:
        n_bins = max((feature.n_bins for feature in self.binned.values()), default=0)
        return len(self.binned), self.n_arms * (1 + self.logistic), n_bins, 3

    def _add_bins(self, feature: Feature, values: pa.Array, group: Any, y: Any, sums: np.ndarray) -> None:
        bins = np.empty(len(y), np.uint8)
        feature.write_bins(values, bins)
        if self.logistic and not feature.categorical:
            finite = [cut for cut in feature.cuts if isfinite(cut)] or [0]
            y = _numbers(values) - float(finite[len(finite) // 2])
            if (absent := ~np.isfinite(y)).any():
                bins[absent], y[absent] = MISSING_BIN, 0
        sums[:] = sums_by(bins, sums.shape[1], [np.ones(len(y)), y, y * y], group, len(sums)).swapaxes(0, 1)

    def __call__(self, batch: Batch) -> Sums:
        arm, outcome = batch["arm"].to_numpy(), _numbers(batch["outcome"])
        if arm.min() < 0 or not (np.isin(outcome, (0, 1)) if self.logistic else np.isfinite(outcome)).all():
            raise InputError(SOURCE_CHANGED)
        arm, y = arm.astype(np.uint8), outcome - self.centre
        group = 2 * arm + outcome.astype(np.uint8) if self.logistic else arm
        n_unbinned = sum(column.width for column in self.columns) - len(self.binned)
        centres: list[float] = []
        powers = np.zeros((n_unbinned, self.n_arms, 2, 2 * self.order + 1))
        binned = iter(by_bin := np.zeros(self.bin_shape))
        for position, values in enumerate(
            feature_values(self.columns, list(batch.values())[: len(self.columns)])
        ):
            if position in self.binned:
                self._add_bins(self.binned[position], values, group, y, next(binned))
            else:
                centres.append(_sum_powers(_numbers(values), y, arm, self.order, powers[len(centres)]))
        moments = Moments(np.array(centres), powers)
        outcomes = sums_by(arm, self.n_arms, [np.ones(len(y)), y, y * y])
        return Sums(outcomes, by_bin, moments.plus(moments._replace(sums=0 * powers)))
