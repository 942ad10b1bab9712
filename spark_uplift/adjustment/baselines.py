"""The cross-fitted baseline: a row's expected outcome over the arms that it could get."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from spark_uplift.adjustment.propensities import careful_boost
from spark_uplift.adjustment.rows import cross_fitted
from spark_uplift.bins.blocks import Block
from spark_uplift.booster.outcomes import OutcomeScale, fit_outcomes
from spark_uplift.booster.rounds import Boost
from spark_uplift.booster.stages import Layout
from spark_uplift.booster.terms import Terms
from spark_uplift.numerics.links import LINKS

_MANY_ROWS, _VERY_MANY_ROWS = 30_000, 300_000


def quick_boost(n_rows: int, n_features: int, thorough: bool) -> Boost:
    """Without confounding, a baseline only removes noise. `thorough` is for a model that keeps it."""
    depth, per_node = (4 if n_rows < _MANY_ROWS else 5), max(n_features // 2, min(n_features, 8))
    if thorough:
        return Boost(
            300,
            0.12,
            depth,
            per_node,
            tolerance=1e-3 if n_rows < _VERY_MANY_ROWS else 2e-4,
            smooths=True,
        )
    return Boost(60, 0.3, depth, per_node, 0.7, patience=4, tolerance=2e-3)


def undersmoothed_boost(n_rows: int, n_features: int) -> Boost:
    """Under confounding. What a baseline misses biases the effect, while its noise only widens the interval."""
    boost = replace(careful_boost(n_rows, n_features), smooths=True)
    if n_rows >= _VERY_MANY_ROWS:  # Held-out rows then favour nearly all the rounds that there is time for.
        return boost
    return replace(boost, max_depth=max(boost.max_depth, 5), learning_rate=0.2, overshoot=3, significance=2)


def fit_baseline(
    scale: OutcomeScale,
    boost: Callable[[int, int], Boost],
    n_folds: int,
    seed: int,
    rows: Block,
    layout: Layout,
    folds: Sequence[int],
) -> list[Terms]:
    return fit_outcomes(rows, scale, n_folds, folds, layout, boost(len(rows), len(rows.bins)), seed)


def with_one_level(models: list[Terms], scale: OutcomeScale, sample: Block) -> list[Terms]:
    """The folds' models, shifted to one mean. Their own means differ by chance, and with few ids by much."""
    link, some = LINKS[scale.link], np.ascontiguousarray(sample.bins[:, :: len(sample) // _MANY_ROWS + 1])
    means = np.array([link.mean(model.add_up(some)).mean() for model in models])
    shifts = link.score(means.mean()) - link.score(means)
    return [Terms.total([model, Terms(shift)]) for model, shift in zip(models, shifts[:, None], strict=True)]


@dataclass(frozen=True)
class Baselines:
    """The step that gives each row its baseline, less `centre`."""

    models: list[Terms]  # By fold.
    scale: OutcomeScale
    centre: float
    name: str | None = None  # If set, the values go into `extra` under it.

    def __call__(self, block: Block) -> Block:
        expected = (
            LINKS[self.scale.link].mean(cross_fitted(self.models, block)[:, 0]).clip(*self.scale.limits)
        )
        baseline = (expected - self.centre).astype(np.float32)
        if self.name:
            return block.with_values(extra=block.extra | {self.name: baseline})
        return block.with_values(baseline=baseline)
