"""Every criterion picks the split that the papers' formulas pick."""

import numpy as np
import oracle
import pandas as pd
import pytest
import support

from spark_uplift.errors import InputError
from spark_uplift.learners import tree
from spark_uplift.settings import CRITERIA
from spark_uplift.trees import grower
from spark_uplift.trees.estimands import ArmMeans

FOR_RATES = ("kl", "ed", "chi2", "ddp", "iddp")
PLAIN = {"id_col": "id", "control": 0, "adjust": False, "prune": False}


def fit_with_gains(monkeypatch, frame, **options):
    grown = []
    monkeypatch.setattr(tree, "grow", lambda *given: grown.append(grower.grow(*given)) or grown[0])
    return support.tree(frame, **PLAIN, **options), grown[0].gains


def assert_same_splits(monkeypatch, frame, name, weighted=False, honest=False, min_arm=6, **options):
    model, gains = fit_with_gains(
        monkeypatch,
        frame,
        criterion=name,
        honest=honest,
        weight_col="weight" if weighted else None,
        max_depth=3,
        min_samples_leaf=30,
        min_samples_arm=min_arm,
        **options,
    )
    rows = oracle.rows_of(frame, weighted)
    shares = oracle.proportions(*(oracle.mass(oracle.in_arm(rows, arm)) for arm in range(len(model.arms))))
    criterion = oracle.Criterion(name, shares, 30, min_arm, honest, **options)

    def check(branch, depth, above):
        prior = criterion.shrunk(branch.rows, above)
        splits = list(criterion.splits(branch.rows, prior)) if depth < 3 else []
        assert bool(branch.children) == bool(splits)
        if splits:
            best = pytest.approx(max(gain for gain, _ in splits), rel=1e-7, abs=1e-10)
            sides = [{row.position for row in child.rows} for child in branch.children]
            assert gains[branch.index] == best
            assert any(side in sides for gain, side in splits if gain == best)
            for child in branch.children:
                check(child, depth + 1, prior)

    structure = [row for row in rows if row.bag < 32 or not honest]
    check(oracle.branches(model.trees, support.bins_of(model, frame), structure), 0, None)
    assert len(model.segments()) >= 3


@pytest.mark.parametrize("name", CRITERIA)
@pytest.mark.parametrize(("n_arms", "weighted"), [(2, False), (2, True), (3, False), (4, True)])
def test_the_oracle_picks_the_same_splits(monkeypatch, name, n_arms, weighted):
    frame = support.mixed(200 * n_arms, n_arms, n_arms, binary=name in FOR_RATES or not weighted)
    assert_same_splits(monkeypatch, frame, name, weighted)


@pytest.mark.parametrize(("n_arms", "weighted"), [(2, False), (3, True)])
def test_the_honest_criterion_pays_for_variance(monkeypatch, n_arms, weighted):
    assert_same_splits(monkeypatch, support.mixed(1200, 5, n_arms), "causal", weighted, honest=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("kl", {"control_emphasis": 0.5}),
        ("ed", {"control_emphasis": 0.0}),
        ("chi2", {"control_emphasis": 0.3}),
        ("kl", {"normalize": False}),
        ("iddp", {"normalize": False}),
        ("cts", {"n_reg": 40.0, "min_arm": 25}),
    ],
)
def test_a_criterion_s_options(monkeypatch, name, options):
    assert_same_splits(monkeypatch, support.mixed(600, 7, 3, binary=True), name, **options)


def test_the_worked_kl_example(monkeypatch):
    """Example 3.1 of Rzepakowski and Jaroszewicz, on enough rows that the Laplace correction fades."""
    cells = [(1, 0, 0.3, 0.7), (1, 1, 0.7, 0.1), (0, 0, 0.9, 0.9), (0, 1, 0.1, 0.4)]
    counts = {
        (arm, x, outcome): round(200_000 * share * (rate if outcome else 1 - rate))
        for arm, x, share, rate in cells
        for outcome in (0, 1)
    }
    frame = pd.DataFrame(
        np.repeat(list(counts), list(counts.values()), 0), columns=["treatment", "x1", "outcome"]
    )
    rules = ArmMeans.rules
    monkeypatch.setattr(ArmMeans, "rules", lambda *given: rules(*given)._replace(min_gain=-9.0))
    _, gains = fit_with_gains(
        monkeypatch, frame.assign(id=frame.index), criterion="kl", normalize=False, honest=False
    )
    assert gains[0] == pytest.approx(-0.9172, abs=2e-4)
    assert oracle.kl([0.28, 0.72], [0.85, 0.15]) == pytest.approx(1.1808, abs=1e-4)


@pytest.mark.parametrize("name", FOR_RATES)
def test_a_criterion_for_rates_refuses_other_outcomes(name):
    with pytest.raises(InputError, match=r"needs an outcome of 0 and 1.*'outcome'.*'causal'"):
        support.tree(support.mixed(200), criterion=name)
