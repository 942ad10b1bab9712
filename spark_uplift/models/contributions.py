"""Each feature's contribution to a row's uplift. docs/explaining.md gives the formulas.

Every model is a smooth function of a few sums over trees. TreeSHAP shares out each sum's departure from
its mean, and an identity that is exact for the row turns those departures into the uplift's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from spark_uplift.errors import refuse_taken
from spark_uplift.models.base import Model, _as_dicts
from spark_uplift.models.boosting import BoostingModel
from spark_uplift.models.forest import ForestModel
from spark_uplift.models.frames import frame_arrays
from spark_uplift.models.shapley import TreeShap
from spark_uplift.models.tree import TreeModel
from spark_uplift.numerics.links import LINKS
from spark_uplift.numerics.threads import in_parallel
from spark_uplift.trees.routing import Ensemble

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ["uplift_base", "contributions"]
_THREAD_ROWS = 2048
_NARROWEST_SECANT = 1e-5  # A narrower one would be mostly rounding error.


class Explainer(ABC):
    def __init__(self, model: Any) -> None:
        self.model = model

    @abstractmethod
    def _share_out(self, arm: int, bins: np.ndarray, out: np.ndarray) -> float:
        """Add the contributions to one treatment's effect to `out[feature, row]`, and return their base."""

    def explain(self, bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The base [row] and the contributions [feature, row] for each row's best treatment."""
        base, contributions = np.empty(bins.shape[1]), np.empty(bins.shape)
        several = len(self.model.arms) > 2
        best = self.model.estimate(bins).effects.argmax(axis=1) if several else np.zeros(len(base), int)
        for treatment in np.unique(best):
            rows = np.flatnonzero(best == treatment)
            out = np.zeros((len(bins), len(rows)))
            base[rows] = self._share_out(treatment + 1, bins.take(rows, axis=1), out)
            contributions[:, rows] = out
        return base, contributions


class _TreeExplainer(Explainer):
    def __init__(self, model: TreeModel) -> None:
        super().__init__(model)
        leaves, known = model.trees.is_leaf, model.estimates
        cover = np.maximum(known.rows[leaves].sum(axis=1), 1.0)
        self._effects = TreeShap(Ensemble(model.trees, known.effects[leaves], cover))

    def _share_out(self, arm: int, bins: np.ndarray, out: np.ndarray) -> float:
        effect = np.eye(len(self.model.arms) - 1)[:, [arm - 1]]
        self._effects.add_to(out, bins, effect, np.ones((1, bins.shape[1])))
        return self._effects.expected[arm - 1]


class _ForestExplainer(Explainer):
    """An arm's mean is S / W. With m the ratio of their means, S / W - m = (S - m W) / W."""

    def __init__(self, model: ForestModel) -> None:
        super().__init__(model)
        self._sums = TreeShap(model.leaves)

    def _share_out(self, arm: int, bins: np.ndarray, out: np.ndarray) -> float:
        expected, weights = self._sums.expected, np.array([arm, 0])
        sums, each = weights + len(self.model.arms), np.eye(len(expected))
        means = expected[sums] / expected[weights]
        mix = np.array([[1.0], [-1.0]]) / self.model.leaves.add_up(bins)[:, weights].T
        self._sums.add_to(out, bins, each[:, sums] - means * each[:, weights], mix)
        return means[0] - means[1]


def _secant(function: Callable[[Any], Any], one: np.ndarray, other: float) -> np.ndarray:
    middle, reach = (one + other) / 2, np.maximum(abs(one - other) / 2, _NARROWEST_SECANT)
    return (function(middle + reach) - function(middle - reach)) / (2 * reach)


class _BoostingExplainer(Explainer):
    """An effect is A + s R, plus a share of the difference between two arms' own means. A product's change is
    each factor's change times the other's midpoint, and a function of a score follows it along a secant."""

    def __init__(self, model: BoostingModel) -> None:
        super().__init__(model)
        self._link, self._absolute = LINKS[model.link], TreeShap(model.absolute)
        if len(model.relative.trees):
            self._relative, self._baseline = TreeShap(model.relative), TreeShap(model.baseline)
        if model.apart_share:
            self._apart = TreeShap(model.apart)

    def _slope(self, score: Any) -> Any:
        return self._link.slope(self._link.mean(score))

    def _share_out_relative(self, effect: np.ndarray, bins: np.ndarray, out: np.ndarray) -> float:
        score, usual_score = self.model.baseline.add_up(bins)[:, 0], self._baseline.expected[0]
        relative, usual_relative = self.model.relative.add_up(bins) @ effect, self._relative.expected @ effect
        middle_slope = (self._slope(score) + self._slope(usual_score)) / 2
        self._relative.add_to(out, bins, effect[:, None], middle_slope[None])
        mix = _secant(self._slope, score, usual_score) * (relative + usual_relative) / 2
        self._baseline.add_to(out, bins, np.ones((1, 1)), mix[None])
        return self._slope(usual_score) * usual_relative

    def _share_out_apart(self, effect: np.ndarray, bins: np.ndarray, out: np.ndarray) -> float:
        scores, usual, signed = (
            self.model.apart.add_up(bins),
            self._apart.expected,
            self.model.apart_share * effect,
        )
        arms = np.flatnonzero(effect)
        mix = np.array([_secant(self._link.mean, scores[:, arm], usual[arm]) for arm in arms])
        self._apart.add_to(out, bins, np.ascontiguousarray(np.diag(signed)[:, arms]), mix)
        return self._link.mean(usual) @ signed

    def _share_out(self, arm: int, bins: np.ndarray, out: np.ndarray) -> float:
        each = np.eye(len(self.model.arms))
        effect = each[arm] - each[0]
        self._absolute.add_to(out, bins, effect[:, None], np.ones((1, bins.shape[1])))
        base = self._absolute.expected @ effect
        if len(self.model.relative.trees):
            base += self._share_out_relative(effect, bins, out)
        if self.model.apart_share:
            base += self._share_out_apart(effect, bins, out)
        return base


_EXPLAINERS: dict[str, Any] = {
    "tree": _TreeExplainer,
    "forest": _ForestExplainer,
    "boosting": _BoostingExplainer,
}


def explainer_of(model: Model) -> Explainer:
    return _EXPLAINERS[model.kind](model)


def explain_frame(model: Model, frame: "pd.DataFrame") -> "pd.DataFrame":
    bins, explainer = model.binner.bin(frame_arrays(frame, model.binner.columns)), explainer_of(model)
    refuse_taken(map(str, frame.columns), COLUMNS)
    parts = np.array_split(bins, len(frame) // _THREAD_ROWS + 1, axis=1)
    base, contributions = map(np.hstack, zip(*in_parallel(explainer.explain, parts), strict=True))
    by_name = _as_dicts([feature.name for feature in model.features], contributions.T)
    return frame.assign(**dict(zip(COLUMNS, (base, by_name), strict=True)))
