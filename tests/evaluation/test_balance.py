import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from spark_uplift.bins.features import InputColumn
from spark_uplift.evaluation.balance import balance_table, follows_treatment
from spark_uplift.evaluation.sampling import binned


def features(rng, n):
    return {
        "normal": rng.normal(size=n),
        "mostly zero": np.where(rng.random(n) < 0.98, 0, rng.exponential(size=n)),
        "sometimes missing": np.where(rng.random(n) < 0.3, np.nan, 1.7e12 + rng.random(n)),
        "many levels": rng.zipf(1.3, n).astype(str).astype(object),
        "all missing": np.full(n, np.nan),
    }


def bins_of(columns):
    kinds = {name: "string" if values.dtype == object else "number" for name, values in columns.items()}
    inputs = [InputColumn(name, kind, kind == "string") for name, kind in kinds.items()]
    return binned(inputs, list(map(pa.array, columns.values())), np.ones(len(columns["normal"])))


def table_of(bins, arm, weight=1.0):
    rows = pd.DataFrame({"arm": arm.astype(int), "weight": weight, "square": weight**2})
    return balance_table(bins, rows, 2)


def test_random_assignment_rarely_looks_imbalanced():
    rng = np.random.default_rng(0)
    bins = bins_of(features(rng, 2000))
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
    assert table_of(bins_of(columns), arm).query("not balanced").index.tolist() == [name]
    assert table_of(bins_of(columns), arm, 1 / np.where(arm, chance, 1 - chance))["balanced"].all()


def test_a_funnel_step_is_told_from_a_feature():
    rng = np.random.default_rng(0)
    arm, responded, other = rng.random((3, 500)) < 0.5
    rows = pd.DataFrame({"arm": arm, "responded": responded})
    columns = (arm & other, responded * rng.random(500), responded | other, other)
    assert [follows_treatment(column, rows) for column in columns] == [True, True, True, False]
