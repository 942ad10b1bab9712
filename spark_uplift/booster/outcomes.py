"""Boosting the expected outcome on its link's scale: of all arms for the baseline, or of one arm alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.booster.losses import OutcomeLoss, weights_of, with_mean_weight_one
from spark_uplift.booster.members import Booster, members_of
from spark_uplift.booster.pipeline import fit_score
from spark_uplift.booster.rounds import Boost
from spark_uplift.booster.stages import Layout
from spark_uplift.booster.terms import Terms
from spark_uplift.numerics.links import LINKS


class OutcomeScale(NamedTuple):
    """The link that suits an outcome, and what brings it near 1 for the booster."""

    link: str
    mean: float
    spread: float
    limits: tuple[float, float]  # A model that chased an outlier past these would add noise to every row.

    @classmethod
    def of(cls, rows: Block, limits: tuple[float, float], binary: bool) -> Self:
        outcomes = rows.outcome.astype(float).clip(*limits)
        mean = float(np.average(outcomes, weights=rows.weight))
        spread = float(np.sqrt(np.average((outcomes - mean) ** 2, weights=rows.weight)))
        # An outcome that is never negative and often far above its mean, such as revenue, multiplies.
        multiplies = limits[0] >= 0 and spread > 0.9 * mean
        link = "identity" if not spread else "logit" if binary else "log" if multiplies else "identity"
        return cls(link, mean, spread, limits)

    def clipped(self, rows: Block) -> np.ndarray:
        return rows.outcome.astype(float).clip(*self.limits)


def fit_outcomes(
    rows: Block,
    scale: OutcomeScale,
    n_folds: int,
    folds: Sequence[int],
    layout: Layout,
    boost: Boost,
    seed: int,
) -> list[Terms]:
    """The score of the model that leaves out each of the listed folds."""
    if not scale.spread:
        return [Terms(np.array([scale.mean]))] * len(folds)
    offset, unit = {"logit": (0, 1), "log": (0, scale.mean), "identity": (scale.mean, scale.spread)}[
        scale.link
    ]
    outcomes = (scale.clipped(rows) - offset) / unit
    rows = with_mean_weight_one(rows).with_values(outcome=outcomes, arm=np.zeros_like(rows.arm))
    # One made-up row at the overall mean keeps the score of an arm with no events finite.
    mean = (np.sum(weights_of(rows) * outcomes) + (scale.mean - offset) / unit) / (len(rows) + 1)
    booster = Booster(members_of(rows, n_folds, folds), OutcomeLoss(scale.link), layout, seed)
    models, _ = fit_score(booster, float(LINKS[scale.link].score(mean)), boost)
    shift, factor = (offset, unit) if scale.link == "identity" else (np.log(unit), 1)
    return [replace(model.times(factor), constant=model.constant * factor + shift) for model in models]
