"""Which treatments a new row had a chance of, as small trees on the features alone."""

import numpy as np

from spark_uplift.adjustment.rows import UNTRIED, overlap_of
from spark_uplift.bins.blocks import Block
from spark_uplift.bins.cuts import BinProfile
from spark_uplift.bins.layout import ROWS, SUM
from spark_uplift.booster.backfit import constant_ensemble
from spark_uplift.trees.regression import regression_tree
from spark_uplift.trees.routing import Ensemble

_DEPTH, _FEWEST_ROWS = 12, 5
_LEAST_GAIN = 3.0  # In squared flags: more than chance gives where the features do not tell.
# A treatment that ran only on some days is untried in many rows of every leaf, so a leaf is judged against all rows.
_UNTRIED_BELOW = 0.2


def untried_treatments(sample: Block, profile: BinProfile, n_arms: int) -> Ensemble | None:
    """Its output for a treatment is 0 where the row had no chance of it, and else 1. None if all are 1."""
    parts = [constant_ensemble(np.ones(n_arms - 1))]
    for alone, tried in zip(np.eye(n_arms - 1), overlap_of(sample, n_arms) != UNTRIED, strict=True):
        if tried.all():
            continue
        trees, sums = regression_tree(sample, tried * 1.0, profile, _DEPTH, _FEWEST_ROWS, _LEAST_GAIN)
        untried = trees.is_leaf & (sums[:, SUM] <= _UNTRIED_BELOW * tried.mean() * sums[:, ROWS])
        below = trees.summed_upward(np.column_stack([untried, trees.is_leaf]).astype(int))
        if below[0, 0]:
            trees, kept = trees.pruned((below[:, 0] == 0) | (below[:, 0] == below[:, 1]))
            leaves = kept[trees.is_leaf]
            parts.append(Ensemble(trees, np.outer(-1.0 * (below[leaves, 0] > 0), alone), sums[leaves, ROWS]))
    return Ensemble.join(parts, n_arms - 1) if len(parts) > 1 else None
