"""Fitting a forest: all trees grow in the same passes, each on its own bags."""

import math

import numpy as np

from spark_uplift.adjustment.stage import adjust
from spark_uplift.bins.bags import draw_bags
from spark_uplift.bins.intake import Intake
from spark_uplift.bins.layout import N_BAGS, ROWS, WEIGHT, bag_members
from spark_uplift.errors import InputError
from spark_uplift.learners.common import (
    arm_estimand,
    describe_training,
    require_every_arm,
    scarce_arm_notes,
)
from spark_uplift.models.forest import NEEDS_PAIRS, ForestModel
from spark_uplift.settings import ForestSettings
from spark_uplift.trees.estimands import Estimand
from spark_uplift.trees.grower import grow
from spark_uplift.trees.growth import Plan
from spark_uplift.trees.refill import refill
from spark_uplift.trees.routing import Ensemble
from spark_uplift.trees.source import Source

_MIN_ARM = 5
_SMALL_ROWS = 1_000_000


def _draw_samples(settings: ForestSettings, n_trees: int, paired: bool) -> tuple[np.ndarray, np.ndarray]:
    """The bags that choose each tree's splits, and those that estimate its leaves."""
    trees, allowed = np.arange(n_trees), np.ones(N_BAGS, bool)
    if paired:  # Two neighbouring trees draw from one half of the bags: see ForestModel's intervals.
        allowed = bag_members(draw_bags(allowed, N_BAGS // 2, settings.seed, 0, trees // 2))
    n_bags = round(settings.subsample * N_BAGS)
    sample = draw_bags(allowed, n_bags, settings.seed, 1, trees)
    if not settings.honest:
        return sample, sample
    structure = draw_bags(bag_members(sample), n_bags // 2, settings.seed, 2, trees)
    return structure, sample & ~structure


def forest_estimand(settings: ForestSettings) -> Estimand:
    # No penalty, because averaging the trees deals with small leaves' noise.
    return arm_estimand(settings, _MIN_ARM, variance_penalty=0.0, coarse=True)


def fit_forest(source: Source, intake: Intake, settings: ForestSettings, estimand: Estimand) -> ForestModel:
    n_rows, n_features = source.census.n_rows, len(source.profile.n_bins)
    n_trees = settings.num_trees or (400 if n_rows <= 100_000 else 200 if n_rows <= 300_000 else 100)
    # Without honesty the trees of a pair would see the same rows, which only intervals repay.
    paired = settings.subsample <= 0.5 and n_trees >= 4 and (settings.honest or settings.interval is not None)
    if settings.interval is not None and not paired:
        raise InputError(NEEDS_PAIRS)
    structure, estimation = _draw_samples(settings, n_trees, paired)
    require_every_arm(
        source.census.sums_in(estimation)[..., WEIGHT].max(axis=0) > 0, intake.facts, "any tree's sample"
    )
    source, adjustment = adjust(source, intake, settings, estimand)
    census = source.census

    n_structure = n_rows * bag_members(structure[0]).sum() // N_BAGS
    min_leaf = settings.min_samples_leaf or max(10, int(0.3 * math.sqrt(n_structure)))
    rules = estimand.rules(census.shares, min_leaf)
    max_depth = settings.max_depth if settings.max_depth is not None else 20 if n_rows <= _SMALL_ROWS else 9
    # On large data each feature costs a histogram on the network, and there is too little noise to vary the trees.
    extra = 20 if n_rows <= _SMALL_ROWS else min(20, n_features // 3)
    per_node = settings.features_per_node(n_features, math.ceil(math.sqrt(n_features)) + extra)
    grown = grow(source, Plan(rules, max_depth, structure, n_features, per_node, settings.seed))
    sums = None if settings.honest else census.target.as_leaf_sums(grown.sums)
    if sums is None:
        sums = refill(source, grown.trees, estimation, "estimating the leaves")[:, 0]
    cover = np.maximum(sums[grown.trees.is_leaf][..., ROWS].sum(axis=1), 1)
    leaves = Ensemble(grown.trees, estimand.leaf_values(grown.trees, sums), cover)
    notes = adjustment.notes + scarce_arm_notes(intake.facts, estimand, n_structure / n_rows)
    training = describe_training(settings, intake, census, notes)
    return ForestModel(intake.binner, training, leaves, intake.centre, paired)
