"""The order of boosting's stages."""

from functools import partial

import numpy as np

from spark_uplift.booster.backfit import fit_curves
from spark_uplift.booster.indexes import fit_index
from spark_uplift.booster.members import Booster, Fit
from spark_uplift.booster.products import fit_products
from spark_uplift.booster.rounds import Boost, fit_trees
from spark_uplift.booster.smooths import fit_smooth
from spark_uplift.booster.surfaces import fit_surfaces
from spark_uplift.booster.terms import Terms

RIVALS = fit_index, fit_smooth
MOST_ARMS = 8  # For the rivals, which are fitted and kept for each arm apart.


def with_rivals(booster: Booster, fit: Fit) -> Fit:
    """The index and the smooth each start from the curves, and take the share that held-out rows give them."""
    before = fit
    for stage in RIVALS if len(booster.loss.shares) <= MOST_ARMS else ():
        fit = booster.mixed(fit, booster.run(stage, before))
    return fit


def fit_score(booster: Booster, constant: float, boost: Boost) -> tuple[list[Terms], float]:
    """Each member's whole model, and what they gain over the constant on held-out rows."""
    fit = start = booster.scored([Terms(np.full(len(booster.loss.shares), constant))] * len(booster.members))
    for stage in (
        partial(fit_curves, tolerance=boost.tolerance / 10),
        *(fit_products, fit_surfaces) * boost.pairs,
    ):
        fit = min(fit, booster.plus(fit, booster.run(stage, fit)), key=booster.held_out_loss)
    if boost.smooths:
        fit = with_rivals(booster, fit)
    fit = booster.plus(fit, fit_trees(booster, fit, boost))
    return fit.models, booster.held_out_loss(start) - booster.held_out_loss(fit)
