"""The default ranking: a test of each feature's bins on the adjusted rows that a learner would see."""

from functools import partial

import numpy as np

from spark_uplift.adjustment.training import adjust
from spark_uplift.bins.blocks import Block
from spark_uplift.bins.cuts import even_boundaries
from spark_uplift.bins.features import Feature
from spark_uplift.bins.layout import MISSING_BIN, N_BINS
from spark_uplift.booster.losses import weights_of
from spark_uplift.evaluation.feature_ranking import filters
from spark_uplift.learners.fit import LEARNERS, load
from spark_uplift.numerics.statistics import ratio
from spark_uplift.numerics.sums import sums_by
from spark_uplift.settings import TreeSettings
from spark_uplift.tables.snapshot import Summary
from spark_uplift.tables.table import Table


def _groups(feature: Feature, typical: np.ndarray, n_groups: int) -> np.ndarray:
    """Each bin's group. A number's are about equal in size, and its missing values stand apart."""
    bins = np.arange(N_BINS)
    if feature.categorical:
        return bins.astype(np.uint8)
    present, counts = np.unique(typical[typical != MISSING_BIN], return_counts=True)
    lasts = present[even_boundaries(counts, n_groups)] if len(present) else []
    return np.searchsorted([MISSING_BIN, *lasts], bins).astype(np.uint8)


def _sums(groups: list[np.ndarray], sizes: list[int], n_arms: int, centre: float, block: Block) -> Summary:
    weight, y = (
        weights_of(block),
        block.residuals(centre),
    )
    terms, square = [weight * y, weight**2, weight, (weight * y) ** 2], y * y
    found: Summary = {
        position: sums_by(own.take(bins), size, terms, block.arm, n_arms)
        for position, (own, size, bins) in enumerate(zip(groups, sizes, block.bins, strict=True))
    }
    return found | {"outcomes": sums_by(block.arm, n_arms, [y, square, square * y, square**2], weight=weight)}


def _as_unweighted(sums: np.ndarray) -> np.ndarray:
    """The cells [arm, group, k] of as many rows of equal weight as would be as precise."""
    total, weight_squares, weight, squares = sums.T
    rows = ratio(weight**2, weight_squares)
    return np.stack([rows, rows * ratio(total, weight), rows * ratio(squares, weight_squares)], axis=-1)


def causal_tests(table: Table, settings: TreeSettings, n_bins: int) -> dict[str, filters.Test]:
    learner = LEARNERS[TreeSettings]
    with table.progress("rank_features") as progress:
        adjusted = adjust(
            *load(table, settings, learner, progress), settings, learner.estimand(settings), False
        )
        intake, features = adjusted.intake, adjusted.intake.binner.features
        groups = [
            _groups(feature, own, n_bins) for feature, own in zip(features, adjusted.typical, strict=True)
        ]
        sizes = [int(own[: feature.n_bins].max()) + 1 for feature, own in zip(features, groups, strict=True)]
        summarise = partial(_sums, groups, sizes, len(adjusted.shares), intake.centre)
        sums = adjusted.source.snapshot.summarise(summarise, "summing the features")
    inflation = intake.profile.inflation * adjusted.inflation.min()
    return {
        feature.name: filters.causal(_as_unweighted(sums[position]), sums["outcomes"], inflation[position])
        for position, feature in enumerate(features)
    }
