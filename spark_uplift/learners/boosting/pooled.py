"""Rules from the histograms of all the shards together.

Averaging shards loses most against pooling them on a small, sharp segment, which no one shard has the rows to find.
"""

import numpy as np

from spark_uplift.adjustment.training import Adjusted
from spark_uplift.bins.layout import ROWS, SQUARES, SUM, WEIGHT, bag_masks
from spark_uplift.booster.losses import EffectLoss
from spark_uplift.booster.members import fold_of_bags
from spark_uplift.booster.terms import Terms
from spark_uplift.learners.boosting.candidates import RULE_SIGNIFICANCE, Candidates, Stage
from spark_uplift.learners.boosting.problem import Problem
from spark_uplift.trees.criteria import CONTRAST, ArmCriterion, arm_flags
from spark_uplift.trees.grower import grow
from spark_uplift.trees.growth import Plan
from spark_uplift.trees.routing import Ensemble
from spark_uplift.trees.splits import Rules

_DEPTH, _MIN_LEAF, _MIN_ARM, _RIDGE_ROWS = 8, 100, 3, 20


def pooled_rules(adjusted: Adjusted, problem: Problem) -> Candidates:
    """One tree on the rows that the shards learn from, with only the splits that chance cannot explain."""
    source, settings, loss = adjusted.source, problem.settings, EffectLoss(problem.shares)
    target, n_features = source.census.target, len(adjusted.typical)
    totals = target.real(source.census.bag_sums.sum(axis=(0, 1)))
    noise = max(totals[SQUARES] - totals[SUM] ** 2 / totals[WEIGHT], 0) / totals[ROWS]
    ridge, least_gain = _RIDGE_ROWS * totals[WEIGHT] / totals[ROWS], RULE_SIGNIFICANCE * noise
    criterion = ArmCriterion(
        CONTRAST,
        settings.min_samples_arm or _MIN_ARM,
        problem.shares,
        shrinkage=ridge,
        noise=noise,
        optional=arm_flags(problem.optional),
    )
    rules = Rules(
        settings.min_samples_leaf or _MIN_LEAF, least_gain * (len(problem.shares) - 1) ** 0.5, criterion
    )
    bags = bag_masks(fold_of_bags(problem.n_folds) != np.array(problem.folds)[:, None])
    depth = _DEPTH if settings.max_depth is None else settings.max_depth
    grown = grow(source, Plan(rules, depth, bags, n_features, n_features, settings.seed))
    sums = target.real(grown.sums)
    leaves, root = sums[grown.trees.is_leaf], loss.steps(sums[:1], 0.0)
    tree = Ensemble(
        grown.trees, loss.steps(leaves, ridge) - root, np.maximum(leaves[..., ROWS].sum(axis=1), 1)
    )
    return {Stage("absolute", "rules"): [Terms(0 * root[0], trees=[tree])]}
