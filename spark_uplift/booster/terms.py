"""A boosted score in a form that adds and averages without growing: curves merge, and only trees pile up."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from spark_uplift.bins.features import Feature
from spark_uplift.booster.backfit import Curves, add_curves, constant_ensemble, curve_ensemble
from spark_uplift.trees.routing import Ensemble


@dataclass(frozen=True)
class Terms:
    """A constant plus curves plus trees, each with an output for every group."""

    constant: np.ndarray
    curves: Curves = field(default_factory=dict)
    trees: list[Ensemble] = field(default_factory=list)

    @classmethod
    def total(cls, parts: Sequence[Self], weights: float | Sequence[float] | np.ndarray) -> Self:
        constant, trees = np.zeros_like(parts[0].constant), []
        curves: Curves = {}
        for part, weight in zip(parts, np.broadcast_to(weights, len(parts)), strict=True):
            if weight:
                constant += weight * part.constant
                curves |= {f: curves.get(f, 0) + weight * table for f, table in part.curves.items()}
                trees += [ensemble.scaled(weight) for ensemble in part.trees]
        return cls(constant, curves, trees)

    @classmethod
    def mean(cls, parts: Sequence[Self]) -> Self:
        return cls.total(parts, 1 / len(parts))

    def times(self, factors: float | np.ndarray) -> Self:
        """Several factors make an output each from a single one."""
        curves = {feature: table * factors for feature, table in self.curves.items()}
        trees = [replace(ensemble, values=ensemble.values * factors) for ensemble in self.trees]
        return type(self)(self.constant * factors, curves, trees)

    def mixed(self, matrix: np.ndarray) -> Self:
        """With the outputs that `matrix[old, new]` makes."""
        curves = {feature: table @ matrix for feature, table in self.curves.items()}
        trees = [replace(ensemble, values=ensemble.values @ matrix) for ensemble in self.trees]
        return type(self)(self.constant @ matrix, curves, trees)

    def with_trees_scaled(self, factor: float) -> Self:
        return replace(self, trees=[ensemble.scaled(factor) for ensemble in self.trees])

    def add_up(self, bins: np.ndarray) -> np.ndarray:
        scores = add_curves(np.tile(self.constant, (bins.shape[1], 1)), self.curves, bins)
        for ensemble in self.trees:
            ensemble.add_to(scores, bins)
        return scores

    def ensemble(self, features: Sequence[Feature], counts: np.ndarray) -> Ensemble:
        """`counts[feature, bin]` are typical rows, which weigh the curves' leaves in explanations."""
        n_groups = len(self.constant)
        constant = [constant_ensemble(self.constant)] if self.constant.any() else []
        curves = curve_ensemble(self.curves, features, counts, n_groups)
        return Ensemble.join([*constant, curves, *self.trees], n_groups)
