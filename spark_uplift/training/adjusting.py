"""Turning any experiment into a clean, quiet one.

Cross-fitted models of the propensities and of the baseline outcome are boosted on a bounded sample.
Each row then gets an overlap weight, under which the arms have their overall shares at every x, and a
baseline to take off its outcome. Differences between the arms are right if either model is.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from spark_uplift.core.blocks import Block
from spark_uplift.core.layout import N_LOTS
from spark_uplift.core.links import LINKS
from spark_uplift.core.settings import BoostingSettings, Settings
from spark_uplift.core.sources import N_CORES, Source
from spark_uplift.core.trees import Ensemble
from spark_uplift.errors import InputError, listing
from spark_uplift.training.booster import Boost, Booster, Layout, Scores, fold_of_bags, members_of
from spark_uplift.training.curves import constant_ensemble
from spark_uplift.training.fitting import needs_rates, weighted_shares
from spark_uplift.training.intake import Intake
from spark_uplift.training.losses import BalanceLoss, balance, outcome_loss, weights_of

_SAMPLE_ROWS = 300_000
_SAMPLE_VALUES = 8_000_000
_THOROUGH = 6  # Boosting's sample is this many times larger, as its model keeps the baseline.
_FEWEST_ROWS = 100
_TAME_SPREADS = 20
_CONFOUNDING_NATS = 4.0  # Held-out log-likelihood that a model must gain over the arms' shares.
_SCARCE = 0.04  # An arm this far below its overall share is nearly absent,
_ABSENT = 0.01  # and below this the rows can say nothing about it.


@dataclass(frozen=True)
class Adjustment:
    """The models that leave out each fold. Without propensities, the arms' shares stand for them."""

    shares: np.ndarray
    centre: float
    limits: tuple[float, float]
    link: str = "identity"
    baselines: list[Ensemble] = field(default_factory=list)
    propensities: list[Ensemble] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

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


def _in_lots(n_lots: int, block: Block) -> Block:
    return block.take(np.flatnonzero(block.lot < n_lots))


def _with_mean_weight_one(rows: Block) -> Block:
    weights = weights_of(rows)
    return rows.with_values(weight=weights / weights.mean())


def _boost(booster: Booster, constant: float, boost: Boost) -> tuple[list[Ensemble], float]:
    """Each member's whole model, and what they gain over the constant on held-out rows."""
    first = np.full(booster.n_groups, constant)
    start = booster.starting_at([first] * len(booster.members))
    curves, scores = booster.curves(start)
    if not booster.held_out_loss(scores) < booster.held_out_loss(start):
        curves, scores = [{} for _ in curves], start
    trees, held_out = booster.trees(scores, boost)
    gain = booster.held_out_loss(start) - booster.held_out_loss(
        [Scores(values, values) for values in held_out]
    )
    parts = zip(map(booster.ensemble_of, curves), trees, strict=True)
    return [Ensemble.join([constant_ensemble(first), *part], booster.n_groups) for part in parts], gain


def _confounders(models: list[Ensemble], rows: Block, layout: Layout) -> Iterator[str]:
    """The features that the propensities vary with most."""
    model, bins = models[0], np.ascontiguousarray(rows.bins[:, :: len(rows) // 2000 + 1])
    scores, changes = model.add_up(bins), {}
    for feature in np.unique(model.trees.nodes["feature"][~model.trees.is_leaf]):
        swapped = bins.copy()
        swapped[feature] = np.roll(bins[feature], len(bins[0]) // 2)
        changes[layout.features[feature].name] = np.mean((model.add_up(swapped) - scores) ** 2)
    return (
        name
        for name in sorted(changes, key=changes.__getitem__, reverse=True)
        if changes[name] > max(changes.values()) / 20
    )


def _find_propensities(
    adjustment: Adjustment, rows: Block, layout: Layout, n_folds: int, seed: int
) -> Adjustment:
    members = members_of(_with_mean_weight_one(rows), n_folds, range(n_folds))
    boost = Boost(100, 0.3, 3, len(layout.features), 0.7, 30, 0, patience=4, tolerance=2e-4, significance=9)
    models, gain = _boost(Booster(members, BalanceLoss(adjustment.shares), layout, seed), 0.0, boost)
    if not gain > _CONFOUNDING_NATS * np.mean(weights_of(members[0].training) ** 2):
        return adjustment

    adjustment, names = (
        replace(adjustment, propensities=models),
        listing(_confounders(models, rows, layout), 5),
    )
    notes = [
        f"Confounding was found: the arm can be predicted from {names}. Rows were weighted to balance the "
        "arms, so an average effect leans towards the rows that could have had any arm."
    ]
    scarcest = adjustment.balance(rows)[2]
    scarce, absent = (np.average(scarcest < level, weights=rows.weight) for level in (_SCARCE, _ABSENT))
    if scarce > 0.95:
        raise InputError(
            f"The arm is almost fully determined by {names}, so no rows can be compared. If that column was "
            "recorded after the treatment, take it out of feature_cols. Otherwise the data has no overlap."
        )
    if scarce > 0.02 or absent > 0.002:
        notes.append(
            f"Overlap is poor: {scarce:.1%} of the rows had almost no chance of getting one of the arms, judging "
            f"by {names}. The data cannot answer for them: their effects are borrowed from other rows."
        )
        warnings.warn(notes[-1], stacklevel=2)
    return replace(adjustment, notes=notes)


def _find_baselines(
    adjustment: Adjustment, rows: Block, layout: Layout, n_folds: int, boost: Boost, seed: int, binary: bool
) -> Adjustment:
    rows = _with_mean_weight_one(rows)
    mean = float(np.average(rows.outcome, weights=rows.weight))
    spread = float(np.sqrt(np.average((rows.outcome - mean) ** 2, weights=rows.weight)))
    if not spread > 0:
        return replace(adjustment, baselines=[constant_ensemble(np.array([mean]))] * n_folds)
    # An outcome that is never negative and often far above its mean, such as revenue, multiplies.
    link = "logit" if binary else "log" if adjustment.limits[0] >= 0 and spread > 0.9 * mean else "identity"
    # The booster sees outcomes near 1, and its score is then put back on the outcome's scale.
    offset, unit = {"logit": (0, 1), "log": (0, mean), "identity": (mean, spread)}[link]
    rows = rows.with_values(outcome=(rows.outcome - np.float64(offset)) / unit, arm=np.zeros_like(rows.arm))
    loss = outcome_loss(LINKS[link], quadratic=link == "identity")
    booster = Booster(members_of(rows, n_folds, range(n_folds)), loss, layout, seed)
    models, _ = _boost(booster, float(loss.link.score(np.array((mean - offset) / unit))), boost)
    shift, scale = (offset, unit) if link == "identity" else (np.log(unit), 1)
    models = [
        Ensemble.join([model.scaled(scale), constant_ensemble(np.array([shift]))], 1) for model in models
    ]
    return replace(adjustment, link=link, baselines=models)


def fit_adjustment(source: Source, intake: Intake, settings: Settings) -> Adjustment:
    census, facts, n_features = source.census, intake.facts, len(intake.binner.features)
    adjustment = Adjustment(weighted_shares(census), intake.centre, (facts.lowest, facts.highest))
    if not settings.adjust or census.n_rows < _FEWEST_ROWS:
        return adjustment
    thorough = isinstance(settings, BoostingSettings)
    size = max(min(_SAMPLE_ROWS, _SAMPLE_VALUES // n_features), 30_000) * (_THOROUGH if thorough else 1)
    select = partial(_in_lots, -(-N_LOTS * size // census.n_rows))
    rows = source.collect(select, "sampling rows to adjust with").in_canonical_order()
    n_folds = 2 if len(rows) > (100_000 if thorough else 30_000) else 4
    if np.count_nonzero(np.bincount(fold_of_bags(n_folds)[rows.bag], rows.weight)) < n_folds:
        return adjustment  # Too few units to hold any out.

    layout = Layout.of(rows, intake.binner.features, source.profile, N_CORES)
    if settings.propensity_col is None:
        adjustment = _find_propensities(adjustment, rows, layout, n_folds, settings.seed)
    if needs_rates(settings):
        return adjustment
    # Any baseline keeps the effects unbiased, but one that chased an outlier would add noise to every row.
    tame = intake.centre + _TAME_SPREADS * intake.spread * np.array([-1, 1])
    rows = rows.with_values(outcome=rows.outcome.clip(*tame))
    depth, per_node = (4 if len(rows) < 30_000 else 5), max(n_features // 2, min(n_features, 8))
    boost = (
        Boost(300, 0.12, depth, per_node, tolerance=1e-3 if len(rows) < _SAMPLE_ROWS else 2e-4)
        if thorough
        else Boost(60, 0.3, depth, per_node, 0.7, patience=4, tolerance=2e-3)
    )
    return _find_baselines(
        adjustment, adjustment.weighted(rows), layout, n_folds, boost, settings.seed, facts.binary
    )


def adjust(source: Source, intake: Intake, settings: Settings) -> tuple[Source, Adjustment]:
    """The source to use from now on, with weights and baselines where there are any."""
    adjustment = fit_adjustment(source, intake, settings)
    if not adjustment.baselines and not adjustment.propensities:
        return source, adjustment
    weight, shares = intake.largest_weight, adjustment.shares
    if adjustment.propensities:
        weight = (weight or 1) * shares.max() * np.sum(1 / shares)
    target = intake.target_for(weight, bool(adjustment.baselines))
    return source.rewritten(
        adjustment.apply, target, isinstance(settings, BoostingSettings), "adjusting the rows"
    ), adjustment
