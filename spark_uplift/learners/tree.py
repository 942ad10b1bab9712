"""Fitting one tree: grow on one half, prune inside that half, estimate on the other."""

from dataclasses import replace

import numpy as np

from spark_uplift.adjustment.training import Adjusted
from spark_uplift.bins.bags import split_bags
from spark_uplift.bins.layout import BUCKETS_PER_BAG, N_BAGS, N_BUCKETS, ROWS, WEIGHT
from spark_uplift.learners.calibration import average_effects
from spark_uplift.learners.common import (
    arm_estimand,
    describe_training,
    require_every_arm,
    uncalibrated,
)
from spark_uplift.learners.pruning import N_FOLDS, cross_validated, significant, validated
from spark_uplift.models.tree import NodeEstimates, TreeModel
from spark_uplift.numerics.shrinkage import kept_shares
from spark_uplift.numerics.statistics import ratio
from spark_uplift.settings import TreeSettings
from spark_uplift.trees.estimands import Estimand
from spark_uplift.trees.grower import grow
from spark_uplift.trees.growth import Plan
from spark_uplift.trees.refill import refill
from spark_uplift.trees.routing import Trees
from spark_uplift.trees.source import Census, Source

_MAX_DEPTH = 6
_MIN_ARM = 25
_ODDS_ALIKE = 4.0  # That the leaves have one effect, before the rows that estimate them are heard.
_GROUPED_BYTES = 128 << 20


def tree_estimand(settings: TreeSettings) -> Estimand:
    return arm_estimand(settings, _MIN_ARM, variance_penalty=2.0 * settings.honest, coarse=False)


def _affordable_groups(trees: Trees, census: Census, wanted: int) -> int:
    """A huge tree gets fewer groups of rows, and so wider intervals, rather than more memory."""
    while (
        wanted > 8 and len(trees.nodes) * wanted * census.n_arms * census.target.cell_bytes > _GROUPED_BYTES
    ):
        wanted //= 2
    return wanted


def _choose_splits(source: Source, settings: TreeSettings, estimand: Estimand, bags: np.ndarray) -> Trees:
    (whole,), folds = split_bags(bags, 1), split_bags(bags, N_FOLDS)
    by_validation = settings.criterion in ("kl", "ed", "chi2")
    masks = (
        np.array([whole])
        if not settings.prune
        else ~folds[:1] & whole
        if by_validation
        else np.append(whole, ~folds & whole)
    )
    n_features, n_rows = len(source.profile.n_bins), source.census.n_rows * len(bags) // N_BAGS
    min_leaf = settings.min_samples_leaf or max(2 * _MIN_ARM, n_rows // 500)
    rules = estimand.rules(source.census.shares, min_leaf)
    max_depth = _MAX_DEPTH if settings.max_depth is None else settings.max_depth
    grown = grow(source, Plan(rules, max_depth, masks, n_features, n_features, settings.seed))
    if not settings.prune or grown.trees.is_leaf[0]:
        return grown.trees.part(0, 1)

    sums, held_out = source.census.target.real(grown.sums), whole & ~masks
    if by_validation:
        collapse = validated(
            estimand, grown.trees, sums, refill(source, grown.trees, held_out, "validating")[:, 0]
        )
    else:
        # Folds take the bags in turn, so this numbers the buckets within each fold.
        bag, within = np.divmod(np.arange(N_BUCKETS), BUCKETS_PER_BAG)
        groups = (bag // N_FOLDS * BUCKETS_PER_BAG + within) % _affordable_groups(
            grown.trees, source.census, 32
        )
        held_out[0] = whole  # Tree 0 holds none out.
        grouped = refill(source, grown.trees, held_out, "cross-validating", groups.astype(np.uint8))
        own, grouped[: grown.trees.start[1]] = grouped[: grown.trees.start[1]].copy(), 0
        collapse = cross_validated(
            estimand, grown, sums, grouped, settings.honest, settings.criterion == "causal"
        )
        likely, certain = significant(estimand, grown.trees.part(0, 1), own, source.profile)
        collapse = ~(~collapse & likely | certain)
    return grown.trees.part(0, 1).pruned(collapse)[0]


def _estimate_nodes(
    trees: Trees, grouped: np.ndarray, estimand: Estimand, adjusted: Adjusted
) -> NodeEstimates:
    own, n_groups = (
        estimand.node_effects(trees, grouped, adjusted.intake),
        grouped[0, :, :, ROWS].any(axis=1).sum(),
    )
    giver = np.column_stack([trees.nearest_ancestor(supported) for supported in own.supported.T])
    effects, variances, freedom = (
        np.take_along_axis(values, giver, axis=0) for values in (own.effects, own.variances, own.freedom)
    )
    return NodeEstimates(
        rows=grouped[..., ROWS].sum(axis=1).astype(np.int64),
        control=own.control[trees.nearest_ancestor(own.control_supported)],
        effects=effects,
        errors=np.sqrt(variances * adjusted.inflation),
        freedom=np.minimum(freedom, n_groups - 1),
        calibrated=effects,
    )


def _calibrated(
    trees: Trees, known: NodeEstimates, grouped: np.ndarray, estimand: Estimand, adjusted: Adjusted
) -> np.ndarray:
    """The leaves' effects, drawn to the average of all rows by the share of their spread that is noise."""
    leaves, variances, effects = trees.is_leaf, known.errors**2, np.zeros_like(known.effects)
    by_arm = grouped[..., WEIGHT].sum(axis=1)
    # [node, treatment], since each may have run in other rows.
    weights = trees.summed_upward(ratio(by_arm[:, 1:] * by_arm[:, :1], by_arm[:, 1:] + by_arm[:, :1]))
    if adjusted.intake.has_id:  # An error that an id adds to every leaf alike does not spread them.
        influence, supported = estimand.influence(grouped)
        apart = (
            ratio(np.square(influence - influence[0]).sum(axis=1), 1 - ratio(weights, weights[0]))
            * adjusted.inflation
        )
        variances = np.where(supported & (apart > 0), np.minimum(apart, variances), variances)
    for k, average in enumerate(average_effects(adjusted)):
        own, shares = known.effects[leaves, k], ratio(weights[leaves, k], weights[0, k])
        mean = shares @ own
        # Leaves that take an effect from one ancestor are one estimate.
        distinct, first, which = np.unique(own, return_index=True, return_inverse=True)
        deviations = kept_shares(distinct, variances[leaves, k][first], _ODDS_ALIKE)[which] * (own - mean)
        deviations -= shares @ deviations
        # The estimating rows' mean also differs from that of all rows because they fill the leaves differently.
        by_mix = min(ratio(shares @ deviations**2, known.rows[0].sum() * known.errors[0, k] ** 2, 1), 1)
        effects[leaves, k] = average + by_mix * (mean - average) + deviations
    return np.where(
        leaves[:, None], effects, ratio(trees.summed_upward(effects * weights), weights, known.effects)
    )


def fit_tree(adjusted: Adjusted, settings: TreeSettings, estimand: Estimand) -> TreeModel:
    source, intake, census = adjusted.source, adjusted.intake, adjusted.source.census
    halves = np.split(np.arange(N_BAGS), 2) if settings.honest else [np.arange(N_BAGS)] * 2
    # An arm must be in two bags or more to show its spread.
    spread_out = np.count_nonzero(census.bag_sums[halves[1], :, WEIGHT], axis=0) >= 2
    require_every_arm(spread_out, intake.facts, "the rows that estimate the leaves")
    if settings.min_samples_arm is None or adjusted.partial_arms.any():
        estimand = estimand.allowing(adjusted.partial_arms, census.bag_sums[halves[0], :, ROWS].sum(axis=0))

    trees = _choose_splits(source, settings, estimand, halves[0])
    # With no split to have been chosen, every row can estimate.
    estimation = np.arange(N_BAGS) if settings.calibrates and trees.is_leaf[0] else halves[1]
    groups = np.arange(N_BUCKETS) % _affordable_groups(trees, census, len(estimation) * BUCKETS_PER_BAG)
    grouped = refill(
        source, trees, split_bags(estimation, 1), "estimating the leaves", groups.astype(np.uint8)
    )
    estimates = _estimate_nodes(trees, grouped, estimand, adjusted)
    effects = (
        _calibrated(trees, estimates, grouped, estimand, adjusted)
        if settings.calibrates
        else estimates.effects
    )
    estimates = replace(estimates, calibrated=effects.clip(-intake.reach, intake.reach))
    training = describe_training(settings, adjusted)
    return TreeModel(intake.binner, training, trees, estimates, calibration=uncalibrated(adjusted))
