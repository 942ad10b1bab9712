"""What all the generators promise."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from spark_uplift import InputError
from spark_uplift.datasets import GENERATORS, local, nie_wager, tables
from spark_uplift.datasets.draws import Draws

every_generator = pytest.mark.parametrize("name", GENERATORS)


@every_generator
def test_rows_depend_on_neither_the_batch_nor_the_size(name, monkeypatch):
    whole = local(name, 300, seed=3)
    monkeypatch.setattr(tables, "_ROWS_PER_BATCH", 7)
    pd.testing.assert_frame_equal(local(name, 50, seed=3), whole.head(50), check_exact=True)


@every_generator
def test_spark_gives_the_local_rows_for_any_partitioning(spark, name):
    expected = local(name, 200, seed=-5)
    for partitions in (1, 3):
        rows = GENERATORS[name](spark, 200, seed=-5, partitions=partitions).collect()
        found = pd.DataFrame(sorted(rows), columns=rows[0].__fields__)
        pd.testing.assert_frame_equal(found, expected, check_exact=True, check_dtype=False)


@every_generator
def test_another_seed_shares_no_row(name):
    first, second = (local(name, 500, seed=seed).drop(columns="id") for seed in (0, 1))
    assert first.merge(second).empty


@every_generator
def test_an_empty_table_keeps_its_columns(name):
    pd.testing.assert_frame_equal(local(name, 0), local(name, 1).head(0))


def test_draws_have_their_distributions_and_are_unrelated():
    ids = np.arange(100_000)
    draws, next_seed = Draws(ids, 0), Draws(ids, 1)
    uniforms = [draws.uniform(), draws.uniform(), next_seed.uniform()]
    normals = [draws.normal(), draws.normal(), next_seed.normal()]
    assert all(stats.kstest(column, "uniform").pvalue > 1e-3 for column in uniforms)
    assert all(stats.kstest(column, "norm").pvalue > 1e-3 for column in normals)
    columns = [*uniforms, *normals, np.roll(uniforms[0], 1), normals[0] ** 2, ids]
    assert np.abs(np.corrcoef(columns) - np.eye(len(columns))).max() < 0.013


def test_local_tables_need_no_pyspark():
    code = (
        "import sys; sys.modules['pyspark'] = None; from spark_uplift.datasets import local;"
        "assert len(local('nie_wager', 5)) == 5"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("name", "n", "options", "message"),
    [
        ("nie-wager", 5, {}, "Did you mean 'nie_wager'"),
        ("nie_wager", 5, {"nois": 1}, "Did you mean 'noise'"),
        ("nie_wager", -1, {}, "n must be from 0"),
        ("nie_wager", 1e3, {}, "n must be a whole number"),
        ("nie_wager", 10**10, {}, "generate the table in Spark"),
        ("nie_wager", 5, {"setup": "E"}, "setup must be"),
        ("nie_wager", 5, {"n_features": 4}, "n_features must be from 5"),
        ("nie_wager", 5, {"noise": float("nan")}, "noise must be from 0"),
        ("nie_wager", 5, {"partitions": 0}, "partitions must be from 1"),
        ("athey_imbens", 5, {"design": 4}, "design must be from 1 to 3"),
        ("cts", 5, {"structure_seed": "a"}, "structure_seed must be a whole number"),
        ("criteo_like", 5, {"seed": 2**64}, "seed must be from"),
        ("logistic", 5, {"effects": 0.1}, "effects must list"),
        ("logistic", 5, {"effects": []}, "effects must list"),
        ("logistic", 5, {"effects": [-0.3]}, "give a rate of -0.1"),
        ("logistic", 5, {"n_irrelevant": 5_000}, "5,016 features"),
    ],
)
def test_bad_options_are_named(name, n, options, message):
    with pytest.raises(InputError, match=message):
        local(name, n, **options)


def test_a_missing_session_points_to_local():
    with pytest.raises(InputError, match=r"datasets\.local"):
        nie_wager(None, 10)
