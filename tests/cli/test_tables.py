import json
import os
from argparse import Namespace
from pathlib import Path

import pandas as pd
import pytest
from pyspark.sql import functions as F

from spark_uplift.cli.messages import cause_of, for_the_shell, without_secrets
from spark_uplift.cli.session import has_jvm
from spark_uplift.cli.tables import check_output, read_input, write_output
from spark_uplift.errors import InputError
from spark_uplift.tables.stores import paths
from spark_uplift.tables.stores.location import Location


@pytest.fixture
def args(parse):
    def args(source, output=None, *words):
        return parse("score", "--model", "model", "--input", source, "--output", output or source, *words)

    return args


def ids(spark, args):
    return sorted(row.id for row in read_input(spark, args).collect())


def failing(spark):
    return spark.range(0, 4, 1, 2).select(
        F.when(F.col("id") < 3, F.col("id")).otherwise(F.raise_error("boom")).alias("id")
    )


@pytest.mark.parametrize(
    ("name", "words", "is_file"),
    [
        ("out [1].orc", [], False),
        ("out.jsonl", [], True),
        ("out.tsv.gz", [], True),
        ("out", ["--output-format", "csv"], False),
    ],
)
def test_what_is_written_reads_back(spark, args, tmp_path, name, words, is_file):
    df = spark.range(0, 3, 1, 2).withColumn("a.b", F.lit('say "hi",\nthen go'))
    both = args(tmp_path / name, None, *words)
    assert write_output(spark, both, df) == 3
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert (tmp_path / name).is_file() == is_file
    assert [row.asDict() for row in read_input(spark, both).sort("id").collect()] == [
        row.asDict() for row in df.collect()
    ]


def test_one_file_holds_every_row_whatever_the_writers_limit(spark, args, tmp_path):
    limited = args("in", tmp_path / "out.csv", "--output-options", "maxRecordsPerFile=2")
    assert write_output(spark, limited, spark.range(5)) == len(pd.read_csv(tmp_path / "out.csv")) == 5


def test_input_format_overrides_the_name(spark, args, tmp_path):
    (tmp_path / "rows.json").write_text("id,x\n7,1\n")
    assert ids(spark, args(tmp_path / "rows.json", None, "--input-format", "csv")) == [7]


def test_each_side_has_its_own_password_variable(args, monkeypatch):
    monkeypatch.setenv("WRITERS", "w")
    given = args("jdbc:x://a", "jdbc:x://b", "--output-password-env", "WRITERS")
    assert [Location.of(given, side).options.get("password") for side in ("input", "output")] == [None, "w"]


def test_a_private_file_replaced_by_a_folder_stays_private(spark, args, tmp_path):
    (tmp_path / "out.parquet").touch(0o600)
    write_output(spark, args("in", tmp_path / "out.parquet", "--overwrite"), spark.range(2))
    assert (tmp_path / "out.parquet").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(("old", "new"), [("orc", ".orc"), ("csv", ".csv"), ("text", ".parquet")])
def test_a_replaced_table_keeps_its_format_if_that_can_hold_the_rows(spark, args, old, new):
    spark.sql("SELECT 'a' AS v").write.format(old).saveAsTable("formatted")
    scored = spark.range(2).selectExpr("id", "map('a', 1D) AS arm_uplift")
    assert write_output(spark, args("in", "table:formatted", "--overwrite"), scored) == 2
    assert {Path(name).suffix for name in spark.table("formatted").inputFiles()} == {new}
    spark.sql("DROP TABLE formatted")


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("rows", "pathGlobFilter=2024*"),
        ("rows", "mode=DROPMALFORMED"),
        ("jdbc:x://db", "query=SELECT id FROM t"),
    ],
)
def test_an_input_that_was_read_in_part_is_not_replaced(args, name, option):
    given = args(name, None, "--overwrite", "--input-options", option, "--output-options", "dbtable=t")
    with pytest.raises(InputError, match="would lack some of its rows"):
        check_output(None, given, holds_input=True)


def test_maps_are_json_in_a_csv_file(spark, args, tmp_path):
    df = spark.range(1).withColumn("arm_uplift", F.create_map(F.lit("O'Brien"), F.lit(0.5)))
    write_output(spark, args("in", tmp_path / "out.csv"), df)
    assert json.loads(pd.read_csv(tmp_path / "out.csv").arm_uplift[0]) == {"O'Brien": 0.5}


@pytest.mark.parametrize("place", ["folder", "folder without exchange", "remote folder", "table"])
def test_an_output_is_replaced_only_when_asked_and_only_by_a_whole_one(
    spark, args, tmp_path, monkeypatch, place
):
    name = "table:replaced_by_cli" if place == "table" else tmp_path / "out"
    if place == "folder without exchange":
        monkeypatch.setattr(paths, "_exchange", lambda *_: False)
    if place == "remote folder":
        if not has_jvm(spark):
            pytest.skip("Spark Connect cannot rename")
        monkeypatch.setattr(paths, "on_this_machine", lambda *_: None)  # Hadoop's own calls do the work.
    plain, replacing = args(name), args(name, None, "--overwrite")
    write_output(spark, plain, spark.range(2))
    with pytest.raises(InputError, match=r"exists.*--overwrite"):
        write_output(spark, plain, spark.range(5))
    with pytest.raises(Exception, match="boom"):
        write_output(spark, replacing, failing(spark))
    assert (
        write_output(spark, replacing, read_input(spark, plain).select((F.col("id") + 10).alias("id"))) == 2
    )
    assert ids(spark, plain) == [10, 11]
    if place == "table":
        assert not [table for table in spark.catalog.listTables() if table.name.startswith("spark_uplift_")]
        spark.sql("DROP TABLE replaced_by_cli")
    else:
        assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("source", "output"),
    [("data/in", "data"), ("data", "data/out"), ("data/*.csv", "data"), ("data/*.csv", "data/scores.csv")],
)
def test_overwrite_never_takes_the_input_with_it(spark, args, tmp_path, source, output):
    with pytest.raises(InputError, match="the input"):
        check_output(spark, args(tmp_path / source, tmp_path / output, "--overwrite"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("table:nowhere.t", "no database 'nowhere'"),
        ("table:t; DROP TABLE u", "cannot be used"),
        ("{}/notes.dat", "cannot be read as parquet.*--input-format"),
        ("{}/notes.json", "cannot be read as json.*multiLine"),
        ("{}/lake", "no Delta Lake"),
        ("jdbc:postgresql://127.0.0.1/db?password=x", "environment variable SPARK_UPLIFT_JDBC_PASSWORD"),
        ("jdbc:nodriver:db", "dbtable"),
    ],
)
def test_an_input_that_cannot_be_read_gets_a_sentence(spark, args, tmp_path, source, message):
    (tmp_path / "notes.dat").write_text("not a table of any kind")
    (tmp_path / "notes.json").write_text('{"a": 1}\n{"a": ')
    (tmp_path / "lake/_delta_log").mkdir(parents=True)
    with pytest.raises(InputError, match=message) as refusal:
        read_input(spark, args(source.format(tmp_path)))
    assert "\n" not in str(refusal.value)


def test_secrets_are_masked(monkeypatch):
    monkeypatch.setenv("PW", "s3cret!")
    text = "s3cret! in jdbc:x://me:hunter2@db:5432/a?Password=hunter2&ssl=1 for s3a://bucket/a@b/c"
    masked = "*** in jdbc:x://me:***@db:5432/a?Password=***&ssl=1 for s3a://bucket/a@b/c"
    assert without_secrets(text, Namespace(input_password_env="PW")) == masked


def test_a_trace_is_cut_to_its_root_cause():
    trace = (
        "An error occurred while calling o1.save.\n: org.x.SparkException: Job aborted.\n\tat a.b(C.scala)\n"
    )
    assert (
        cause_of(RuntimeError(trace + "Caused by: java.io.IOException: Disk full\n\tat d.e")) == "Disk full"
    )


@pytest.mark.parametrize(
    "name",
    [
        "jdbc:oracle:thin:me/hunter2@127.0.0.1:1/db",
        "jdbc:mysql://me:hunter2@localhost",
        "jdbc:mysql://me:a@b/hunter2@localhost/db",
        "jdbc:sqlserver://localhost;password = {a;hunter2}",
        "s3a://key:a/hunter2@bucket/scores",
    ],
)
def test_a_password_in_a_name_is_refused_and_masked(args, name):
    with pytest.raises(InputError, match="Take the password out of the output"):
        args("in", name)
    assert "hunter2" not in without_secrets(f"{name} cannot be used", Namespace())


@pytest.mark.parametrize(
    "name", ["jdbc:sqlserver://db:1433;user=me@db", "hdfs://db:8020/me@db", "abfss://a@b/c", "data/token=7"]
)
def test_a_name_with_no_password_is_taken(args, name):
    assert args(name).input == name


def test_secret_settings_are_not_repeated_in_errors(args):
    with pytest.raises(InputError) as refusal:
        args("in", "out", "--input-options", "password", "hunter2")
    assert "hunter2" not in str(refusal.value)
    assert without_secrets("bad: t0k", Namespace(input_options={"accessToken": "t0k"})) == "bad: ***"


def test_a_second_condition_narrows_the_first(args):
    assert args("in", "out", "--where", "a OR b", "--where", "c").where == "(a OR b) AND (c)"
    name = "df.filter('x')"
    sentence = f"Column {name!r} is null. Leave them out with df.filter('b')."
    assert (
        for_the_shell(sentence, "a") == f"Column {name!r} is null. Leave them out with --where '(a) AND b'."
    )


@pytest.mark.parametrize(
    ("output", "words", "message"),
    [
        ("in.csv", ["--where", "id > 1"], "would lack some of its rows"),
        ("out.xlsx", [], "cannot write"),
        ("pipe", [], "pipe or a device"),
    ],
)
def test_outputs_that_overwrite_does_not_allow(spark, args, tmp_path, output, words, message):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match=message):
        check_output(
            spark, args(tmp_path / "in.csv", tmp_path / output, "--overwrite", *words), holds_input=True
        )


@pytest.mark.parametrize("name", ["out.csv", "out.json"])
def test_a_text_output_keeps_microseconds_empty_columns_and_its_permissions(spark, args, tmp_path, name):
    (tmp_path / name).touch(0o600)
    df = spark.sql("SELECT TIMESTAMP_NTZ '2024-01-31 10:00:00.123456' AS at, string(NULL) AS blank")
    write_output(spark, args("in", tmp_path / name, "--overwrite"), df)
    text = (tmp_path / name).read_text()
    assert "10:00:00.123456" in text and "blank" in text
    assert (tmp_path / name).stat().st_mode & 0o777 == 0o600


def test_the_old_output_stays_when_the_executors_write_to_disks_of_their_own(tmp_path):
    def write_only_the_success_mark(name):
        Path(name.removeprefix("file:")).mkdir(parents=True)
        Path(name.removeprefix("file:"), "_SUCCESS").touch()

    (tmp_path / "out").write_text("old")
    with pytest.raises(InputError, match="do not share"):
        paths._write_locally(tmp_path / "out", write_only_the_success_mark, one_file=False)
    assert (tmp_path / "out").read_text() == "old"


def test_the_librarys_advice_to_hold_rows_out_names_the_command():
    assert for_the_shell("Hold some out with train_test_split.") == "Hold some out with spark-uplift split."
