"""Fitting one tree: grow on one half, prune inside that half, estimate on the other."""

import numpy as np

from spark_uplift.adjustment.stage import adjust
from spark_uplift.bins.bags import split_bags
from spark_uplift.bins.intake import Intake
from spark_uplift.bins.layout import BUCKETS_PER_BAG, N_BAGS, N_BUCKETS, ROWS, WEIGHT
from spark_uplift.learners.common import (
    arm_estimand,
    describe_training,
    require_every_arm,
    scarce_arm_notes,
)
from spark_uplift.learners.pruning import N_FOLDS, cross_validated, validated
from spark_uplift.models.tree import NodeEstimates, TreeModel
from spark_uplift.settings import TreeSettings
from spark_uplift.trees.estimands import Estimand
from spark_uplift.trees.grower import grow
from spark_uplift.trees.growth import Plan
from spark_uplift.trees.refill import refill
from spark_uplift.trees.routing import Trees
from spark_uplift.trees.source import Census, Source

_MAX_DEPTH = 6
_MIN_ARM = 25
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
        grouped = refill(source, grown.trees, held_out, "cross-validating", groups.astype(np.uint8))
        collapse = cross_validated(
            estimand, grown, sums, grouped, settings.honest, settings.criterion == "causal"
        )
    return grown.trees.part(0, 1).pruned(collapse)[0]


def _estimate_nodes(trees: Trees, grouped: np.ndarray, estimand: Estimand, intake: Intake) -> NodeEstimates:
    own, n_groups = estimand.node_effects(trees, grouped, intake), grouped[0, :, :, ROWS].any(axis=1).sum()
    giver = np.column_stack([trees.nearest_ancestor(supported) for supported in own.supported.T])
    effects, variances, freedom = (
        np.take_along_axis(values, giver, axis=0) for values in (own.effects, own.variances, own.freedom)
    )
    return NodeEstimates(
        rows=grouped[..., ROWS].sum(axis=1).astype(np.int64),
        control=own.control[trees.nearest_ancestor(own.control_supported)],
        effects=effects,
        errors=np.sqrt(variances),
        freedom=np.minimum(freedom, n_groups - 1),
    )


def fit_tree(source: Source, intake: Intake, settings: TreeSettings, estimand: Estimand) -> TreeModel:
    halves = np.split(np.arange(N_BAGS), 2) if settings.honest else [np.arange(N_BAGS)] * 2
    estimation = split_bags(halves[1], 1)
    # An arm must be in two bags or more to show its spread.
    spread_out = np.count_nonzero(source.census.bag_sums[halves[1], :, WEIGHT], axis=0) >= 2
    require_every_arm(spread_out, intake.facts, "the rows that estimate the leaves")
    source, adjustment = adjust(source, intake, settings, estimand)
    census = source.census

    trees = _choose_splits(source, settings, estimand, halves[0])
    groups = np.arange(N_BUCKETS) % _affordable_groups(trees, census, len(halves[1]) * BUCKETS_PER_BAG)
    grouped = refill(source, trees, estimation, "estimating the leaves", groups.astype(np.uint8))
    notes = adjustment.notes + scarce_arm_notes(intake.facts, estimand, len(halves[0]) / N_BAGS)
    training = describe_training(settings, intake, census, notes)
    return TreeModel(intake.binner, training, trees, _estimate_nodes(trees, grouped, estimand, intake))
