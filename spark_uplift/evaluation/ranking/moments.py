"""The sums that the filters need, for all features in one pass over the raw rows.

Training keeps binned rows for many passes. A filter needs one pass, and two of them need the features'
own values, so here each batch is summed and dropped.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from math import comb, isfinite
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from spark_uplift.bins.features import Feature, InputColumn, feature_values
from spark_uplift.bins.layout import MISSING_BIN
from spark_uplift.errors import SOURCE_CHANGED, InputError
from spark_uplift.numerics.jit import kernel
from spark_uplift.numerics.statistics import ratio


@kernel
def _sum_by_bin(bins: np.ndarray, group: np.ndarray, values: np.ndarray, sums: np.ndarray) -> None:
    for i in range(len(bins)):
        cell, value = sums[group[i], bins[i]], values[i]
        cell[0] += 1
        cell[1] += value
        cell[2] += value * value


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
    outcomes: np.ndarray  # [arm, k]: the sums of y^k, to k = 4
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
        _sum_by_bin(bins, group, y, sums)

    def _add_batch(self, batch: pa.RecordBatch, by_bin: np.ndarray) -> tuple[np.ndarray, Moments]:
        arm, outcome = batch["arm"].to_numpy(), _numbers(batch["outcome"])
        if arm.min() < 0 or not (np.isin(outcome, (0, 1)) if self.logistic else np.isfinite(outcome)).all():
            raise InputError(SOURCE_CHANGED)
        arm, y = arm.astype(np.uint8), outcome - self.centre
        group = 2 * arm + outcome.astype(np.uint8) if self.logistic else arm
        n_unbinned = sum(column.width for column in self.columns) - len(self.binned)
        centres: list[float] = []
        powers = np.zeros((n_unbinned, self.n_arms, 2, 2 * self.order + 1))
        binned = iter(by_bin)
        for position, values in enumerate(feature_values(self.columns, batch.columns[: len(self.columns)])):
            if position in self.binned:
                self._add_bins(self.binned[position], values, group, y, next(binned))
            else:
                centres.append(_sum_powers(_numbers(values), y, arm, self.order, powers[len(centres)]))
        squares = y * y
        outcomes = [
            np.bincount(arm, power, self.n_arms) for power in (None, y, squares, squares * y, squares**2)
        ]
        return np.column_stack(outcomes), Moments(np.array(centres), powers)

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Sums]:
        """The batches' sums, if they hold any row."""
        by_bin = np.zeros(self.bin_shape)
        parts = (self._add_batch(batch, by_bin) for batch in batches if len(batch))
        if first := next(parts, None):
            outcomes, moments = reduce(lambda a, b: (a[0] + b[0], a[1].plus(b[1])), parts, first)
            yield Sums(outcomes, by_bin, moments.plus(moments._replace(sums=0 * moments.sums)))
