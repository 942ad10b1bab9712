"""Boosting a table of any size.

Boosting makes hundreds of small steps, each far cheaper than a Spark job. So the rows are dealt into
shards that fit a task, each shard is boosted where it lands, and the models are averaged and then blended.
The shards depend on the rows alone, so the model does not depend on where they are boosted.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from spark_uplift.adjustment.training import Adjusted
from spark_uplift.bins.blocks import Block
from spark_uplift.bins.cuts import BinProfile
from spark_uplift.bins.features import Feature
from spark_uplift.bins.layout import N_SHARD_KEYS, WEIGHT
from spark_uplift.booster.members import fold_of_bags
from spark_uplift.booster.stages import Layout
from spark_uplift.booster.terms import Terms
from spark_uplift.errors import InputError
from spark_uplift.learners.boosting.candidates import T_LEARNER, Candidates, fit_candidates
from spark_uplift.learners.boosting.problem import FEW_FOLDS, MANY_FOLDS, Problem
from spark_uplift.numerics.blas import one_blas_thread
from spark_uplift.numerics.threads import N_CORES
from spark_uplift.settings import BoostingSettings
from spark_uplift.trees.estimates import arm_means

_SHARD_BYTES = 512 << 20
_MOST_TREE_SHARDS = 32  # More trees would add size and time, and remove none of the bias that is left.
_THOROUGH_VALUES = 6_000_000
_BLENDING_VALUES = 40_000_000


@dataclass(frozen=True)
class _ShardJob:
    shard: int
    problem: Problem
    features: tuple[Feature, ...]
    profile: BinProfile
    n_workers: int

    def select(self, block: Block) -> Block:
        n_shards = self.problem.n_shards
        return block.in_shard_keys(
            N_SHARD_KEYS * self.shard // n_shards, N_SHARD_KEYS * (self.shard + 1) // n_shards
        )

    @one_blas_thread()
    def run(self, blocks: list[Block]) -> Candidates:
        rows = Block.join(blocks)
        blocks.clear()
        rows = rows.in_canonical_order()
        layout = Layout.of(rows, self.features, self.profile, self.n_workers)
        problem = self.problem._replace(grows_trees=self.shard < _MOST_TREE_SHARDS)
        factor = max(problem.n_shards / _MOST_TREE_SHARDS, 1)  # So that the mean over all shards is whole.
        return {
            stage: [model.with_trees_scaled(factor) for model in models]
            for stage, models in fit_candidates(rows, layout, problem, self.shard).items()
        }


def pose(settings: BoostingSettings, adjusted: Adjusted) -> Problem:
    census, arms, n_features = adjusted.source.census, adjusted.intake.facts.arms, len(adjusted.typical)
    # While it is boosted, a row is held several times, beside scores for each arm and working values.
    # Wide rows also have curves and gathered copies to pay for.
    row_bytes = max(5 * n_features + 90, 8 * n_features) + 64 * census.n_arms
    n_shards = -(-census.n_rows * row_bytes // _SHARD_BYTES)
    n_shards += n_shards % 2 if n_shards > 1 else 0
    small = census.n_rows * (n_features + 4 * census.n_arms) < _THOROUGH_VALUES and n_shards == 1
    n_folds = FEW_FOLDS if small else MANY_FOLDS
    weights = census.bag_sums[..., WEIGHT].reshape(n_folds, -1, census.n_arms).sum(axis=1)  # [fold, arm]
    for arm in np.flatnonzero(np.count_nonzero(weights, axis=0) < 2).tolist():
        units = f"units (values of id_col {settings.id_col!r})" if settings.id_col else "units"
        mend = "Leave that arm out, or bring" if arm else "Bring"
        raise InputError(f"Arm {arms[arm]!r} has too few {units} to hold any out. {mend} more units.")
    # Units may differ greatly in size, so hold out the folds that are nearest their due.
    shares = weights.sum(axis=1) / weights.sum()
    filled = [int(fold) for fold in np.argsort(np.abs(shares - 1 / n_folds), kind="stable") if shares[fold]]
    folds = sorted(filled if small else filled[: 2 if n_shards == 1 else 1])
    level = adjusted.intake.centre
    if not adjusted.baselines:
        level += float(arm_means(census.target.real(census.bag_sums.sum(axis=(0, 1)))))
    scale, optional = (
        adjusted.baselines.scale if adjusted.baselines else None,
        tuple(np.flatnonzero(adjusted.partial_arms).tolist()),
    )
    link = scale.link if scale else "identity"
    return Problem(settings, adjusted.shares, level, link, scale, n_shards, n_folds, folds, optional)


def averaged(shards: list[Candidates]) -> Candidates:
    """A shard that ran the other scale adds nothing to this one, but one with no T-learner has no say."""
    averaged = {}
    for stage in sorted(set().union(*shards)):
        found = [shard[stage] for shard in shards if stage in shard]
        share = 1 / len(found if stage == T_LEARNER else shards)
        averaged[stage] = [Terms.total(models, share) for models in zip(*found, strict=True)]
    return averaged


def _held_out(problem: Problem, n_shard_keys: int, block: Block) -> Block:
    held_out = np.isin(fold_of_bags(problem.n_folds), problem.folds)
    return block.take(np.flatnonzero(held_out.take(block.bag) & (block.shard_key < n_shard_keys)))


def fit_shards(adjusted: Adjusted, problem: Problem) -> list[Candidates]:
    source, features = adjusted.source, adjusted.intake.binner.features
    n_workers = 1 if source.remote or problem.n_shards > 1 else N_CORES
    jobs = [
        _ShardJob(shard, problem, features, source.profile, n_workers) for shard in range(problem.n_shards)
    ]
    return source.gather(jobs, "boosting")


def held_out_rows(adjusted: Adjusted, problem: Problem) -> Block:
    """Those that every shard held out, or as many as the driver can hold."""
    census, n_features = adjusted.source.census, len(adjusted.typical)
    n_values = census.n_rows * len(problem.folds) / problem.n_folds * (n_features + 4 * census.n_arms)
    select = partial(
        _held_out, problem, int(min(N_SHARD_KEYS * _BLENDING_VALUES / n_values + 1, N_SHARD_KEYS))
    )
    return adjusted.source.collect(select, "blending").in_canonical_order()
