"""Replacing many smooths with a few, so that a model's size does not grow with its folds and shards."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from spark_uplift.booster.processes import Points, Process, rescaled
from spark_uplift.booster.terms import Smooth, Terms

_TRIAL_ROWS, _MOST_AT_ONCE = 4000, 32
_MISSED_ROWS, _MISSED_CENTRES = 200, 32
_MOST_INDEXES, _LEAST_VARIANCE = 12, 1e-4
_PRECISION = 100  # Of a row, times the sum's variance: close, but with weights that do not cancel wildly.


def _merged(smooths: list[Smooth], loading: np.ndarray, bins: np.ndarray) -> Terms:
    """One smooth that imitates their sum, on the principal components of all their indexes."""
    if len(smooths) > _MOST_AT_ONCE:
        halves = Terms.total([_merged(smooths[k::2], loading, bins) for k in range(2)])
        return Terms.total([Terms(halves.constant), _merged(halves.smooths, loading, bins)])
    values = np.array([smooth.values(bins) * (smooth.loading @ loading) for smooth in smooths])
    if not (sizes := values.std(axis=1)).any():
        return Terms(values.sum(axis=0).mean() * loading)
    widths = [smooth.centres.shape[1] for smooth in smooths]
    coordinates, targets = np.vstack([smooth.points(bins) for smooth in smooths]), values.sum(axis=0)
    scales = np.repeat(np.sqrt(sizes / sizes.sum()), widths)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(coordinates * scales[:, None])))
    n_indexes = min(
        int(np.sum(variances > _LEAST_VARIANCE * variances[-1])), _MOST_INDEXES, 2 * max(widths) - 1
    )
    points = Points(coordinates, np.full(len(targets), _PRECISION / sizes.sum() ** 2), targets)
    anchors = points.spread_out(max(len(smooth.centres) for smooth in smooths) * 3 // 2)
    few = Points(*(values[..., :_TRIAL_ROWS] for values in points))
    process = rescaled(Process.at(axes[:, -n_indexes:].T * scales, anchors, few), anchors, few, 1)
    # Centres follow the rows' mass, which can leave a rare kind of row with none near it.
    missed = np.argsort(-np.abs(targets - process(coordinates)), kind="stable")[:_MISSED_ROWS]
    worst = Points(*(values[..., missed] for values in points)).spread_out(_MISSED_CENTRES)
    process = Process.at(process.directions, np.hstack([anchors, worst]), points)
    mixes = np.split(process.directions.T, np.cumsum(widths)[:-1])
    parts = [
        Terms(np.zeros(len(mix)), smooth.indexes).times(mix)
        for smooth, mix in zip(smooths, mixes, strict=True)
    ]
    merged = Smooth(Terms.total(parts).curves, process.centres, process.fit.coefficients, loading)
    return Terms(process.fit.level * loading, smooths=[merged])


def with_smooths_merged(model: Terms, typical: np.ndarray) -> Terms:
    """Two are left for each way of moving the scores: one of a single index, and one of several."""
    groups, bins = defaultdict(list), np.ascontiguousarray(typical)
    for smooth in model.smooths:
        way = (smooth.loading / np.linalg.norm(smooth.loading)).round(9) + 0.0
        groups[smooth.centres.shape[1] == 1, *way].append(smooth)
    parts = [
        _merged(own, own[0].loading / np.linalg.norm(own[0].loading), bins)
        if own[1:]
        else Terms(0 * model.constant, smooths=own)
        for own in groups.values()
    ]
    return Terms.total([replace(model, smooths=[]), *parts])
