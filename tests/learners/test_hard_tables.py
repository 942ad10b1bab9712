"""Tables that break uplift tools, on all three estimators with their defaults."""

import numpy as np
import pandas as pd
import pytest
import support
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_uplift import InputError
from spark_uplift.models.archive import from_bytes, to_bytes

KINDS = {"tree": {}, "forest": {"num_trees": 20}, "boosting": {"num_trees": 12}}
every_kind = pytest.mark.parametrize("kind", KINDS)


def fit(kind, frame, **options):
    return getattr(support, kind)(frame, **KINDS[kind], **options)


def experiment(x, responsive, seed=0, level=0.0):
    """The effect is 1 on the responsive rows and 0 on the others."""
    random = np.random.default_rng(seed)
    treatment = random.integers(2, size=len(x))
    outcome = level + treatment * responsive + random.normal(0, 0.3, len(x))
    return pd.DataFrame({"x1": x, "treatment": treatment, "outcome": outcome})


def _features():
    random, n = np.random.default_rng(1), 16_000
    uniform = random.uniform(size=n)
    rare = np.where(uniform < 0.98, 0, random.uniform(1, 2, n))
    levels = np.where(uniform < 0.4, "", random.integers(10_000, size=n).astype(str)).astype(object)
    return {
        "nulls": (np.where(uniform < 0.3, np.nan, uniform), uniform < 0.3),
        "infinities": (
            np.where(uniform < 0.3, np.inf, np.where(uniform > 0.8, -np.inf, uniform)),
            uniform < 0.3,
        ),
        "one value in 98%": (rare, rare > 0),
        "epoch milliseconds": (1_700_000_000_000 + (uniform * 100).astype(int), uniform < 0.5),
        "beyond 2**53": (2**62 + (uniform * 10).astype(int), uniform < 0.5),
        "10,000 levels and the empty string": (levels, uniform < 0.4),
        "two distinct values": (uniform < 0.5, uniform < 0.5),
    }


@every_kind
@pytest.mark.parametrize("name", _features())
def test_the_responsive_rows_are_found(kind, name):
    x, responsive = _features()[name]
    frame = experiment(x, responsive)
    uplift = fit(kind, frame).predict(frame).uplift
    assert uplift[~responsive].mean() == pytest.approx(0, abs=0.07)
    assert uplift[responsive].mean() == pytest.approx(1, abs=0.25)


@every_kind
def test_a_huge_mean_loses_no_effect(kind):
    x = np.random.default_rng(2).uniform(size=4000)
    frame = experiment(x, x > 0.5, level=1e9)
    assert np.abs(fit(kind, frame).predict(frame).uplift - (x > 0.5)).mean() < 0.08


@every_kind
@pytest.mark.parametrize("row", range(2))
def test_one_wild_outcome_overflows_nothing_at_any_scale(kind, row):
    x = np.random.default_rng(3).integers(4, size=8000)
    frame = experiment(x, x == 3, level=10)
    frame.loc[np.flatnonzero(x == 0)[row], "outcome"] = 1e9
    frame["id"] = frame.index
    uplift = fit(kind, frame, id_col="id").predict(frame).uplift
    assert np.isfinite(uplift).all() and uplift.abs().max() < 1e9 / 200
    scaled = frame.assign(outcome=frame.outcome * 2.0**-60)
    np.testing.assert_allclose(
        fit(kind, scaled, id_col="id").predict(frame).uplift * 2.0**60, uplift, rtol=1e-6
    )


@every_kind
def test_nulls_and_levels_first_seen_at_scoring_get_effects_in_the_known_range(kind):
    x = np.random.default_rng(5).uniform(size=4000)
    frame = experiment(x, x > 0.3).assign(x2=np.where(x > 0.3, "high", "low"))
    uplift = (
        fit(kind, frame)
        .predict(pd.DataFrame({"x1": [np.nan, 0.9, np.nan], "x2": ["new", None, None]}))
        .uplift
    )
    assert uplift.between(-0.1, 1.1).all()


@every_kind
def test_duplicates_without_an_id_bias_no_effect(kind):
    random, x = np.random.default_rng(6), np.arange(24_000) % 3
    frame = pd.DataFrame({"x1": x, "treatment": random.integers(2, size=len(x))})
    frame["outcome"] = random.uniform(size=len(x)) < 0.2 + 0.2 * x * frame.treatment
    assert fit(kind, frame).predict(frame.head(3)).uplift.tolist() == pytest.approx([0, 0.2, 0.4], abs=0.04)


@pytest.mark.parametrize("kind", ["tree", "forest"])
def test_a_tiny_arm_does_not_hide_what_the_others_show(kind):
    x = np.random.default_rng(9).uniform(size=6000)
    frame = experiment(x, x > 0.5)
    frame.loc[:59, "treatment"] = 2
    effects = pd.DataFrame(fit(kind, frame, control=0).predict(frame).arm_uplift.tolist())
    assert np.abs(effects["1"] - (x > 0.5)).mean() < 0.08


@pytest.mark.parametrize("row", range(4))
def test_one_wild_outcome_does_not_blur_a_tree_s_other_leaves(row):
    random = np.random.default_rng(3)
    x = random.integers(4, size=8000)
    frame = experiment(x, x == 3, level=10)
    frame.loc[np.flatnonzero(x == 0)[row], "outcome"] = 1e9
    scores = fit("tree", frame, prune=False, interval=0.95).predict(frame)[x == 3]
    assert scores.uplift.mean() == pytest.approx(1, abs=0.1)
    assert (scores.uplift_upper - scores.uplift_lower).max() < 0.2


@every_kind
@pytest.mark.parametrize(
    ("shares", "rates"),
    [
        ([0.06, 0.94], [0.05, 0.08]),
        ([0.04] * 25, [0.002] * 25),
        ([0.5, 0.5], [0, 0.03]),
        ([0.5, 0.5], [0, 0]),
    ],
    ids=["94/6", "25 arms at 0.2%", "no events in control", "no events"],
)
def test_scarce_events_give_sane_effects(kind, shares, rates):
    random = np.random.default_rng(4)
    arm = random.choice(len(shares), 12_000, p=shares)
    frame = pd.DataFrame({"x1": random.normal(size=len(arm)), "x2": random.integers(5, size=len(arm))})
    frame = frame.assign(treatment=arm, outcome=random.uniform(size=len(arm)) < np.take(rates, arm))
    scores = fit(kind, frame, control=0).predict(frame.head(2000))
    outcomes = pd.DataFrame(scores.arm_outcome.tolist())
    assert ((outcomes >= 0) & (outcomes <= 1)).all(axis=None)
    assert outcomes.mean().tolist() == pytest.approx(
        frame.groupby("treatment").outcome.mean().tolist(), abs=0.012
    )


VALUES = {
    "float64": st.floats() | st.none(),
    "Int64": st.integers(-(2**63), 2**63 - 1) | st.none(),
    "boolean": st.booleans() | st.none(),
    "object": st.text(st.characters(codec="utf-8"), max_size=3) | st.none(),
}


@every_kind
@settings(max_examples=25)
@given(
    data=st.data(), n=st.sampled_from([6, 40, 150, 400]), n_arms=st.integers(2, 3), seed=st.integers(0, 99)
)
def test_any_table_gives_finite_scores_or_a_clear_error(kind, data, n, n_arms, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"treatment": np.arange(n) % n_arms})
    for i, dtype in enumerate(data.draw(st.lists(st.sampled_from(list(VALUES)), min_size=1, max_size=3))):
        pool = pd.array(data.draw(st.lists(VALUES[dtype], min_size=1, max_size=8)), dtype)
        frame[f"x{i}"] = pool.take(random.integers(len(pool), size=n))
        if frame[f"x{i}"].isna().all():
            frame[f"x{i}"] = np.nan
    outcomes = data.draw(st.just([0, 1]) | st.lists(st.floats(-1e20, 1e20), min_size=1, max_size=4))
    frame["outcome"] = random.choice(outcomes, n)
    try:
        model = from_bytes(to_bytes(fit(kind, frame, control=0)))
    except InputError as error:
        assert n <= 40 and "too few units" in str(error)
        return
    scores = model.predict(frame)
    assert np.isfinite(pd.DataFrame(scores.arm_outcome.tolist()).assign(uplift=scores.uplift)).all(axis=None)
    assert str(model)
