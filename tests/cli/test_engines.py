"""Which engine a command takes, and that what one engine writes the other reads."""

import json
import os
import subprocess
import sys
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spark_uplift
from spark_uplift.cli import session
from spark_uplift.tables.frames import as_table


@pytest.fixture
def reason(cli, mail, monkeypatch, tmp_path):
    """Why `train` starts Spark."""

    def start(_, why):
        raise session.SetupError(why)

    monkeypatch.setattr(session, "_start_spark", start)
    words = [
        "--input",
        mail.input,
        "--output",
        tmp_path / "model",
        "--feature-cols",
        "area",
        "--estimator",
        "tree",
    ]
    return lambda *more: cli("train", *words, *more)


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["--engine", "spark"], "--engine spark"),
        (["--master", "local[1]"], "--master"),
        (["--spark-conf", "a=b"], "--spark-conf"),
        (["--jars", "a.jar"], "--jars"),
        (["--execution", "cluster"], "--execution cluster"),
    ],
)
def test_spark_is_started_when_asked_unless_the_engine_is_local(reason, words, why):
    assert reason(*words).err == f"Error: {why}\n"
    assert reason(*words, "--engine", "local").code == 0


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["--input", "table:t"], "the input table:t"),
        (["--input", "jdbc:x://127.0.0.1/db"], "the input jdbc:"),
        (["--input", "viewfs://mount/rows"], "the input viewfs:"),
        (["--input-format", "delta"], "the input"),
        (["--input-options", "pathGlobFilter=*.pq"], "with the settings 'pathglobfilter'"),
        (["--output", "viewfs://mount/model"], "the output viewfs:"),
        (["--where", "xxhash64(id) > 0"], "XXHASH64(id) in --where"),
    ],
)
def test_spark_is_started_for_what_needs_it(reason, words, why):
    started, refused = reason(*words), reason(*words, "--engine", "local")
    assert (started.code, refused.code) == (3, 2)
    assert why in started.err and why in refused.err


@pytest.mark.parametrize("variable", ["SPARK_REMOTE", "PYSPARK_GATEWAY_PORT"])
def test_spark_is_used_where_it_is_around_the_command(parse, monkeypatch, variable):
    monkeypatch.setenv(variable, "set")
    monkeypatch.setattr(session, "_start_spark", lambda *_: "a session")
    assert session.session_for(parse("check", "--input", "in"), lambda: None) == "a session"


def test_a_running_session_is_used(spark, parse):
    assert session.session_for(parse("check", "--input", "in"), lambda: None) is spark


def test_the_whole_job_needs_neither_pyspark_nor_java(tmp_path):
    prices = "--value 10 --cost 8"
    commands = [
        "generate athey_imbens --design 2 --n 6000 --output all.csv",
        "split --input all.csv --where id<5000 --id-col id --output train.csv --test-output test.parquet",
        "check --input train.csv --feature-cols x1,x2",
        "rank-features --input train.csv --feature-cols x1,x2,x3 --output ranking.json",
        "train --input train.csv --feature-cols x1,x2,x3 --estimator tree --output model",
        "show model",
        "export-sql model --table t --output query.sql",
        f"evaluate --model model --input test.parquet {prices} --output report.html",
        f"allocate --model model --input all.csv {prices} --budget 800 --output audience.csv",
        "score --model model --input all.csv --output scores.orc",
        "demo --n 5000",
    ]
    script = f"""
import sys
sys.modules["pyspark"] = None
from spark_uplift.cli.main import main
sys.exit(any(main(command.split()) for command in {commands!r}))
"""
    env = {key: value for key, value in os.environ.items() if key.startswith(("PYTHON", "NUMBA", "HOME"))}
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "beats random targeting" in (tmp_path / "report.html").read_text()
    assert pd.read_csv(tmp_path / "audience.csv").action.sum() == 100
    scores = pd.read_orc(tmp_path / "scores.orc/part-00000.orc")
    assert scores.id.tolist() == list(range(6000)) and scores.uplift.corr(scores.true_uplift) > 0.8


def test_both_engines_split_train_and_allocate_alike(spark, cli, mail, tmp_path):
    mail.rows.drop(columns="id").to_csv(tmp_path / "in.csv", index=False, float_format="%.4f")
    found = []
    for engine, ending in (("local", "csv"), ("local", "parquet"), ("spark", "csv")):
        train, test, model, audience = (tmp_path / f"{engine}-{name}.{ending}" for name in "abcd")
        for words in (
            ["split", "--input", tmp_path / "in.csv", "--output", train, "--test-output", test],
            ["train", "--input", train, "--feature-cols", "area", "--estimator", "tree", "--output", model],
            [
                "allocate",
                "--input",
                test,
                "--model",
                model,
                "--cost",
                0.5,
                "--budget",
                10,
                "--output",
                audience,
            ],
        ):
            run = cli(*words, "--engine", engine)
            assert run.code == 0, run.err
        rows = getattr(pd, f"read_{ending}")(audience)[["outcome", "treatment", "area", "action"]]
        rows = rows.astype({"action": int}).round(3)
        found.append((repr(spark_uplift.load(model)), sorted(rows.itertuples(index=False))))
    assert found[0] == found[1] == found[2]


def test_a_model_trained_here_opens_in_spark_ml(spark, mail):
    model = spark_uplift.UpliftTreeModel.load(str(mail.model))
    assert model.getOrDefault("feature_cols") == ["area"] and repr(model) == repr(
        spark_uplift.load(mail.model)
    )


def test_what_the_scores_know_of_their_model_survives_parquet_between_engines(spark, score, tmp_path):
    for engine in ("local", "spark"):
        assert score(tmp_path / engine, "--engine", engine).code == 0
    readers = (spark.read.parquet, str)
    facts = [
        as_table(read(str(tmp_path / e))).field("uplift").facts
        for e in ("local", "spark")
        for read in readers
    ]
    assert facts[0]["arms"] == ["0", "1"] and facts == [facts[0]] * 4


def test_spark_reads_every_type_that_is_copied_here(spark, score, tmp_path):
    instant = datetime(2024, 1, 31, 23, 30, 0, 123456)
    values = {
        "area": ("north", pa.dictionary(pa.int8(), pa.string())),
        "unsigned": (2**64 - 1, pa.uint64()),
        "byte": (200, pa.uint8()),
        "nanos": (instant, pa.timestamp("ns")),
        "zoned": (instant.replace(tzinfo=UTC), pa.timestamp("us", "UTC")),
        "day": (date(2024, 2, 29), pa.date32()),
        "price": (Decimal("1.10"), pa.decimal128(9, 2)),
        "nothing": (None, pa.null()),
        "long text": ("é", pa.large_string()),
        "bytes": (b"\x00", pa.binary()),
        "nested": ({"a": [1.5]}, pa.struct({"a": pa.large_list(pa.float32())})),
        "hour": (time(9, 30), pa.time64("us")),
    }
    pq.write_table(
        pa.table({name: pa.array([one], kind) for name, (one, kind) in values.items()}), tmp_path / "in"
    )
    assert score(tmp_path / "out", "--engine", "local", source=tmp_path / "in").code == 0
    row = spark.read.parquet(str(tmp_path / "out")).first().asDict(recursive=True)
    row |= {"zoned": row["zoned"].astimezone(UTC), "hour": time.fromisoformat(row["hour"])}
    assert {name: row[name] for name in values} == {name: one for name, (one, _) in values.items()}
    assert row["arm_uplift"] == {"1": row["uplift"]}


def test_rows_that_only_this_process_reads_reach_a_table(spark, score, tmp_path):
    (tmp_path / "_in.csv").write_text("id,area,seen\n1,north,2024-01-31\n2,,\n3,south,2024-01-01\n")
    run = score("table:sent", "--where", "pmod(id, 3) > 0", source=tmp_path / "_in.csv")
    assert run.code == 0, run.err
    assert [tuple(row)[:3] for row in spark.table("sent").sort("id").collect()] == [
        (1, "north", date(2024, 1, 31)),
        (2, None, None),
    ]
    assert score("table:sent", "--overwrite", source=tmp_path / "_in.csv").code == 0
    assert json.loads(spark.table("sent").schema["uplift"].json())["metadata"]["spark_uplift"]["arms"] == [
        "0",
        "1",
    ]
    spark.sql("DROP TABLE sent")
