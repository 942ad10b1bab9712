"""A sum of one curve for each feature, fitted by backfitting and stored as trees."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.cuts import BinProfile
from spark_uplift.bins.features import Feature
from spark_uplift.bins.layout import LEVEL_SET_BYTES, N_BINS, NODE, NOTHING_RIGHT
from spark_uplift.booster.losses import Loss, directions
from spark_uplift.booster.smoother import bases_of, fit_curve
from spark_uplift.numerics.jit import kernel
from spark_uplift.numerics.sums import sums_by
from spark_uplift.numerics.threads import stop_if_abandoned
from spark_uplift.trees.routing import Ensemble, Trees

Curves = dict[int, np.ndarray]  # By feature: scores [bin, group]

_MOST_SWEEPS = 12
_CLUSTERED, _CLUSTERED_INCLUSION = 5, 0.05
_NEGLIGIBLE = 0.15  # A curve less probable than this is left out, so that no effect stays no effect.


def bin_counts(rows: Block) -> np.ndarray:
    """The rows in each [feature, bin]."""
    return np.stack([np.bincount(column, minlength=N_BINS) for column in rows.bins])


class Layout(NamedTuple):
    """What all the boosters on one set of rows share."""

    features: Sequence[Feature]
    profile: BinProfile
    counts: np.ndarray  # [feature, bin]
    bases: list[Any]
    n_workers: int

    @property
    def clustered(self) -> np.ndarray:
        """Whether each feature belongs to the ids more than to their rows."""
        return self.profile.inflation > _CLUSTERED

    @classmethod
    def of(cls, rows: Block, features: Sequence[Feature], profile: BinProfile, n_workers: int) -> "Layout":
        counts = bin_counts(rows)
        weights = (
            counts if rows.weight is None else [np.bincount(own, rows.weight, N_BINS) for own in rows.bins]
        )
        return cls(features, profile, counts, list(map(bases_of, features, weights)), n_workers)


@kernel
def _subtract(column: Any, group: Any, table: Any, y: np.ndarray) -> None:
    for i in range(len(column)):
        y[i] -= table[column[i], group[i]]


@kernel
def _add_table(column: Any, table: Any, scores: np.ndarray) -> None:
    for group in range(table.shape[1]):
        for i in range(len(column)):
            scores[i, group] += table[column[i], group]


@lru_cache(maxsize=1024)
def lookup_tree(axes: tuple[tuple[int, bool, tuple[int, ...]], ...]) -> tuple[Trees, np.ndarray]:
    """A balanced tree with a leaf for each cell of a table, and each leaf's cell as [axis, leaf].

    An axis is a feature, whether it is categorical, and each of its bins' group. An ordered feature's
    groups ascend.
    """
    groups = [np.array(of_bin) for _, _, of_bin in axes]
    spans, left, nodes = [tuple((0, int(of_bin.max()) + 1) for of_bin in groups)], [], []
    level_sets = [np.zeros(LEVEL_SET_BYTES, np.uint8)]
    for span in spans:
        axis = next((axis for axis, (low, high) in enumerate(span) if high - low > 1), None)
        left.append(-1 if axis is None else len(spans))
        if axis is None:
            nodes.append((0, 0, 0, 0, NOTHING_RIGHT))
            continue
        (low, high), (feature, categorical, _) = span[axis], axes[axis]
        middle = (low + high) // 2
        spans += [(*span[:axis], half, *span[axis + 1 :]) for half in ((low, middle), (middle, high))]
        right = groups[axis] >= middle
        if categorical:
            nodes.append((0, len(level_sets), feature, 0, NOTHING_RIGHT))
            level_sets.append(np.packbits(np.pad(right, (0, N_BINS - len(right))), bitorder="little"))
        else:
            nodes.append((0, 0, feature, 0, int(right.argmax()) - 1))
    trees, order = Trees.arranged(
        np.array(nodes, NODE), np.array(left), np.array(level_sets), np.zeros(1, np.int64)
    )
    return trees, np.array(spans)[order[trees.is_leaf], :, 0].T


def constant_ensemble(scores: np.ndarray) -> Ensemble:
    return Ensemble(lookup_tree(((0, False, (0,)),))[0], scores[None], np.ones(1))


def curve_ensemble(
    curves: Curves, features: Sequence[Feature], counts: np.ndarray, n_groups: int
) -> Ensemble:
    """One tree for each curve. `counts[feature, bin]` are typical rows."""
    parts = []
    for feature, table in sorted(curves.items()):
        # Built on feature 0, so that features with as many bins share the cached shape.
        shape, (bins,) = lookup_tree(((0, features[feature].categorical, tuple(range(len(table)))),))
        nodes = shape.nodes.copy()
        nodes["feature"][~shape.is_leaf] = feature
        cover = np.maximum(counts[feature, bins], 1.0)
        parts.append(Ensemble(Trees(nodes, shape.start, shape.level_sets), table[bins], cover))
    return Ensemble.join(parts, n_groups)


def add_curves(scores: np.ndarray, curves: Curves, bins: np.ndarray) -> np.ndarray:
    for feature, table in curves.items():
        _add_table(bins[feature], table, scores)
    return scores


def fit_curves(
    rows: Block,
    loss: Loss,
    scores: np.ndarray,
    layout: Layout,
    tolerance: float,
) -> Curves:
    """Refit each feature's curve in turn to what the others leave, until they settle: a sweep moves them by
    less than one parameter's worth, or than `tolerance` times the noise's variance.

    The share of features that have a curve is learned along the way, and is the prior of the next sweep.
    """
    features, bases, ways, n_groups = layout.features, layout.bases, directions(loss), len(loss.shares)
    fitted = [np.zeros((len(ways), feature.n_bins)) for feature in features]
    level = np.zeros((len(ways), 1))  # Curves have mean zero, under weights that change with every sweep.
    probability = np.ones((len(features), len(ways)))
    inclusion = min(0.3, 3 / probability.size)
    reach = loss.largest_step / 2
    curves: Curves = {}
    for sweep in range(_MOST_SWEEPS):
        w, y = loss.linearised(rows, add_curves(scores.copy(), curves, rows.bins))
        weights, squares = sums_by(rows.arm, n_groups, [w * y * y], weight=w).T
        noise = ways**2 @ squares / np.maximum(ways**2 @ weights, 1e-300)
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
                curve, probability[index, k] = fit_curve(feature, bases[index], gradient, precision, prior)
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
    return curves
