"""Cross-fitted propensities, and the rows in which each treatment overlaps with the control."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spark_uplift.adjustment.rows import (
    COMPARED,
    UNMATCHED,
    UNTRIED,
    balancing_factors,
    comparable_arms,
    cross_fitted,
    overlap_of,
    reweighted,
)
from spark_uplift.bins.blocks import Block
from spark_uplift.booster.losses import BalanceLoss, weights_of, with_mean_weight_one
from spark_uplift.booster.members import Booster, fold_of_bags, members_of
from spark_uplift.booster.pipeline import fit_score
from spark_uplift.booster.rounds import Boost
from spark_uplift.booster.stages import Layout
from spark_uplift.booster.terms import Terms
from spark_uplift.numerics.statistics import ratio

ABSENT = 0.02  # Rows had no chance of an arm if they got it at under this fraction of its overall share,
FEWEST_MISSED = 10  # and at that share this many of them would have had it.
_LARGEST_FLOOR = 0.3
_LARGEST_SCORE = 30.0
_MANY_ROWS = 30_000


def _boosted(
    rows: Block, layout: Layout, n_folds: int, folds: Sequence[int], boost: Boost, seed: int
) -> tuple[list[Terms], float]:
    """Shifts of the arms' log shares, and the log-likelihood that they gain on held-out rows."""
    rows = with_mean_weight_one(rows)
    shares = np.bincount(rows.arm, rows.weight) / len(rows)
    booster = Booster(members_of(rows, n_folds, folds), BalanceLoss(shares), layout, seed)
    models, gain = fit_score(booster, 0.0, boost)
    return models, gain / np.mean(weights_of(rows) ** 2)


def predict_arms(rows: Block, layout: Layout, n_folds: int, seed: int) -> tuple[Terms, float]:
    """A quick model of all the arms at once, and its held-out gain: the test for confounding."""
    boost = Boost(100, 0.3, 3, len(layout.features), 0.7, 30, 0, patience=4, tolerance=2e-4, significance=9)
    if len(rows) >= _MANY_ROWS:
        boost = replace(boost, max_rounds=40, max_depth=5, tolerance=2e-5)
    models, gain = _boosted(rows, layout, n_folds, range(n_folds), boost, seed)
    return models[0], gain


def careful_boost(n_rows: int, n_features: int) -> Boost:
    """For both models under confounding. The bias is the product of their errors, and must fall as fast
    as the noise does, so the trees deepen with the rows and stop only when they gain next to nothing."""
    depth = int(np.clip(np.log2(n_rows / 500), 3, 10))
    return Boost(
        400, 0.3, depth, n_features, 0.7, 30, 0, patience=6, tolerance=1e-4, significance=6, pairs=True
    )


def pair_of(rows: Block, arm: int, compared: np.ndarray, n_folds: int) -> Block | None:
    """The compared rows of one treatment and the control, as two arms. None if a side or a fold is empty."""
    pair = rows.take(np.flatnonzero(np.isin(rows.arm, (0, arm)) & compared & (weights_of(rows) > 0)))
    pair = pair.with_values(arm=(pair.arm > 0).astype(np.uint8))
    is_whole = len(np.unique(pair.arm)) == 2 and len(np.unique(fold_of_bags(n_folds)[pair.bag])) == n_folds
    return pair if is_whole else None


def fit_log_odds(
    shares: np.ndarray, n_folds: int, seed: int, rows: Block, layout: Layout, folds: Sequence[int]
) -> list[Terms]:
    """How far each treatment's log odds against the control lie from their overall value.

    Each is fitted on its own rows and the control's, so a region that lacks one treatment does not hide the
    confounding of another.
    """
    compared, by_treatment = overlap_of(rows, len(shares)) == COMPARED, []
    for arm, alone in enumerate(np.eye(len(shares))[1:], 1):
        if (pair := pair_of(rows, arm, compared[arm - 1], n_folds)) is None:
            by_treatment.append([Terms(0 * alone)] * len(folds))
            continue
        control, treated = np.bincount(pair.arm, weights_of(pair), 2)
        models, _ = _boosted(
            pair, layout, n_folds, folds, careful_boost(len(pair), len(layout.features)), seed
        )
        overall = np.log(treated / control * shares[0] / shares[arm]) * alone
        contrast = np.outer([-1, 1], alone)
        by_treatment.append([Terms.total([model.times(contrast), Terms(overall)]) for model in models])
    return [Terms.total(models) for models in zip(*by_treatment, strict=True)]


def _floor(chances: np.ndarray, received: np.ndarray, expected: np.ndarray, fewest: float) -> float:
    """The estimated chance up to which the rows really did not get the arm.

    A model only approaches zero, and slowly where the rows are few, so the line is drawn by counting.
    """
    order = np.argsort(chances, kind="stable")[: np.count_nonzero(chances < _LARGEST_FLOOR)]
    ends = np.flatnonzero(np.diff(chances[order], append=np.inf))  # Ties stay together.
    shortfall = np.cumsum((ABSENT * expected - received)[order])[ends]
    if not len(ends) or shortfall.max() < ABSENT * fewest:
        return ABSENT / 2
    return max(float(chances[order[ends[shortfall.argmax()]]]), ABSENT / 2)


@dataclass(frozen=True)
class Propensities:
    """The step that weights each row so that, at every x, the arms that it could get have their shares."""

    log_odds: list[Terms]  # By fold.
    shares: np.ndarray
    leans: bool
    floors: np.ndarray  # By arm: the propensity, over the share, at or below which a row had no chance of it.

    @classmethod
    def of(
        cls, log_odds: list[Terms], shares: np.ndarray, leans: bool, sample: Block, per_unit: float
    ) -> Self:
        """`per_unit` rows of the sample count as one."""
        model = cls(log_odds, shares, leans, np.zeros(len(shares)))
        before, chances = model._chances(sample)
        weights = weights_of(with_mean_weight_one(sample))
        expected = ratio(before * shares[:, None] * weights, shares @ before)
        floors = [
            _floor(chances[arm], weights * (sample.arm == arm), expected[arm], FEWEST_MISSED * per_unit)
            for arm in range(len(shares))
        ]
        return replace(model, floors=np.array(floors))

    @property
    def largest_factor(self) -> float:
        return float(self.shares.max() * np.sum(1 / self.shares) if self.leans else 1 / self.floors.min())

    def _chances(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """[arm, row]: whether it was comparable before this step, and its propensity over its share."""
        before = comparable_arms(overlap_of(block, len(self.shares)))
        odds = np.exp(cross_fitted(self.log_odds, block).T.clip(-_LARGEST_SCORE, _LARGEST_SCORE))
        mix = (before | ~before.any(axis=0)) * self.shares[:, None]
        return before, odds * mix.sum(axis=0) / (mix * odds).sum(axis=0)

    def __call__(self, block: Block) -> Block:
        before, chances = self._chances(block)
        possible = chances > self.floors[:, None]
        overlap = np.where(possible[1:], np.where(possible[0], COMPARED, UNMATCHED), UNTRIED)
        after = before & comparable_arms(overlap)
        factors = balancing_factors(chances, before, after, self.shares, self.leans)
        return reweighted(block, factors[block.arm, np.arange(len(block))], overlap)
