"""Sums by bin, and intervals for any smooth function of them by the delta method.

A statistic is written once, as a function of a (..., bins, terms) array of sums that does not change
when all the sums are scaled. Its gradient comes from a complex step, which is exact to rounding. A
row's influence is the gradient times the row's terms, and the variance is the sum of squared influences,
taken over groups of ids where rows are not independent.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from spark_uplift.experiment.scan import ID_GROUPS
from spark_uplift.numerics.jit import kernel
from spark_uplift.numerics.statistics import ratio, t_quantiles
from spark_uplift.numerics.sums import sums_by
from spark_uplift.tables.snapshot import Summary

_STEP = 1e-40
_LEAST_UNFITTED = 0.05

Statistics = Callable[[np.ndarray], dict[str, np.ndarray]]


class Estimate(NamedTuple):
    """A figure and the ends of its interval."""

    value: float
    lower: float
    upper: float


@kernel
def _add_products(cell: np.ndarray, left: Any, right: Any, out: np.ndarray) -> None:
    """The terms come as tuples, so that their loops are unrolled. With no `right`, only a triangle is summed."""
    for row in range(len(cell)):
        own = out[cell[row]]
        for i in range(len(left)):
            factor = left[i][row]
            if right is None:
                for j in range(i + 1):
                    own[i, j] += factor * left[j][row]
            else:
                for j in range(len(right)):
                    own[i, j] += factor * right[j][row]


def products(cell: np.ndarray, n_cells: int, left: np.ndarray, right: np.ndarray | None = None) -> np.ndarray:
    """Sums by cell of the products of two (terms, rows) arrays, or of one with itself: (cells, terms, terms)."""
    out = np.zeros((n_cells, len(left), len(left if right is None else right)))
    sides = (None if side is None else tuple(np.ascontiguousarray(side)) for side in (left, right))
    _add_products(cell.astype(np.uint32, copy=False), *sides, out)
    return out + np.tril(out, -1).swapaxes(1, 2) if right is None else out


def tally(cell: np.ndarray, n_cells: int, terms: np.ndarray, group: np.ndarray | None) -> Summary:
    """The sums of `terms` by cell, and what their variance needs."""
    if group is None:
        return {"sums": sums_by(cell, n_cells, terms), "products": products(cell, n_cells, terms)}
    by_group = sums_by(group, ID_GROUPS, terms, cell, n_cells)
    return {"sums": by_group.sum(axis=0), "by_group": by_group}


def of_cells(tally: Summary, change: Callable[[np.ndarray], np.ndarray]) -> Summary:
    """A tally with its cells picked or joined. `change` gets each part with the cells first."""
    axes = {name: int(name == "by_group") for name in tally}
    return {name: change(tally[name].swapaxes(0, axis)).swapaxes(0, axis) for name, axis in axes.items()}


@dataclass(frozen=True)
class Figure:
    """A statistic, scalar or vector, with its gradient: (cells, terms, *value.shape)."""

    value: np.ndarray
    gradient: np.ndarray
    tally: Summary
    unseen: np.ndarray | float = 0.0  # Variance that the rows are too few to show.

    def times(self, factor: np.ndarray | float) -> "Figure":
        return Figure(
            self.value * factor, self.gradient * factor, self.tally, self.unseen * np.square(factor)
        )

    @cached_property
    def _leverages(self) -> np.ndarray:
        """[side, group, ...]: each group's share in the outcomes that raise the figure, and in those that lower it.

        A tally's last terms are pairs of a weight and a weighted outcome.
        """
        first = self.gradient.shape[1] % 2
        weights, gradient = self.tally["by_group"][..., first::2], self.gradient[:, first + 1 :: 2]
        sides = np.stack([np.tensordot(weights, np.maximum(sign * gradient, 0), 2) for sign in (1, -1)])
        return ratio(sides, sides.sum(axis=1, keepdims=True))

    def units(self) -> np.ndarray:
        """[side, ...]: the effective number of groups on each side. Infinite without ids, or without that side."""
        if "by_group" not in self.tally:
            return np.full((2, *np.shape(self.value)), np.inf)
        return ratio(1, np.square(self._leverages).sum(axis=1), np.inf)

    def freedom(self) -> np.ndarray:
        """Satterthwaite's, if every group has a chance effect of its own (Bell and McCaffrey; Imbens and Kolesár)."""
        units = self.units()
        return ratio(
            (1 / units).sum(axis=0) ** 2, (units**-2.0 / np.maximum(units - 1, 0.5)).sum(axis=0), np.inf
        )

    def group_influence(self) -> np.ndarray:
        """CR2: a large group pulls the fitted means towards itself, and so understates its own residual."""
        plain = np.tensordot(self.tally["by_group"], self.gradient, 2)
        return plain / np.sqrt(np.maximum(1 - self._leverages.max(axis=0), _LEAST_UNFITTED))

    def variance(self) -> np.ndarray:
        if "by_group" in self.tally:
            return np.square(self.group_influence()).sum(axis=0) + self.unseen
        weighted = np.einsum("cij,cj...->ci...", self.tally["products"], self.gradient)
        return np.maximum((weighted * self.gradient).sum(axis=(0, 1)), 0) + self.unseen


def figures(statistics: Statistics, tally: Summary, fine: np.ndarray | None = None) -> dict[str, Figure]:
    """Each statistic and its gradient. Values come from the `fine` sums, where there are such."""
    sums = tally["sums"]
    values = statistics(sums if fine is None else fine)
    stepped = statistics(sums + 1j * _STEP * np.eye(sums.size).reshape(-1, *sums.shape))
    return {
        name: Figure(value, stepped[name].imag.reshape(*sums.shape, *np.shape(value)) / _STEP, tally)
        for name, value in values.items()
    }


def variance_of_difference(first: Figure, second: Figure, crossed: np.ndarray | None) -> np.ndarray:
    """For scalars from the same rows. `crossed` holds their terms' products by pair of cells."""
    if crossed is None:
        return np.square(first.group_influence() - second.group_influence()).sum()
    crossed = crossed.reshape(len(first.gradient), len(second.gradient), *crossed.shape[1:])
    covariance = np.einsum("ai,abij,bj->", first.gradient, crossed, second.gradient)
    return np.maximum(first.variance() + second.variance() - 2 * covariance, 0)


@dataclass(frozen=True)
class Confidence:
    """How to turn variances into intervals."""

    level: float
    n_units: int  # Independent rows, or groups of ids.
    inflation: float = 1.0  # Of every variance, for what fixed effects have fitted.

    def margin(self, figure: Figure, n_tests: float = 1, variance: np.ndarray | None = None) -> np.ndarray:
        """Half an interval's width, with Bonferroni's correction where several are read at once."""
        freedom = max(self.n_units - 2, 1)
        variance = (figure.variance() if variance is None else variance) * self.inflation
        critical = t_quantiles(1 - (1 - self.level) / n_tests, np.minimum(figure.freedom(), freedom))
        return critical * np.sqrt(variance * (1 if "by_group" in figure.tally else self.n_units / freedom))

    def estimate(self, figure: Figure) -> Estimate:
        margin = self.margin(figure)
        return Estimate(float(figure.value), float(figure.value - margin), float(figure.value + margin))

    def columns(self, name: str, figure: Figure, shift: float = 0.0) -> dict[str, np.ndarray]:
        value, margin = figure.value + shift, self.margin(figure)
        return {name: value, f"{name}_lower": value - margin, f"{name}_upper": value + margin}
