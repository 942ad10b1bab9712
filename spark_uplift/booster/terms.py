"""A boosted score in a form that adds and averages: curves merge, and only trees and smooths pile up."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from spark_uplift.bins.features import Feature
from spark_uplift.booster.curves import Curves, add_curves, constant_ensemble, curve_ensemble
from spark_uplift.booster.radial import radial_sum
from spark_uplift.trees.routing import Ensemble


class Smooth(NamedTuple):
    """A smooth function of a few indexes, each of which is a sum of curves."""

    indexes: Curves  # With a group for each index.
    centres: np.ndarray  # [centre, index]
    weights: np.ndarray  # [centre]
    loading: np.ndarray  # The multiple of it that each group's score gets.

    def points(self, bins: np.ndarray) -> np.ndarray:
        """[index, row]"""
        return add_curves(np.zeros((bins.shape[1], self.centres.shape[1])), self.indexes, bins).T

    def values(self, bins: np.ndarray) -> np.ndarray:
        return radial_sum(self.points(bins), self.centres, self.weights)


@dataclass(frozen=True)
class Terms:
    """A constant plus curves, trees and smooths, each with an output for every group."""

    constant: np.ndarray
    curves: Curves = field(default_factory=dict)
    trees: list[Ensemble] = field(default_factory=list)
    smooths: list[Smooth] = field(default_factory=list)

    @classmethod
    def total(cls, parts: Sequence[Self], weights: float | Sequence[float] | np.ndarray = 1.0) -> Self:
        constant, trees, smooths = np.zeros_like(parts[0].constant), [], []
        curves: Curves = {}
        for part, weight in zip(parts, np.broadcast_to(weights, len(parts)), strict=True):
            if weight:
                part = part.times(weight)
                constant += part.constant
                curves |= {f: curves.get(f, 0) + table for f, table in part.curves.items()}
                trees += part.trees
                smooths += part.smooths
        return cls(constant, curves, trees, smooths)

    @classmethod
    def mean(cls, parts: Sequence[Self]) -> Self:
        return cls.total(parts, 1 / len(parts))

    def times(self, factors: float | np.ndarray) -> Self:
        """A number, or a matrix [old group, new group]."""
        return type(self)(
            np.dot(self.constant, factors),
            {feature: np.dot(table, factors) for feature, table in self.curves.items()},
            [replace(ensemble, values=np.dot(ensemble.values, factors)) for ensemble in self.trees],
            [smooth._replace(loading=np.dot(smooth.loading, factors)) for smooth in self.smooths],
        )

    def with_trees_scaled(self, factor: float) -> Self:
        return replace(self, trees=[ensemble.scaled(factor) for ensemble in self.trees])

    def add_to(self, scores: np.ndarray, bins: np.ndarray) -> np.ndarray:
        scores += self.constant
        add_curves(scores, self.curves, bins)
        for ensemble in self.trees:
            ensemble.add_to(scores, bins)
        for smooth in self.smooths:
            scores += np.outer(smooth.values(bins), smooth.loading)
        return scores

    def add_up(self, bins: np.ndarray) -> np.ndarray:
        """[row, group]"""
        return self.add_to(np.zeros((bins.shape[1], len(self.constant))), bins)

    def ensemble(self, features: Sequence[Feature], counts: np.ndarray, tolerance: float = 0.0) -> Ensemble:
        """All but the smooths. `counts[feature, bin]` are typical rows, which weigh the curves' leaves."""
        n_groups = len(self.constant)
        constant = [constant_ensemble(self.constant)] if self.constant.any() or self.smooths else []
        curves = curve_ensemble(self.curves, features, counts, n_groups, tolerance)
        return Ensemble.join([*constant, curves, *self.trees], n_groups)
