"""Bayesian ridge regression, with its penalty averaged out by the evidence, so that nothing needs tuning."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from spark_uplift.booster.smoother import mixture
from spark_uplift.numerics.jit import kernel
from spark_uplift.numerics.statistics import ratio
from spark_uplift.numerics.threads import stop_if_abandoned

_CHUNK_ROWS = 2048
# The fit's prior variance, in units of the noise that one fitted parameter has.
_SIZES = 2.0 ** np.arange(1, 36)
_SIZE_PRIOR = np.log(0.85 ** np.arange(len(_SIZES)) / (0.85 ** np.arange(len(_SIZES))).sum())

Design = Callable[[slice], np.ndarray]  # A new array [column, row] for some rows.


@kernel
def _look_up(tables: Any, features: Any, bins: Any, first: int, values: Any) -> None:
    for column in range(len(features)):
        table, own, out = tables[column], bins[features[column], first:], values[column]
        for i in range(len(out)):
            out[i] = table[own[i]]


def looked_up(features: Sequence[int], tables: Sequence[np.ndarray], bins: np.ndarray, dtype: Any) -> Design:
    """A column for each feature: its table's value at the row's bin."""
    padded, chosen = np.zeros((len(tables), max(map(len, tables))), dtype), np.array(features)
    for row, table in zip(padded, tables, strict=True):
        row[: len(table)] = table

    def design(rows: slice) -> np.ndarray:
        first, stop, _ = rows.indices(bins.shape[1])
        values = np.empty((len(padded), stop - first), dtype)
        _look_up(padded, chosen, bins, first, values)
        return values

    return design


class Ridge(NamedTuple):
    evidence: float  # In nats, against a constant.
    level: float
    coefficients: np.ndarray


class Moments(NamedTuple):
    """A weighted regression's sums about the means."""

    gram: np.ndarray
    gradient: np.ndarray
    means: np.ndarray
    mean: float  # Of the targets.

    @classmethod
    def of(cls, design: Design, precisions: np.ndarray, targets: np.ndarray) -> Self:
        total = precisions.sum()
        mean, roots = ratio(precisions @ targets, total), np.sqrt(precisions)
        sides, gram, sums = np.column_stack([roots, roots * (targets - mean)]), 0.0, 0.0
        for first in range(0, len(targets), _CHUNK_ROWS):
            stop_if_abandoned()
            values = design(rows := slice(first, first + _CHUNK_ROWS))
            values *= roots[rows].astype(values.dtype)
            gram = gram + (values @ values.T).astype(float)
            sums = sums + (values @ sides[rows].astype(values.dtype)).astype(float)
        weights, gradient = np.transpose(sums)
        means = ratio(weights, total)
        return cls(gram - np.outer(weights, means), gradient, means, float(mean))

    def ridge(self, root: np.ndarray | None = None) -> Ridge:
        """The coefficients' prior covariance is a multiple of `root @ root.T`, or else of the identity."""
        values, vectors = np.linalg.eigh(self.gram if root is None else root.T @ self.gram @ root)
        values, vectors = values.clip(min=0), vectors if root is None else root @ vectors
        along, variances = self.gradient @ vectors, ratio(_SIZES[:, None], values.sum())
        along *= values > 1e-12 * values.sum()
        kept = variances / (1 + variances * values)
        evidence, weights = mixture(
            _SIZE_PRIOR + (kept @ along**2 - np.log1p(variances * values).sum(axis=1)) / 2
        )
        coefficients = vectors @ (weights @ kept * along)
        return Ridge(evidence, self.mean - self.means @ coefficients, coefficients)
