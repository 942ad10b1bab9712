"""How far boosting's effects may lie from the truth.

Refits without each fold, or on each shard, show the noise. The model shrinks, so it also errs by what it
leaves out. That grows with the noise, and is never less than what the rows were too few to detect.
"""

import numpy as np

from spark_uplift.adjustment.training import Adjusted
from spark_uplift.bins.blocks import Block
from spark_uplift.bins.layout import ROWS, SUM
from spark_uplift.booster.curves import constant_ensemble
from spark_uplift.learners.boosting.blend import blended_effects
from spark_uplift.learners.boosting.candidates import Candidates, Stage
from spark_uplift.learners.boosting.problem import Problem
from spark_uplift.numerics.statistics import ratio
from spark_uplift.trees.estimates import GroupedMeans, over_control
from spark_uplift.trees.regression import regression_tree
from spark_uplift.trees.routing import Ensemble

_ROWS, _MOST_SHARDS = 8000, 16
_DEPTH, _LEAF_ROWS, _LEAST_GAIN = 5, 40, 8
# Chosen for their coverage on the tuning designs of benchmarks/yardstick.py.
_UNDETECTED = 12.0  # In variances of the average effect.
_SHARD_POWER = 0.6
_OVERALL, _LOCAL = 1.0, 1.6  # Multiples of the noise: its mean over all rows, and over those like the row.


def _noise(
    shards: list[Candidates], weights: dict[Stage, float], problem: Problem, rows: Block
) -> np.ndarray:
    """The sampling variance [row, treatment] of the blend."""

    def effects(shard: Candidates, member: int) -> np.ndarray:
        own = {stage: weights[stage] for stage in shard}
        return blended_effects(lambda stage: shard[stage][member].add_up(rows.bins), own, problem, rows)

    n_members, n_folds = len(problem.folds), problem.n_folds
    refits = [effects(shard, member) for shard in shards[:_MOST_SHARDS] for member in range(n_members)]
    # The jackknife's factor, or that of an average whose shrinkage falls more slowly than its noise.
    factor = (n_folds - 1) ** 2 / n_folds if len(shards) == 1 else len(shards) ** -_SHARD_POWER
    return factor * np.var(refits, axis=0, ddof=min(len(refits) - 1, 1))


def effect_variances(
    shards: list[Candidates], weights: dict[Stage, float], problem: Problem, adjusted: Adjusted
) -> Ensemble:
    """An output for each treatment. A few refits are a noisy guide for one row, so a tree pools like rows."""
    census, bins = adjusted.source.census, np.ascontiguousarray(adjusted.typical[:, :_ROWS])
    rows = Block.unlabelled(blank := np.zeros(bins.shape[1], np.uint8), blank, bins)
    noise = _noise(shards, weights, problem, adjusted.baselines(rows) if adjusted.baselines else rows)
    influence = over_control(GroupedMeans.of(census.target.real(census.bag_sums)[None]).influence[0])
    floors = _UNDETECTED * (influence**2).sum(axis=0) * adjusted.inflation + _OVERALL * noise.mean(axis=0)
    parts = [constant_ensemble(floors)]
    for own, alone in zip(noise.T, np.eye(len(floors)), strict=True):
        scaled, profile = ratio(own, own.max()), adjusted.source.profile
        trees, sums = regression_tree(
            rows, scaled, profile, _DEPTH, _LEAF_ROWS, _LEAST_GAIN * scaled.var() + 1e-9
        )
        sizes, totals = sums[trees.is_leaf][:, [ROWS, SUM]].T
        parts.append(Ensemble(trees, np.outer(_LOCAL * own.max() * totals / sizes, alone), sizes))
    return Ensemble.join(parts, len(floors))
