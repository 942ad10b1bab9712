import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import in_blocks, mixed

import spark_uplift as su

ENDS = ["effect", "effect_lower", "effect_upper"]


@settings(max_examples=12)
@given(
    st.integers(0, 999), st.booleans(), st.sets(st.sampled_from(["id_col", "weight_col", "propensity_col"]))
)
def test_each_group_gets_what_check_experiment_gives_it_alone(seed, binary, used):
    frame = mixed(900, seed, 3, binary).assign(id=lambda x: x.id // 3, half=lambda x: x.x2 > 0)
    frame["chance"] = (frame.treatment + 2) / 9 * np.where(frame.x4 > 0, 1.05, 0.98)
    roles = {
        role: {"id_col": "id", "weight_col": "weight", "propensity_col": "chance"}[role] for role in used
    }
    found = su.group_effects(frame, "half", control=0, **roles)
    alone = pd.concat(
        su.check_experiment(rows, control=0, **roles).arms[1:] for _, rows in frame.groupby("half")
    )
    assert found[ENDS].to_numpy() == pytest.approx(alone[ENDS].to_numpy(), abs=1e-3)
    assert found.effect.tolist() == pytest.approx(alone.effect.tolist())
    assert found.lift.tolist() == pytest.approx((found.effect / found.control_outcome).tolist())
    assert (np.sign(found.lift_lower) == np.sign(found.effect_lower)).all()


def test_groups_keep_their_types_and_nulls_and_every_row():
    frame = mixed(2000).assign(day=lambda x: [datetime.date(2020, 1, 1 + i % 2) for i in x.id])
    found = su.group_effects(in_blocks(frame, 300, scattered=True), ["day", "x3", "x1"])
    sizes = frame.groupby(["day", "x3", "x1"], dropna=False).size()
    assert found.rows.tolist() == sizes.tolist() and found.day[0] == datetime.date(2020, 1, 1)
    assert found.x1.isna().any() and found.x3.isna().any()
    assert found.effect.isna().tolist() == (found.treated_rows * found.control_rows == 0).tolist()


def test_lift_has_fieller_s_interval():
    frame = mixed(3000, binary=True)
    (found,) = su.group_effects(frame, None).itertuples()
    control, treated = (rows.outcome for _, rows in frame.groupby("treatment"))
    for lift in (found.lift_lower, found.lift_upper):
        error = np.hypot(treated.sem(), (1 + lift) * control.sem())
        assert abs(treated.mean() - (1 + lift) * control.mean()) / error == pytest.approx(1.961, abs=0.002)
    centred = su.group_effects(frame.assign(outcome=frame.outcome - control.mean() + 1e-3), None)
    assert (centred.lift_lower[0], centred.lift_upper[0]) == (-np.inf, np.inf)


def test_findings_allow_for_the_number_of_groups_and_the_direction():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"shop": random.integers(200, size=40_000), "treatment": random.integers(2, size=40_000)}
    )
    frame["outcome"] = random.normal(1.0 * frame.treatment * (frame.shop == 7))
    found = su.group_effects(
        frame.assign(calls=-frame.outcome), "shop", higher_is_better=False, other_outcome_cols=["calls"]
    )
    assert (found.effect_lower * found.effect_upper > 0).sum() > 10
    clear = found.query("finding != 'unclear'")[["shop", "outcome", "finding"]]
    assert clear.to_numpy().tolist() == [[7, "outcome", "harmed"], [7, "calls", "lowered"]]


def test_features_correct_for_confounding_and_narrow_the_intervals():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=6000), "north": random.random(6000) < 0.5})
    frame["treatment"] = random.random(6000) < 0.35 + 0.2 * np.sign(frame.x) + 0.25 * frame.north
    frame["outcome"] = random.normal(5 + 2 * frame.x + frame.treatment * frame.north, 0.5)
    plain, adjusted = (
        su.group_effects(frame, "north", feature_cols=["x"], adjust=flag) for flag in (False, True)
    )
    assert adjusted.effect.tolist() == pytest.approx([0, 1], abs=0.06) and plain.effect.min() > 1
    assert adjusted.control_outcome.tolist() == pytest.approx([5, 5], abs=0.1)
    assert (adjusted.effect_upper - adjusted.effect < (plain.effect_upper - plain.effect) / 2).all()


@pytest.mark.parametrize(
    ("by", "message"),
    [
        ("id", "more than the limit of 2,000 groups"),
        ("Outcome", "cannot be in by"),
        ("x9", "There is no column 'x9'"),
        ("rows", "has a column 'rows' of its own"),
        ("lists", "cannot be in by"),
        (3, "by must be a list"),
    ],
)
def test_bad_input_is_refused(by, message):
    with pytest.raises(su.InputError, match=message):
        su.group_effects(mixed(2100).assign(rows=1, lists=[[1.0]] * 2100), by)
