"""Boosting the effects on one shard: several ways side by side, blended by their held-out R-loss.

No one learner suits every effect. Curves and their products find simple effects from few rows, and trees
find the rest; trees alone do better where the effect is all interaction. With rare or skewed outcomes the
effect is often simplest as a multiple of the baseline, so each way also runs on that scale.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from spark_uplift.core.blocks import Block
from spark_uplift.core.estimates import ratio
from spark_uplift.core.features import Feature
from spark_uplift.core.links import LINKS
from spark_uplift.core.settings import BoostingSettings
from spark_uplift.core.trees import Ensemble
from spark_uplift.errors import InputError
from spark_uplift.training.booster import Boost, Booster, Layout, Member, Scores, fold_of_bags, members_of
from spark_uplift.training.curves import Curves, chance_gain, constant_ensemble, curve_ensemble
from spark_uplift.training.losses import EffectLoss, own_scores, weights_of

_BLEND_SPREAD = 0.5  # The prior standard deviation of a stage's weight in the blend.
_VARIATION_NATS = 1.0  # What varying effects must gain over constant ones on held-out rows.
_SHARD_STEPS, _MOST_SHARD_STEPS = 2, 6  # Rounds times the learning rate.
_RULE_SIGNIFICANCE = 14  # About the most that chance gains over a few hundred candidate splits.


@dataclass(frozen=True)
class Sum:
    """Each arm's departure from the baseline, as a constant plus curves plus trees."""

    constant: np.ndarray
    curves: Curves = field(default_factory=dict)
    trees: list[Ensemble] = field(default_factory=list)

    @classmethod
    def total(cls, parts: Sequence[Self], weights: float | np.ndarray) -> Self:
        constant, trees = np.zeros_like(parts[0].constant), []
        curves: Curves = {}
        for part, weight in zip(parts, np.broadcast_to(weights, len(parts)), strict=True):
            if weight:
                constant += weight * part.constant
                curves |= {f: curves.get(f, 0) + weight * table for f, table in part.curves.items()}
                trees += [ensemble.scaled(weight) for ensemble in part.trees]
        return cls(constant, curves, trees)

    def ensemble(self, features: Sequence[Feature], counts: np.ndarray) -> Ensemble:
        n_arms = len(self.constant)
        constant = [constant_ensemble(self.constant)] if self.constant.any() else []
        return Ensemble.join(
            [*constant, curve_ensemble(self.curves, features, counts, n_arms), *self.trees], n_arms
        )


class Effects(NamedTuple):
    absolute: Sum
    relative: Sum
    counts: np.ndarray  # The shard's rows in each [feature, bin].


class Problem(NamedTuple):
    settings: BoostingSettings
    shares: np.ndarray
    level: float  # What the rows' baselines, or zero if they have none, are measured from.
    link: str
    n_shards: int


class _Part(NamedTuple):
    """One stage of one way of boosting, averaged over the members."""

    relative: bool
    model: Sum
    held_out: np.ndarray  # What it adds to each held-out row's outcome.
    prior: float  # Its weight in the blend before the held-out rows are heard.
    varies: bool


def _precisions(residuals: np.ndarray, slopes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Inverse variances, from a power law between the residuals' variance and the baseline's slope."""
    logs = np.log(slopes)
    tenth = np.searchsorted(np.quantile(logs, np.arange(1, 10) / 10), logs)
    mass = np.bincount(tenth, weights)
    variance, position = (
        ratio(np.bincount(tenth, weights * values), mass) for values in (residuals**2, logs)
    )
    mass *= variance > 0
    position -= np.sum(mass * position) / mass.sum()
    # The prior of 1 is the binomial's and Poisson's law, and holds where the slopes hardly vary.
    strength = 0.02 * mass.sum()
    power = (np.sum(mass * position * np.log(variance + 1e-300)) + strength) / (
        np.sum(mass * position**2) + strength
    )
    return 1 / ((slopes / slopes.mean()) ** np.clip(power, 0, 2) + 0.1)


def _standardised(rows: Block, problem: Problem) -> tuple[Block, float]:
    """Rows whose outcomes are residuals of variance 1, whose weights include their precision, and whose
    `baseline` is the relative scale in the residuals' unit. Also returns that unit."""
    baseline = problem.level + (0.0 if rows.baseline is None else rows.baseline.astype(np.float64))
    residuals, weights, slopes = rows.outcome - np.float64(baseline), weights_of(rows), None
    unit = float(np.sqrt(np.average(residuals**2, weights=weights))) or 1.0
    if problem.link != "identity" and residuals.any():
        slopes = LINKS[problem.link].slope(np.asarray(baseline))
        slopes = np.maximum(slopes, 1e-3 * slopes.mean())
        weights = weights * _precisions(residuals / unit, slopes, weights)
        slopes = (slopes / unit).astype(np.float32)
    return rows.with_values(outcome=residuals / unit, weight=weights / weights.mean(), baseline=slopes), unit


def _on_relative_scale(rows: Block) -> Block:
    return rows.with_values(
        outcome=rows.outcome / rows.baseline, weight=weights_of(rows) * rows.baseline * rows.baseline
    )


def _gentle_trees(problem: Problem, n_rows: int, n_features: int) -> Boost:
    settings = problem.settings
    depth = 3 if n_rows < 15_000 else 4
    per_node = settings.features_per_node(n_features, max(round(0.6 * n_features), min(n_features, 4)))
    return Boost(
        max_rounds=settings.num_trees or 500,
        learning_rate=settings.learning_rate,
        max_depth=depth if settings.max_depth is None else settings.max_depth,
        features_per_node=per_node,
        subsample=settings.subsample,
        min_leaf=settings.min_samples_leaf or max(30, n_rows // 2000),
        min_arm=settings.min_samples_arm or 3,
        patience=12,
        tolerance=max(1 / n_rows, 5e-6),
        # Averaging the shards removes noise but not bias, so each must go further than is best for it alone.
        min_rounds=round(
            min(_SHARD_STEPS * (problem.n_shards - 1), _MOST_SHARD_STEPS) / settings.learning_rate
        ),
        significance=3,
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
        significance=_RULE_SIGNIFICANCE,
    )


class _Way:
    """The stages of boosting on one scale."""

    def __init__(
        self, members: list[Member], relative: bool, layout: Layout, problem: Problem, seed: int
    ) -> None:
        self.relative, self._problem, self._zero = relative, problem, np.zeros(len(problem.shares))
        self._scales = [member.held_out.baseline if relative else 1.0 for member in members]
        if relative:
            members = [
                Member(_on_relative_scale(m.training), _on_relative_scale(m.held_out), m.bags)
                for m in members
            ]
        self._booster = booster = Booster(members, EffectLoss(problem.shares), layout, seed)
        self._constants = [self._constant(member.training) for member in members]
        self._flat = booster.starting_at(self._constants)
        self._curves, self._curved = booster.curves(self._flat)
        self.loss = booster.held_out_loss(self._curved)

    def _constant(self, rows: Block) -> np.ndarray:
        n_arms, weights = len(self._problem.shares), weights_of(rows)
        sums = [np.bincount(rows.arm, values, n_arms) for values in (None, weights, weights * rows.outcome)]
        return self._booster.loss.steps(np.column_stack(sums)[None], 0.0)[0]

    def _part(
        self, models: list[Sum], after: list[np.ndarray], before: list[Scores] | None, prior: float
    ) -> _Part:
        changes = (
            after if before is None else [new - old.held_out for new, old in zip(after, before, strict=True)]
        )
        members = zip(self._booster.members, changes, self._scales, strict=True)
        held_out = np.concatenate(
            [own_scores(member.held_out, change) * scale for member, change, scale in members]
        )
        return _Part(self.relative, Sum.total(models, 1 / len(models)), held_out, prior, before is not None)

    def _trees(self, start: list[Scores], boost: Boost, prior: float) -> _Part:
        trees, after = self._booster.trees(start, boost)
        return self._part([Sum(self._zero, trees=[ensemble]) for ensemble in trees], after, start, prior)

    def parts(self, prior: float, every_way: bool) -> Iterator[_Part]:
        booster, settings, main = self._booster, self._problem.settings, prior * (0.7 if every_way else 1)
        yield self._part([Sum(c) for c in self._constants], [s.held_out for s in self._flat], None, prior)
        models = [Sum(self._zero, curves) for curves in self._curves]
        yield self._part(models, [s.held_out for s in self._curved], self._flat, main)
        n_features, n_rows = booster.members[0].training.bins.shape
        gentle = _gentle_trees(self._problem, n_rows, n_features)
        products, multiplied = booster.products(self._curved, self._curves)
        models = [Sum(self._zero, trees=[ensemble]) for ensemble in products]
        yield self._part(models, [s.held_out for s in multiplied], self._curved, main)
        yield self._trees(multiplied, gentle, main)
        if every_way:
            yield self._trees(self._flat, gentle, (prior - main) / 2)
            yield self._trees(self._flat, _bold_trees(gentle, settings, n_features), (prior - main) / 2)


def _blend(parts: list[_Part], residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weights that are not negative, by least squares on the held-out rows, drawn towards their priors."""
    noise = max(chance_gain(weights, residuals), 1e-300)
    gram = np.array([[np.sum(weights * a.held_out * b.held_out) for b in parts] for a in parts]) / noise
    pull = np.array([np.sum(weights * part.held_out * residuals) for part in parts]) / noise
    prior, stiffness = np.array([part.prior for part in parts]), 1 / _BLEND_SPREAD**2

    def solve(allowed: np.ndarray) -> tuple[np.ndarray, float]:
        blend = prior * allowed
        for _ in range(300):
            for j in np.flatnonzero(allowed):
                slope = pull[j] - np.sum(gram[j] * blend) + stiffness * (prior[j] - blend[j])
                blend[j] = max(blend[j] + slope / (gram[j, j] + stiffness), 0)
        return blend, float(np.sum(blend * (pull - (gram * blend).sum(axis=1) / 2)))

    (varying, gain), (flat, flat_gain) = (
        solve(np.ones(len(parts), bool)),
        solve(~np.array([p.varies for p in parts])),
    )
    return varying if gain - flat_gain > _VARIATION_NATS else flat


def fit_effects(rows: Block, layout: Layout, problem: Problem, shard: int) -> Effects:
    rows, unit = _standardised(rows, problem)
    # Small data affords every fold and every way. Large data needs neither.
    small = len(rows) * (len(layout.features) + 4 * len(problem.shares)) < 6_000_000 and problem.n_shards == 1
    n_folds = 4 if small else 8
    filled = np.unique(fold_of_bags(n_folds)[rows.bag[weights_of(rows) > 0]]).tolist()
    if len(filled) < 2:
        raise InputError(
            "There are too few units to hold any out. Bring more rows, or more values of id_col."
        )
    folds = filled if small else filled[:2] if problem.n_shards == 1 else [filled[shard % len(filled)]]
    members = members_of(rows, n_folds, folds)
    scales = [False] if rows.baseline is None else [False, True]
    del rows
    ways = [_Way(members, relative, layout, problem, problem.settings.seed ^ shard) for relative in scales]
    ways = ways if small else [min(ways, key=lambda way: way.loss)]
    parts = [part for way in ways for part in way.parts(1 / len(ways), small)]

    residuals = np.concatenate([member.held_out.outcome for member in members])
    blend = _blend(parts, residuals, np.concatenate([weights_of(member.held_out) for member in members]))
    # A weight below 1 is signal / (signal + noise) in one shard, and the average has a share of that noise.
    blend = np.where(
        [bool(part.model.trees) for part in parts] & (blend < 1),
        blend / (blend + np.abs(1 - blend) / problem.n_shards),
        blend,
    )
    models, relative = [part.model for part in parts], np.array([part.relative for part in parts])
    return Effects(
        Sum.total(models, blend * ~relative * unit), Sum.total(models, blend * relative), layout.counts
    )
