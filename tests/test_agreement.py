"""On random schemas and values, every estimator fits, every score is finite, and all ways to score agree."""

from datetime import UTC, date, datetime
from decimal import Decimal
from unittest.mock import patch

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import support
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

import spark_uplift
from spark_uplift.models.sql.dialects import DIALECTS
from spark_uplift.tables.rules import quoted

N_ROWS, N_NEW = 700, 100
FLOATS = [np.nan, np.inf, -np.inf, -0.0, 0.0, 5e-324, 0.1, np.nextafter(0.1, 1), 1.7e308, -1.7e308]
MOMENTS = st.datetimes(datetime(1901, 1, 1), datetime(2200, 1, 1))
# An hour that New York's clocks skip, and one that they repeat.
HOURS = [datetime(2024, 3, 10, 2, 30), datetime(2024, 3, 10, 2, 30, 0, 1), datetime(2024, 11, 3, 1, 30)]
LEVELS = [
    "",
    " ",
    "O'Brien",
    "a\\b",
    "\\%",
    "\\u0041",
    "\x0012",
    "\a\f\v",
    "${env:HOME}",
    "é",
    "e\u0301",
    "😀",
]
# For each type of feature: its Arrow type, any values, and values that are known to be awkward.
TYPES = {
    "double": (pa.float64(), st.floats(), FLOATS),
    "float": (pa.float32(), st.floats(width=32), [0.1, np.inf, np.nan, 2.0**24]),
    "byte": (pa.int8(), st.integers(-128, 127), [-128, 0, 127]),
    "long": (pa.int64(), st.integers(-(2**63), 2**63 - 1), [-(2**63), 2**53, 2**53 + 1, 2**63 - 2, 2**63 - 1]),
    "whole": (pa.decimal128(18), st.integers(-(10**17), 10**17).map(Decimal), [Decimal(2**53 + i) for i in (0, 1)]),
    "money": (pa.decimal128(12, 2), st.decimals(-(10**9), 10**9, places=2), [Decimal("0.10"), Decimal("0.11")]),
    "boolean": (pa.bool_(), st.booleans(), [True, False]),
    "string": (pa.string(), st.text(max_size=6), LEVELS),
    "date": (pa.date32(), st.dates(date(1600, 1, 1)), [date(1969, 12, 31), date(9999, 12, 31)]),
    "local time": (pa.timestamp("us"), MOMENTS, HOURS),
    "time": (pa.timestamp("us", "UTC"), MOMENTS, [hour.replace(tzinfo=UTC) for hour in HOURS]),
    "array": (pa.list_(pa.float64()), st.lists(st.none() | st.floats(), min_size=2, max_size=2), [[np.inf, None]]),
    "vector": (pa.list_(pa.float64()), st.lists(st.floats(), min_size=1, max_size=1), [[0.0], [np.nan]]),
}  # fmt: skip
CODES = ("double", "float", "byte", "long", "whole", "money")
# Some are words that the exported query uses for itself.
NAMES = [
    "a.b",
    "a b",
    "a`b",
    'a"b',
    "a'b\\",
    "Größe",
    "${x}",
    "select",
    "uplift_x0",
    "uplift_control",
    "cut",
    "node",
]
NAMES += ["bins", "root", "step", "0"]
ARMS = [(0, 1), (False, True), (10, -1, 2), ("none", "O'Brien\\", "${x}", "a.b")]
SIZES = {
    "tree": {"prune": False, "min_samples_leaf": 8, "min_samples_arm": 2, "interval": 0.9},
    "forest": {"num_trees": 4, "max_depth": 5},
    "boosting": {"num_trees": 5, "learning_rate": 0.5},
}
NULLABLE = {pa.int64(): pd.Int64Dtype()}.get  # Otherwise pandas rounds large integers beside nulls.


@st.composite
def experiments(draw, types):
    """Rows to train on, rows to score that add unseen values and nulls, and the estimator's options."""
    random, types, arms = (
        np.random.default_rng(draw(st.integers(0, 999))),
        draw(types),
        draw(st.sampled_from(ARMS)),
    )
    names = st.sampled_from(NAMES) | st.text(
        st.characters(codec="utf-8", min_codepoint=1), min_size=1, max_size=3
    )
    names = names.filter(lambda name: name.casefold() not in ("row", "arm", "y"))
    names = draw(st.lists(names, min_size=len(types), max_size=len(types), unique_by=str.casefold))
    n, features, effect = N_ROWS + N_NEW, {}, 0
    for name, kind in zip(names, types, strict=True):
        arrow_type, anything, awkward = TYPES[kind]
        values = [*draw(st.lists(anything, min_size=1, max_size=8)), *awkward, None]
        seen = np.flatnonzero(random.random(len(values)) < 0.8)
        which = np.r_[0, random.choice(np.r_[0, seen], N_ROWS - 1), random.integers(len(values), size=N_NEW)]
        features[name] = pa.array(values, arrow_type).take(which)
        effect += random.normal(size=len(values))[which]
    arm = random.integers(len(arms), size=n)
    outcome = (arm > 0) * effect + random.normal(0, 0.2, n)
    scale = draw(st.sampled_from([None, 1.0, 1e-9, 1e9]))
    roles = {"arm": [arms[i] for i in arm], "y": outcome * scale if scale else (outcome > 0.3) * 1}
    table = pa.table({"row": np.arange(n), **features, **roles})
    options = {
        "feature_cols": names,
        "categorical_cols": [
            n for n, kind in zip(names, types, strict=True) if kind in CODES and random.random() < 0.3
        ],
        "treatment_col": "arm",
        "outcome_col": "y",
        "control": arms[0],
        "id_col": draw(st.sampled_from([None, "row"])),
        "adjust": draw(st.booleans()),
    }
    return table.slice(0, N_ROWS), table.slice(N_ROWS - N_NEW).drop_columns(list(roles)), options


def numbers(scores):
    """Every number that scoring adds, in columns."""
    maps = [pd.DataFrame(list(scores[name])).add_prefix(name) for name in ("arm_uplift", "arm_outcome")]
    return pd.concat([scores.filter(["uplift", "leaf", "uplift_lower", "uplift_upper"]), *maps], axis=1)


def assert_agree(rows, wanted):
    found = pd.DataFrame(sorted(rows, key=lambda row: row[0]), columns=["row", *wanted.columns])
    ours, theirs = numbers(found), numbers(wanted)
    assert np.isfinite(theirs.to_numpy()).all() and set(ours) == set(theirs)
    # Engines add in orders of their own, which can also tip a tie between arms.
    slack = 1e-9 * theirs.filter(like="arm_outcome").abs().max().max()
    np.testing.assert_allclose(ours[theirs.columns], theirs, rtol=1e-12, atol=slack)
    for ours, theirs, effects in zip(found.best_arm, wanted.best_arm, wanted.arm_uplift, strict=True):
        assert ours in wanted.arm_outcome[0] and abs(effects.get(ours, 0) - effects.get(theirs, 0)) <= slack


def query_of(model, dialect, form):
    with patch.object(type(DIALECTS[dialect]), "most_case_values", {"cases": 10**6, "arrays": 0}[form]):
        return model.to_sql("new_rows", dialect)


@pytest.mark.parametrize("estimator", SIZES)
@settings(max_examples=12, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(experiments(st.lists(st.sampled_from(list(TYPES)), min_size=1, max_size=4)))
def test_predict_and_duckdb_agree(estimator, experiment):
    train, new, options = experiment
    model = getattr(support, estimator)(train.to_pandas(types_mapper=NULLABLE), **options, **SIZES[estimator])
    wanted = model.predict(new.to_pandas(types_mapper=NULLABLE))
    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as connection:
        connection.register("new_rows", new)
        for form in ("cases", "arrays"):
            query = query_of(model, "duckdb", form)
            cursor = connection.execute(f'SELECT "row", {", ".join(wanted)} FROM ({query})')
            assert_agree(cursor.fetchall(), wanted)


@pytest.fixture
def in_new_york(spark):
    zone = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    yield
    spark.conf.set("spark.sql.session.timeZone", zone)
    spark.catalog.dropTempView("new_rows")


@pytest.mark.parametrize("estimator", SIZES)
@settings(max_examples=1, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
@given(experiment=experiments(st.just(list(TYPES))))
def test_transform_predict_and_spark_sql_agree(spark, in_new_york, tmp_path_factory, estimator, experiment):
    from pyspark.ml.functions import array_to_vector
    from pyspark.sql import functions as F

    train, new, options = experiment
    assume(len(set(train["arm"].to_pylist())) > 2)  # The first example is always the plainest.
    folder, vector = tmp_path_factory.mktemp("agreement"), options["feature_cols"][-1]
    pq.write_table(train, folder / "train")
    pq.write_table(new, folder / "new")

    def with_vector(name):
        array = F.col(quoted(vector))
        df = spark.read.parquet(str(folder / name))
        return df.withColumn(vector, F.when(array.isNotNull(), array_to_vector(array)))

    model = getattr(spark_uplift, f"Uplift{estimator.title()}")(**options, **SIZES[estimator]).fit(
        with_vector("train")
    )
    wanted = model.predict(new.to_pandas(types_mapper=NULLABLE))
    assert wanted.uplift.nunique() > 5
    spark.read.parquet(str(folder / "new")).createOrReplaceTempView("new_rows")
    query = query_of(model, "spark", "cases" if estimator == "forest" else "arrays")
    for scored in (model.transform(with_vector("new")), spark.sql(query)):
        assert scored.columns == [*new.column_names, *wanted.columns]
        assert_agree(scored.select("row", *wanted.columns).collect(), wanted)
