import csv
import gzip
import io
import warnings
from datetime import date

import pyarrow as pa
import pytest

from spark_uplift.errors import InputError
from spark_uplift.tables.stores.local import open_local, read_local
from spark_uplift.tables.text.dialect import Dialect
from spark_uplift.tables.text.formulas import guarded
from spark_uplift.tables.text.remote import read_csv, with_needed_types
from spark_uplift.tables.text.writer import for_spark

ROLES = {"x.y": "feature", "day": "feature", "v": "array"}
PLAIN = "Report\nid;x.y;day;city;vip;v\n" + "".join(
    f"{i};{i},5 €;{i % 28 + 1}/01/2026 10:30;{'Köln' if i > 500 else 'Bonn'};TRUE;[1,2]\n" for i in range(600)
)
FILES = {
    "split.csv": PLAIN.encode("cp1252"),
    "whole.csv": (PLAIN.replace("Bonn", '"two\r\nlines"') + ";;;;;\nTotal;5\n").encode(),
    "totals.csv": (PLAIN + "Total;5\n").encode(),
    "big-endian.csv": ("\ufeff" + PLAIN).encode("utf-16-be"),
    "wide.csv.gz": gzip.compress(PLAIN.replace("\n", "\r\n").encode("utf-16")),
}


@pytest.fixture
def small_splits(spark):
    spark.conf.set("spark.sql.files.maxPartitionBytes", "9000")
    yield
    spark.conf.unset("spark.sql.files.maxPartitionBytes")


@pytest.mark.parametrize("name", FILES)
def test_spark_gives_the_rows_notes_and_dialect_of_a_local_read(spark, small_splits, saved, name):
    folder = saved(FILES[name], f"data/wave=a b/{name}").parents[1]
    with warnings.catch_warnings(record=True, action="always") as notes:
        local = read_local(folder, ROLES, keep_text=True)
        n_local = len(notes)
        remote = read_csv(spark, str(folder), ROLES, keep_text=True)
    assert sum(note.category is UserWarning for note in notes) == 2 * n_local > 0
    assert [row.asDict() for row in remote.table.df.collect()] == local.table.to_native().to_pylist()
    n_tasks = remote.table.df.selectExpr("spark_partition_id()").distinct().count()
    assert (n_tasks > 1) == (name in ("split.csv", "totals.csv"))
    assert (remote.texts, remote.dialect.sep, remote.dialect.decimal) == (local.texts, ";", ",")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n3,4\n5\n", "'5' does not have the header's 2 fields"),
        ("id,x,ID\n1,2,3\n", "only in letter case"),
    ],
)
def test_a_refusal_is_one_sentence(spark, saved, content, message):
    with pytest.raises(InputError, match=message):
        read_csv(spark, str(saved(content)))


def test_json_gets_the_types_that_it_cannot_state(spark, saved):
    path = saved(
        '{"n": 1.5, "day": "2024-01-31", "a.b": "7"}\n{"n": "NA", "day": null, "a.b": "8"}\n', "data.json"
    )
    df = with_needed_types(spark.read.json(str(path)), {"n": "feature", "day": "date"})
    assert [tuple(row) for row in df.collect()] == [("7", date(2024, 1, 31), 1.5), ("8", None, None)]


def test_spark_guards_the_formulas_that_the_local_writer_guards(spark, tmp_path):
    texts = ["=1+1", "@SUM(A1)", "-2+3", "'=1", "-5", "+49 (30) 123-456", "-1\u202f204,5 €", 'a;"b"', "-5\n"]
    df = spark.createDataFrame([(text, -0.5) for text in texts], "`a.b` string, n double").coalesce(1)
    flat, options = for_spark(df, Dialect(sep=";", decimal=","))
    flat.write.options(**options).csv(str(tmp_path / "out"))
    [part] = (tmp_path / "out").glob("part-*")
    rows = list(csv.reader(io.StringIO(part.read_text("utf-8")), delimiter=";"))
    assert rows[1:] == [[text, "-0,5"] for text in guarded(pa.array(texts)).to_pylist()]
    assert open_local(tmp_path / "out").to_native().to_pydict() == {"a.b": texts, "n": [-0.5] * len(texts)}
