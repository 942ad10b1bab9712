"""An effect for each level of a category that has more levels than bins.

The learners see its commonest levels, and the rest as one. Here each of the rest gets the effect that its own
rows show beyond the model's, shrunk by empirical Bayes.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_uplift.adjustment.training import Adjusted
from spark_uplift.bins.blocks import Block
from spark_uplift.bins.features import Feature
from spark_uplift.bins.layout import N_BAGS, N_BINS, OTHER_BIN
from spark_uplift.bins.spellings import normal_spelling
from spark_uplift.booster.curves import curve_ensemble
from spark_uplift.booster.losses import own_scores, weights_of
from spark_uplift.experiment.sample import Sample
from spark_uplift.learners.common import AnyModel
from spark_uplift.models.base import Model
from spark_uplift.numerics.statistics import ratio
from spark_uplift.numerics.sums import addable, sums_by
from spark_uplift.tables.arrow.xxhash import fold

_PAGE_LEVELS = N_BINS - OTHER_BIN - 1
_MOST_PAGES = 64  # For each column. Scoring looks a value up in each.
_NATS = 3.0  # The evidence at which effects by level become as likely as none.


class _Tail(NamedTuple):
    """The sample's levels that a feature has no bin for."""

    levels: np.ndarray
    hashes: np.ndarray  # Of every spelling,
    numbers: np.ndarray  # and that spelling's level.
    shares: np.ndarray  # Of the rows, by level.

    @classmethod
    def of(cls, feature: Feature, values: pa.Array, copies: np.ndarray) -> "_Tail":
        feature.write_bins(values, bins := np.empty(len(values), np.uint8))
        encoded = values.filter(pa.array(bins == OTHER_BIN)).dictionary_encode()
        spellings = encoded.dictionary.to_pylist()
        keys = list(map(normal_spelling, spellings)) if feature.kind == "string" else spellings
        levels, numbers = np.unique(np.array(keys, object), return_inverse=True)
        hashes = fold(np.zeros(len(spellings), np.uint64), encoded.dictionary, skip_nan=True)
        rows = np.bincount(numbers[encoded.indices.to_numpy()], copies[bins == OTHER_BIN], len(levels))
        return cls(levels, hashes, numbers, rows / copies.sum())


def _level_sums(
    key: str,
    tail: _Tail,
    departures: Callable[[Block], np.ndarray],
    shape: tuple[int, int, float, float],
    block: Block,
) -> np.ndarray:
    """[level, half and arm, (weight, weighted residual)]"""
    n_arms, n_rows, weight, reach = shape
    found = pc.index_in(pa.array(block.extra[key]), pa.array(tail.hashes)).fill_null(-1).to_numpy()
    rows = block.take(np.flatnonzero(found >= 0))
    weights, cell = weights_of(rows), rows.bag // (N_BAGS // 2) * n_arms + rows.arm
    residuals = departures(rows).clip(-reach, reach) if len(rows) else weights
    terms = [addable(weights, weight, n_rows), addable(weights * residuals, weight * reach, n_rows)]
    return sums_by(tail.numbers[found[found >= 0]], len(tail.levels), terms, cell, 2 * n_arms)


def _residuals(model: Model, centre: float, shares: np.ndarray, rows: Block) -> np.ndarray:
    effects = np.pad(model.effects(rows.bins), ((0, 0), (1, 0)))
    return rows.residuals(centre) - own_scores(rows, effects - (effects * shares).sum(axis=1, keepdims=True))


def _contrasts(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From `sums[..., arm, term]`: each treatment's mean less the control's, about their average over the
    levels, and its information."""
    weights, means = sums[..., 0], ratio(sums[..., 1], sums[..., 0])
    information = ratio(weights[..., 1:] * weights[..., :1], weights[..., 1:] + weights[..., :1])
    effects = means[..., 1:] - means[..., :1]
    return effects - ratio((information * effects).sum(axis=0), information.sum(axis=0)), information


def shrunk_effects(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Posterior means and variances [level, treatment], from `sums[level, half, arm, term]`.

    What the two halves of the units agree on is the levels' true spread, and the rest is noise. That holds
    however unequal the levels' noise is, and with many rows to an id.
    """
    (first, second), (one, other) = (np.moveaxis(values, 1, 0) for values in _contrasts(sums))
    paired = ratio(one * other, one + other)
    noise = ratio((paired * (first - second) ** 2).sum(axis=0), np.count_nonzero(paired, axis=0))
    spread = noise / np.maximum(paired.max(axis=0), 1e-300) / 8
    for _ in range(3):  # A level counts for its information, up to where its own effect is the noise.
        weights = ratio(one, noise + spread * one) * ratio(other, noise + spread * other)
        products = weights * first * second
        spread = ratio(products.sum(axis=0), weights.sum(axis=0)).clip(min=0)
    evidence = ratio(products.sum(axis=0).clip(min=0) ** 2, (products**2).sum(axis=0)) / 2
    effects, information = _contrasts(sums.sum(axis=1))
    kept = ratio(spread * information, noise + spread * information, 1.0 * (information > 0))
    chance = 1 / (1 + np.exp(_NATS - evidence))
    return kept * effects * chance * (evidence > _NATS - 1), chance * spread * (1 - kept)


def _with_pages(model: AnyModel, feature: Feature, tail: _Tail, effects: np.ndarray) -> AnyModel:
    """Each page is one more categorical feature on the same column, with the next levels that matter most."""
    assert model.calibration
    worth = tail.shares * np.square(effects).sum(axis=1)
    kept = np.sort(
        np.argsort(-worth, kind="stable")[: min(np.count_nonzero(worth), _MOST_PAGES * _PAGE_LEVELS)]
    )
    features, curves = list(model.binner.features), {}
    counts = np.zeros((len(features) + _MOST_PAGES, N_BINS))
    for first in range(0, len(kept), _PAGE_LEVELS):
        page = kept[first : first + _PAGE_LEVELS]
        curves[len(features)] = np.pad(effects[page], ((OTHER_BIN + 1, 0), (0, 0)))
        shares = np.append(1 - tail.shares[page].sum(), tail.shares[page])
        counts[len(features), OTHER_BIN : OTHER_BIN + len(shares)] = shares * sum(model.training.rows)
        features.append(replace(feature, cuts=tuple(tail.levels[page])))
    calibration = model.calibration.plus(curve_ensemble(curves, features, counts, effects.shape[1]))
    return replace(model, binner=replace(model.binner, features=tuple(features)), calibration=calibration)


def with_level_effects(model: AnyModel, adjusted: Adjusted, sample: Sample) -> AnyModel:
    """For a model of all that the rows' baselines lack."""
    intake, n_arms = adjusted.intake, len(adjusted.shares)
    residuals = partial(_residuals, model, intake.centre, adjusted.shares)
    shape = n_arms, adjusted.source.census.n_rows, adjusted.largest_weight or 1.0, 2 * intake.reach
    for position in intake.levelled:
        column = intake.binner.columns[position]
        (feature,) = (feature for feature in intake.binner.features if feature.column == column.name)
        (values,) = column.unpack(sample.rows.column(position).combine_chunks())
        tail = _Tail.of(
            feature, values.cast(pa.string()) if column.kind == "string" else values, sample.copies
        )
        summarise = partial(_level_sums, f"level{position}", tail, residuals, shape)
        sums = adjusted.source.snapshot.reduce(summarise, operator.add, "estimating the rarer levels")
        effects, variances = shrunk_effects(sums.reshape(-1, 2, n_arms, 2))
        model = _with_pages(model, feature, tail, effects) if effects.any() else model
        assert model.calibration
        model = replace(model, calibration=model.calibration.widened(tail.shares @ variances))
    return model
