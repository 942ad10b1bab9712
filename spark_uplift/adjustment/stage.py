"""Turning any experiment into a clean, quiet one.

Cross-fitted models of the propensities and of the baseline outcome are boosted on a bounded sample.
Each row then gets an overlap weight, under which the arms have their overall shares at every x, and a
baseline to take off its outcome. Right propensities keep the effects unbiased whatever the baseline is.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.intake import Intake
from spark_uplift.bins.layout import N_SHARD_KEYS, OTHER_BIN
from spark_uplift.booster.backfit import Layout
from spark_uplift.booster.losses import BalanceLoss, balance, weights_of, with_mean_weight_one
from spark_uplift.booster.outcomes import OutcomeScale, fit_outcomes
from spark_uplift.booster.rounds import Boost, Booster, fold_of_bags, members_of
from spark_uplift.errors import InputError, listing
from spark_uplift.numerics.blas import one_blas_thread
from spark_uplift.numerics.links import LINKS
from spark_uplift.numerics.threads import N_CORES
from spark_uplift.settings import Settings
from spark_uplift.trees.estimands import Estimand
from spark_uplift.trees.importances import swap_changes
from spark_uplift.trees.routing import Ensemble
from spark_uplift.trees.source import Source

_SAMPLE_ROWS = 300_000
_SAMPLE_VALUES = 8_000_000
_THOROUGH = 6  # A thorough sample is this many times larger.
_FEWEST_ROWS = 100
_MANY_ROWS = 30_000
_TAME_SPREADS = 20
_CONFOUNDING_NATS = 4.0  # Held-out log-likelihood that a model must gain over the arms' shares.
_MOST_POOLED = 0.05
_TOO_SMALL = "There were too few units to adjust with, so the arms were compared as they are."
_SCARCE = 0.04  # An arm this far below its overall share is nearly absent,
_ABSENT = 0.01  # and below this the rows can say nothing about it.


@dataclass(frozen=True)
class Adjustment:
    """The models that leave out each fold. Without propensities, the arms' shares stand for them."""

    shares: np.ndarray
    centre: float
    limits: tuple[float, float]
    scale: OutcomeScale | None = None
    baselines: list[Ensemble] = field(default_factory=list)
    propensities: list[Ensemble] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def link(self) -> str:
        return self.scale.link if self.scale else "identity"

    @staticmethod
    def _cross_fitted(models: list[Ensemble], block: Block) -> np.ndarray:
        scores, fold = (
            np.zeros((len(block), models[0].values.shape[1])),
            fold_of_bags(len(models)).take(block.bag),
        )
        ends = np.searchsorted(fold, np.arange(len(models) + 1))
        for model, start, stop in zip(models, ends, ends[1:], strict=False):
            model.add_to(scores[start:stop], np.ascontiguousarray(block.bins[:, start:stop]))
        return scores

    def balance(self, block: Block) -> np.ndarray:
        """See `losses.balance`. The block must be packed, as for `baseline`."""
        return balance(self._cross_fitted(self.propensities, block), block.arm, self.shares)

    def baseline(self, block: Block) -> np.ndarray:
        return LINKS[self.link].mean(self._cross_fitted(self.baselines, block)[:, 0]).clip(*self.limits)

    def weighted(self, block: Block) -> Block:
        if not self.propensities:
            return block
        _, weight, scarcest = self.balance(block)
        return block.with_values(weight=weights_of(block) * weight * (scarcest > _ABSENT))

    def apply(self, block: Block) -> Block:
        block = self.weighted(block)
        if not self.baselines:
            return block
        return block.with_values(baseline=(self.baseline(block) - self.centre).astype(np.float32))


def _confounders(model: Ensemble, rows: Block) -> np.ndarray:
    """The features that the propensities vary with, most first."""
    bins = np.ascontiguousarray(rows.bins[:, np.argsort(rows.shard_key, kind="stable")[:2000]])
    changes = swap_changes(model.add_up, [model.trees], bins)
    return np.argsort(-changes, kind="stable")[: np.count_nonzero(changes > changes.max() / 20)]


def _overlap_warnings(adjustment: Adjustment, rows: Block, arms: Sequence[str], names: str) -> Iterator[str]:
    scarcest = adjustment.balance(rows)[2]
    scarce, absent = (np.average(scarcest < level, weights=rows.weight) for level in (_SCARCE, _ABSENT))
    if scarce > 0.02 or absent > 0.002:
        lacking = adjustment.propensities[0].add_up(rows.bins[:, scarcest < _SCARCE].copy()).argmin(axis=1)
        arm = arms[int(np.bincount(lacking).argmax())]
        without = " To compare the other arms on those rows, fit without that one." if len(arms) > 2 else ""
        if scarce > 0.95:
            raise InputError(
                f"The arm is almost fully determined by {names}: few rows had a chance of every arm, and of "
                f"{arm!r} least. If that column was recorded after the treatment, take it out of feature_cols. "
                f"Otherwise the data has no overlap.{without}"
            )
        yield (
            f"Overlap is poor: {scarce:.1%} of the rows had almost no chance of one of the arms, mostly {arm!r}, "
            f"judging by {names}. The data cannot answer for them: their effects are borrowed from other rows.{without}"
        )


def _pooling_warnings(confounders: np.ndarray, layout: Layout) -> Iterator[str]:
    for index in confounders:
        pooled = layout.counts[index, OTHER_BIN] / layout.counts[index].sum()
        if layout.features[index].categorical and pooled > _MOST_POOLED:
            yield (
                f"{layout.features[index].name!r} predicts the arm, but {pooled:.0%} of the rows are in its rarer "
                "levels, which are pooled, so bias may remain. Give each row's chance of its arm as "
                "propensity_col, or add each level's share of treated rows as a feature."
            )


def _find_propensities(
    adjustment: Adjustment, rows: Block, layout: Layout, arms: Sequence[str], n_folds: int, seed: int
) -> Adjustment:
    members = members_of(with_mean_weight_one(rows), n_folds, range(n_folds))
    boost = Boost(100, 0.3, 3, len(layout.features), 0.7, 30, 0, patience=4, tolerance=2e-4, significance=9)
    if len(rows) >= _MANY_ROWS:  # The bias that a coarse model leaves would now outweigh the noise.
        boost = replace(boost, max_rounds=200, max_depth=5, tolerance=2e-5)
    found, gain = Booster(members, BalanceLoss(adjustment.shares), layout, seed).curves_then_trees(0.0, boost)
    if not gain > _CONFOUNDING_NATS * np.mean(weights_of(members[0].training) ** 2):
        return adjustment

    models = [terms.ensemble(layout.features, layout.counts) for terms in found]
    adjustment, confounders = replace(adjustment, propensities=models), _confounders(models[0], rows)
    names = listing((layout.features[index].name for index in confounders), 5)
    doubts = [*_overlap_warnings(adjustment, rows, arms, names), *_pooling_warnings(confounders, layout)]
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    note = (
        f"Confounding was found: the arm can be predicted from {names}. Rows were weighted to balance the "
        "arms, so an average effect leans towards the rows that could have had any arm."
    )
    return replace(adjustment, notes=[note, *doubts])


@one_blas_thread()
def fit_adjustment(
    source: Source, intake: Intake, settings: Settings, with_baseline: bool = True, thorough: bool = False
) -> Adjustment:
    """`thorough` is for a model that keeps the baseline, and so repays a better one."""
    census, facts, n_features = source.census, intake.facts, len(intake.binner.features)
    adjustment = Adjustment(census.shares, intake.centre, (facts.lowest, facts.highest))
    if not settings.adjust:
        return adjustment
    size = max(min(_SAMPLE_ROWS, _SAMPLE_VALUES // n_features) * (_THOROUGH if thorough else 1), 30_000)
    select = partial(Block.in_shard_keys, first=0, stop=-(-N_SHARD_KEYS * size // census.n_rows))
    rows = source.collect(select, "sampling rows to adjust with").in_canonical_order()
    n_folds = 2 if len(rows) > (100_000 if thorough else 30_000) else 4
    filled = np.count_nonzero(np.bincount(fold_of_bags(n_folds)[rows.bag], rows.weight))
    if len(rows) < _FEWEST_ROWS or filled < n_folds:
        return replace(adjustment, notes=[_TOO_SMALL])

    layout = Layout.of(rows, intake.binner.features, source.profile, N_CORES)
    if settings.propensity_col is None:
        adjustment = _find_propensities(adjustment, rows, layout, facts.arms, n_folds, settings.seed)
    if not with_baseline:
        return adjustment
    reach = _TAME_SPREADS * intake.spread
    limits = max(intake.centre - reach, facts.lowest), min(intake.centre + reach, facts.highest)
    rows = adjustment.weighted(rows)
    scale = OutcomeScale.of(rows, limits, facts.binary)
    depth, per_node = (4 if len(rows) < _MANY_ROWS else 5), max(n_features // 2, min(n_features, 8))
    boost = (
        Boost(300, 0.12, depth, per_node, tolerance=1e-3 if len(rows) < _SAMPLE_ROWS else 2e-4)
        if thorough
        else Boost(60, 0.3, depth, per_node, 0.7, patience=4, tolerance=2e-3)
    )
    found = fit_outcomes(rows, scale, n_folds, range(n_folds), layout, boost, settings.seed)
    return replace(
        adjustment, scale=scale, baselines=[terms.ensemble(layout.features, layout.counts) for terms in found]
    )


def adjust(
    source: Source,
    intake: Intake,
    settings: Settings,
    estimand: Estimand,
    thorough: bool = False,
    keeps_shard_keys: bool = False,
) -> tuple[Source, Adjustment]:
    """The source to use from now on, with weights and baselines where there are any."""
    adjustment = fit_adjustment(source, intake, settings, estimand.takes_baseline, thorough)
    if not adjustment.baselines and not adjustment.propensities:
        return source, adjustment
    weight, shares = intake.largest_weight, adjustment.shares
    if adjustment.propensities:
        weight = (weight or 1) * shares.max() * np.sum(1 / shares)
    target = estimand.target(intake, weight, bool(adjustment.baselines))
    return source.rewritten(adjustment.apply, target, keeps_shard_keys, "adjusting the rows"), adjustment
