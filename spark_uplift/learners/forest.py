"""Fitting a forest: all trees grow in the same passes, each on its own bags."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from spark_uplift.adjustment.training import Adjusted
from spark_uplift.bins.bags import draw_bags
from spark_uplift.bins.blocks import Block
from spark_uplift.bins.layout import N_BAGS, ROWS, WEIGHT, bag_members
from spark_uplift.errors import InputError
from spark_uplift.learners.calibration import SlopePrior, calibrate
from spark_uplift.learners.common import (
    arm_estimand,
    describe_training,
    require_every_arm,
    uncalibrated,
)
from spark_uplift.models.forest import NEEDS_PAIRS, ForestModel
from spark_uplift.numerics.statistics import ratio
from spark_uplift.settings import ForestSettings
from spark_uplift.trees.estimands import Estimand
from spark_uplift.trees.estimates import over_control
from spark_uplift.trees.grower import grow
from spark_uplift.trees.growth import Plan
from spark_uplift.trees.refill import refill
from spark_uplift.trees.routing import Ensemble

_MIN_ARM = 5
_SLOPES = SlopePrior(steepest=2.0, nats=3.5)  # A forest smooths, so its slope can be above 1.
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


def _out_of_bag(leaves: Ensemble, unseen: np.ndarray, rows: Block) -> np.ndarray:
    """Effects by the trees that did not draw each row's bag, which `unseen[bag, tree]` marks."""
    totals, n_arms = np.zeros((len(rows), leaves.values.shape[1])), leaves.values.shape[1] // 2
    ends = np.searchsorted(rows.bag, np.arange(N_BAGS + 1))
    for bag in np.flatnonzero(np.diff(ends)):
        run = slice(ends[bag], ends[bag + 1])
        leaves.add_to(totals[run], np.ascontiguousarray(rows.bins[:, run]), np.flatnonzero(unseen[bag]))
    return over_control(ratio(totals[:, n_arms:-1], totals[:, :n_arms]))


def fit_forest(adjusted: Adjusted, settings: ForestSettings, estimand: Estimand) -> ForestModel:
    source, intake, census = adjusted.source, adjusted.intake, adjusted.source.census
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
    if settings.min_samples_arm is None or adjusted.partial_arms.any():
        estimand = estimand.allowing(adjusted.partial_arms, census.sums_in(structure)[..., ROWS].mean(axis=0))

    n_structure = n_rows * bag_members(structure[0]).sum() // N_BAGS
    min_leaf = settings.min_samples_leaf or max(10, int(0.3 * math.sqrt(n_structure)))
    rules = estimand.rules(adjusted.shares, min_leaf)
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
    training = describe_training(settings, adjusted)
    model = ForestModel(
        intake.binner, training, leaves, intake.centre, paired, calibration=uncalibrated(adjusted)
    )
    if not settings.calibrates:
        return model
    unseen = ~bag_members(structure | estimation).T
    held_out = partial(_out_of_bag, leaves, unseen)
    return replace(
        model, calibration=calibrate(adjusted, model.effects, held_out, unseen.sum(axis=1) > 0, _SLOPES)
    )
