"""Each feature's contribution to a row's uplift. docs/explaining.md gives the formulas.

TreeSHAP shares out how far each of a formula's sums lies from its mean. For each operation, an identity
that is exact for the row writes its own change as a multiple of each argument's, and these multiply along
the formula as derivatives do in the chain rule.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from spark_uplift.booster.radial import secants
from spark_uplift.models.formula import (
    BINS,
    Formula,
    Term,
    clipped,
    ensembles,
    evaluate,
    ordered,
    output,
    total,
)
from spark_uplift.models.shapley import TreeShap
from spark_uplift.models.smooths import radial
from spark_uplift.numerics.statistics import ratio


def _exp_secant(power: np.ndarray, usual: np.ndarray) -> np.ndarray:
    gap = power - usual
    return np.exp(usual) * np.divide(np.expm1(gap), gap, out=np.ones_like(gap), where=gap != 0)


def _clip_secant(value: np.ndarray, usual: np.ndarray, *limits: float) -> np.ndarray:
    return ratio(clipped(value, *limits) - clipped(usual, *limits), value - usual, 1.0)


def _radial_secants(own: list[Any], usual: list[Any]) -> list[Any]:
    smooth, points = own[0], np.array(own[1:])
    return [0.0, *secants(points, np.array(usual[1:]), smooth.centres, smooth.weights)]


# From the arguments' values in the row, and where every sum is at its mean, to each argument's multiplier.
_MULTIPLIERS: dict[Any, Callable[[list[Any], list[Any]], Sequence[Any]]] = {
    total: lambda own, usual: [1.0] * len(own),
    np.add: lambda own, usual: [1.0, 1.0],
    np.subtract: lambda own, usual: [1.0, -1.0],
    np.negative: lambda own, usual: [-1.0],
    np.multiply: lambda own, usual: [(own[1] + usual[1]) / 2, (own[0] + usual[0]) / 2],
    np.divide: lambda own, usual: [1 / own[1], -usual[0] / usual[1] / own[1]],
    radial: _radial_secants,
    np.exp: lambda own, usual: [_exp_secant(own[0], usual[0])],
    clipped: lambda own, usual: [_clip_secant(own[0], usual[0], *own[1:]), 0.0, 0.0],
}


class Explainer:
    def __init__(self, formula: Formula) -> None:
        self._formula = formula
        self._shaps = {term: TreeShap(ensemble) for term, ensemble in ensembles(formula.effects).items()}
        means = {matrix: shap.expected[None] for matrix, shap in self._shaps.items()}
        self._usual = evaluate(ordered(formula.effects, means), means)

    def _share_out(self, effect: Term, bins: np.ndarray, sums: dict[Term, np.ndarray]) -> np.ndarray:
        terms = ordered([effect], sums)
        own, out = evaluate(terms, sums), np.zeros(bins.shape)
        multipliers: dict[Term, Any] = defaultdict(float, {effect: np.ones(bins.shape[1])})
        by_output: dict[Term, dict[int, np.ndarray]] = defaultdict(dict)
        for term in reversed(terms):
            if term.function is output:
                matrix, position = term.arguments
                by_output[matrix][position] = by_output[matrix].get(position, 0) + multipliers[term]
                continue
            steps = _MULTIPLIERS[term.function](term.given(own), term.given(self._usual))
            for argument, step in zip(term.arguments, steps, strict=True):
                if isinstance(argument, Term):
                    multipliers[argument] += multipliers[term] * step
        for matrix, mix in by_output.items():
            outputs = np.eye(sums[matrix].shape[1])[:, list(mix)]
            self._shaps[matrix].add_to(out, bins, outputs, np.array(list(mix.values())))
        return out

    def explain(self, bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The base [row] and the contributions [feature, row] for each row's best treatment."""
        base, contributions = np.empty(bins.shape[1]), np.empty(bins.shape)
        values = evaluate([self._formula.best, *self._shaps], {BINS: bins})
        for treatment in np.unique(best := values[self._formula.best]):
            rows, effect = np.flatnonzero(best == treatment), self._formula.effects[treatment]
            sums = {matrix: values[matrix][rows] for matrix in self._shaps}
            base[rows] = self._usual[effect]
            contributions[:, rows] = self._share_out(effect, bins.take(rows, axis=1), sums)
        return base, contributions


class _HasFormula(Protocol):
    def formula(self) -> Formula: ...


def explainer_of(model: _HasFormula) -> Explainer:
    return Explainer(model.formula())
