"""Several models that are fitted in step, each without one fold, so that every stage can be checked."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.layout import N_BAGS
from spark_uplift.booster.losses import Loss, chance_gain
from spark_uplift.booster.stages import Layout, Stage, Step
from spark_uplift.booster.terms import Terms
from spark_uplift.numerics.threads import in_parallel

_SHARES = np.linspace(0, 1, 41)
_SHARE_PRIOR = np.where(_SHARES % 1, 0.5 / (len(_SHARES) - 2), 0.25)  # One model is often simply right.
_LEAST_SHARE = 0.08  # A model with less is not worth its size.


class Scores(NamedTuple):
    """One member's scores [row, group]."""

    training: np.ndarray
    held_out: np.ndarray


class Member(NamedTuple):
    """One of the models, and the rows that it learns from and is checked on."""

    training: Block
    held_out: Block
    bags: np.ndarray  # Whether it learns from each bag.


def fold_of_bags(n_folds: int) -> np.ndarray:
    """Neighbouring bags share a fold, so that a fold is one run of a packed block."""
    return np.arange(N_BAGS) * n_folds // N_BAGS


def members_of(rows: Block, n_folds: int, folds: Sequence[int]) -> list[Member]:
    """A member that holds out each of the listed folds."""
    of_bag = fold_of_bags(n_folds)
    of_row = of_bag[rows.bag]
    return [
        Member(
            rows.take(np.flatnonzero(of_row != fold)),
            rows.take(np.flatnonzero(of_row == fold)),
            of_bag != fold,
        )
        for fold in folds
    ]


class Fit(NamedTuple):
    """By member."""

    models: list[Terms]
    scores: list[Scores]


def rival_share(gain: float, curvature: float) -> float:
    """The posterior mean of t in [0, 1], where t gains `gain t + curvature t (1 - t) / 2` in log-likelihood."""
    logs = _SHARES * (gain + curvature * (1 - _SHARES) / 2)
    share = float(np.average(_SHARES, weights=_SHARE_PRIOR * np.exp(logs - logs.max())))
    return share if _LEAST_SHARE < share < 1 - _LEAST_SHARE else round(share)


class Booster(NamedTuple):
    members: list[Member]
    loss: Loss
    layout: Layout
    seed: int

    def each(self, function: Callable[..., Any], *values: Sequence[Any]) -> list[Any]:
        work = list(zip(self.members, *values, strict=True))
        return list(in_parallel(lambda arguments: function(*arguments), work, self.layout.n_workers))

    def scored(self, models: list[Terms]) -> Fit:
        return Fit(models, self.each(lambda m, model: Scores(*(model.add_up(r.bins) for r in m[:2])), models))

    def held_out_loss(self, fit: Fit) -> float:
        return sum(
            self.loss.value(m.held_out, s.held_out) for m, s in zip(self.members, fit.scores, strict=True)
        )

    def run(self, stage: Stage, fit: Fit) -> list[Terms]:
        def one(member: Member, model: Terms, scores: Scores) -> Terms:
            return stage(Step(member.training, self.loss, self.layout, model, scores.training))

        return self.each(one, *fit)

    def plus(self, fit: Fit, more: list[Terms]) -> Fit:
        return _total([fit, self.scored(more)], [1, 1])

    def _noise(self, fit: Fit) -> float:
        held_out = zip(self.members, fit.scores, strict=True)
        return float(
            np.mean([chance_gain(*self.loss.linearised(m.held_out, s.held_out)) for m, s in held_out])
        )

    def gain(self, fit: Fit, other: Fit) -> float:
        """The held-out rows' log-likelihood under `other`, less that under `fit`."""
        return (self.held_out_loss(fit) - self.held_out_loss(other)) / (self._noise(fit) + 1e-300)

    def mixed(self, fit: Fit, rivals: list[Terms]) -> Fit:
        """As far from a fit to the rival models as the held-out rows favour."""

        def losses(member: Member, scores: Scores, rival: Terms) -> list[float]:
            way = rival.add_up(member.held_out.bins) - scores.held_out
            return [self.loss.value(member.held_out, scores.held_out + share * way) for share in (0, 0.5, 1)]

        first, midway, last = np.sum(self.each(losses, fit.scores, rivals), axis=0) / (
            self._noise(fit) + 1e-300
        )
        share = rival_share(first - last, 4 * (first + last - 2 * midway))
        return _total([fit, self.scored(rivals)], [1 - share, share]) if share else fit


def _total(fits: list[Fit], weights: list[float]) -> Fit:
    def added(*values: np.ndarray) -> np.ndarray:
        return reduce(np.add, map(np.multiply, weights, values))

    return Fit(
        [Terms.total(models, weights) for models in zip(*(fit.models for fit in fits), strict=True)],
        [Scores(*map(added, *scores)) for scores in zip(*(fit.scores for fit in fits), strict=True)],
    )
