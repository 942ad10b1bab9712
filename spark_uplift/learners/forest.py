"""Fitting a forest: all trees grow in the same passes, each on its own bags."""

import math

import numpy as np

from spark_uplift.adjustment.stage import adjust
from spark_uplift.bins.bags import draw_bags
from spark_uplift.bins.intake import Intake
from spark_uplift.bins.layout import N_BAGS, ROWS, SUM, WEIGHT, bag_members
from spark_uplift.errors import InputError
from spark_uplift.learners.common import (
    criterion_rules,
    describe_training,
    require_every_arm,
    scarce_arm_notes,
)
from spark_uplift.learners.leaves import baseline_sums, shrunk_means
from spark_uplift.models.forest import NEEDS_PAIRS, ForestModel
from spark_uplift.numerics.statistics import ratio
from spark_uplift.settings import ForestSettings
from spark_uplift.trees.criteria import CTS, Rules
from spark_uplift.trees.grower import grow
from spark_uplift.trees.growth import Plan
from spark_uplift.trees.refill import RAW_SUM, refill
from spark_uplift.trees.routing import Ensemble, Trees
from spark_uplift.trees.source import Source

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


def _leaf_ensemble(trees: Trees, sums: np.ndarray, rules: Rules) -> Ensemble:
    """Each leaf's sums per row, in ForestModel's layout. One that lacks an arm takes an ancestor's."""
    cover = np.maximum(sums[trees.is_leaf][..., ROWS].sum(axis=1), 1)
    if rules.criterion == CTS:  # That paper averages the trees' estimates, so each arm gets equal weight.
        weights = (sums[..., WEIGHT] > 0)[trees.nearest_ancestor(trees.depth == 0)] * 1.0
        weight = sums[..., WEIGHT].sum(axis=1)
        level = ratio(baseline_sums(sums), weight)[trees.nearest_ancestor(weight > 0)] * weights.sum(axis=1)
        values = np.column_stack([weights, weights * shrunk_means(trees, sums, rules), level])
        return Ensemble(trees, values[trees.is_leaf], cover)
    in_tree = sums[trees.nearest_ancestor(trees.depth == 0), :, WEIGHT] > 0
    leaves = sums[trees.nearest_ancestor(((sums[..., WEIGHT] > 0) == in_tree).all(axis=1))[trees.is_leaf]]
    values = np.column_stack([leaves[..., WEIGHT], leaves[..., SUM], baseline_sums(leaves)])
    return Ensemble(trees, ratio(values, leaves[..., ROWS].sum(axis=1, keepdims=True)), cover)


def fit_forest(source: Source, intake: Intake, settings: ForestSettings) -> ForestModel:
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
    source, adjustment = adjust(source, intake, settings)
    census = source.census

    n_structure = n_rows * bag_members(structure[0]).sum() // N_BAGS
    min_leaf = max(10, int(0.3 * math.sqrt(n_structure)))
    # No penalty, because averaging the trees deals with small leaves' noise.
    rules = criterion_rules(settings, census, min_leaf, min_arm=5, variance_penalty=0.0)
    max_depth = settings.max_depth if settings.max_depth is not None else 20 if n_rows <= _SMALL_ROWS else 9
    # On large data each feature costs a histogram on the network, and there is too little noise to vary the trees.
    extra = 20 if n_rows <= _SMALL_ROWS else min(20, n_features // 3)
    per_node = settings.features_per_node(n_features, math.ceil(math.sqrt(n_features)) + extra)
    grown = grow(source, Plan(rules, max_depth, structure, n_features, per_node, settings.seed))
    if settings.honest or census.target.uses_baseline or census.target.exact_unit:
        sums = refill(source, grown.trees, estimation, "estimating the leaves")[:, 0]
    else:  # The sums that chose the splits are all that a refill would find.
        sums = census.target.real(grown.sums)
        sums[..., RAW_SUM] = sums[..., SUM]
    notes = adjustment.notes + scarce_arm_notes(intake.facts, rules, n_structure / n_rows)
    training = describe_training(settings, intake, census, notes)
    return ForestModel(
        intake.binner, training, _leaf_ensemble(grown.trees, sums, rules), intake.centre, paired
    )
