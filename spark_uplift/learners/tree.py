"""Fitting one tree: grow on one half, prune inside that half, estimate on the other."""

import numpy as np

from spark_uplift.adjustment.stage import adjust
from spark_uplift.bins.bags import split_bags
from spark_uplift.bins.intake import Intake
from spark_uplift.bins.layout import BUCKETS_PER_BAG, CELL_BYTES, N_BAGS, N_BUCKETS, ROWS, WEIGHT
from spark_uplift.learners.common import (
    criterion_rules,
    describe_training,
    require_every_arm,
    scarce_arm_notes,
)
from spark_uplift.learners.leaves import baseline_sums, shrunk_means
from spark_uplift.learners.pruning import N_FOLDS, cross_validated, validated
from spark_uplift.models.tree import NodeEstimates, TreeModel
from spark_uplift.numerics.statistics import ratio
from spark_uplift.settings import TreeSettings
from spark_uplift.trees.criteria import CAUSAL, CHI2, CTS, ED, KL, Rules
from spark_uplift.trees.estimates import GroupedMeans, over_control
from spark_uplift.trees.grower import grow
from spark_uplift.trees.growth import Plan
from spark_uplift.trees.refill import RAW_SUM, refill
from spark_uplift.trees.routing import Trees
from spark_uplift.trees.source import Source

_MAX_DEPTH = 6
_MIN_ARM = 25
_GROUPED_BYTES = 128 << 20


def _affordable_groups(trees: Trees, n_arms: int, wanted: int) -> int:
    """A huge tree gets fewer groups of rows, and so wider intervals, rather than more memory."""
    while wanted > 8 and len(trees.nodes) * wanted * n_arms * CELL_BYTES > _GROUPED_BYTES:
        wanted //= 2
    return wanted


def _choose_splits(source: Source, settings: TreeSettings, rules: Rules, bags: np.ndarray) -> Trees:
    (whole,), folds = split_bags(bags, 1), split_bags(bags, N_FOLDS)
    by_validation = rules.criterion in (KL, ED, CHI2)
    masks = (
        np.array([whole])
        if not settings.prune
        else ~folds[:1] & whole
        if by_validation
        else np.append(whole, ~folds & whole)
    )
    n_features = len(source.profile.n_bins)
    max_depth = _MAX_DEPTH if settings.max_depth is None else settings.max_depth
    grown = grow(source, Plan(rules, max_depth, masks, n_features, n_features, settings.seed))
    if not settings.prune or grown.trees.is_leaf[0]:
        return grown.trees.part(0, 1)

    sums, held_out = source.census.target.real(grown.sums), whole & ~masks
    if by_validation:
        collapse = validated(grown.trees, sums, refill(source, grown.trees, held_out, "validating")[:, 0])
    else:
        # Folds take the bags in turn, so this numbers the buckets within each fold.
        bag, within = np.divmod(np.arange(N_BUCKETS), BUCKETS_PER_BAG)
        groups = (bag // N_FOLDS * BUCKETS_PER_BAG + within) % _affordable_groups(
            grown.trees, sums.shape[1], 32
        )
        grouped = refill(source, grown.trees, held_out, "cross-validating", groups.astype(np.uint8))
        collapse = cross_validated(grown, sums, grouped, settings.honest, rules.criterion == CAUSAL)
    return grown.trees.part(0, 1).pruned(collapse)[0]


def _estimate_nodes(trees: Trees, grouped: np.ndarray, rules: Rules, intake: Intake) -> NodeEstimates:
    sums, fitted = grouped.sum(axis=1), GroupedMeans.of(grouped)
    means, supported = fitted.means, fitted.supported
    if rules.criterion == CTS:
        means, supported = shrunk_means(trees, sums, rules), supported & (sums[..., ROWS] >= rules.min_arm)

    by_arm = (fitted.influence**2).sum(axis=1)
    variance = (over_control(fitted.influence) ** 2).sum(axis=1)
    if intake.facts.binary:  # An arm with one outcome throughout shows no spread, yet its rate is not known.
        rate = ratio(sums[..., RAW_SUM], sums[..., WEIGHT])
        unseen = (np.abs(rate - 0.5) > 0.5 - 1e-9) * 2 / (sums[..., ROWS] + 2) ** 2
        by_arm, variance = by_arm + unseen, variance + unseen[:, 1:] + unseen[:, :1]
    spread = ratio(by_arm**2, fitted.freedom)  # Welch and Satterthwaite's degrees of freedom.
    freedom = ratio((by_arm[:, 1:] + by_arm[:, :1]) ** 2, spread[:, 1:] + spread[:, :1])
    freedom = np.minimum(freedom, np.count_nonzero(grouped[0, :, :, ROWS].any(axis=1)) - 1)

    treatments = np.arange(sums.shape[1] - 1)
    giver = np.stack(
        [trees.nearest_ancestor(supported[:, 0] & supported[:, k + 1]) for k in treatments], axis=1
    )
    control = intake.centre + ratio(baseline_sums(sums), sums[..., WEIGHT].sum(axis=1)) + means[:, 0]
    return NodeEstimates(
        rows=sums[..., ROWS].astype(np.int64),
        control=control[trees.nearest_ancestor(supported[:, 0])],
        effects=over_control(means)[giver, treatments],
        errors=np.sqrt(variance)[giver, treatments],
        freedom=freedom[giver, treatments],
    )


def fit_tree(source: Source, intake: Intake, settings: TreeSettings) -> TreeModel:
    halves = np.split(np.arange(N_BAGS), 2) if settings.honest else [np.arange(N_BAGS)] * 2
    estimation = split_bags(halves[1], 1)
    # An arm must be in two bags or more to show its spread.
    spread_out = np.count_nonzero(source.census.bag_sums[halves[1], :, WEIGHT], axis=0) >= 2
    require_every_arm(spread_out, intake.facts, "the rows that estimate the leaves")
    source, adjustment = adjust(source, intake, settings)
    census = source.census

    n_structure = census.n_rows * len(halves[0]) // N_BAGS
    min_leaf = max(2 * _MIN_ARM, n_structure // 500)
    rules = criterion_rules(settings, census, min_leaf, _MIN_ARM, variance_penalty=2.0 * settings.honest)
    trees = _choose_splits(source, settings, rules, halves[0])
    groups = np.arange(N_BUCKETS) % _affordable_groups(trees, census.n_arms, len(halves[1]) * BUCKETS_PER_BAG)
    grouped = refill(source, trees, estimation, "estimating the leaves", groups.astype(np.uint8))
    notes = adjustment.notes + scarce_arm_notes(intake.facts, rules, len(halves[0]) / N_BAGS)
    training = describe_training(settings, intake, census, notes)
    return TreeModel(intake.binner, training, trees, _estimate_nodes(trees, grouped, rules, intake))
