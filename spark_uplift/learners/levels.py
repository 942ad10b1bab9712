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
_CONTRAST, _LEAST_NOISE = np.array([-1.0, 1.0]), 1e-6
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


def _deviations(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From `sums[level, ..., term]`: the means about their average over the levels, and their weights."""
    weights, totals = sums[..., 0], sums[..., 1]
    return ratio(totals - weights * ratio(totals.sum(axis=0), weights.sum(axis=0)), weights), weights


def shrunk_effects(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each level's posterior mean and variance of one effect, from `sums[level, half, (control, treated), term]`.

    What the two halves of the units agree on is the arms' true covariance over the levels, and the rest is noise.
    That holds however unequal the levels' noise is, and with many rows to an id.
    """
    (first, second), (one, other) = (np.moveaxis(values, 1, 0) for values in _deviations(sums))
    paired = ratio(one * other, one + other)
    noise = ratio((paired * (first - second) ** 2).sum(axis=0), np.count_nonzero(paired, axis=0))
    noise = noise + _LEAST_NOISE * np.mean(first**2) + 1e-150
    gaps, spread = np.diff(first)[:, 0] * np.diff(second)[:, 0], 0.0
    precisions = [ratio(own.prod(axis=1), own[:, ::-1] @ noise) for own in (one, other)]  # Of the effect.
    for _ in range(3):  # A level counts for its precision, up to where its own effect is the noise.
        weights = np.prod([own / (1 + spread * own) for own in precisions], axis=0)
        spread = max(float(ratio(weights @ gaps, weights.sum())), 0.0)
    evidence = ratio(spread * weights.sum(), np.linalg.norm(weights * gaps)) ** 2 / 2
    chance = 1 / (1 + np.exp(_NATS - evidence))

    products = ratio((weights * first.T) @ second, weights.sum())
    values, vectors = np.linalg.eigh((products + products.T) / 2)
    prior, (means, sizes) = vectors * values.clip(min=0) @ vectors.T, _deviations(sums.sum(axis=1))
    posterior = np.linalg.solve(
        np.eye(2) + prior * (sizes / noise)[:, None], np.broadcast_to(prior, (len(sums), 2, 2))
    )
    by_arm = posterior @ _CONTRAST
    effects = (by_arm * means * sizes / noise).sum(axis=1)
    return effects * chance * (evidence > _NATS - 1), chance * (by_arm @ _CONTRAST).clip(min=0)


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
        pairs = (sums.reshape(-1, 2, n_arms, 2)[:, :, [0, arm]] for arm in range(1, n_arms))
        effects, variances = np.stack([shrunk_effects(pair) for pair in pairs], axis=-1)
        model = _with_pages(model, feature, tail, effects) if effects.any() else model
        assert model.calibration
        model = replace(model, calibration=model.calibration.widened(tail.shares @ variances))
    return model
