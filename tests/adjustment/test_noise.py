"""Experiments in which noise passes for a finding: few ids, many arms and long tails."""

import re

import numpy as np
import pandas as pd
import pytest
import support
from drawn_experiments import Design, trial
from scipy import stats

from spark_uplift import allocate, check_experiment, evaluate
from spark_uplift.numerics.shrinkage import kept_shares

every_kind = pytest.mark.parametrize("kind", ["tree", "forest", "boosting"])


def fit(kind, frame, **options):
    return getattr(support, kind)(frame, control=0, **({"num_trees": 60} if kind != "tree" else {}) | options)


def features(random, n, width=3):
    return pd.DataFrame(random.normal(size=(n, width))).add_prefix("x")


def towns(seed, n=6000, n_towns=24, n_treated=12, effect=0.0):
    """Whole towns are treated. They differ in size, and by chance."""
    random = np.random.default_rng(seed)
    sizes = random.lognormal(0, 0.7, n_towns)
    town, frame = random.choice(n_towns, n, p=sizes / sizes.sum()), features(random, n)
    mean = frame.x0 + random.normal(0, 0.6, n_towns)[town] + (town < n_treated) * effect * frame.x1
    return frame.assign(
        town=town, x_size=sizes[town], treatment=1 * (town < n_treated), outcome=random.normal(mean)
    )


def test_equal_clusters_get_the_interval_of_their_means():
    random, town = np.random.default_rng(0), np.arange(1200) // 100
    frame = pd.DataFrame(
        {"town": town, "treatment": town % 2, "outcome": random.normal(random.normal(size=12)[town])}
    )
    means = frame.groupby("town").outcome.mean()
    found = check_experiment(frame, id_col="town").arms.loc["1"]
    wanted = stats.ttest_ind(means[1::2], means[::2]).confidence_interval()
    assert (found.effect_lower, found.effect_upper) == pytest.approx(tuple(wanted))


def test_intervals_cover_with_few_treated_clusters_of_uneven_size():
    found = [
        check_experiment(towns(seed, 1500, n_treated=5), id_col="town").arms.loc["1"] for seed in range(200)
    ]
    assert 0.93 <= np.mean([arm.effect_lower < 0 < arm.effect_upper for arm in found]) <= 0.985


def test_one_treated_cluster_is_no_finding():
    found = check_experiment(towns(0, n_treated=1), id_col="town").arms.loc["1"]
    assert found.finding == "unclear" and found.effect_upper - found.effect_lower > 4 * 0.4


def test_a_score_that_sorts_the_clusters_finds_nothing_in_them():
    findings = []
    for seed in range(20):
        frame = towns(seed, 3000)
        result = evaluate(frame, score_col="x_size", feature_cols=["x0", "x_size"], id_col="town")
        findings.append(result.beats_random or (result.segments.finding != "unclear").any())
        for table in (result.segments, result.deciles):
            assert not (table.observed_upper - table.observed_lower < 0.3).any()
    assert sum(findings) <= 1


@every_kind
def test_chance_differences_between_clusters_are_not_learned_but_those_within_them_are(kind):
    for seed in range(2):
        assert fit(kind, frame := towns(seed), id_col="town").predict(frame).uplift.std() < 0.05
    uplift = fit(kind, frame := towns(2, effect=0.6), id_col="town").predict(frame).uplift
    assert (uplift - 0.6 * frame.x1).std() < 0.4


@every_kind
def test_useless_arms_are_not_worth_paying_for(kind):
    random, n = np.random.default_rng(1), 16_000
    frame = features(random, n).assign(treatment=random.integers(1, 17, n) * random.integers(2, size=n))
    frame["outcome"] = random.normal(frame.x0)
    assert (allocate(fit(kind, frame).transform(frame), cost=0.04).action != "0").mean() < 0.01
    assert (check_experiment(frame, control=0).arms.effect > 0.04).any()


def test_one_good_arm_among_many_keeps_its_effect():
    random, n = np.random.default_rng(2), 16_000
    frame = features(random, n).assign(treatment=random.integers(12, size=n))
    frame["outcome"] = random.normal(0.5 * (frame.treatment == 7))
    scores = fit("tree", frame).predict(frame.head(1)).iloc[0]
    assert scores.best_arm == "7" and scores.uplift == pytest.approx(0.5, abs=0.1)


def test_shrinking_lowers_the_error_whatever_the_spread():
    random = np.random.default_rng(3)
    for spread, most in [(0, 0.2), (1, 0.75), (10, 1.02)]:
        truth = random.normal(0, spread, (300, 12))
        seen = random.normal(truth)
        means = seen.mean(axis=1, keepdims=True)
        shrunk = means + np.array([kept_shares(own, np.ones(12), 2.0) for own in seen]) * (seen - means)
        assert np.mean((shrunk - truth) ** 2) < most * np.mean((seen - truth) ** 2)


@every_kind
def test_the_predicted_gain_is_what_the_audience_earns(kind):
    random = np.random.default_rng(4)
    frame = features(random, 30_000, 8).assign(treatment=random.integers(2, size=30_000))
    frame["outcome"] = random.normal(frame.treatment * (effect := 0.25 * np.sign(frame.x0)))
    uplift = fit(kind, frame[:20_000]).predict(frame[20_000:]).uplift
    assert uplift[uplift > 0].mean() == pytest.approx(effect[20_000:][uplift > 0].mean(), rel=0.2)


@every_kind
def test_rare_large_baskets_make_no_effects_up(kind):
    for seed in range(2):
        random = np.random.default_rng(seed)
        frame = features(random, 20_000, 6).assign(treatment=random.integers(2, size=20_000))
        frame["outcome"] = (random.random(20_000) < 0.03) * random.lognormal(3, 1.5, 20_000)
        error = frame.outcome.std() * 2 / 20_000**0.5
        assert fit(kind, frame).predict(frame).uplift.std() < error / 2


@every_kind
def test_expected_outcomes_stay_within_the_outcome_s_range(kind):
    random = np.random.default_rng(5)
    frame = features(random, 3000).assign(treatment=random.integers(2, size=3000))
    frame["outcome"] = np.exp(2 * frame.x0 + frame.treatment * frame.x1) * (random.random(3000) < 0.7)
    outcomes = pd.DataFrame(fit(kind, frame).predict(4 * frame).arm_outcome.tolist()).to_numpy()
    assert 0 <= outcomes.min() < outcomes.max() <= frame.outcome.max()


@every_kind
@pytest.mark.parametrize("n_wild", [1, 3])
def test_a_few_wild_outcomes_are_reported_and_do_not_decide_the_model(kind, n_wild):
    random = np.random.default_rng(6)
    frame = features(random, 8000).assign(treatment=np.arange(8000) % 2)
    frame["outcome"] = random.normal(30 + 2 * frame.treatment * (frame.x0 > 0), 2)
    frame.loc[np.flatnonzero((frame.x0 < 0) & (frame.treatment == 1))[:n_wild], "outcome"] = 4e5
    model = fit(kind, frame)
    assert model.predict(frame).uplift.groupby(frame.x0 > 0).mean().tolist() == pytest.approx(
        [0, 2], abs=0.45
    )
    result = check_experiment(frame)
    assert result.arms.effect["1"] == pytest.approx(100 * n_wild + 1, abs=0.5)
    for note in (model.notes[0], result.notes[0]):
        assert note.startswith(f"{n_wild} row") and "400,000" in note
        assert float(re.search(r"by \+([\d.]*\d)", note)[1]) == pytest.approx(100 * n_wild, rel=0.01)


def test_experiments_drawn_at_random():
    found = pd.DataFrame(
        record for seed in range(4) for record in trial(Design.drawn(seed, 14_000), ["tree"])
    )
    assert found.covered.sum() >= 0.85 * found.intervals.sum()
    assert found.excess.max() < 2 and found.untried.sum() == 0
