"""The way from a table to a fitted model, which is the same for every learner and engine."""

from collections.abc import Callable
from typing import Any

import numpy as np

from spark_uplift.bins.intake import Intake, typical_rows
from spark_uplift.experiment.sample import draw_sample
from spark_uplift.experiment.scan import scan
from spark_uplift.learners.boosting.shards import fit_boosting
from spark_uplift.learners.common import require_fitting_outcome, with_importances
from spark_uplift.learners.forest import fit_forest
from spark_uplift.learners.tree import fit_tree
from spark_uplift.models.base import Model
from spark_uplift.settings import BoostingSettings, ForestSettings, Settings, TreeSettings
from spark_uplift.tables.frames import as_table
from spark_uplift.tables.progress import Progress
from spark_uplift.tables.table import Table
from spark_uplift.trees.criteria import FREE_LEVELS
from spark_uplift.trees.source import Source, bag_tally, target_for

_COARSE_RANGE = 200  # In spreads.
# Each learner's name, its function, and its usual number of passes, which sizes the progress bar.
LEARNERS: dict[type, tuple[str, Callable[..., Model], int]] = {
    TreeSettings: ("UpliftTree", fit_tree, 13),
    ForestSettings: ("UpliftForest", fit_forest, 16),
    BoostingSettings: ("UpliftBoosting", fit_boosting, 6),
}


def _allows_coarse_sums(intake: Intake, settings: Settings) -> bool:
    """A causal forest needs squares only to penalise sorting many levels, and 16 bits hold the outcome
    unless an outlier stretches its range."""
    facts, profile = intake.facts, intake.profile
    return (
        isinstance(settings, ForestSettings)
        and settings.criterion == "causal"
        and intake.spread * _COARSE_RANGE > facts.highest - facts.lowest
        and not (profile.categorical & (profile.n_bins > FREE_LEVELS + 1)).any()
    )


def load(table: Table, settings: Settings, progress: Progress) -> tuple[Source, Intake, np.ndarray]:
    """The source, its intake, and the bins of some typical rows."""
    progress.report("checking the experiment")
    facts = scan(table, settings)
    require_fitting_outcome(settings, facts)
    progress.report("learning the bins")
    sample = draw_sample(table, facts)
    intake, bins = Intake.learn(facts, sample, settings.max_bins, settings.seed)
    coarse = _allows_coarse_sums(intake, settings)
    target = target_for(intake, intake.largest_weight, False, coarse)
    snapshot = intake.load(
        table,
        progress,
        sample,
        tally=bag_tally(target, len(facts.arms)),
        keeps_shard_keys=settings.adjust or isinstance(settings, BoostingSettings),
        execution=settings.execution,
    )
    return Source(snapshot, intake.profile, target, coarse), intake, typical_rows(bins, sample.copies)


def fit(data: Any, settings: Settings) -> Model:
    table, (name, learn, n_passes) = as_table(data, settings.column_roles), LEARNERS[type(settings)]
    with table.progress(name) as progress:
        progress.expect(n_passes)
        source, intake, typical = load(table, settings, progress)
        return with_importances(learn(source, intake, settings), typical)
