"""The way from a table to a fitted model, which is the same for every learner and engine."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from spark_uplift.adjustment.training import Adjusted, adjust
from spark_uplift.bins.intake import Intake, typical_rows
from spark_uplift.experiment.holdout import with_holdout
from spark_uplift.experiment.sample import Sample, draw_sample, rereadable
from spark_uplift.experiment.scan import scan
from spark_uplift.learners.boosting.fitting import fit_boosting
from spark_uplift.learners.codes import code_notes
from spark_uplift.learners.common import with_importances
from spark_uplift.learners.export import with_pilot
from spark_uplift.learners.forest import fit_forest, forest_estimand
from spark_uplift.learners.levels import with_level_effects
from spark_uplift.learners.tree import fit_tree, tree_estimand
from spark_uplift.models.base import Model
from spark_uplift.models.drift import with_reference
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
    thorough: bool = False  # See `adjust` for these two.
    piloted: bool = False


LEARNERS: dict[type, Learner] = {
    TreeSettings: Learner("UpliftTree", tree_estimand, fit_tree, 13),
    ForestSettings: Learner("UpliftForest", forest_estimand, fit_forest, 16, piloted=True),
    BoostingSettings: Learner("UpliftBoosting", lambda _: ArmMeans(), fit_boosting, 6, True),
}


class Loaded(NamedTuple):
    source: Source
    intake: Intake
    typical: np.ndarray  # The bins of some rows, in a random order.


def _load(
    table: Table, settings: Settings, learner: Learner, progress: Progress
) -> tuple[Loaded, Sample, np.ndarray]:
    """Also the sample that set the bins, and its own."""
    progress.report("checking the experiment")
    facts, estimand = scan(table, settings), learner.estimand(settings)
    estimand.require(facts, settings.outcome_col)
    progress.report("learning the bins")
    sample = draw_sample(table := rereadable(table, facts, progress), facts)
    intake, bins = Intake.learn(facts, sample, settings.max_bins, settings.seed, settings.adjust)
    target = estimand.target(intake, intake.largest_weight, False)
    snapshot = intake.load(
        table,
        progress,
        sample,
        tally=bag_tally(target, len(facts.arms)),
        keeps_shard_keys=settings.adjust or learner.thorough,
        execution=settings.execution,
    )
    return (
        Loaded(Source(snapshot, intake.profile, target), intake, typical_rows(bins, sample.copies)),
        sample,
        bins,
    )


def load(table: Table, settings: Settings, learner: Learner, progress: Progress) -> Loaded:
    return _load(table, settings, learner, progress)[0]


def fit(data: Any, settings: Settings) -> Model:
    table, learner = as_table(data, settings.column_roles), LEARNERS[type(settings)]
    settings = with_holdout(table, settings)
    with table.progress(learner.name) as progress:
        progress.expect(learner.n_passes)
        estimand, piloted = learner.estimand(settings), learner.piloted and settings.calibrates
        loaded, sample, bins = _load(table, settings, learner, progress)
        notes = code_notes(loaded.intake, bins, sample)
        adjusted = adjust(*loaded, settings, estimand, learner.thorough, piloted)
        del loaded  # Its snapshot has been rewritten.
        model = learner.fit(replace(adjusted, notes=[*adjusted.notes, *notes]), settings, estimand)
        model, typical = replace(model, tried=adjusted.tried), adjusted.typical
        if settings.calibrates and adjusted.intake.levelled:
            model = with_level_effects(model, adjusted, sample)
            typical = typical_rows(
                model.binner.bin(sample.rows.columns[: len(model.binner.columns)]), sample.copies
            )
        return with_reference(with_importances(with_pilot(model, adjusted), typical), typical)
