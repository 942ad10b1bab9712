"""Fitting UpliftBoosting: candidates from each shard, their blend, its calibration and its intervals."""

from dataclasses import replace
from functools import partial

import numpy as np

from spark_uplift.adjustment.training import Adjusted
from spark_uplift.booster.members import fold_of_bags
from spark_uplift.booster.terms import Terms
from spark_uplift.learners.boosting.blend import blend, held_out_effects
from spark_uplift.learners.boosting.candidates import T_LEARNER
from spark_uplift.learners.boosting.intervals import effect_variances
from spark_uplift.learners.boosting.pooled import pooled_rules
from spark_uplift.learners.boosting.shards import averaged, fit_shards, held_out_rows, pose
from spark_uplift.learners.calibration import SlopePrior, calibrate
from spark_uplift.learners.common import describe_training, uncalibrated
from spark_uplift.learners.export import exported
from spark_uplift.models.boosting import BoostingModel
from spark_uplift.settings import BoostingSettings
from spark_uplift.trees.estimands import Estimand

# The blend has already asked the same rows for evidence. Under a long tail, which takes the log link, it can
# fit a few of them.
_SLOPES, _LONG_TAILED_SLOPES = SlopePrior(steepest=1.0, nats=2.0), SlopePrior(steepest=1.0, nats=6.0)


def fit_boosting(adjusted: Adjusted, settings: BoostingSettings, estimand: Estimand) -> BoostingModel:
    problem = pose(settings, adjusted)
    candidates = averaged(shards := fit_shards(adjusted, problem))
    candidates |= pooled_rules(adjusted, problem) if problem.n_shards > 1 else {}
    weights = blend(candidates, held_out_rows(adjusted, problem), problem)
    means = [Terms.mean(models) for models in candidates.values()]

    def on_scale(scale: str) -> Terms:
        # The T-learner's weight applies after the link.
        own = [float(weight > 0) if stage == T_LEARNER else weight for stage, weight in weights.items()]
        return Terms.total(means, np.multiply(own, [stage.scale == scale for stage in weights]))

    baseline = (
        Terms.mean(adjusted.baselines.models) if adjusted.baselines else Terms(np.array([problem.level]))
    )
    parts = {"baseline": baseline, "absolute": on_scale("absolute"), "relative": on_scale("relative")}
    trees, smooths = exported(parts | {"apart": on_scale(T_LEARNER.scale)}, adjusted)
    model = BoostingModel(
        adjusted.intake.binner,
        describe_training(settings, adjusted),
        problem.link,
        trees["baseline"],
        trees["absolute"],
        trees["relative"],
        trees["apart"],
        t_learner_share=weights.get(T_LEARNER, 0.0),
        smooths=smooths,
        variances=effect_variances(shards, weights, problem, adjusted),
        calibration=uncalibrated(adjusted),
    )
    if not settings.calibrates:
        return model
    effects = partial(held_out_effects, candidates, weights, problem)
    bags = np.isin(fold_of_bags(problem.n_folds), problem.folds)
    prior = _LONG_TAILED_SLOPES if problem.link == "log" else _SLOPES
    return replace(model, calibration=calibrate(adjusted, model.effects, effects, bags, prior))
