"""A plain regression tree of some value on rows in this process, for describing that value."""

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.cuts import BinProfile
from spark_uplift.bins.layout import N_BAGS, bag_masks
from spark_uplift.trees.criteria import REGRESSION, ArmCriterion
from spark_uplift.trees.grower import grow
from spark_uplift.trees.growth import Plan
from spark_uplift.trees.routing import Trees
from spark_uplift.trees.source import Source
from spark_uplift.trees.splits import Rules
from spark_uplift.trees.targets import OutcomeSums


def regression_tree(
    rows: Block, values: np.ndarray, profile: BinProfile, max_depth: int, min_leaf: int, min_gain: float
) -> tuple[Trees, np.ndarray]:
    """The tree and its real sums [node, channel]. The rows are packed, and the values lie within ±1."""
    plain = rows.with_values(arm=np.zeros_like(rows.arm), outcome=values, weight=None)
    target, n_features = OutcomeSums.from_largest(len(rows), None, 1, 1), len(rows.bins)
    rules = Rules(min_leaf, min_gain, ArmCriterion(REGRESSION, 1, np.ones(1)))
    plan = Plan(rules, max_depth, bag_masks(np.ones((1, N_BAGS), bool)), n_features, n_features, 0)
    grown = grow(Source.local([plain], profile.with_inflation(np.ones(n_features)), target, 1, 1), plan)
    return grown.trees, target.real(grown.sums)[:, 0]
