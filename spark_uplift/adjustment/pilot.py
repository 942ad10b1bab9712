"""A smooth first estimate of the effects, so that a forest has only to find what that leaves.

Leaves are flat, so a forest follows a slope in coarse steps, and a sum of many small slopes hardly at all.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spark_uplift.adjustment.rows import cross_fitted
from spark_uplift.bins.blocks import Block
from spark_uplift.booster.backfit import fit_curves
from spark_uplift.booster.losses import EffectLoss, own_scores, with_mean_weight_one
from spark_uplift.booster.members import Booster, members_of
from spark_uplift.booster.pipeline import MOST_ARMS, with_rivals
from spark_uplift.booster.stages import Layout
from spark_uplift.booster.terms import Terms
from spark_uplift.trees.estimates import over_control

_LEAST_NATS = 2.5  # That held-out rows must gain over constant effects.
_MEASURED_ROWS = 4000
_WITH_BIAS = 2.0  # A shrunken fit's squared error, over the jackknife's variance.
_SLACK = 0.25  # Of the outcome's range: how far past it the fixed-point sums let a baseline lie.


@dataclass(frozen=True)
class Pilot:
    """The step that adds to each row's baseline the cross-fitted departure of its own arm. These have mean zero."""

    models: list[Terms]  # By fold.
    variances: np.ndarray  # Of their mean's effects, by treatment.
    limits: tuple[float, float]  # Of a baseline.

    @classmethod
    def of(
        cls,
        sample: Block,
        layout: Layout,
        shares: np.ndarray,
        centre: float,
        limits: tuple[float, float],
        n_folds: int,
    ) -> Self | None:
        """None unless the effects clearly vary."""
        residuals = sample.residuals(centre)
        if len(shares) > MOST_ARMS or not (unit := residuals.std()):
            return None
        rows = with_mean_weight_one(sample).with_values(outcome=residuals / unit, baseline=None)
        booster = Booster(members_of(rows, n_folds, range(n_folds)), loss := EffectLoss(shares), layout, 0)
        flat = booster.scored([Terms(loss.constant(member.training)) for member in booster.members])
        fit = with_rivals(booster, booster.plus(flat, booster.run(fit_curves, flat)))
        if booster.gain(flat, fit) < _LEAST_NATS:
            return None
        fit = booster.mixed(flat, fit.models)
        # A fold's own constant is off the other way from its rows, so only what varies is kept.
        means = [
            np.average(scores.training, 0, m.training.weight)
            for m, scores in zip(booster.members, fit.scores, strict=True)
        ]
        models = [
            replace(m, constant=m.constant - mean).times(unit)
            for m, mean in zip(fit.models, means, strict=True)
        ]
        some = np.ascontiguousarray(sample.bins[:, :: len(sample) // _MEASURED_ROWS + 1])
        effects = np.array([over_control(model.add_up(some)) for model in models])
        slack = _SLACK * (limits[1] - limits[0])
        variances = _WITH_BIAS * (n_folds - 1) * effects.var(axis=0).mean(axis=0)
        return cls(models, variances, (limits[0] - centre - slack, limits[1] - centre + slack))

    def __call__(self, block: Block) -> Block:
        moved = block.baseline + own_scores(block, cross_fitted(self.models, block))
        return block.with_values(baseline=moved.clip(*self.limits).astype(np.float32))
