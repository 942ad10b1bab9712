"""Interactions of any shape between two features, as a value for each cell of a grid.

Greedy trees find a ripple or a checkerboard late or never, since no single split of it gains anything.
"""

from itertools import combinations

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.booster.curves import lookup_tree
from spark_uplift.booster.losses import Loss, chance_gain, directions
from spark_uplift.booster.stages import Layout, Step
from spark_uplift.booster.terms import Terms
from spark_uplift.numerics.statistics import ratio
from spark_uplift.numerics.sums import sums_by
from spark_uplift.numerics.threads import stop_if_abandoned
from spark_uplift.trees.routing import Ensemble

_SCREENING_GROUPS, _MOST_GROUPS, _CELL_ROWS = 8, 64, 120
_SCREENED_VALUES = 60_000_000  # Rows times pairs.
_MOST_FEATURES, _MOST_SURFACES = 100, 24
_DEVIATES = 7.0  # By which a pair's χ² must pass its mean. Its tail is long, and the pairs are many.
_SWEEPS = 3


def _axis(layout: Layout, index: int, n_groups: int) -> np.ndarray:
    """Each bin's group. A number's groups are finer in its tails, where bins of equal size are wide."""
    feature = layout.features[index]
    counts = layout.counts[index, : feature.n_bins]
    if feature.categorical:
        groups = np.argsort(np.argsort(-counts, kind="stable")).clip(max=n_groups - 1)
    else:
        ranks = ratio(np.cumsum(counts[1:]) - counts[1:] / 2, counts[1:].sum())
        groups = np.append(-1, np.floor(np.arccos(1 - 2 * ranks) / np.pi * n_groups))
    return np.unique(groups, return_inverse=True)[1].astype(np.uint8)


def _screen(rows: Block, loss: Loss, scores: np.ndarray, layout: Layout) -> list[tuple[int, int, float]]:
    """The pairs whose coarse grids clearly explain the residuals, and the variance that each explains."""
    pairs = list(combinations(range(min(len(layout.features), _MOST_FEATURES)), 2))
    some = np.arange(0, len(rows), len(rows) * len(pairs) // _SCREENED_VALUES + 1)
    (w, y), way = loss.linearised(rows := rows.take(some), scores[some]), directions(loss)[0].take(rows.arm)
    w, y = w * way**2, y / way
    axes = [
        _axis(layout, index, _SCREENING_GROUPS) for index in range(min(len(layout.features), _MOST_FEATURES))
    ]
    groups, noise, found = (
        [axis.take(bins) for axis, bins in zip(axes, rows.bins, strict=False)],
        chance_gain(w, y),
        [],
    )
    for i, j in pairs if noise else ():
        weights, sums = sums_by(groups[i], axes[i].max() + 1, [y], groups[j], axes[j].max() + 1, w).T
        excess = ratio(sums**2, weights).sum() / noise / layout.profile.inflation[[i, j]].min()
        excess -= (freedom := np.count_nonzero(weights))
        if excess > _DEVIATES * np.sqrt(2 * freedom):
            found.append((i, j, excess / w.sum()))
    return sorted(found, key=lambda pair: -pair[2])[:_MOST_SURFACES]


def fit_surfaces(so_far: Step) -> Terms:
    """By backfitting, with a ridge that takes each surface's size from the screening. The loss has one direction."""
    rows, loss, layout, _, scores = so_far
    n_groups, scores = len(loss.shares), scores.copy()
    fineness = int(np.clip(np.sqrt(len(rows) / _CELL_ROWS), _SCREENING_GROUPS, _MOST_GROUPS))
    pairs, surfaces = _screen(rows, loss, scores, layout), []
    axes = [[_axis(layout, index, fineness) for index in pair[:2]] for pair in pairs]
    tables = [np.zeros((int(first.max()) + 1, int(second.max()) + 1, n_groups)) for first, second in axes]
    for sweep in range(_SWEEPS):
        for (i, j, strength), (first, second), table in zip(pairs, axes, tables, strict=True):
            stop_if_abandoned()
            cell = first.astype(np.uint32).take(rows.bins[i]) * table.shape[1] + second.take(rows.bins[j])
            w, y = loss.linearised(rows, scores)
            flat = table.reshape(-1, n_groups)
            sums = sums_by(cell, len(flat), [np.ones(len(w)), w, w * y], rows.arm, n_groups)
            # Later sweeps only undo the overlap between surfaces, and must not wear the ridge away.
            step = loss.steps(sums, (1 + sweep) / strength)
            flat += step
            scores += step[cell]
            if sweep == _SWEEPS - 1:
                grid = tuple(
                    (f, layout.features[f].categorical, tuple(a.tolist()))
                    for f, a in ((i, first), (j, second))
                )
                trees, (row, column) = lookup_tree.__wrapped__(grid)
                cover = np.maximum(sums[..., 0].sum(axis=1), 1).reshape(table.shape[:2])
                surfaces.append(Ensemble(trees, table[row, column], cover[row, column]))
    return Terms(np.zeros(n_groups), trees=surfaces)
