"""A sum of one curve for each feature, fitted by backfitting."""

from typing import Any

import numpy as np

from spark_uplift.booster.curves import Curves, add_curves
from spark_uplift.booster.losses import directions, steadied
from spark_uplift.booster.stages import Step
from spark_uplift.booster.terms import Terms
from spark_uplift.numerics.jit import kernel
from spark_uplift.numerics.statistics import ratio
from spark_uplift.numerics.sums import sums_by
from spark_uplift.numerics.threads import stop_if_abandoned

_MOST_SWEEPS = 12
_CLUSTERED_INCLUSION = 0.05
_NEGLIGIBLE = 0.15  # A curve less probable than this is left out, so that no effect stays no effect.


@kernel
def _subtract(column: Any, group: Any, table: Any, y: np.ndarray) -> None:
    for i in range(len(column)):
        y[i] -= table[column[i], group[i]]


def fit_curves(step: Step, tolerance: float = 0.0) -> Terms:
    """Refit each feature's curve in turn to what the others leave, until they settle: a sweep moves them by
    less than one parameter's worth, or than `tolerance` times the noise's variance.

    The share of features that have a curve is learned along the way, and is the prior of the next sweep.
    """
    rows, loss, layout, _, scores = step
    features, ways, n_groups = layout.features, directions(loss), len(loss.shares)
    fitted = [np.zeros((len(ways), feature.n_bins)) for feature in features]
    level = np.zeros((len(ways), 1))  # Curves have mean zero, under weights that change with every sweep.
    probability = np.ones((len(features), len(ways)))
    inclusion = min(0.3, 3 / probability.size)
    reach = loss.largest_step / 2
    curves: Curves = {}
    for sweep in range(_MOST_SWEEPS):
        w, y = loss.linearised(rows, add_curves(scores.copy(), curves, rows.bins))
        weights, squares = sums_by(rows.arm, n_groups, [w * y * y], weight=w).T
        noise = steadied(ratio(ways**2 @ squares, ways**2 @ weights), ways**2 @ weights, w, y)
        if not noise.all():
            break
        moved = 0.0
        for index, feature in enumerate(features):
            stop_if_abandoned()
            # Once the noise has fallen, an unlikely feature gets another look every third sweep.
            open_ways = np.flatnonzero((probability[index] > _NEGLIGIBLE / 3) | (sweep % 3 == 1))
            if not len(open_ways):
                continue
            sums = sums_by(rows.bins[index], feature.n_bins, [y], rows.arm, n_groups, weight=w)
            weight, residual = sums[..., 0], sums[..., 1]
            before = (fitted[index] + level).T @ ways
            for k in open_ways:
                variance = noise[k] * layout.profile.inflation[index]
                precision, old = weight @ ways[k] ** 2 / variance, fitted[index][k]
                gradient = residual @ ways[k] / variance + precision * old
                # That other features have curves says little about one that only a few ids can show.
                prior = min(inclusion, _CLUSTERED_INCLUSION) if layout.clustered[index] else inclusion
                curve, probability[index, k] = layout.curve(index, gradient, precision, prior)
                change = (curve * (probability[index, k] > _NEGLIGIBLE) - old).clip(-reach, reach)
                lift = np.clip(gradient.sum() / max(precision.sum(), 1e-300), -reach, reach)
                moved += precision @ (change + lift) ** 2
                residual = residual - weight * np.outer(change + lift, ways[k])
                level[k] += lift
                old += change
            table = (fitted[index] + level).T @ ways
            if (table != before).any():
                _subtract(rows.bins[index], rows.arm, table - before, y)
        curves = {index: values.T @ ways for index, values in enumerate(fitted) if values.any()}
        if curves:
            curves[min(curves)] += level.T @ ways
        else:
            level[:] = 0
        inclusion = min((probability.sum() + 0.5) / (probability.size + 2), 0.9)
        if moved < max(1.0, tolerance * len(rows)) and (sweep or not curves):
            break
    return Terms(np.zeros(n_groups), curves)
