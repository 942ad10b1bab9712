"""What every stage of boosting is given. A stage is a function from a `Step` to the terms that it fits."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.cuts import BinProfile
from spark_uplift.bins.features import Feature
from spark_uplift.bins.layout import MISSING_BIN, N_BINS
from spark_uplift.booster.losses import Loss, chance_gain, own_scores, steadied
from spark_uplift.booster.smoother import bases_of, fit_curve, positions_of
from spark_uplift.booster.terms import Terms
from spark_uplift.numerics.statistics import ratio

_CLUSTERED = 5
_END_ROWS = 10


def bin_counts(bins: np.ndarray) -> np.ndarray:
    """The rows in each [feature, bin]."""
    return np.stack([np.bincount(column, minlength=N_BINS) for column in bins])


def _pools(feature: Feature, counts: np.ndarray) -> np.ndarray:
    bins, below = np.arange(feature.n_bins), np.cumsum(counts[MISSING_BIN + 1 : feature.n_bins])
    if feature.categorical or below[-1] < 2 * _END_ROWS:
        return bins
    first, last = np.searchsorted(below, [_END_ROWS, below[-1] - _END_ROWS + 1]) + 1
    return np.where(bins == MISSING_BIN, bins, bins.clip(first, last))


class Layout(NamedTuple):
    """What all the boosters on one set of rows share."""

    features: Sequence[Feature]
    profile: BinProfile
    counts: np.ndarray  # [feature, bin]
    bases: list[Any]
    n_workers: int
    positions: dict[int, np.ndarray]  # By ordered feature: [(value, normal score), bin]
    pools: list[np.ndarray]  # By feature: the bin that each bin is fitted with.

    @property
    def clustered(self) -> np.ndarray:
        """Whether each feature belongs to the ids more than to their rows."""
        return self.profile.inflation > _CLUSTERED

    def curve(
        self, feature: int, gradient: np.ndarray, precision: np.ndarray, inclusion: float
    ) -> tuple[np.ndarray, float]:
        """`fit_curve`, flat over each end's last few rows: one of them could pass for a huge effect."""
        pool = self.pools[feature]
        gradient, precision = (np.bincount(pool, values, len(pool)) for values in (gradient, precision))
        curve, probability = fit_curve(
            self.features[feature], self.bases[feature], gradient, precision, inclusion
        )
        return curve[pool], probability

    def shares(self, feature: int) -> np.ndarray:
        counts = self.counts[feature, : self.features[feature].n_bins]
        return counts / counts.sum()

    def standardised(self, feature: int, table: np.ndarray) -> np.ndarray:
        shares = self.shares(feature)
        table = table - shares @ table
        return ratio(table, np.sqrt(shares @ table**2)) * (np.ptp(table[shares > 0]) > 0)

    @classmethod
    def of(cls, rows: Block, features: Sequence[Feature], profile: BinProfile, n_workers: int) -> "Layout":
        counts = bin_counts(rows.bins)
        weights = (
            counts if rows.weight is None else [np.bincount(own, rows.weight, N_BINS) for own in rows.bins]
        )
        positions = {
            index: positions_of(feature, counts[index])
            for index, feature in enumerate(features)
            if not feature.categorical and np.count_nonzero(counts[index, MISSING_BIN + 1 :]) > 1
        }
        return cls(
            features,
            profile,
            counts,
            list(map(bases_of, features, weights)),
            n_workers,
            positions,
            list(map(_pools, features, counts)),
        )


class Step(NamedTuple):
    """One member's training rows, and its model so far."""

    rows: Block
    loss: Loss
    layout: Layout
    model: Terms
    scores: np.ndarray  # The model's, [row, group]

    def regression(self, way: np.ndarray, kept: Terms) -> tuple[np.ndarray, np.ndarray]:
        """Precisions and targets for a function that moves the scores along `way`, and replaces all of the
        model but `kept`."""
        w, y = self.loss.linearised(self.rows, self.scores)
        multiplier = way.take(self.rows.arm)
        precisions = w * multiplier**2
        noise = steadied(chance_gain(precisions, y / multiplier), precisions.sum(), w, y)
        y = y + own_scores(self.rows, self.scores - kept.add_up(self.rows.bins))
        return ratio(precisions, noise), y / multiplier

    def strengths(self, way: np.ndarray) -> np.ndarray:
        """The variance of each feature's curve along `way`."""
        found = np.zeros(len(self.layout.features))
        for feature, table in self.model.curves.items():
            shares = self.layout.shares(feature)
            found[feature] = shares @ np.square(
                table @ way / (way @ way) - shares @ table @ way / (way @ way)
            )
        return found


Stage = Callable[[Step], Terms]
