import json
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta

import duckdb
import numpy as np
import pandas as pd
import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlglot
import support
from drawn_models import drawn_model
from postgres_server import PASSWORD
from psycopg import sql as composed
from sqlglot import exp

from spark_uplift import InputError, UpliftTree
from spark_uplift.bins.features import Binner, Feature, InputColumn
from spark_uplift.cli.main import main
from spark_uplift.models.sql.dialects import DIALECTS

LEVELS = (
    "O'Brien",
    "a\\b",
    "ends\\",
    "\\'; --",
    '"`',
    "${env:HOME}",
    "two\nlines",
    "é☃",
    "",
    " ",
    "$$",
    "%s{0}",
    "Köln",
    "Sa\u0303o\u00a0Paulo",
    "Hu\u00ea\u0301",  # Neither composed nor decomposed.
    "Zu\u0308rich",  # With the next, two spellings that a released model may hold apart.
    "Zürich",
)
SPELLINGS = ["Ko\u0308ln", "São Paulo", "Sa\u0303o\u202fPaulo", "Hu\u1ebf", "Hue\u0302\u0301", "\u2007"]
ARMS = ("no 'mail'", "a\\", "${env:HOME}")
TEXT = 'it\'s a "na`me".\\ ${env:HOME}'
NOON, HOUR = datetime(2024, 3, 10, 12, 0, 0, 1), 3_600_000_000
NOON_MICROS, DAY = (NOON - datetime(1970, 1, 1)) // timedelta(microseconds=1), 19_792
MOMENTS = [NOON + timedelta(hours=hours, microseconds=gap) for hours in (-1, 0, 1) for gap in (0, 1)]
# Name, kind, whether categorical, cuts, Arrow type, PostgreSQL type, and values on and around the cuts.
COLUMNS = [
    (TEXT, "string", True, LEVELS, pa.string(), "text", [*LEVELS, *SPELLINGS, "unseen", "o'brien", "a\\\\b"]),
    ("select", "number", False, (-1e-7, 0.1, 3e20), pa.float64(), "float8",
     [np.nan, np.inf, -np.inf, 0.1, np.nextafter(0.1, 1), -1e-7, 0.0, 4e20]),
    ("single", "number", False, (0.1, 0.7), pa.float32(), "float4", [0.1, 0.7, np.nan, 0.0, 1.0]),
    ("code", "number", True, (*map(float, range(40)), 40.1, np.inf), pa.float64(), "float8",
     [-0.0, 1.0, 31.0, 39.0, 40.1, 50.0, np.inf, np.nan]),
    ("Big", "integer", False, (-5, 2**60, 2**60 + 1), pa.int64(), "int8",
     [-(2**63), -5, 2**60, 2**60 + 1, 2**60 + 2]),
    ("store", "integer", True, (1, 2, 7), pa.int32(), "int4", [1, 2, 3, 7]),
    ("now_float", "integer", False, (1, 2), pa.float64(), "float8", [1.0, 1.5, 2.5, np.nan]),
    ("flag", "boolean", False, (0,), pa.bool_(), "bool", [True, False]),
    ("day", "date", False, (DAY, DAY + 1), pa.date32(), "date", [date(2024, 3, d) for d in (9, 10, 11, 12)]),
    ("seen", "timestamp", False, (NOON_MICROS, NOON_MICROS + HOUR), pa.timestamp("us", "UTC"), "timestamptz",
     [moment.replace(tzinfo=UTC) for moment in MOMENTS]),
    ("local", "timestamp", False, (NOON_MICROS, NOON_MICROS + HOUR), pa.timestamp("us"), "timestamp",
     MOMENTS),
    ("pair", "array", False, (0.5,), pa.list_(pa.float64()), "float8[]",
     [[0.0, 1.0], [1.0, np.nan], [None, 0.0]]),
]  # fmt: skip
INPUTS = tuple(InputColumn(*column[:3], width=1 + (column[1] == "array")) for column in COLUMNS)
BINNER = Binner(
    INPUTS,
    tuple(
        Feature(
            name, column.name, column.kind, column.categorical, cuts, True, i if column.width > 1 else None
        )
        for column, (_, _, _, cuts, *_) in zip(INPUTS, COLUMNS, strict=True)
        for i, name in enumerate(column.feature_names)
    ),
)
TEXT_ONLY = Binner(INPUTS[:1], BINNER.features[:1])  # So that every level has a score of its own.
MODELS = {
    "stump": dict(kind="tree", depth=0),
    "small tree": dict(kind="tree", depth=4, arms=ARMS),
    "large tree": dict(kind="tree", depth=14, arms=ARMS, seed=3),
    "small forest": dict(kind="forest", n_trees=5, depth=2, binary=False),
    "large forest": dict(kind="forest", n_trees=30, depth=5, arms=ARMS),
    "small boosting": dict(kind="identity", n_trees=8, depth=2, binary=False, seed=1),
    "small log boosting": dict(kind="log", n_trees=6, depth=2, binary=False, seed=2),
    "small boosting on text": dict(kind="identity", n_trees=8, depth=2, binner=TEXT_ONLY),
    "large boosting on text": dict(kind="identity", n_trees=200, binner=TEXT_ONLY),
    "large smooth boosting": dict(kind="logit", n_trees=70, smooth=True),
    "small smooth boosting": dict(kind="log", n_trees=3, depth=1, binary=False, smooth=True),
    "large logit boosting": dict(kind="logit", n_trees=70, arms=ARMS),
}


@pytest.fixture(scope="module")
def rows():
    random, columns = np.random.default_rng(0), {"id": pa.array(range(300))}
    for name, *_, arrow_type, _, values in COLUMNS:
        drawn = [[*values, None][i] for i in random.integers(len(values) + 1, size=300)]
        columns[name] = pa.array(drawn, arrow_type)
    return pa.table(columns)


def expected(model, rows):
    return model.predict(rows.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get))


def assert_same_scores(found, wanted, inputs):
    assert list(found.columns) == [*inputs, *wanted.columns]
    found = found.sort_values("id").reset_index(drop=True)
    assert found.best_arm.tolist() == wanted.best_arm.tolist()
    for name in wanted.columns.drop("best_arm"):
        ours, theirs = pd.DataFrame(found[name].tolist()), pd.DataFrame(wanted[name].tolist())
        assert set(ours) == set(theirs)
        np.testing.assert_allclose(ours[theirs.columns], theirs, rtol=0, atol=1e-9, equal_nan=False)


def in_duckdb(model, rows):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.register("new people", rows)
        return connection.execute(model.to_sql('"new people"', "duckdb")).df()


def in_spark(frame):
    return pd.DataFrame(frame.collect(), columns=frame.columns)


@pytest.fixture(scope="module")
def postgres(postgres_server, rows):
    with psycopg.connect(postgres_server.url, password=PASSWORD, autocommit=True) as connection:
        columns = [f"{composed.Identifier(c[0]).as_string()} {c[5]}" for c in COLUMNS]
        connection.execute(f'CREATE TEMPORARY TABLE "new people" (id int, {", ".join(columns)})')
        with connection.cursor().copy('COPY "new people" FROM STDIN') as copy:
            for row in rows.to_pylist():
                copy.write_row(list(row.values()))
        connection.execute("SET timezone = 'America/New_York'")
        yield connection


@pytest.fixture(scope="module")
def people(spark, rows, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("sql") / "rows.parquet")
    pq.write_table(rows, path)
    zone = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    spark.read.parquet(path).createOrReplaceTempView("new_people")
    yield spark.table("new_people")
    spark.catalog.dropTempView("new_people")
    spark.conf.set("spark.sql.session.timeZone", zone)


@pytest.fixture(params=MODELS)
def model(request):
    return drawn_model(**{"binner": BINNER} | MODELS[request.param])


def test_duckdb_gives_the_models_scores(model, rows):
    assert_same_scores(in_duckdb(model, rows), expected(model, rows), rows.column_names)


@pytest.mark.deployment
@pytest.mark.parametrize("conforming", ["on", "off"])
def test_postgresql_gives_the_models_scores(model, rows, postgres, conforming):
    postgres.execute(f"SET standard_conforming_strings = {conforming}")
    cursor = postgres.execute(model.to_sql('"new people"', "postgres"))
    found = pd.DataFrame(cursor.fetchall(), columns=[column.name for column in cursor.description])
    assert_same_scores(found, expected(model, rows), rows.column_names)


def test_spark_gives_the_models_scores(model, rows, spark, people):
    found = in_spark(spark.sql(model.to_sql("new_people")))
    assert_same_scores(found, expected(model, rows), rows.column_names)


def test_spark_adds_up_each_sum_once(spark, people):
    """Its optimiser merges stages, and must not copy a sum into each of its uses."""
    query = drawn_model("logit", BINNER, ARMS, n_trees=40).to_sql("new_people")
    plan = spark.sql(f"EXPLAIN {query}").head()[0]
    assert 0 < plan.count("aggregate(") <= query.count("aggregate(")


def test_spark_reads_every_control_character_as_itself(spark):
    text = "".join(f"{chr(code)}12\\{chr(code)}" for code in range(128)) + "\\u0041\\${x}"
    assert spark.sql(f"SELECT {DIALECTS['spark'].text(text)}").head()[0] == text


def test_a_column_may_have_a_name_like_the_querys_own(rows):
    model = drawn_model("tree", BINNER)
    for name in ("uplift_control", "uplift_effect0", "uplift_leaf"):
        rows = rows.append_column(name, pa.array([7.0] * len(rows)))
    assert_same_scores(in_duckdb(model, rows), expected(model, rows), rows.column_names)


@pytest.mark.parametrize("ansi", ["true", "false"])
def test_spark_gives_what_transform_does(spark, people, ansi):
    model, before = drawn_model("logit", BINNER, ARMS, n_trees=40), spark.conf.get("spark.sql.ansi.enabled")
    spark.conf.set("spark.sql.ansi.enabled", ansi)
    try:
        queried, scored = spark.sql(model.to_sql("new_people")), model.transform(people)
        assert queried.dtypes == scored.dtypes
        wanted = in_spark(scored.orderBy("id")).drop(columns=people.columns)
        assert_same_scores(in_spark(queried), wanted, people.columns)
    finally:
        spark.conf.set("spark.sql.ansi.enabled", before)


@pytest.mark.parametrize("dialect", ["spark", "postgres", "duckdb"])
def test_the_models_above_take_both_forms(dialect):
    for name, options in MODELS.items():
        query = drawn_model(**{"binner": BINNER} | options).to_sql("t", dialect)
        assert ("uplift_slots" in query) == name.startswith("large")


@pytest.mark.parametrize("fit", [support.tree, support.forest, support.boosting])
def test_trained_models_are_exported(fit):
    frame = support.mixed(3000, n_arms=3, binary=True)
    model = fit(frame, control=0, **({"prune": False} if fit is support.tree else {"num_trees": 24}))
    assert model.predict(frame).uplift.std() > 0.05
    assert_same_scores(in_duckdb(model, pa.Table.from_pandas(frame)), model.predict(frame), frame.columns)


@pytest.mark.parametrize("dialect", ["bigquery", "snowflake"])
def test_the_dialects_that_are_not_run_find_every_spelling_once_translated(dialect):
    feature, texts = BINNER.features[0], pa.array([*LEVELS, *SPELLINGS])
    value = sqlglot.transpile(DIALECTS[dialect].value(replace(feature, column="x")), dialect, "duckdb")[0]
    with duckdb.connect() as connection:
        connection.register("_uplift_input", pa.table({"x": texts}))
        found = connection.execute(f"SELECT {value.replace('NORMALIZE', 'nfc_normalize')} FROM _uplift_input")
        assert [feature.keys.index(key) + 2 for (key,) in found.fetchall()] == list(TEXT_ONLY.bin([texts])[0])


def test_duckdb_normalises_the_text_after_a_nul_too():
    feature = Feature("x", "x", "string", True, ("é", "é\0ö"))
    with duckdb.connect() as connection:
        connection.register("_uplift_input", pa.table({"x": ["e\u0301\0o\u0308", "e\u0301", None]}))
        found = connection.execute(
            f"SELECT {DIALECTS['duckdb'].value(feature)} FROM _uplift_input"
        ).fetchall()
    assert found == [("é\0ö",), ("é",), (None,)]


def test_a_hundred_arms_are_exported(rows):
    model = drawn_model("forest", BINNER, [f"arm {k}" for k in range(100)], n_trees=2, depth=1)
    assert_same_scores(in_duckdb(model, rows), expected(model, rows), rows.column_names)
    assert sqlglot.parse_one(model.to_sql("t", "snowflake"), read="snowflake").named_selects[1] == "uplift"


@pytest.mark.parametrize("dialect", ["bigquery", "snowflake"])
def test_the_dialects_that_are_not_run_parse_with_their_text_intact(dialect):
    for kind in ("tree", "logit", "forest"):
        query = drawn_model(kind, BINNER, ARMS, n_trees=10, depth=4).to_sql("crm.people", dialect)
        (parsed,) = sqlglot.parse(query, read=dialect)
        assert parsed.named_selects[1:5] == ["uplift", "best_arm", "arm_uplift", "arm_outcome"]
    assert {literal.name for literal in parsed.find_all(exp.Literal)} >= {*BINNER.features[0].keys, *ARMS}
    # sqlglot reads a dot in a BigQuery name as a separator, and BigQuery allows none.
    columns = {".".join(part.name for part in column.parts) for column in parsed.find_all(exp.Column)}
    assert f"_uplift_input.{TEXT}" in columns


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("table", ["a; DROP TABLE b", "two words", "f(1)", "(SELECT 1)", "a, b", "", None])
def test_a_table_is_a_name_and_nothing_more(dialect, table):
    with pytest.raises(InputError, match="not a table's name"):
        drawn_model("tree", BINNER).to_sql(table, dialect)


def test_an_unknown_dialect_is_refused():
    with pytest.raises(InputError, match="Did you mean 'duckdb'"):
        drawn_model("tree", BINNER).to_sql("t", "duck")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_model_that_is_too_large_is_refused(dialect):
    model = drawn_model("forest", BINNER, n_trees=20, depth=8)
    huge = replace(model, leaves=type(model.leaves).join([model.leaves] * 600, 5))
    with pytest.raises(InputError, match=f"too large for {dialect} SQL.*num_trees"):
        huge.to_sql("t", dialect)


def test_a_query_longer_than_the_warehouse_takes_is_refused():
    with pytest.raises(InputError, match="bytes, and the limit is 1,000,000"):
        drawn_model("forest", BINNER, n_trees=200, depth=6).to_sql("t", "bigquery")


def test_the_command_needs_no_spark_and_keeps_what_exists(spark, tmp_path):
    frame = support.mixed(1500).replace({"x3": {"b": "é☃"}})
    model = UpliftTree(feature_cols=["x3"], adjust=False, interval=0.9).fit(spark.createDataFrame(frame))
    model.save(str(tmp_path / "model"))
    words = ["export-sql", str(tmp_path / "model"), "--table", "people", "--dialect", "duckdb"]
    script = (
        "import sys; sys.modules['pyspark'] = None; from spark_uplift.cli.main import main; sys.exit(main())"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script, *words], env={"PYTHONIOENCODING": "ascii"}
    )
    query = model.to_sql("people", "duckdb")
    assert printed.decode() == query + "\n" and "é☃" in query and "uplift_lower" in query

    words += ["--output", str(tmp_path / "score.sql"), "--summary", str(tmp_path / "summary.json")]
    assert main(words) == 0
    assert json.loads((tmp_path / "summary.json").read_text())["result"]["bytes"] == len(printed) - 1
    assert main(words) == 2
    assert (tmp_path / "score.sql").read_bytes() == printed
