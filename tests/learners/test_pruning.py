"""Both kinds of pruning, against the same decisions made from the rows."""

import math
from itertools import product

import numpy as np
import oracle
import pandas as pd
import pytest
import support
from oracle import effect, in_arm, mass

from spark_uplift.learners import tree
from spark_uplift.trees import grower

OPTIONS = {"id_col": "id", "control": 0, "adjust": False, "min_samples_leaf": 40, "min_samples_arm": 12}


def fit_and_unpruned(monkeypatch, frame, **options):
    grown = []
    monkeypatch.setattr(tree, "grow", lambda *given: grown.append(grower.grow(*given)) or grown[0])
    return support.tree(frame, **OPTIONS, **options), grown[0]


def partition(leaves):
    return {frozenset(row.position for row in leaf.rows) for leaf in leaves}


def cut_to(branch, kept):
    """The leaves that remain when only the splits in `kept` do."""
    if branch.index not in kept:
        return [branch]
    return [leaf for child in branch.children for leaf in cut_to(child, kept)]


def subtrees(branch):
    """Every way to prune, as the set of splits kept."""
    yield frozenset()
    if branch.children:
        for left, right in product(*map(subtrees, branch.children)):
            yield left | right | {branch.index}


def held_out_terms(fitted, seen, honest):
    """For a split: its score on the fold, that score's variance, its agreement, and that one's variance."""
    trained = effect(fitted.children[0].rows) - effect(fitted.children[1].rows)
    left, right = (
        [row._replace(bucket=(row.bag // 4 % 8, row.bucket % 4)) for row in c.rows] for c in seen.children
    )
    cells = [(1, in_arm(left, 1)), (-1, in_arm(left, 0)), (-1, in_arm(right, 1)), (1, in_arm(right, 0))]
    if any(len({row.bucket for row in rows}) < 2 for _, rows in cells):
        return np.zeros(4)
    found, noise = effect(left) - effect(right), oracle.contrast_variance(*cells)
    size = mass(left) * mass(right) / mass(left + right)
    if honest:
        score, spread = found**2 - 1.25 * noise, noise * (2 * noise + 4 * max(found**2 - noise, 0))
    else:
        score, spread = 2 * trained * found - trained**2, 4 * trained**2 * noise
    return np.array([size * score, size**2 * spread, size * trained * found, (size * trained) ** 2 * noise])


@pytest.mark.parametrize("honest", [True, False])
def test_cost_complexity_pruning(monkeypatch, honest):
    monkeypatch.setattr("spark_uplift.learners.tree.significant", lambda *_: (True, False))
    outcomes = set()
    for seed, added_noise in enumerate([0, 0, 0.3, 0.5, 0.7, 3]):
        frame = support.mixed(2400 if honest else 1200, seed)
        frame["outcome"] += np.random.default_rng(seed).normal(0, added_noise, len(frame))
        model, grown = fit_and_unpruned(monkeypatch, frame, honest=honest, max_depth=3)
        bins = support.bins_of(model, frame)
        rows = [row for row in oracle.rows_of(frame) if row.bag < 32 or not honest]
        samples = [rows, *([row for row in rows if row.bag % 4 != fold] for fold in range(4))]
        roots = [oracle.branches(grown.trees, bins, sample, number) for number, sample in enumerate(samples)]
        gain = {
            node.index: grown.gains[node.index] / mass(root.rows) for root in roots for node in root.walk()
        }
        terms = {}
        for fold, root in enumerate(roots[1:]):
            seen = oracle.branches(grown.trees, bins, [row for row in rows if row.bag % 4 == fold], fold + 1)
            pairs = zip(root.walk(), seen.walk(), strict=True)
            terms |= {one.index: held_out_terms(one, other, honest) for one, other in pairs if one.children}

        path = []
        for penalty in [*(max(gain.values()) * 2 ** (-step / 4) for step in range(80)), 0]:
            main, *folds = (
                max(subtrees(root), key=lambda s: sum(gain[i] - penalty for i in s)) for root in roots
            )
            path.append((main, sum((terms[i] for kept in folds for i in kept), np.zeros(4))))
        best = max((totals for _, totals in path), key=lambda totals: totals[0])
        kept, totals = next((k, t) for k, t in path if t[0] >= best[0] - 0.5 * math.sqrt(abs(best[1] - t[1])))
        expected = cut_to(roots[0], kept if totals[2] > 2 * math.sqrt(totals[3]) else ())

        assert partition(oracle.branches(model.trees, bins, rows).leaves()) == partition(expected)
        outcomes.add(
            "root" if len(expected) == 1 else "cut" if len(expected) < len(roots[0].leaves()) else "whole"
        )
    assert {"root", "cut"} <= outcomes


def validated_leaves(trained, seen, n_arms):
    """Rzepakowski and Jaroszewicz's rule. Each leaf comes with its treatment, sign and held-out rows."""
    arm = max(range(1, n_arms), key=lambda arm: abs(effect(trained.rows, arm)))
    alone = [(trained, arm, np.sign(effect(trained.rows, arm)), seen.rows)]

    def worth(leaves):
        def size(rows, arm):
            return sum(row.arm in (0, arm) for row in rows)

        return sum(
            size(rows, arm) / size(seen.rows, arm) * sign * effect(rows, arm)
            for _, arm, sign, rows in leaves
            if in_arm(rows, 0) and in_arm(rows, arm)
        )

    pairs = zip(trained.children, seen.children, strict=True)
    below = [leaf for pair in pairs for leaf in validated_leaves(*pair, n_arms)]
    return below if below and worth(below) > worth(alone) else alone


@pytest.mark.parametrize(("criterion", "n_arms"), [("kl", 2), ("ed", 2), ("chi2", 3), ("ed", 4)])
def test_validation_pruning(monkeypatch, criterion, n_arms):
    frame = support.mixed(2000 * n_arms, 3, n_arms, binary=True)
    model, grown = fit_and_unpruned(monkeypatch, frame, criterion=criterion, max_depth=5)
    bins, half = support.bins_of(model, frame), [row for row in oracle.rows_of(frame) if row.bag < 32]
    training, validation = ([row for row in half if (row.bag % 4 == 0) == held] for held in (False, True))
    trained = oracle.branches(grown.trees, bins, training)
    assert grown.sums[0, :, 0].sum() == len(training)

    expected = [
        leaf for leaf, *_ in validated_leaves(trained, oracle.branches(grown.trees, bins, validation), n_arms)
    ]
    assert partition(oracle.branches(model.trees, bins, training).leaves()) == partition(expected)
    assert 1 < len(expected) < len(trained.leaves())


@pytest.mark.parametrize("criterion", ["causal", "ed", "cts"])
def test_the_estimating_half_has_no_say_in_the_splits(criterion):
    frame = support.mixed(4000, binary=True)
    flipped = frame.assign(outcome=frame.outcome.where(support.buckets(frame.id) < 128, 1 - frame.outcome))
    one, other = (support.tree(rows, criterion=criterion, **OPTIONS).segments() for rows in (frame, flipped))
    assert len(one) > 1 and list(one.rule) == list(other.rule)
    np.testing.assert_allclose(one.uplift, -other.uplift, atol=1e-12)


def test_one_clear_segment_gives_two_leaves_in_nearly_every_draw():
    """The split is under seven standard errors deep, beside features that offer hundreds of chance ones."""
    sizes = []
    for seed in range(20):
        random, n = np.random.default_rng(seed), 6000
        frame = pd.DataFrame(random.normal(size=(n, 5))).add_prefix("x")
        frame = frame.assign(xflag=random.integers(2, size=n), treatment=random.integers(3, size=n))
        frame["outcome"] = 0.6 * frame.xflag * (frame.treatment == 2) + random.normal(size=n)
        sizes.append(support.tree(frame, control=0, adjust=False).trees.is_leaf.sum())
    assert sizes.count(2) >= 16 and max(sizes) <= 4
