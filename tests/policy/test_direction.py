"""Outcomes where lower is better, and prefixes."""

import duckdb
import numpy as np
import pandas as pd
import pytest

from spark_uplift import InputError, UpliftTree, allocate


@pytest.fixture(scope="module")
def trial():
    """A call cuts churn where x is 1 and raises it elsewhere. A mail cuts it a little everywhere."""
    rng = np.random.default_rng(0)
    x, arm = rng.integers(2, size=9000), rng.choice(["none", "call", "mail"], 9000)
    chance = 0.5 + (arm == "call") * np.where(x, -0.35, 0.2) - (arm == "mail") * 0.15
    return pd.DataFrame({"x": x, "treatment": arm, "outcome": (rng.random(9000) < chance) * 1})


def fitted(trial, **settings):
    return UpliftTree(feature_cols=["x"], control="none", higher_is_better=False, **settings).fit(trial).local


@pytest.fixture(scope="module")
def model(trial):
    return fitted(trial)


def test_the_best_arm_lowers_the_outcome_most_and_uplift_stays_the_change(model, trial):
    scored = model.transform(trial)
    assert scored.best_arm.tolist() == np.where(trial.x, "call", "mail").tolist()
    np.testing.assert_allclose(scored.uplift, np.where(trial.x, -0.35, -0.15), atol=0.06)
    assert model.segments().best_arm.tolist() == ["mail", "call"]
    in_sql = duckdb.sql(model.with_prefix("a_").to_sql("trial", "duckdb")).df()
    for name in ("uplift", "best_arm", "lower_is_better"):
        assert in_sql[f"a_{name}"].tolist() == scored[name].tolist()


@pytest.mark.parametrize("prefix", ["", "Churn_"])
def test_the_direction_survives_a_csv_file(model, trial, tmp_path, prefix):
    scored = model.transform(trial, prefix)
    scored.to_csv(path := tmp_path / "scored.csv", index=False)
    for table in (scored, path):
        audience = allocate(table, cost=0.25, score_col=f"{prefix}uplift", conversion_cost=0)
        assert np.asarray(audience["action"]).tolist() == np.where(trial.x, "call", "none").tolist()


def test_scores_that_leave_doubt_about_their_direction_are_refused(trial):
    trial = trial[trial.treatment != "mail"]
    scored = fitted(trial).transform(trial)
    scored.attrs = {}
    for table, score_col in (
        (scored.drop(columns="lower_is_better"), "uplift"),
        (scored.assign(own=scored.uplift), "own"),
    ):
        with pytest.raises(InputError, match="Set higher_is_better"):
            allocate(table, 0.1, score_col=score_col)
        audience = allocate(table, 0.1, score_col=score_col, control="none", higher_is_better=False)
        assert (audience.action != "none").tolist() == (trial.x == 1).tolist()
    with pytest.raises(InputError, match="Leave higher_is_better out"):
        allocate(scored, 0.1, higher_is_better=True)


def test_two_models_score_one_table(model, trial):
    staying = UpliftTree(feature_cols=["x"], control="none", prefix="stay_")
    both = staying.fit(trial.assign(outcome=1 - trial.outcome)).transform(model.transform(trial))
    both.attrs = {}
    np.testing.assert_allclose(both.stay_uplift, -both.uplift, atol=0.05)
    assert allocate(both, 0.25).action.equals(allocate(both, 0.25, score_col="stay_uplift").action)
    with pytest.raises(InputError, match="prefix must be a letter"):
        model.with_prefix("a; DROP")
