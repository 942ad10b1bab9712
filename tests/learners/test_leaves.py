"""What the leaves of a tree and of a forest estimate, against the same from the rows."""

import math

import numpy as np
import oracle
import pytest
import support
from oracle import effect, in_arm, mean
from scipy import stats

from spark_uplift.errors import InputError
from spark_uplift.learners import forest
from spark_uplift.trees.refill import refill

PLAIN = {"id_col": "id", "control": 0, "adjust": False}
SMALL = {"max_depth": 3, "min_samples_leaf": 60, "min_samples_arm": 15}


def estimating_branches(model, frame, weighted=False):
    rows = [row for row in oracle.rows_of(frame, weighted) if row.bag >= 32]
    return oracle.branches(model.trees, support.bins_of(model, frame), rows)


@pytest.mark.parametrize(("n_arms", "weighted"), [(2, False), (3, True)])
def test_honest_leaves(n_arms, weighted):
    frame = support.mixed(3000, 1, n_arms)
    model = support.tree(frame, prune=False, weight_col="weight" if weighted else None, **PLAIN, **SMALL)
    root, known = estimating_branches(model, frame, weighted), model.estimates
    assert len(root.leaves()) > 3
    for node in root.walk():
        assert list(known.rows[node.index]) == [len(in_arm(node.rows, arm)) for arm in range(n_arms)]
        assert known.control[node.index] == pytest.approx(mean(in_arm(node.rows, 0)))
        for arm in range(1, n_arms):
            spread = oracle.contrast_variance((1, in_arm(node.rows, arm)), (-1, in_arm(node.rows, 0)))
            assert known.effects[node.index, arm - 1] == pytest.approx(effect(node.rows, arm))
            assert known.errors[node.index, arm - 1] == pytest.approx(math.sqrt(spread))


def test_intervals_are_as_wide_as_welch_s():
    frame = support.mixed(6000)
    model = support.tree(frame, prune=False, **PLAIN, **SMALL)
    ratios = []
    for node in estimating_branches(model, frame).walk():
        low, high = stats.ttest_ind(
            *([row.y for row in in_arm(node.rows, arm)] for arm in (1, 0)), equal_var=False
        ).confidence_interval(0.9)
        ratios.append(np.ptp(model.estimates.intervals(0.9), axis=0)[node.index, 0] / (high - low))
    assert np.mean(ratios) == pytest.approx(1, abs=0.07) and 0.75 < min(ratios) < max(ratios) < 1.3


def test_a_leaf_without_an_arm_takes_its_parent_s_effect():
    frame = support.mixed(3000)
    frame["outcome"] += 5 * frame.treatment * (frame.x2 > 0)
    frame = frame[~((support.buckets(frame.id) >= 128) & (frame.x2 > 0) & (frame.treatment == 1))]
    model = support.tree(frame, max_depth=1, **PLAIN)
    root, starved = model.outline()[0], model.outline()[2]
    assert starved.rule == "x2 > 0" and starved.rows[1] == 0
    assert (starved.effect, starved.lower, starved.upper) == (root.effect, root.lower, root.upper)


def test_an_arm_without_events_still_has_an_interval():
    segment = support.tree(support.mixed(400).assign(outcome=0.0)).segments().iloc[0]
    assert segment.uplift == 0 and 0.01 < segment.uplift_upper == -segment.uplift_lower < 0.1


def test_an_arm_missing_from_the_estimating_half_is_refused():
    frame = support.mixed(400)
    frame.loc[np.flatnonzero(support.buckets(frame.id) < 128)[0], "treatment"] = 2
    with pytest.raises(InputError, match="Arm '2' has too few units"):
        support.tree(frame, **PLAIN)


def shrunk_leaves(branch, criterion, above=None):
    own = criterion.shrunk(branch.rows, above)
    if not branch.children:
        return {branch.index: own}
    return {k: v for child in branch.children for k, v in shrunk_leaves(child, criterion, own).items()}


def test_cts_shrinks_each_leaf_towards_its_parent():
    frame = support.mixed(4000, 2, 3)
    model = support.tree(
        frame, criterion="cts", n_reg=20.0, prune=False, **PLAIN, **SMALL | {"min_samples_leaf": 200}
    )
    root = estimating_branches(model, frame)
    expected = shrunk_leaves(root, oracle.Criterion("cts", [1 / 3] * 3, 200, 15, n_reg=20.0))
    scored = model.predict(frame)
    assert len(expected) > 3
    for leaf in root.leaves():
        assert list(scored.arm_outcome[leaf.rows[0].position].values()) == pytest.approx(expected[leaf.index])


def fit_forest_and_samples(monkeypatch, frame, **options):
    """The model, and the bags that chose each tree's splits and that estimated its leaves."""
    seen, grow = {}, forest.grow

    def growing(source, plan):
        seen["structure"] = plan.bags.tolist()
        return grow(source, plan)

    def refilling(source, trees, bags, *others):
        seen["estimation"] = bags.tolist()
        return refill(source, trees, bags, *others)

    monkeypatch.setattr(forest, "grow", growing)
    monkeypatch.setattr(forest, "refill", refilling)
    model = support.forest(frame, subsample=0.5, honest=True, max_features=3, **PLAIN, **options)
    return model, seen["structure"], seen["estimation"]


def neighbours(model, frame, rows, masks, position):
    """In each tree, the estimating rows of the deepest node on a row's path that has every arm."""
    bins, trees = support.bins_of(model, frame), model.leaves.trees
    for tree, mask in enumerate(masks):
        sample = oracle.branches(trees, bins, [row for row in rows if mask >> row.bag & 1], tree)
        query = oracle.branches(trees, bins, [rows[position]], tree)
        path = [node.rows for node, own in zip(sample.walk(), query.walk(), strict=True) if own.rows]
        yield [found for found in path if len({row.arm for row in found}) == len(model.arms)][-1]


@pytest.mark.parametrize(("n_arms", "weighted"), [(2, False), (3, True)])
def test_a_forest_predicts_the_regression_weighted_by_shared_leaves(monkeypatch, n_arms, weighted):
    frame = support.mixed(800, 4, n_arms)
    options = {"num_trees": 8, "max_depth": 4, "min_samples_leaf": 6, "min_samples_arm": 2}
    model, _, masks = fit_forest_and_samples(
        monkeypatch, frame, weight_col="weight" if weighted else None, **options
    )
    rows, scored = oracle.rows_of(frame, weighted), model.predict(frame)
    design = np.column_stack([np.ones(len(frame)), *(frame.treatment == arm for arm in range(1, n_arms))])
    for position in range(6):
        closeness = np.zeros(len(frame))
        for leaf in neighbours(model, frame, rows, masks, position):
            for row in leaf:
                closeness[row.position] += row.w / len(leaf)
        root = np.sqrt(closeness)
        control, *effects = np.linalg.lstsq(design * root[:, None], frame.outcome * root, rcond=None)[0]
        assert list(scored.arm_uplift[position].values()) == pytest.approx(effects)
        assert scored.arm_outcome[position]["0"] == pytest.approx(control)


def test_a_forest_s_interval_is_that_of_little_bags(monkeypatch):
    frame = support.mixed(1000, 4)
    model, _, masks = fit_forest_and_samples(monkeypatch, frame, num_trees=20, interval=0.9, **SMALL)
    rows, scored = oracle.rows_of(frame), model.predict(frame)
    for position in range(4):
        leaves = neighbours(model, frame, rows, masks, position)
        y, w, wy = np.array([np.mean([(r.y, r.arm, r.arm * r.y) for r in leaf], axis=0) for leaf in leaves]).T
        spread = w.mean() - w.mean() ** 2
        tau = (wy.mean() - w.mean() * y.mean()) / spread
        mu = y.mean() - tau * w.mean()
        psi = ((wy - tau * w - mu * w) - w.mean() * (y - tau * w - mu)) / spread
        between = np.mean(psi.reshape(-1, 2).mean(axis=1) ** 2)
        noise = np.mean(psi**2) - between
        excess, scale = between - noise, max(between, noise) * math.sqrt(2 / 10)
        debiased = excess + scale * stats.norm.pdf(excess / scale) / stats.norm.cdf(excess / scale)
        margin = stats.t.ppf(0.95, 9) * math.sqrt(debiased + between / 10)
        assert scored.uplift_upper[position] == pytest.approx(tau + margin, rel=1e-4)


def test_no_row_both_chooses_and_estimates_a_tree(monkeypatch):
    _, structure, estimation = fit_forest_and_samples(
        monkeypatch, support.mixed(500), num_trees=30, interval=0.9
    )
    assert not any(one & other for one, other in zip(structure, estimation, strict=True))
    samples = [one | other for one, other in zip(structure, estimation, strict=True)]
    assert {mask.bit_count() for mask in samples} == {32}
    assert samples[0::2] == samples[1::2] and len(set(samples)) == 15 and len(set(structure)) == 30


def test_a_cts_forest_averages_its_trees_estimates(monkeypatch):
    frame = support.mixed(1500, 6, 3)
    model, _, masks = fit_forest_and_samples(
        monkeypatch, frame, criterion="cts", n_reg=3.0, num_trees=6, **SMALL
    )
    rows, bins, trees = oracle.rows_of(frame), support.bins_of(model, frame), model.leaves.trees
    expected = np.zeros((len(frame), 3))
    for tree, mask in enumerate(masks):
        sample = oracle.branches(trees, bins, [row for row in rows if mask >> row.bag & 1], tree)
        estimates = shrunk_leaves(sample, oracle.Criterion("cts", [1 / 3] * 3, 60, 15))
        for leaf in oracle.branches(trees, bins, rows, tree).leaves():
            expected[[row.position for row in leaf.rows]] += np.array(estimates[leaf.index]) / len(masks)
    np.testing.assert_allclose([list(arms.values()) for arms in model.predict(frame).arm_outcome], expected)
