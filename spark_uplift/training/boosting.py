"""Fitting UpliftBoosting.

Boosting makes hundreds of small steps, each far cheaper than a Spark job. So the rows are dealt into
shards that fit a task, each shard is boosted where it lands, and the models are averaged. The shards
depend on the rows alone, so the model does not depend on where they are boosted.
"""

from dataclasses import dataclass

import numpy as np

from spark_uplift.core.binning import BinProfile
from spark_uplift.core.blocks import Block
from spark_uplift.core.estimates import arm_means
from spark_uplift.core.features import Feature
from spark_uplift.core.layout import N_LOTS
from spark_uplift.core.settings import BoostingSettings
from spark_uplift.core.sources import N_CORES, Source
from spark_uplift.core.trees import Ensemble
from spark_uplift.models.boosting import BoostingModel
from spark_uplift.training.adjusting import adjust
from spark_uplift.training.booster import Layout
from spark_uplift.training.curves import constant_ensemble
from spark_uplift.training.effects import Effects, Problem, Sum, fit_effects
from spark_uplift.training.fitting import describe_training, weighted_shares
from spark_uplift.training.intake import Intake

_SHARD_BYTES = 640 << 20


@dataclass(frozen=True)
class _ShardJob:
    shard: int
    n_shards: int
    problem: Problem
    features: tuple[Feature, ...]
    profile: BinProfile
    n_workers: int

    def select(self, block: Block) -> Block:
        if self.n_shards == 1:
            return block
        return block.take(np.flatnonzero(block.lot.astype(np.int64) * self.n_shards // N_LOTS == self.shard))

    def run(self, blocks: list[Block]) -> Effects:
        rows = Block.join(blocks)
        blocks.clear()
        rows = rows.in_canonical_order()
        layout = Layout.of(rows, self.features, self.profile, self.n_workers)
        effects = fit_effects(rows, layout, self.problem, self.shard)
        return effects._replace(counts=effects.counts[:0]) if self.shard else effects


def fit_boosting(source: Source, intake: Intake, settings: BoostingSettings) -> BoostingModel:
    source, adjustment = adjust(source, intake, settings)
    census, features = source.census, intake.binner.features
    if adjustment.baselines:
        baseline = Ensemble.join(adjustment.baselines, 1).scaled(1 / len(adjustment.baselines))
        level = intake.centre
    else:
        level = intake.centre + float(arm_means(census.target.real(census.bag_sums.sum(axis=(0, 1)))))
        baseline = constant_ensemble(np.array([level]))

    # While it is boosted, a row is held several times, beside scores for each arm and working values.
    row_bytes = 5 * len(features) + 64 * census.n_arms + 90
    n_shards = -(-census.n_rows * row_bytes // _SHARD_BYTES)
    n_shards += n_shards % 2 if n_shards > 1 else 0
    problem = Problem(settings, weighted_shares(census), level, adjustment.link, n_shards)
    n_workers = 1 if source.remote or n_shards > 1 else N_CORES
    jobs = [
        _ShardJob(shard, n_shards, problem, features, source.profile, n_workers) for shard in range(n_shards)
    ]
    shards: list[Effects] = source.gather(jobs, "boosting")

    counts = shards[0].counts  # They only weigh the curves' leaves in explanations, so one shard's will do.
    absolute = Sum.total([shard.absolute for shard in shards], 1 / n_shards).ensemble(features, counts)
    relative = Sum.total([shard.relative for shard in shards], 1 / n_shards).ensemble(features, counts)
    training = describe_training(settings, intake, census, adjustment.notes)
    return BoostingModel(intake.binner, training, adjustment.link, baseline, absolute, relative)
