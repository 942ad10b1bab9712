"""Learning each feature's bins from a sample. Nothing here depends on the order of its rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from spark_uplift.bins.features import Binner, Feature, InputColumn, feature_values
from spark_uplift.bins.layout import N_BINS
from spark_uplift.bins.spellings import counted_levels

NO_DOMINANT_BIN = -1
_FEWEST_LEVEL_ROWS = 8
_POWERS_OF_TEN = np.array([float(10**power) for power in range(309)])  # Exact, as `np.power` need not be.
_DOMINANT_SHARE = 0.25  # Above this, listing the other rows is quicker than visiting every row.


class BinProfile(NamedTuple):
    """What growing needs to know about each feature."""

    n_bins: np.ndarray
    categorical: np.ndarray
    dominant: np.ndarray  # A bin that sweeps skip, since a node's total gives it by subtraction.
    inflation: np.ndarray  # A split's gain is divided by this, so that it counts ids: see IdCorrelations.

    def with_inflation(self, inflation: np.ndarray) -> "BinProfile":
        return self._replace(inflation=inflation)


def even_boundaries(counts: np.ndarray, max_bins: int) -> np.ndarray:
    """Which distinct values end a bin. A heavy value gets a bin alone, and the rest share equally."""
    if len(counts) <= max_bins:
        return np.arange(len(counts) - 1)
    for budget in range(max_bins, 1, -1):
        heavy = np.zeros(len(counts), bool)
        while True:
            share = counts[~heavy].sum() / (budget - heavy.sum())
            newly = ~heavy & (counts >= share)
            if not newly.any() or heavy.sum() + newly.sum() >= budget:
                break
            heavy |= newly
        light = np.where(heavy, 0, counts)
        quantile = np.floor((np.cumsum(light) - light / 2) / share)
        ends = np.flatnonzero((quantile[:-1] != quantile[1:]) | heavy[:-1] | heavy[1:])
        if len(ends) < max_bins:
            break
    return ends[: max_bins - 1]


def _cuts_between(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Cuts with low <= cut < high, near the middle and with few digits, so that rules read well."""
    if low.dtype.kind == "i":
        return (low >> 1) + (high >> 1) + (low & high & 1)
    with np.errstate(all="ignore"):
        half_gap = high / 2 - low / 2
        middle, fine = low + half_gap, half_gap < 1
        power = np.searchsorted(_POWERS_OF_TEN[1:], np.where(fine, 9.999 / half_gap, half_gap), "right")
        scale = _POWERS_OF_TEN[power]
        cuts = np.where(fine, np.rint(middle * scale) / scale, np.rint(middle / scale) * scale)
        cuts = np.where((low < cuts) & (cuts < high), cuts, low)
        below = np.where(
            np.isfinite(high), high - np.maximum(1.0, np.abs(high)), 0.0
        )  # At worst, minus infinity.
    return np.where(np.isinf(low), below, cuts) + 0.0


def _learn_cuts(values: pa.Array, copies: np.ndarray, categorical: bool, max_bins: int) -> tuple[Any, ...]:
    if not len(values):
        return ()
    if pa.types.is_string(values.type):
        distinct, counts = counted_levels(values, copies)
    else:
        numbers = values.to_numpy() + 0  # Adding makes -0.0 into 0.0.
        distinct, counts = np.unique(numbers, return_counts=True)
        if copies.max() > 1:
            counts = np.bincount(np.searchsorted(distinct, numbers), copies)
    if categorical:
        commonest = np.argsort(-counts, kind="stable")[: max_bins - 1]
        # Of a long tail, the levels that luck drew a few times are no better known than the rest.
        if len(counts) > N_BINS:
            commonest = commonest[counts[commonest] >= _FEWEST_LEVEL_ROWS]
        return tuple(distinct[np.sort(commonest)].tolist())
    ends = even_boundaries(counts, max_bins)
    # A cut may stray a quarter of the way into its bins to find a rounder number, but a lone value stays alone.
    widths = np.diff(ends, prepend=-1, append=len(counts) - 1)
    play = np.minimum(widths[:-1], widths[1:]) // 4
    return tuple(_cuts_between(distinct[ends - play], distinct[ends + 1 + play]).tolist())


def learn_bins(
    columns: Sequence[InputColumn], arrays: Sequence[pa.Array], copies: np.ndarray, max_bins: int
) -> Binner:
    """`copies` is the whole number of rows that each sampled row stands for."""
    features = []
    values = feature_values(columns, arrays)
    for column in columns:
        for element, name in enumerate(column.feature_names):
            sample = next(values)
            sample = sample.cast(pa.string()) if column.kind == "string" else sample
            present = ~sample.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
            cuts = _learn_cuts(
                sample.filter(pa.array(present)), copies[present], column.categorical, max_bins
            )
            position = element if column.kind == "array" else None
            features.append(
                Feature(name, column.name, column.kind, column.categorical, cuts, not present.all(), position)
            )
    return Binner(tuple(columns), tuple(features))


def profile_bins(binner: Binner, bins: np.ndarray, copies: np.ndarray) -> BinProfile:
    shares = np.stack([np.bincount(row, copies, N_BINS) for row in bins]) / copies.sum()
    return BinProfile(
        n_bins=np.array([feature.n_bins for feature in binner.features], np.int64),
        categorical=np.array([feature.categorical for feature in binner.features]),
        dominant=np.where(shares.max(axis=1) > _DOMINANT_SHARE, shares.argmax(axis=1), NO_DOMINANT_BIN),
        inflation=np.ones(len(bins)),
    )
