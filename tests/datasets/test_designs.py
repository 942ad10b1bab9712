"""Each design against its paper's formulas, and its true effects against its own outcomes."""

from math import exp, log, pi, sin

import numpy as np
import pytest

from spark_uplift.datasets import cts_design, local, logistic_design


def nie_wager_formulas(setup, x1, x2, x3, x4, x5):
    """The baseline, the chance of treatment and the effect of one row."""
    if setup == "A":
        wave = sin(pi * x1 * x2)
        return wave + 2 * (x3 - 0.5) ** 2 + x4 + x5 / 2, min(max(wave, 0.1), 0.9), (x1 + x2) / 2
    if setup == "B":
        return max(x1 + x2, x3, 0) + max(x4 + x5, 0), 0.5, x1 + log(1 + exp(x2))
    if setup == "C":
        return 2 * log(1 + exp(x1 + x2 + x3)), 1 / (1 + exp(x2 + x3)), 1
    first, second = max(x1 + x2 + x3, 0), max(x4 + x5, 0)
    return (first + second) / 2, 1 / (1 + exp(-x1) + exp(-x2)), first - second


@pytest.mark.parametrize("setup", "ABCD")
def test_nie_wager_follows_the_paper(setup):
    table = local("nie_wager", 300, setup=setup, n_features=5, noise=0)
    features = ["x1", "x2", "x3", "x4", "x5"]
    assert list(table) == ["id", *features, "treatment", "outcome", "propensity", "true_uplift"]
    assert table.x3.between(0, 1).all() == (setup == "A")
    baseline, chance, effect = np.array([nie_wager_formulas(setup, *x) for x in table[features].values]).T
    np.testing.assert_allclose(table.true_uplift, effect, atol=1e-12)
    np.testing.assert_allclose(table.outcome, baseline + (table.treatment - 0.5) * effect, atol=1e-12)
    np.testing.assert_allclose(table.propensity, np.where(table.treatment, chance, 1 - chance))


def test_noise_is_a_standard_deviation():
    noisy, clean = (local("nie_wager", 20_000, noise=noise).outcome for noise in (3, 0))
    assert (noisy - clean).std() == pytest.approx(3, rel=0.02)


@pytest.mark.parametrize(
    ("design", "n_features", "baseline", "effect"),
    [
        (1, 2, "x1/2 + x2", "x1/2"),
        (2, 10, "(x1+x2)/2 + x3+x4+x5+x6", "(x1+x2 + abs(x1)+abs(x2))/2"),
        (3, 20, "(x1+x2+x3+x4)/2 + x5+x6+x7+x8", "(x1+x2+x3+x4 + abs(x1)+abs(x2)+abs(x3)+abs(x4))/2"),
    ],
)
def test_athey_imbens_follows_the_paper(design, n_features, baseline, effect):
    table = local("athey_imbens", 20_000, design=design)
    assert table.filter(regex="^x").shape[1] == n_features
    np.testing.assert_allclose(table.true_uplift, table.eval(effect), atol=1e-12)
    error = table.outcome - table.eval(baseline) - (table.treatment - 0.5) * table.true_uplift
    assert error.var() == pytest.approx(0.01, rel=0.04)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[("nie_wager", {"setup": setup}) for setup in "ABCD"],
        ("athey_imbens", {"design": 2}),
        ("logistic", {"effects": [0.1, 0, -0.05], "n_uplift": 2, "n_irrelevant": 0, "noise": 1}),
        ("cts", {}),
    ],
)
def test_weighting_by_propensity_recovers_the_true_effects(name, options):
    table = local(name, 120_000, **options)
    for arm, column in enumerate(table.filter(like="true_uplift"), 1):
        sign = 1.0 * (table.treatment == arm) - (table.treatment == 0)
        error = sign * table.outcome / table.propensity - table[column]
        high = table[column] >= table[column].median()
        assert (error.groupby(high).mean().abs() < 4 * error.groupby(high).sem()).all()


def test_cts_meets_the_anchors_of_the_paper():
    table = local("cts", 200_000, seed=1)
    x = table.filter(regex="^x").to_numpy()
    baseline = cts_design._baseline(0).at(x)
    assert x.shape[1] == 50
    assert table.outcome.mean() == pytest.approx(5.18, abs=0.07)
    assert np.abs(baseline).mean() == pytest.approx(8, abs=0.1)
    assert table.filter(like="true_uplift").max(axis=1).clip(0).mean() == pytest.approx(0.6, abs=0.005)
    own_feature = x[table.id, table.treatment]
    error = (table.outcome - baseline - 0.2 * own_feature) / np.sqrt((0.4 * own_feature) ** 2 / 12 + 0.64)
    assert (error.mean(), error.std()) == pytest.approx((0, 1), abs=0.01)


def test_logistic_transforms_are_standardised():
    points, weights = np.polynomial.hermite_e.hermegauss(200)
    for transform in logistic_design._TRANSFORMS:
        moments = [np.average(transform(points) ** power, weights=weights) for power in (1, 2)]
        assert moments == pytest.approx([0, 1], abs=0.003)


def test_logistic_has_the_asked_rates_and_effects_on_the_rows_of_every_arm():
    table = local("logistic", 200_000, effects=[0.02, 0.05, -0.05, 0], base_rate=0.1, n_uplift=2)
    by_arm = table.groupby("treatment").mean()
    np.testing.assert_allclose(by_arm.outcome, [0.1, 0.12, 0.15, 0.05, 0.1], atol=0.006)
    np.testing.assert_allclose(by_arm.filter(like="true_uplift"), [[0.02, 0.05, -0.05, 0]] * 5, atol=0.002)
    assert (table.true_uplift_4 == 0).all()


def test_logistic_features_act_on_the_arms_that_they_belong_to():
    model = logistic_design._Model((0.5, -0.5), n_uplift=2, n_irrelevant=1, noise=0, effects=(0.1, 0.1))
    x = np.vstack([np.zeros(7), 0.7 * np.eye(7)]).T  # Row j + 1 moves feature j alone.
    moved = [np.flatnonzero(score[1:] != score[0]).tolist() for score in model.scores(x)]
    assert moved == [[0, 1], [0, 1, 2, 3], [0, 1, 4, 5]]


@pytest.mark.parametrize("count", [1, 10, 1_000])
def test_no_baseline_weight_is_negligible(count):
    assert np.abs(logistic_design._baseline_weights(count, 0)).min() >= 0.1


def test_another_seed_has_the_same_truth():
    def fitted_effect(**seeds):
        """With one linear baseline feature and no uplift feature, the effect is a curve in x1."""
        table = local("logistic", 5_000, n_baseline=1, n_uplift=0, **seeds).sort_values("x1")
        return np.interp([-1, 0, 1], table.x1, table.true_uplift)

    np.testing.assert_allclose(fitted_effect(seed=1), fitted_effect(), atol=1e-5)
    assert np.abs(fitted_effect(structure_seed=1) - fitted_effect()).max() > 1e-3


def test_the_cts_structure_seed_moves_only_the_outcome():
    first, second = (local("cts", 100, structure_seed=seed) for seed in (0, 1))
    assert (first.outcome != second.outcome).all()
    assert first.drop(columns="outcome").equals(second.drop(columns="outcome"))
