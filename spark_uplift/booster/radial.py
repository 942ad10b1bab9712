"""A smooth function of a few indexes, as a weighted sum of radial basis functions."""

from typing import Any

import numpy as np

from spark_uplift.numerics.jit import inline, kernel

_TILE_ROWS = 512


@inline
def _bump(points: Any, first: int, centre: Any, values: Any) -> None:
    """The rational quadratic kernel (1 + r²)⁻⁴. It is near a Gaussian, needs no exp, and never underflows."""
    for i in range(len(values)):
        values[i] = 1.0
    for axis in range(len(centre)):
        along, middle = points[axis, first:], centre[axis]
        for i in range(len(values)):
            values[i] += (along[i] - middle) * (along[i] - middle)
    for i in range(len(values)):
        values[i] = 1.0 / ((values[i] * values[i]) * (values[i] * values[i]))


@kernel
def _each_bump(points: Any, centres: Any, values: Any) -> None:
    for unit in range(len(centres)):
        _bump(points, 0, centres[unit], values[unit])


@kernel
def _add_bumps(points: Any, centres: Any, weights: Any, room: Any, totals: Any) -> None:
    for first in range(0, len(totals), len(room)):
        out = totals[first : first + len(room)]
        for unit in range(len(centres)):
            _bump(points, first, centres[unit], room[: len(out)])
            for i in range(len(out)):
                out[i] += weights[unit] * room[i]


def basis(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Values [centre, row], from `points[axis, row]` and `centres[centre, axis]`."""
    values = np.empty((len(centres), points.shape[1]))
    _each_bump(np.ascontiguousarray(points), np.ascontiguousarray(centres), values)
    return values


def radial_sum(points: np.ndarray, centres: np.ndarray, weights: np.ndarray) -> np.ndarray:
    totals = np.zeros(points.shape[1])
    _add_bumps(*map(np.ascontiguousarray, (points, centres, weights)), np.empty(_TILE_ROWS), totals)
    return totals


def secants(points: np.ndarray, others: np.ndarray, centres: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Slopes [axis, row] whose product with `points - others` is exactly the change in the sum.

    Where the two are equal, this is the gradient.
    """
    t, u = (np.sqrt(np.sqrt(basis(values, centres))) for values in (points, others))
    slopes = -(t + u) * (t * t + u * u) * t * u * weights[:, None]
    return (points + others) * slopes.sum(axis=0) - 2 * centres.T @ slopes
