"""The way from a table to a fitted model, which is the same for every learner and engine."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from spark_uplift.adjustment.training import Adjusted, adjust
from spark_uplift.bins.intake import Intake, typical_rows
from spark_uplift.experiment.sample import draw_sample
from spark_uplift.experiment.scan import scan
from spark_uplift.learners.boosting.shards import fit_boosting
from spark_uplift.learners.common import with_importances
from spark_uplift.learners.forest import fit_forest, forest_estimand
from spark_uplift.learners.tree import fit_tree, tree_estimand
from spark_uplift.models.base import Model
from spark_uplift.settings import BoostingSettings, ForestSettings, Settings, TreeSettings
from spark_uplift.tables.frames import as_table
from spark_uplift.tables.progress import Progress
from spark_uplift.tables.table import Table
from spark_uplift.trees.estimands import ArmMeans, Estimand
from spark_uplift.trees.source import Source, bag_tally


class Learner(NamedTuple):
    name: str
    estimand: Callable[[Any], Estimand]
    fit: Callable[[Adjusted, Any, Estimand], Model]
    n_passes: int  # The usual number, which sizes the progress bar.
    thorough: bool = False  # See `adjust`.


LEARNERS: dict[type, Learner] = {
    TreeSettings: Learner("UpliftTree", tree_estimand, fit_tree, 13),
    ForestSettings: Learner("UpliftForest", forest_estimand, fit_forest, 16),
    BoostingSettings: Learner("UpliftBoosting", lambda _: ArmMeans(), fit_boosting, 6, True),
}


def load(
    table: Table, settings: Settings, learner: Learner, progress: Progress
) -> tuple[Source, Intake, np.ndarray]:
    """The source, its intake, and the bins of some typical rows."""
    progress.report("checking the experiment")
    facts, estimand = scan(table, settings), learner.estimand(settings)
    estimand.require(facts, settings.outcome_col)
    progress.report("learning the bins")
    sample = draw_sample(table, facts)
    intake, bins = Intake.learn(
        facts, sample, settings.max_bins, settings.seed, settings.adjust and not settings.propensity_col
    )
    target = estimand.target(intake, intake.largest_weight, False)
    snapshot = intake.load(
        table,
        progress,
        sample,
        tally=bag_tally(target, len(facts.arms)),
        keeps_shard_keys=settings.adjust or learner.thorough,
        execution=settings.execution,
    )
    return Source(snapshot, intake.profile, target), intake, typical_rows(bins, sample.copies)


def fit(data: Any, settings: Settings) -> Model:
    table, learner = as_table(data, settings.column_roles), LEARNERS[type(settings)]
    with table.progress(learner.name) as progress:
        progress.expect(learner.n_passes)
        estimand = learner.estimand(settings)
        adjusted = adjust(*load(table, settings, learner, progress), settings, estimand, learner.thorough)
        model = replace(learner.fit(adjusted, settings, estimand), tried=adjusted.tried)
        return with_importances(model, adjusted.typical)
