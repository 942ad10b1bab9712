import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from spark_uplift import check_experiment
from spark_uplift.evaluation.balance import follows_treatment
from spark_uplift.experiment import sample


def features(rng, n):
    return {
        "normal": rng.normal(size=n),
        "mostly zero": np.where(rng.random(n) < 0.98, 0, rng.exponential(size=n)),
        "sometimes missing": np.where(rng.random(n) < 0.3, np.nan, 1.7e12 + rng.random(n)),
        "many levels": rng.zipf(1.3, n).astype(str).astype(object),
        "all missing": np.full(n, np.nan),
    }


def table_of(columns, arm, weight=1.0, **options):
    frame = pd.DataFrame(columns).assign(treatment=arm, outcome=0.0, weight=weight)
    features = [name for name in columns if name != "id"]
    return check_experiment(
        frame, feature_cols=features, weight_col="weight", adjust=False, **options
    ).balance


def test_random_assignment_rarely_looks_imbalanced():
    rng = np.random.default_rng(0)
    bins = features(rng, 2000)
    assert sum(table_of(bins, rng.random(2000) < 0.94)["p_value"].min() < 0.05 for _ in range(100)) <= 5


@pytest.mark.parametrize(
    ("name", "favoured"),
    [
        ("normal", lambda x: abs(x) > 1),
        ("mostly zero", lambda x: x > 0),
        ("sometimes missing", np.isnan),
        ("many levels", lambda x: x == "2"),
    ],
)
def test_each_shape_of_confounding_is_found_and_its_propensity_removes_it(name, favoured):
    rng = np.random.default_rng(1)
    columns = features(rng, 10_000)
    chance = np.where(favoured(columns[name]), 0.7, 0.4)
    arm = rng.random(10_000) < chance
    assert table_of(columns, arm).query("not balanced").index.tolist() == [name]
    assert table_of(columns, arm, 1 / np.where(arm, chance, 1 - chance))["balanced"].all()


def test_a_funnel_step_is_told_from_a_feature():
    rng = np.random.default_rng(0)
    arm, responded, other = rng.random((3, 500)) < 0.5
    rows = sample.Sample(pa.table({"arm": arm, "outcome": responded * 1.0}), None, None)
    columns = (arm & other, responded * rng.random(500), responded | other, other)
    assert [follows_treatment(column, rows) for column in columns] == [True, True, True, False]


@pytest.mark.parametrize("n_values", [3, 300, 3000, 10**6])
def test_a_sample_of_repeated_rows_neither_invents_imbalance_nor_hides_it(monkeypatch, n_values):
    monkeypatch.setattr(sample, "_ROWS", 4000)
    rng, alarms = np.random.default_rng(n_values), 0
    for _ in range(20):
        x = rng.integers(0, n_values, 20_000)
        alarms += table_of({"x": x}, rng.random(len(x)) < 0.5)["p_value"].min() < 0.05
    assert alarms <= 2
    assert not table_of({"x": x}, rng.random(len(x)) < 0.3 + 0.4 * (x >= n_values / 2))["balanced"].any()
