"""Checking a model read from a file. The kernels do not check bounds, so every index must be proved here."""

import numpy as np

from spark_uplift.bins.features import KINDS, Binner
from spark_uplift.bins.layout import LEVEL_SET_BYTES, N_BINS, NODE, NOTHING_RIGHT
from spark_uplift.models.base import Model
from spark_uplift.models.boosting import BoostingModel
from spark_uplift.models.forest import ForestModel
from spark_uplift.models.tree import TreeModel
from spark_uplift.numerics.links import LINKS
from spark_uplift.settings import MAX_DEPTH
from spark_uplift.trees.routing import Ensemble, Trees


def _require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"its {what} are not valid")


def _check_array(array: np.ndarray, shape: tuple[int, ...], what: str, dtype: type = np.float64) -> None:
    _require(array.dtype == dtype and array.shape == shape and np.isfinite(array).all(), what)


def _check_binner(binner: Binner) -> None:
    _require(
        all(column.kind in KINDS and 0 < column.width <= len(binner.features) for column in binner.columns),
        "columns",
    )
    declared = [
        (name, column.kind, column.categorical) for column in binner.columns for name in column.feature_names
    ]
    _require(declared and declared == [(f.name, f.kind, f.categorical) for f in binner.features], "features")
    for feature in binner.features:
        allowed = {"string": (str,), "number": (float,), "array": (float,)}.get(feature.kind, (int,))
        _require(feature.n_bins <= N_BINS and all(type(cut) in allowed for cut in feature.cuts), "cuts")
        _require(list(feature.cuts) == sorted(set(feature.cuts)) or feature.kind == "string", "cuts")
        _require(all(-(2**63) <= cut < 2**63 for cut in feature.cuts if type(cut) is int), "cuts")


def _check_trees(trees: Trees, binner: Binner) -> None:
    nodes, start, level_sets = trees.nodes, trees.start, trees.level_sets
    _require(nodes.dtype == NODE and nodes.ndim == 1 and start.dtype == np.int64 and start.ndim == 1, "trees")
    _require(start[0] == 0 and start[-1] == len(nodes) and (start[1:] > start[:-1]).all(), "trees")
    _check_array(level_sets, (len(level_sets), LEVEL_SET_BYTES), "level sets", np.uint8)
    _require(not level_sets[0].any() and (nodes["levels"] < len(level_sets)).all(), "level sets")
    _require((nodes["feature"] < len(binner.features)).all() and (nodes["shift"] <= 1).all(), "splits")
    leaves = nodes[trees.is_leaf]
    _require(not leaves["levels"].any() and (leaves["threshold"] == NOTHING_RIGHT).all(), "leaves")
    # Breadth first, the children are all the nodes but the roots, in order, and each follows its parent.
    inner = np.flatnonzero(~trees.is_leaf)
    children = np.delete(np.arange(len(nodes)), start[:-1])
    _require(np.array_equal((trees.left[inner, None] + np.arange(2)).ravel(), children), "trees")
    ends = np.repeat(start[1:], np.diff(start))[inner]
    _require(((inner < trees.left[inner]) & (trees.left[inner] + 1 < ends)).all(), "trees")
    _require(trees.depth.max(initial=0) <= MAX_DEPTH, "trees")


def _check_ensemble(ensemble: Ensemble, binner: Binner, n_outputs: int) -> None:
    _check_trees(ensemble.trees, binner)
    n_leaves = int(ensemble.trees.is_leaf.sum())
    _check_array(ensemble.values, (n_leaves, n_outputs), "leaf values")
    _check_array(ensemble.cover, (n_leaves,), "leaf sizes")
    _require((ensemble.cover > 0).all(), "leaf sizes")


def check_model(model: Model) -> None:
    """Raises ValueError."""
    binner, training, n_arms = model.binner, model.training, len(model.arms)
    _check_binner(binner)
    _require(len(set(model.arms)) == n_arms >= 2 and all(isinstance(arm, str) for arm in model.arms), "arms")
    _require(
        len(training.rows) == n_arms and len(training.importances) == len(binner.features), "training facts"
    )
    if isinstance(model, TreeModel):
        _check_trees(model.trees, binner)
        _require(len(model.trees) == 1, "trees")
        n_nodes, known = len(model.trees.nodes), model.estimates
        _check_array(known.rows, (n_nodes, n_arms), "leaf sizes", np.int64)
        _check_array(known.control, (n_nodes,), "estimates")
        for array in (known.effects, known.errors, known.freedom):
            _check_array(array, (n_nodes, n_arms - 1), "estimates")
    elif isinstance(model, ForestModel):
        _check_ensemble(model.leaves, binner, 2 * n_arms + 1)
        _require(len(model.leaves.trees) >= (4 if model.paired else 1) and np.isfinite(model.centre), "trees")
    elif isinstance(model, BoostingModel):
        _require(model.link in LINKS and 0 <= model.apart_share <= 1, "links")
        _check_ensemble(model.baseline, binner, 1)
        for ensemble in (model.absolute, model.relative, model.apart):
            _check_ensemble(ensemble, binner, n_arms)
