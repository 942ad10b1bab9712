"""Models with random trees, so that tests meet every kind of split and link whatever training prefers."""

from dataclasses import replace

import numpy as np

from spark_uplift.bins.layout import N_BINS, NODE, NOTHING_RIGHT
from spark_uplift.models.base import Training
from spark_uplift.models.boosting import BoostingModel
from spark_uplift.models.calibration import Calibration
from spark_uplift.models.forest import ForestModel
from spark_uplift.models.smooths import SmoothTerm
from spark_uplift.models.tree import NodeEstimates, TreeModel
from spark_uplift.trees.routing import Ensemble, Trees


def drawn_trees(random, features, n_trees, depth):
    nodes, left, level_sets = [], [], [np.zeros(N_BINS, bool)]
    waiting = [depth] * n_trees
    for remaining in waiting:
        if remaining == 0 or (remaining < depth and random.random() < 0.2):
            nodes.append((0, 0, 0, 0, NOTHING_RIGHT))
            left.append(-1)
            continue
        index = random.integers(len(features))
        if features[index].categorical:
            nodes.append((0, len(level_sets), index, 0, NOTHING_RIGHT))
            level_sets.append(random.random(N_BINS) < 0.5)
        else:
            nodes.append((0, 0, index, random.integers(2), random.integers(features[index].n_bins - 1)))
        left.append(len(waiting))
        waiting += [remaining - 1] * 2
    packed = np.packbits(level_sets, axis=1, bitorder="little")
    return Trees.arranged(np.array(nodes, NODE), np.array(left, np.int64), packed, np.arange(n_trees))[0]


def drawn_ensemble(random, features, n_trees, depth, width, low=-1.0):
    trees = drawn_trees(random, features, n_trees, depth)
    n_leaves = trees.is_leaf.sum()
    values = random.uniform(low, 1, (n_leaves, width)) / np.sqrt(max(n_trees, 1))
    return Ensemble(trees, values, 1.0 * random.integers(1, 50, n_leaves))


def drawn_smooth(random, binner, part, n_outputs):
    indexes, centres = drawn_ensemble(random, binner.features, 3, 1, 2), random.normal(size=(5, 2)) / 2
    return SmoothTerm(part, indexes, centres, random.normal(size=5), random.normal(size=n_outputs))


def drawn_model(kind, binner, arms=("0", "1"), n_trees=3, depth=3, seed=0, binary=True, smooth=False):
    """`kind` is tree, forest, or the link of a boosting model. With an odd seed it is as in format version 1."""
    model, random = (
        _uncalibrated(kind, binner, arms, n_trees, depth, seed, binary),
        np.random.default_rng(seed),
    )
    if seed % 2:
        return model
    line = random.uniform(-0.1, 0.1, len(arms) - 1), random.uniform(0.5, 1.5, len(arms) - 1)
    trends = drawn_ensemble(random, binner.features, seed % 4 // 2, 2, len(arms) - 1)
    calibration = (
        Calibration.within((0, 1), len(arms) - 1)
        if kind == "tree"
        else Calibration(*line, (0, 1), line[0], trends)
    )
    tried = drawn_ensemble(random, binner.features, 1, 2, len(arms) - 1)
    if kind != "tree" and smooth:
        additions = drawn_ensemble(random, binner.features, 1, 2, len(arms) - 1)
        calibration = calibration.plus(additions, (drawn_smooth(random, binner, "additions", len(arms) - 1),))
    if kind not in ("tree", "forest") and smooth:
        smooths = (
            drawn_smooth(random, binner, "baseline", 1),
            drawn_smooth(random, binner, "absolute", len(arms)),
        )
        variances = drawn_ensemble(random, binner.features, 1, 2, len(arms) - 1, low=0)
        model = replace(model, smooths=smooths, variances=variances).with_interval(0.9)
    return replace(model, calibration=calibration, tried=replace(tried, values=1.0 * (tried.values > -0.4)))


def _uncalibrated(kind, binner, arms, n_trees, depth, seed, binary):
    random, features, n_arms = np.random.default_rng(seed), binner.features, len(arms)
    settings = {"outcome_col": "outcome", "interval": 0.9 if kind == "tree" else None}
    settings |= dict.fromkeys(["feature_cols", "categorical_cols", "treatment_col", "id_col"])
    training = Training(
        settings, tuple(arms), binary, (1,) * n_arms, (0.0,) * n_arms, (), (0.0,) * len(features)
    )
    if kind == "tree":
        trees = drawn_trees(random, features, 1, depth)
        n_nodes = len(trees.nodes)
        # Rounding makes ties between the treatments.
        effects, errors = random.uniform(-0.5, 0.5, (2, n_nodes, n_arms - 1)).round(1)
        rows, control = random.integers(0, 20, (n_nodes, n_arms)), random.random(n_nodes)
        return TreeModel(
            binner,
            training,
            trees,
            NodeEstimates(rows, control, effects, abs(errors), errors + 9, effects / 2),
        )
    if kind == "forest":
        leaves = drawn_ensemble(random, features, n_trees, depth, 2 * n_arms + 1, low=0.2)
        return ForestModel(binner, training, leaves, -1.0, paired=False)
    sizes = [
        (n_trees, 1),
        (n_trees, n_arms),
        (0 if kind == "identity" else n_trees, n_arms),
        (n_trees // 3, n_arms),
    ]
    ensembles = [drawn_ensemble(random, features, count, depth, width) for count, width in sizes]
    return BoostingModel(binner, training, kind, *ensembles, t_learner_share=0.4 * (n_trees >= 3))
