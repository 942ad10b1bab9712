"""Weighing the rival models of the effects by their R-loss on rows that none of them learned from."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from spark_uplift.adjustment.rows import cross_fitted
from spark_uplift.bins.blocks import Block
from spark_uplift.booster.losses import chance_gain, own_scores, weights_of
from spark_uplift.booster.terms import Terms
from spark_uplift.learners.boosting.candidates import T_LEARNER, Candidates, Stage
from spark_uplift.learners.boosting.problem import Problem, Residuals, residuals_of, slopes_of
from spark_uplift.numerics.blas import one_blas_thread
from spark_uplift.numerics.links import LINKS
from spark_uplift.numerics.threads import in_parallel
from spark_uplift.trees.estimates import over_control

_STAGE_SPREAD = 0.7  # The prior standard deviation of a stage's weight.
_VARIATION_NATS = 1.0  # What varying effects must gain over constant ones; twice that on large data.
_T_LEARNER_PRIOR, _T_LEARNER_SPREAD = 0.15, 0.3
_RULES_PRIOR = 0.15


class _Evidence(NamedTuple):
    """Weights w on the candidates gain w·gradient - w·gram·w / 2 in log-likelihood."""

    gram: np.ndarray
    gradient: np.ndarray

    def slopes(self, weights: np.ndarray) -> np.ndarray:
        return self.gradient - (self.gram * weights).sum(axis=1)

    def gain(self, weights: np.ndarray) -> float:
        return float(np.sum(weights * (self.gradient + self.slopes(weights)))) / 2


def _departures(stage: Stage, scores: np.ndarray, problem: Problem) -> np.ndarray:
    """A candidate's departures [row, arm] on its own scale, from its scores."""
    if stage == T_LEARNER and problem.scale:
        scores = LINKS[problem.link].mean(scores).clip(*problem.scale.limits)
        scores -= (scores * problem.shares).sum(axis=1, keepdims=True)
    return scores


def _held_out_scores(models: list[Terms], rows: Block, problem: Problem) -> np.ndarray:
    by_fold = dict(zip(problem.folds, models, strict=True))
    return cross_fitted([by_fold.get(fold, models[0]) for fold in range(problem.n_folds)], rows)


def _held_out_change(stage: Stage, models: list[Terms], residuals: Residuals, problem: Problem) -> np.ndarray:
    """What a candidate adds to each row's residual."""
    rows, unit, slopes = residuals
    own = own_scores(rows, _departures(stage, _held_out_scores(models, rows, problem), problem))
    return own * (slopes if stage.scale == "relative" and slopes is not None else 1 / unit)


def blended_effects(
    scores: Callable[[Stage], np.ndarray], weights: dict[Stage, float], problem: Problem, rows: Block
) -> np.ndarray:
    """[row, treatment], from each candidate's scores on the rows."""
    total = np.zeros((len(rows), len(problem.shares)))
    for stage, weight in weights.items():
        if weight:
            factor = slopes_of(rows, problem)[:, None] if stage.scale == "relative" else 1
            total += weight * factor * _departures(stage, scores(stage), problem)
    return over_control(total)


def held_out_effects(
    candidates: Candidates, weights: dict[Stage, float], problem: Problem, rows: Block
) -> np.ndarray:
    """For packed rows of the folds that were held out."""

    def scores(stage: Stage) -> np.ndarray:
        if (
            stage.name == "constant"
        ):  # A fold's own is off the other way from its rows, which would hide a slope.
            return Terms.mean(candidates[stage]).add_up(rows.bins)
        return _held_out_scores(candidates[stage], rows, problem)

    return blended_effects(scores, weights, problem, rows)


def _evidence(candidates: Candidates, rows: Block, problem: Problem) -> _Evidence:
    residuals = residuals_of(rows, problem)
    changes = list(
        in_parallel(
            lambda stage: _held_out_change(stage, candidates[stage], residuals, problem), list(candidates)
        )
    )
    weights, outcomes = weights_of(residuals.rows), residuals.rows.outcome
    precisions = weights / max(chance_gain(weights, outcomes), 1e-300)
    sums = np.array([[np.sum(precisions * a * b) for b in (*changes, outcomes)] for a in changes])
    return _Evidence(sums[:, :-1], sums[:, -1])


def _priors(stages: list[Stage], problem: Problem) -> np.ndarray:
    """The stages' weights before the held-out rows are heard. Those of the R-loss make one whole model."""
    by_name = {"constant": 1, "rules": _RULES_PRIOR, T_LEARNER.name: 0}
    # Each shard of a large table ran one way, and the average has already shared out their weight.
    n_scales = len({stage.scale for stage in stages if stage != T_LEARNER}) if problem.thorough else 1
    return np.array([by_name.get(stage.name, 1 - _RULES_PRIOR) for stage in stages]) / n_scales


def _solve(evidence: _Evidence, priors: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Least squares, drawn towards the priors, with no weight below zero."""
    from scipy.optimize import nnls

    weights, stiffness = priors * ~free, 1 / _STAGE_SPREAD**2
    if free.any():  # nnls takes a design, so give it one with this Gram matrix.
        root = np.linalg.cholesky(evidence.gram[np.ix_(free, free)] + stiffness * np.eye(free.sum()))
        gradient = (evidence.slopes(weights) + stiffness * priors)[free]
        weights[free] = nnls(root.T, np.linalg.solve(root, gradient), maxiter=1000)[0]
    return weights


def _towards_t_learner(evidence: _Evidence, weights: np.ndarray, t_learner: np.ndarray) -> np.ndarray:
    """The T-learner is a whole model, so it replaces a share of the rest."""
    way, stiffness = t_learner - weights, 1 / _T_LEARNER_SPREAD**2
    gradient = np.sum(way * evidence.slopes(weights)) + stiffness * _T_LEARNER_PRIOR
    return weights + way * np.clip(gradient / (np.sum(evidence.gram * np.outer(way, way)) + stiffness), 0, 1)


@one_blas_thread()
def blend(candidates: Candidates, held_out: Block, problem: Problem) -> dict[Stage, float]:
    """Each candidate's weight. The rows must be packed."""
    stages, evidence = list(candidates), _evidence(candidates, held_out, problem)
    priors, constant = _priors(stages, problem), np.array([stage.name == "constant" for stage in stages])
    # Unless every row is held out in turn, the training rows know the average effect far better.
    free = (priors > 0) & (problem.thorough | ~constant)
    flat, weights = _solve(evidence, priors * constant, free & constant), _solve(evidence, priors, free)
    if T_LEARNER in stages:
        weights = _towards_t_learner(evidence, weights, np.array([stage == T_LEARNER for stage in stages]))
    varies = evidence.gain(weights) - evidence.gain(flat) > _VARIATION_NATS * (1 if problem.thorough else 2)
    return dict(zip(stages, (weights if varies else flat).tolist(), strict=True))
