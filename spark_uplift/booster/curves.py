"""Curves: a value for each bin of a feature, added up as tables and stored as trees."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from spark_uplift.bins.features import Feature
from spark_uplift.bins.layout import LEVEL_SET_BYTES, MISSING_BIN, N_BINS, NODE, NOTHING_RIGHT
from spark_uplift.numerics.jit import kernel
from spark_uplift.numerics.statistics import ratio
from spark_uplift.trees.routing import Ensemble, Trees

Curves = dict[int, np.ndarray]  # By feature: scores [bin, group]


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


def _runs(curves: Curves, counts: np.ndarray, tolerance: float) -> dict[int, np.ndarray]:
    """Each bin's run, such that flattening the runs loses about `tolerance` of the curves' variance."""
    shares = {f: ratio(counts[f, : len(table)], counts[f].sum()) for f, table in curves.items()}
    variance = sum(
        shares[f] @ np.square(table - shares[f] @ table).sum(axis=1) for f, table in curves.items()
    )
    step, runs = np.sqrt(12 * tolerance * variance / max(len(curves), 1)), {}
    for feature, table in curves.items():
        travelled = np.cumsum(np.linalg.norm(np.diff(table[MISSING_BIN + 1 :], axis=0), axis=1))
        marks = np.append([-1, 0], travelled // step if step else np.arange(len(travelled)) + 1)
        runs[feature] = np.unique(marks, return_inverse=True)[1]
    return runs


def curve_ensemble(
    curves: Curves, features: Sequence[Feature], counts: np.ndarray, n_groups: int, tolerance: float = 0.0
) -> Ensemble:
    """One tree for each curve. `counts[feature, bin]` are typical rows. With a `tolerance`, it has fewer leaves."""
    parts, runs = [], _runs(curves, counts, tolerance)
    for feature, table in sorted(curves.items()):
        categorical, weights = features[feature].categorical, counts[feature, : len(table)] + 1e-9
        run = np.arange(len(table)) if categorical else runs[feature]
        # Built on feature 0, so that features with the same runs share the cached shape.
        shape, (order,) = lookup_tree(((0, categorical, tuple(run.tolist())),))
        nodes, sums = (
            shape.nodes.copy(),
            np.column_stack([np.bincount(run, weights * own) for own in (1, *table.T)])[order],
        )
        nodes["feature"][~shape.is_leaf] = feature
        parts.append(
            Ensemble(
                Trees(nodes, shape.start, shape.level_sets),
                sums[:, 1:] / sums[:, :1],
                np.maximum(sums[:, 0], 1),
            )
        )
    return Ensemble.join(parts, n_groups)


def add_curves(scores: np.ndarray, curves: Curves, bins: np.ndarray) -> np.ndarray:
    for feature, table in curves.items():
        _add_table(bins[feature], table, scores)
    return scores
