"""Boosting the effects on one shard, in several ways.

No one learner suits every effect. Curves, their products, an index and a smooth find simple effects from few
rows, and trees find the rest; a few bold trees do better where the effect is a list of rules. With rare or
skewed outcomes the effect is often simplest as a multiple of the baseline, so each way also runs on that scale.
And where an arm's outcome is simpler than the effect, as a small control arm's often is, a T-learner wins.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.booster.backfit import fit_curves
from spark_uplift.booster.losses import EffectLoss, weights_of
from spark_uplift.booster.members import Booster, fold_of_bags, members_of
from spark_uplift.booster.outcomes import fit_outcomes
from spark_uplift.booster.pipeline import with_rivals
from spark_uplift.booster.products import fit_products
from spark_uplift.booster.rounds import Boost, fit_trees
from spark_uplift.booster.stages import Layout
from spark_uplift.booster.terms import Terms
from spark_uplift.learners.boosting.problem import Problem, Residuals, residuals_of
from spark_uplift.settings import BoostingSettings

_MOST_OVERSHOOT = 4
_MOST_T_LEARNER_ARMS = 8
_FEWEST_T_LEARNER_ROWS = 10  # Of each arm in each fold.
_MOST_CLIPPED = 0.002
RULE_SIGNIFICANCE = 14  # About the most that chance gains over a few hundred candidate splits.


class Stage(NamedTuple):
    """`name` is as docs/methods.md has it."""

    scale: str  # absolute or relative for the R-loss, or the outcome's link
    name: str


Candidates = dict[Stage, list[Terms]]  # A model for each fold that is held out.
T_LEARNER = Stage("link", "T-learner")


def _gentle_trees(problem: Problem, n_rows: int, n_features: int) -> Boost:
    settings = problem.settings
    depth = 3 if n_rows < 15_000 else 4
    per_node = settings.features_per_node(n_features, max(round(0.6 * n_features), min(n_features, 4)))
    return Boost(
        max_rounds=(settings.num_trees or 500) if problem.grows_trees else 0,
        learning_rate=settings.learning_rate,
        max_depth=depth if settings.max_depth is None else settings.max_depth,
        features_per_node=per_node,
        subsample=settings.subsample,
        min_leaf=settings.min_samples_leaf or max(30, n_rows // 2000),
        min_arm=settings.min_samples_arm or 3,
        patience=12,
        tolerance=max(1 / n_rows, 5e-6),
        # Averaging the shards removes noise but not bias, so each must go further than is best for it alone.
        overshoot=min(problem.n_shards**0.7, _MOST_OVERSHOOT),
        significance=3,
        optional=problem.optional,
    )


def _bold_trees(gentle: Boost, settings: BoostingSettings, n_features: int) -> Boost:
    """Whole steps on splits that chance cannot explain: the best learner where a few rules are the truth."""
    return replace(
        gentle,
        max_rounds=min(gentle.max_rounds, 4),
        learning_rate=1.0,
        max_depth=5 if settings.max_depth is None else settings.max_depth,
        features_per_node=n_features,
        subsample=1.0,
        significance=RULE_SIGNIFICANCE,
    )


def _outcome_trees(gentle: Boost, settings: BoostingSettings) -> Boost:
    """An outcome has a stronger signal than an effect, and so takes deeper trees and longer steps."""
    return replace(
        gentle,
        learning_rate=min(2 * settings.learning_rate, 1),
        max_depth=gentle.max_depth + (settings.max_depth is None),
        min_leaf=settings.min_samples_leaf or 20,
        patience=8,
        smooths=True,
    )


class _Way:
    """The stages of boosting the R-loss on one scale."""

    def __init__(self, residuals: Residuals, scale: str, layout: Layout, problem: Problem, seed: int) -> None:
        rows, self._unit, slopes = residuals
        if slopes is not None and scale == "relative":
            rows = rows.with_values(outcome=rows.outcome / slopes, weight=weights_of(rows) * slopes**2)
            self._unit = 1.0
        self._scale, self._problem = scale, problem
        members = members_of(rows, problem.n_folds, problem.folds)
        self._booster = booster = Booster(members, loss := EffectLoss(problem.shares), layout, seed)
        self._flat = booster.scored([Terms(loss.constant(member.training)) for member in members])
        self._curved = booster.plus(self._flat, booster.run(fit_curves, self._flat))
        self.loss = booster.held_out_loss(self._curved)

    def _stages(self) -> Iterator[tuple[str, list[Terms]]]:
        booster, flat, fit, grows_trees = self._booster, self._flat, self._curved, self._problem.grows_trees
        yield "constant", flat.models
        fit = with_rivals(booster, booster.plus(fit, booster.run(fit_products, fit)) if grows_trees else fit)
        pairs = zip(fit.models, flat.models, strict=True)
        yield "curves", [replace(model, constant=model.constant - own.constant) for model, own in pairs]
        n_features, n_rows = booster.members[0].training.bins.shape
        gentle = _gentle_trees(self._problem, n_rows, n_features)
        yield "trees", fit_trees(booster, fit, gentle)
        if self._problem.n_shards == 1:  # Or else they are grown on all the shards together.
            yield "rules", fit_trees(booster, flat, _bold_trees(gentle, self._problem.settings, n_features))

    def candidates(self) -> Candidates:
        return {
            Stage(self._scale, name): [model.times(self._unit) for model in models]
            for name, models in self._stages()
        }


def _by_r_loss(rows: Block, layout: Layout, problem: Problem, seed: int) -> Candidates:
    residuals = residuals_of(rows, problem)
    scales = ["absolute"] if residuals.slopes is None else ["absolute", "relative"]
    ways = [_Way(residuals, scale, layout, problem, seed) for scale in scales]
    del residuals
    ways = ways if problem.thorough else [min(ways, key=lambda way: way.loss)]
    return {stage: models for way in ways for stage, models in way.candidates().items()}


def _t_learner(rows: Block, layout: Layout, problem: Problem, seed: int) -> Candidates:
    n_arms, n_folds = len(problem.shares), problem.n_folds
    cell = rows.arm.astype(int) * n_folds + fold_of_bags(n_folds)[rows.bag]
    fewest = np.bincount(cell, weights_of(rows) > 0, n_arms * n_folds).min()
    if problem.scale is None or n_arms > _MOST_T_LEARNER_ARMS or fewest < _FEWEST_T_LEARNER_ROWS:
        return {}
    # Their outcomes are clipped, as a baseline's are. That must not take a long tail out of the effect.
    if np.abs(rows.outcome - problem.scale.clipped(rows)).mean() > _MOST_CLIPPED * problem.scale.spread:
        return {}
    by_arm = []
    for arm, alone in enumerate(np.eye(n_arms)):
        own = rows.take(np.flatnonzero(rows.arm == arm))
        boost = _outcome_trees(_gentle_trees(problem, len(own), len(layout.features)), problem.settings)
        models = fit_outcomes(own, problem.scale, n_folds, problem.folds, layout, boost, seed)
        by_arm.append([model.times(alone[None]) for model in models])
    return {T_LEARNER: [Terms.total(models) for models in zip(*by_arm, strict=True)]}


def fit_candidates(rows: Block, layout: Layout, problem: Problem, shard: int) -> Candidates:
    seed = problem.settings.seed ^ shard
    return _t_learner(rows, layout, problem, seed) | _by_r_loss(rows, layout, problem, seed)
