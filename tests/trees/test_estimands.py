"""An estimand that the package has never heard of gets the right tree: an instrument's Wald ratio.

Its cells have five channels, one of them from `Block.extra`, and its criterion hands a value down the tree.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import oracle
import pytest
import support

from spark_uplift.adjustment.training import adjust
from spark_uplift.bins.layout import ROWS, WEIGHT
from spark_uplift.learners.fit import LEARNERS, load
from spark_uplift.learners.tree import fit_tree
from spark_uplift.numerics.jit import inline
from spark_uplift.numerics.statistics import ratio
from spark_uplift.settings import TreeSettings
from spark_uplift.tables.progress import Progress
from spark_uplift.trees import grower
from spark_uplift.trees.estimands import Estimand, NodeEffects
from spark_uplift.trees.growth import Plan
from spark_uplift.trees.source import Source, bag_tally
from spark_uplift.trees.splits import Rules
from spark_uplift.trees.targets import Target, unit_for

UNUSED, TAKEN, OUTCOME = 2, 3, 4  # The outcome lies beyond the usual four channels.
MIN_LEAF, MIN_TAKE_UP, DISCOUNT = 150, 0.2, 0.5


class Rows(NamedTuple):
    per_outcome: float
    taken: np.ndarray
    outcome: np.ndarray

    def fill(self, start, stop, cells):
        for i in range(stop - start):
            cells[i, ROWS] = cells[i, WEIGHT] = 1
            cells[i, UNUSED] = -7
            cells[i, TAKEN] = self.taken[start + i]
            cells[i, OUTCOME] = np.rint(self.outcome[start + i] * self.per_outcome)


@dataclass(frozen=True)
class TakeUpSums(Target):
    units: tuple

    def read(self, block):
        return Rows(1 / self.units[OUTCOME], block.extra["taken"], block.outcome)


@inline
def contrast(sums, channel):
    return sums[1, channel] / sums[1, ROWS] - sums[0, channel] / sums[0, ROWS]


@inline
def wald(sums):
    return contrast(sums, OUTCOME) / contrast(sums, TAKEN)


class WaldCriterion(NamedTuple):
    """The spread of the children's ratios, discounted at each level by way of the priors."""

    min_take_up: float

    def splittable(self, sums, target):
        return sums[..., ROWS].all(axis=1)

    def priors(self, sums, target, parents):
        return np.ones((len(sums), 1)) if parents is None else DISCOUNT * parents

    def allows(self, left, node):
        return 0 < left[0, ROWS] < node[0, ROWS] and 0 < left[1, ROWS] < node[1, ROWS]

    def gain(self, left, right, node, prior):
        if min(contrast(left, TAKEN), contrast(right, TAKEN)) < self.min_take_up:
            return 0.0
        n_left, n_right = left[0, ROWS] + left[1, ROWS], right[0, ROWS] + right[1, ROWS]
        return prior[0] * n_left * n_right / (n_left + n_right) * (wald(left) - wald(right)) ** 2

    def n_orders(self, node):
        return 1

    def level_key(self, level, node, order):
        return contrast(level, OUTCOME) if level[0, ROWS] and level[1, ROWS] else 0.0

    def sorting_penalty(self, node, order, n_levels):
        return 0.0


class WaldRatio(Estimand):
    def require(self, facts, outcome_col):
        assert len(facts.arms) == 2

    def target(self, intake, largest_weight, uses_baseline):
        return TakeUpSums((1.0, 1.0, 1.0, 1.0, unit_for(2 * intake.reach, intake.facts.n_rows)))

    def rules(self, shares, min_leaf):
        return Rules(min_leaf, 0.0, WaldCriterion(MIN_TAKE_UP))

    def _contrasts(self, sums):
        return np.diff(ratio(sums, sums[..., [ROWS]]), axis=-2)

    def effects(self, sums):
        contrasts = self._contrasts(sums)
        return ratio(contrasts[..., OUTCOME], contrasts[..., TAKEN]), contrasts[..., TAKEN] > 0

    def influence(self, grouped):
        sums = grouped.sum(axis=1, keepdims=True)
        effects, defined = self.effects(sums)
        residuals = grouped[..., OUTCOME] - effects * grouped[..., TAKEN]
        residuals -= grouped[..., ROWS] * ratio(residuals.sum(axis=1, keepdims=True), sums[..., ROWS])
        return ratio(np.diff(ratio(residuals, sums[..., ROWS])), self._contrasts(sums)[..., TAKEN]), defined[
            :, 0
        ]

    def node_effects(self, trees, grouped, intake):
        sums, (influence, supported) = grouped.sum(axis=1), self.influence(grouped)
        control, variances = ratio(sums[:, 0, OUTCOME], sums[:, 0, ROWS]), (influence**2).sum(axis=1)
        freedom = np.full_like(variances, np.inf)
        return NodeEffects(control, supported[:, 0], self.effects(sums)[0], variances, freedom, supported)

    def leaf_values(self, trees, sums):
        return self._contrasts(sums[trees.is_leaf])[:, 0, TAKEN:]


def offers(n):
    """Take-up varies with x2 and with something unseen. The effect of taking varies with x3 and x4 alone."""
    frame, random = support.mixed(n), np.random.default_rng(1)
    unseen = random.normal(size=n)
    taken = frame.treatment * (unseen + 0.4 * frame.x2 > -0.4)
    effect = 3 + 2 * frame.x3.isin(["b", "e"]) - 1.5 * (frame.x4 > 0)
    return frame.assign(
        taken=taken, effect=effect, outcome=taken * effect + unseen / 2 + random.normal(size=n) / 4
    )


def loaded(frame, scattered=False, **options):
    """No setting names a take-up column, so it comes in as the weight and is then moved."""
    features = ["x1", "x2", "x3", "x4"]
    settings = TreeSettings(
        feature_cols=features, id_col="id", weight_col="weight", adjust=False, execution="cluster", **options
    )
    table, learner = (
        support.in_blocks(frame.assign(weight=frame.taken + 1), 700, scattered),
        LEARNERS[TreeSettings],
    )
    source, intake, typical = load(table, settings, learner, Progress("test"))

    def moved(block):
        return replace(block, weight=None, extra={"taken": (block.weight - 1).astype(np.int64)})

    target = WaldRatio().target(intake, None, False)
    source = Source(source.snapshot.rewritten(moved, "moving", bag_tally(target, 2)), source.profile, target)
    return adjust(source, intake, typical, settings, WaldRatio(), False), settings


def wald_of(rows):
    """The ratio and the take-up."""
    outcome, taken = rows.groupby("treatment")[["outcome", "taken"]].mean().diff().iloc[-1]
    return outcome / taken if taken else np.nan, taken


def every_split(rows):
    for name in ("x1", "x2", "x4"):
        for cut in rows[name].dropna().unique():
            yield from (rows[name] <= cut, ~(rows[name] > cut))
        yield rows[name].isna()
    levels = rows.x3.fillna("")
    keys = (
        rows.groupby([levels, "treatment"]).outcome.mean().unstack().diff(axis=1)[1].fillna(0).sort_values()
    )
    yield from (levels.isin(keys.index[:length]) for length in range(len(keys)))


def best_split(rows):
    best = 0, None
    for left in every_split(rows):
        if MIN_LEAF <= left.sum() <= len(rows) - MIN_LEAF:
            (one, one_take_up), (other, other_take_up) = wald_of(rows[left]), wald_of(rows[~left])
            gain = left.sum() * (~left).sum() / len(rows) * (one - other) ** 2
            if min(one_take_up, other_take_up) >= MIN_TAKE_UP and gain > best[0]:
                best = gain, set(rows.index[left])
    return best


@pytest.mark.parametrize(("gathered_depth", "scattered"), [(0, False), (1, True), (99, True)])
def test_the_grower_finds_the_splits_that_brute_force_does(monkeypatch, gathered_depth, scattered):
    monkeypatch.setattr(grower, "_to_gather", lambda source, plan, nodes: nodes.depth >= gathered_depth)
    frame = offers(3000)
    adjusted, _ = loaded(frame, scattered)
    source, intake = adjusted.source, adjusted.intake
    every_bag = np.array([2**64 - 1], np.uint64)
    grown = grower.grow(source, Plan(WaldRatio().rules(None, MIN_LEAF), 3, every_bag, 4, 4, 0))

    root = oracle.branches(grown.trees, support.bins_of(intake, frame), oracle.rows_of(frame))
    effects = WaldRatio().effects(source.census.target.real(grown.sums))[0]
    for node in root.walk():
        rows, depth = frame.iloc[[row.position for row in node.rows]], grown.trees.depth[node.index]
        gain, side = best_split(rows) if depth < 3 else (0, None)
        assert effects[node.index, 0] == pytest.approx(wald_of(rows)[0])
        assert grown.sums[node.index, :, UNUSED].sum() == -7 * len(rows)
        assert grown.gains[node.index] == pytest.approx(gain * DISCOUNT**depth)
        assert side is None or side in [{row.position for row in child.rows} for child in node.children]
    assert len(root.leaves()) > 5


def test_the_tree_learner_prunes_and_estimates_it():
    frame = offers(40_000)
    model = fit_tree(*loaded(frame, max_depth=4, min_samples_leaf=MIN_LEAF), WaldRatio())
    segments, leaf = model.segments(0.999), model.predict(frame).leaf
    assert 4 <= len(segments) <= 6 and (frame.groupby(leaf).effect.nunique() == 1).all()
    honest = frame[support.buckets(frame.id) >= 128]
    assert list(segments.uplift) == pytest.approx([wald_of(rows)[0] for _, rows in honest.groupby(leaf)])
    assert frame.groupby(leaf).effect.mean().between(segments.uplift_lower, segments.uplift_upper).all()
