"""Interactions as products of two curves, which trees would need many noisy steps to imitate.

A corner, a bump and a slope that changes with another feature are each one product. Given one factor,
the other is an ordinary curve of a reweighted problem, so the two are refitted in turn.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.features import Feature
from spark_uplift.booster.curves import Curves, lookup_tree
from spark_uplift.booster.losses import Loss, chance_gain, directions, own_scores
from spark_uplift.booster.stages import Layout, Step
from spark_uplift.booster.terms import Terms
from spark_uplift.numerics.statistics import ratio
from spark_uplift.numerics.sums import sums_by
from spark_uplift.numerics.threads import stop_if_abandoned
from spark_uplift.trees.routing import Ensemble

_CURVE_SEEDS = 4
_SCREENED_VALUES = 100_000_000  # Rows times pairs of features, in the search for slopes that multiply.
_MOST_SCREENED_FEATURES = 100
_SEGMENTS = 24


class _Factor(NamedTuple):
    feature: int
    curve: np.ndarray


def _segments(feature: Feature, curve: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A group for each bin, such that the curve varies little within a group."""
    if feature.categorical:
        travelled = curve - curve.min()
    else:  # Groups must be runs of bins, and the missing bin stands alone.
        travelled = np.cumsum(
            np.abs(np.diff(curve, prepend=curve[0])) * (counts > 0) * (np.arange(len(curve)) > 1)
        )
    groups = np.round(ratio(travelled, travelled.max()) * (_SEGMENTS - 1))
    if not feature.categorical:
        groups[0] = -1
    return np.unique(groups, return_inverse=True)[1]


class _Fitter:
    def __init__(self, rows: Block, loss: Loss, scores: np.ndarray, layout: Layout) -> None:
        self.rows, self.layout, self.ways = rows, layout, directions(loss)
        self.w, self.y = loss.linearised(rows, scores)
        self.inclusion = 0.3 / len(layout.features)

    def seeds(self, curves: Curves) -> Iterator[tuple[np.ndarray, _Factor]]:
        """First factors to try: the strongest curves, then a line of the pair of lines that gains most."""
        found = []
        for feature, table in curves.items():
            by_way = table @ np.linalg.pinv(self.ways)
            strengths = self.layout.counts[feature, : len(table)] @ by_way**2
            found.append((-strengths.max(), feature, strengths.argmax(), by_way))
        for _, feature, way, by_way in sorted(found, key=lambda seed: seed[:2])[:_CURVE_SEEDS]:
            yield self.ways[way], _Factor(feature, by_way[:, way])

        lined = [feature for feature, bases in enumerate(self.layout.bases) if len(bases)][
            :_MOST_SCREENED_FEATURES
        ]
        if len(lined) > 1 and len(self.ways) == 1:
            some = slice(None, None, len(self.rows) * len(lined) ** 2 // _SCREENED_VALUES + 1)
            lines = np.array([self.layout.bases[f][1][:, 0].take(self.rows.bins[f, some]) for f in lined])
            gradients = (self.w * self.y * self.ways[0].take(self.rows.arm))[some]
            gains = np.triu(np.einsum("ir,jr->ij", lines * gradients, lines) ** 2, 1)
            feature = lined[gains.argmax() // len(lined)]
            yield self.ways[0], _Factor(feature, self.layout.bases[feature][1][:, 0])

    def partner(self, way: np.ndarray, factor: _Factor, among: Sequence[int]) -> _Factor | None:
        """The curve that best multiplies `factor`, if one is more likely than not."""
        stop_if_abandoned()
        multiplier = way.take(self.rows.arm) * factor.curve.take(self.rows.bins[factor.feature])
        precisions = self.w * multiplier**2
        steps = ratio(self.y * multiplier, multiplier**2)  # What each row alone says of the curve.
        noise = chance_gain(precisions, steps)
        best, most = None, 0.0
        for index in among if noise else ():
            feature = self.layout.features[index]
            sums = sums_by(self.rows.bins[index], feature.n_bins, [steps], weight=precisions)
            precision, gradient = (
                sums.T / noise / self.layout.profile.inflation[[index, factor.feature]].min()
            )
            curve, probability = self.layout.curve(index, gradient, precision, self.inclusion)
            if probability > 0.5 and gradient @ curve > most:
                best, most = _Factor(index, curve), gradient @ curve
        return best

    def product(self, way: np.ndarray, seed: _Factor) -> Ensemble | None:
        first: _Factor | None = seed
        second = self.partner(way, seed, [f for f in range(len(self.layout.features)) if f != seed.feature])
        for _ in range(3):
            if first and second:
                first, second = second, self.partner(way, second, [first.feature])
        if not first or not second:
            return None
        axes, means, sizes = [], [], []
        for index, curve in (first, second):
            feature, counts = self.layout.features[index], self.layout.counts[index, : len(curve)]
            groups = _segments(feature, curve, counts)
            axes.append((index, feature.categorical, tuple(groups.tolist())))
            sizes.append(np.bincount(groups, counts + 1e-9))
            means.append(np.bincount(groups, (counts + 1e-9) * curve) / sizes[-1])
        trees, (i, j) = lookup_tree.__wrapped__(tuple(axes))
        cover = np.maximum(sizes[0][i] * sizes[1][j] / sizes[0].sum(), 1)
        product = Ensemble(trees, np.outer(means[0][i] * means[1][j], way), cover)
        self.y = self.y - own_scores(self.rows, product.add_up(self.rows.bins))
        return product


def fit_products(step: Step) -> Terms:
    """For a model that already has its curves."""
    fitter = _Fitter(step.rows, step.loss, step.scores, step.layout)
    products = [fitter.product(way, seed) for way, seed in fitter.seeds(step.model.curves)]
    return Terms(0 * step.model.constant, trees=[product for product in products if product])
