import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from spark_uplift import InputError, plan_test


def test_a_rate_needs_the_textbook_s_rows():
    plan = plan_test(0.05, 0.01)  # R's power.prop.test gives 8,157.7.
    assert (plan.rows, plan.control_rows, plan.total_rows) == (8159, 8159, 16318)
    assert plan_test(0.05, lift=0.2).rows == plan.rows and "8,159 rows for the treatment" in repr(plan)


@pytest.mark.parametrize(("treatments", "share", "effect"), [(1, None, 0.9), (3, None, -0.3), (2, 0.1, 0.2)])
def test_an_amount_has_the_power_of_the_noncentral_t(treatments, share, effect):
    plan = plan_test(10, effect, std=1, treatments=treatments, control_share=share, power=0.9)
    freedom, shift = (
        plan.rows + plan.control_rows - 2,
        abs(effect) / np.sqrt(1 / plan.rows + 1 / plan.control_rows),
    )
    assert stats.nct.sf(stats.t.isf(0.025 / treatments, freedom), freedom, shift) == pytest.approx(
        0.905, abs=0.006
    )
    assert plan.control_rows / plan.total_rows == pytest.approx(share or 1 / (treatments + 1), abs=0.001)


@given(st.floats(0.01, 0.9), st.integers(10**5, 10**9), st.booleans(), st.floats(0.1, 0.9))
def test_rows_and_the_least_effect_are_inverses(rate, rows, higher, share):
    effect = plan_test(rate, rows=rows, higher_is_better=higher, control_share=share).effect
    assert (effect > 0) == higher
    assert plan_test(rate, effect, control_share=share).rows == pytest.approx(rows, abs=1, rel=1e-6)


def test_a_past_table_gives_the_noise_that_features_and_ids_leave():
    random = np.random.default_rng(0)
    past = pd.DataFrame({"x": random.normal(size=8000), "id": np.arange(8000) // 8})
    past["outcome"] = random.normal(5 + past.x + random.normal(size=1000)[past.id])
    plain, quiet = plan_test(past, 0.1), plan_test(past, 0.1, feature_cols=["x"])
    assert (plain.baseline, plain.std) == pytest.approx((past.outcome.mean(), past.outcome.std()), rel=0.01)
    assert quiet.noise_removed == pytest.approx(1 / 3, abs=0.04) == 1 - quiet.rows / plain.rows
    assert plan_test(past, 0.1, id_col="id").std ** 2 == pytest.approx(2 + 8, rel=0.15)
    trial = past.assign(treatment=past.id % 2, outcome=past.outcome + 100 * (past.id % 2))
    assert plan_test(trial, lift=0.02).effect == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"baseline": 0.1}, "Give one of effect, lift and rows"),
        ({"baseline": 5, "effect": 1}, "is not a rate"),
        ({"baseline": 0.5, "effect": 0.6}, "outside 0 to 1"),
        ({"baseline": 0.5, "effect": 0}, "No experiment can show"),
        ({"baseline": 0.5, "effect": np.nan}, "effect must be from"),
        ({"baseline": 0.5, "rows": 3}, "too few to show any effect"),
        ({"baseline": 0.5, "effect": 0.1, "power": 80}, "power must be from"),
        ({"baseline": 0.5, "effect": 0.1, "feature_cols": ["x"]}, "would describe a past table"),
        ({"baseline": pd.DataFrame({"outcome": [1, 2]}), "effect": 1}, "has 2 untreated rows"),
        ({"baseline": pd.DataFrame({"outcome": [0] * 200}), "effect": 1}, "does not vary"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        plan_test(**arguments)
