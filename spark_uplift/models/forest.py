"""A fitted uplift forest."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from spark_uplift.bins.layout import N_BAGS
from spark_uplift.errors import InputError
from spark_uplift.models.base import Model
from spark_uplift.models.formula import BINS, Formula, Term, add_up, greatest, least, output, total
from spark_uplift.models.schema import Archive, ensemble_arrays, require
from spark_uplift.numerics.jit import kernel
from spark_uplift.numerics.statistics import t_quantiles
from spark_uplift.trees.routing import Ensemble

NEEDS_PAIRS = (
    "A forest's intervals need num_trees of at least 4 and subsample of at most 0.5, and, with honest=False, "
    "interval set before fitting."
)
_LEAVES_AT_ONCE = 1 << 21
_BIAS_ALLOWANCE, _OUTWARD = 1.15, 0.3


@kernel
def _little_bag_variances(
    leaves: Any, numbers: Any, values: Any, totals: Any, room: Any, variances: Any
) -> None:
    """Athey, Tibshirani and Wager's bootstrap of little bags, for trees that share a half-sample in pairs.

    Pairs differ by the sampling noise of the forest plus the noise of having drawn only two trees, and
    the trees within a pair show the latter.
    """
    n_trees, n_pairs, n_arms = len(leaves), len(leaves) // 2, values.shape[1] // 2
    between, within = room
    for tree in range(0, 2 * n_pairs, 2):
        for row in range(leaves.shape[1]):
            one, other = values[numbers[leaves[tree, row]]], values[numbers[leaves[tree + 1, row]]]
            control_one = control_other = 0.0
            for arm in range(n_arms):
                mean, per_weight = totals[row, n_arms + arm] / totals[row, arm], n_trees / totals[row, arm]
                influence_one = (one[n_arms + arm] - mean * one[arm]) * per_weight - control_one
                influence_other = (other[n_arms + arm] - mean * other[arm]) * per_weight - control_other
                if arm == 0:
                    control_one, control_other = influence_one, influence_other
                else:
                    between[row, arm - 1] += ((influence_one + influence_other) / 2) ** 2 / n_pairs
                    within[row, arm - 1] += ((influence_one - influence_other) / 2) ** 2 / n_pairs
    for row in range(len(variances)):
        for k in range(n_arms - 1):
            # The difference is noisy and may be negative: take its mean under a flat prior above zero.
            excess = between[row, k] - within[row, k]
            spread = max(between[row, k], within[row, k], 1e-300) * math.sqrt(2 / n_pairs)
            z = max(excess / spread, -30.0)
            lift = math.sqrt(2 / math.pi) * math.exp(-z * z / 2) / math.erfc(-z / math.sqrt(2))
            variances[row, k] = spread * (z + lift) + between[row, k] / n_pairs


@dataclass(frozen=True, eq=False, repr=False)
class ForestModel(Model):
    """A leaf's vector holds, per row of the leaf: each arm's weight, each arm's weighted sum of outcomes
    less the baseline, and the weighted sum of the baseline. These add up over the trees and are divided once."""

    kind = "forest"
    intervals_in_sql = False

    leaves: Ensemble
    centre: float
    paired: bool

    def _margins(self, bins: np.ndarray, totals: np.ndarray, level: float) -> np.ndarray:
        trees, variances = self.leaves.trees, np.empty((len(totals), len(self.arms) - 1))
        step = max(_LEAVES_AT_ONCE // len(trees), 256)
        for start in range(0, len(totals), step):
            rows = slice(start, start + step)
            reached = trees.leaves(np.ascontiguousarray(bins[:, rows]))
            room = np.zeros_like(variances[rows]), np.zeros_like(variances[rows])
            _little_bag_variances(
                reached, trees.leaf_number, self.leaves.values, totals[rows], room, variances[rows]
            )
        if self.calibration and self.calibration.variances is not None:
            variances += self.calibration.variances
        return np.sqrt(variances) * t_quantiles(level, np.array([min(N_BAGS, len(trees) // 2) - 1.0]))

    def formula(self, interval: float | None = None) -> Formula:
        if interval and not self.paired:
            raise InputError(NEEDS_PAIRS)
        totals, n_arms = add_up(self.leaves, BINS), len(self.arms)
        weights = [output(totals, arm) for arm in range(n_arms)]
        first, *others = (output(totals, n_arms + arm) / weights[arm] for arm in range(n_arms))
        control = self.centre + output(totals, 2 * n_arms) / total(*weights) + first
        widths = Term(self._margins, BINS, totals, interval)
        effects = [mean - first for mean in others]

        def ends(treatment: int, effect: Term) -> tuple[Term, Term]:
            return self._interval(treatment, effects[treatment], effect, output(widths, treatment))

        return self._finished(control, effects, ends if interval else None)

    def _interval(self, treatment: int, raw: Term, effect: Term, margin: Term) -> tuple[Term, Term]:
        """The little bags measure noise. Smoothing also pulls effects to the average, most of all extreme ones."""
        if self.calibration is None or self.calibration.averages is None:
            return raw - margin, raw + margin
        offset, slope = float(self.calibration.offsets[treatment]), float(self.calibration.slopes[treatment])
        # Unless calibration steepened the forest, the interval is about what it said before it was shrunk.
        centre = effect if slope > 1 else effect + ((1 - slope) * raw - offset)
        margin = _BIAS_ALLOWANCE * max(slope, 1) * margin
        outward = _OUTWARD * (offset + slope * raw - float(self.calibration.averages[treatment]))
        return centre - margin + least(outward, 0), centre + margin + greatest(outward, 0)

    def _own_arrays(self) -> dict[str, Any]:
        return {**ensemble_arrays("leaves", self.leaves), "centre": float(self.centre), "paired": self.paired}

    @classmethod
    def _read(cls, saved: Archive) -> Self:
        leaves, paired = (
            saved.ensemble("leaves", 2 * saved.n_arms + 1),
            saved.array("paired", np.bool_).item(),
        )
        require(len(leaves.trees) >= (4 if paired else 1), "leaves.trees")
        return cls(saved.binner, saved.training, leaves, saved.array("centre", np.float64).item(), paired)
