"""Shrinking away what is noise: across the treatments' average effects, and across the rows."""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from spark_uplift.adjustment.rows import comparable_arms, overlap_of
from spark_uplift.adjustment.training import Adjusted
from spark_uplift.bins.blocks import Block
from spark_uplift.bins.layout import BUCKETS_PER_BAG, N_BAGS, N_BUCKETS
from spark_uplift.booster.losses import weights_of
from spark_uplift.models.calibration import Calibration
from spark_uplift.numerics.shrinkage import kept_shares
from spark_uplift.numerics.statistics import ratio
from spark_uplift.numerics.sums import addable, sums_by
from spark_uplift.trees.estimates import GroupedMeans, over_control

# Effects [row, treatment] of a packed block, each by a model that did not learn from the row's bag.
HeldOutEffects = Callable[[Block], np.ndarray]

_FEWEST_TREATMENTS = 4  # Stein: with fewer, shrinking towards their mean cannot be sure to help.
_ODDS_ALIKE = 2.0
_FIRST_ROWS, _FEWEST_BAGS = 300_000, 8
_SETTLED_ERROR = 0.1  # Of a slope, below which more rows are not worth scoring.
_LEAST_SLOPE = 1e-3  # So that the rows keep their order, which evaluation can still judge.
_MOST_DEVIATIONS = 50
_COMPARED_ROWS = 1_500


class SlopePrior(NamedTuple):
    steepest: float
    nats: float  # The evidence at which a varying effect becomes as likely as a constant one.


def average_effects(adjusted: Adjusted) -> np.ndarray:
    """Over all the rows, each shrunk towards the other treatments' by the share of their spread that is noise."""
    census = adjusted.source.census
    fitted = GroupedMeans.of(census.target.real(census.bag_sums)[None])
    effects = over_control(fitted.means[0])
    if len(effects) < _FEWEST_TREATMENTS:
        return effects
    # The control's error is common to them all, so it does not spread them.
    variances = (fitted.influence[0, :, 1:] ** 2).sum(axis=0) * adjusted.inflation
    mean = np.average(effects, weights=adjusted.shares[1:])
    return mean + kept_shares(effects, variances, _ODDS_ALIKE) * (effects - mean)


def _covariance_sums(
    predict: HeldOutEffects,
    bags: np.ndarray,
    usual: np.ndarray,
    bounds: tuple[int, float, float, float],
    block: Block,
) -> np.ndarray:
    """[bucket, treatment, (control, treated), term]: sums of w times 1, z, z², r and z r, with z the standardised
    prediction and r the residual."""
    (n_rows, most_weight, centre, reach), n_treatments = bounds, usual.shape[1]
    rows, sums = block.take(np.flatnonzero(bags[block.bag])), np.zeros((N_BUCKETS, n_treatments, 2, 5))
    if not len(rows):
        return sums
    residuals = rows.residuals(centre)
    compared = comparable_arms(overlap_of(rows, n_treatments + 1))
    for arm, (effects, mean, spread) in enumerate(zip(predict(rows).T, *usual, strict=True), 1):
        own = np.flatnonzero((rows.arm == arm) | ((rows.arm == 0) & compared[arm]))
        z, r = ratio(effects[own] - mean, spread).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS), residuals[own]
        factors = {1.0: 1.0, _MOST_DEVIATIONS: z, _MOST_DEVIATIONS**2: z * z}.items()
        pairs = [*factors, (reach, r), (reach * _MOST_DEVIATIONS, z * r)]
        terms = [addable(weights_of(rows)[own] * value, most * most_weight, n_rows) for most, value in pairs]
        sums[:, arm - 1] = sums_by(rows.bucket[own], N_BUCKETS, terms, np.minimum(rows.arm[own], 1), 2)
    return sums


def _slopes(sums: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By treatment: the z at which the average effect was seen, the slope of the effect on z, and its standard error.

    A row departs from its baseline by the share of the effect that the other arms hold. So each side's mean z
    counts for the other's share, and the line's level is doubly robust to a chance imbalance in z.
    """
    totals = sums.sum(axis=0)
    _, mean, square, _, _ = ratio(totals.sum(axis=1), totals[..., :1].sum(axis=1)).T
    _, z, _, r, zr = np.moveaxis(ratio(totals, totals[..., :1]), -1, 0)  # [treatment, side]
    weight, sum_z, _, sum_r, sum_zr = np.moveaxis(sums, -1, 0)
    covariance = zr - z * r
    influence = ratio(sum_zr - z * sum_r - r * sum_z + (z * r - covariance) * weight, totals[..., 0])
    n_buckets = np.count_nonzero(weight.any(axis=2), axis=0)
    variance = (np.diff(influence)[..., 0] ** 2).sum(axis=0) * n_buckets / np.maximum(n_buckets - 3, 1)
    return (
        (1 - shares) * z[:, 1] + shares * z[:, 0],
        ratio(np.diff(covariance)[:, 0], square - mean**2),
        ratio(np.sqrt(variance), square - mean**2, np.inf),
    )


def calibrate(
    adjusted: Adjusted,
    final: Callable[[np.ndarray], np.ndarray],
    held_out: HeldOutEffects,
    bags: np.ndarray,
    prior: SlopePrior,
) -> Calibration:
    """The line from a model's `final` effects to those that the rows of `bags` show, as in grf's calibration test.

    Its level is the average effect. Its slope is weighted by the chance that the effect varies at all.
    """
    source, intake, typical = adjusted.source, adjusted.intake, adjusted.typical[:, :_COMPARED_ROWS].copy()
    averages, effects = average_effects(adjusted), final(typical)
    limits = intake.facts.lowest, intake.facts.highest
    usual = np.stack([effects.mean(axis=0), effects.std(axis=0) * (np.ptp(effects, axis=0) > 0)])
    if not usual[1].any() or not bags.any():
        slopes = np.where(usual[1] > 0, 1.0, 0.0)
        return Calibration(averages - slopes * usual[0], slopes, limits, averages, adjusted.trends)

    bounds = source.census.n_rows, adjusted.largest_weight or 1.0, intake.centre, 2 * intake.reach
    n_first = max(N_BAGS * _FIRST_ROWS // source.census.n_rows, _FEWEST_BAGS)
    first, sums = bags & (np.cumsum(bags) <= n_first), 0.0
    for chosen in filter(np.any, (first, bags & ~first)):
        summarise = partial(_covariance_sums, held_out, chosen, usual, bounds)
        sums = sums + source.snapshot.reduce(summarise, operator.add, "calibrating")
        means, slopes, errors = _slopes(np.asarray(sums), adjusted.shares[1:])
        if (errors <= _SETTLED_ERROR * usual[1])[usual[1] > 0].all():
            break

    # The held-out models are noisier than the final one, and their slope is lower by just that.
    spreads, blank = [], np.zeros(typical.shape[1], np.uint8)
    for bag in np.flatnonzero(bags)[:: max(np.count_nonzero(bags) // 2, 1)]:
        rows = Block(typical, blank, blank, blank + np.uint8(BUCKETS_PER_BAG * bag), blank)
        spreads.append(held_out(adjusted.baselines(rows) if adjusted.baselines else rows).var(axis=0))
    evidence = ratio(np.maximum(slopes, 0), errors, 1e3) ** 2 / 2 - prior.nats - np.log(len(slopes))
    slopes = ratio(slopes * np.mean(spreads, axis=0), usual[1] ** 3).clip(0, prior.steepest) / (
        1 + np.exp(-evidence)
    )
    slopes = np.maximum(slopes, _LEAST_SLOPE) * (usual[1] > 0)
    return Calibration(
        averages - slopes * (usual[0] + means * usual[1]), slopes, limits, averages, adjusted.trends
    )
