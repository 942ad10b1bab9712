"""The files that commands write and read, with either engine."""

import gzip
import json
import os

import pandas as pd
import pytest

import spark_uplift
from spark_uplift.tables.stores import arrow_files

TEXT = 'say "hi",\nthen go'


@pytest.mark.parametrize(
    ("name", "words", "is_file"),
    [
        ("out [1].orc", [], False),
        ("out.parquet", ["--output-options", "compression=zstd"], False),
        ("out.jsonl", [], True),
        ("out.json.bz2", [], True),
        ("out.tsv.gz", [], True),
        ("out", ["--output-format", "csv"], False),
    ],
)
def test_what_is_written_reads_back(engine, score, tmp_path, name, words, is_file):
    rows = pd.DataFrame({"area": ["north", "south", "north"], "a.b": TEXT, "id": range(3)})
    rows.to_parquet(tmp_path / "in")
    assert "Wrote 3 " in score(tmp_path / name, *words, source=tmp_path / "in").out
    assert sorted(os.listdir(tmp_path)) == ["in", name] and (tmp_path / name).is_file() == is_file
    assert is_file or (tmp_path / name / "_SUCCESS").exists()
    run = score(tmp_path / "back", "--keep-cols", "area,a.b,id", source=tmp_path / name)
    assert run.code == 0, run.err
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "back")[list(rows)], rows, check_dtype=False)


def test_rows_are_written_in_the_inputs_order_whatever_the_row_groups(score, tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_files, "_ROW_GROUP_BYTES", 1)
    pd.DataFrame({"id": range(200_000, 0, -1), "area": "north"}).to_parquet(
        tmp_path / "in", row_group_size=9999
    )
    assert score(tmp_path / "out", "--where", "id % 3 != 0", source=tmp_path / "in").code == 0
    assert pd.read_parquet(tmp_path / "out", columns=["id"]).id.tolist() == [
        i for i in range(200_000, 0, -1) if i % 3
    ]


@pytest.mark.parametrize("name", ["out.parquet", "out.orc", "out.csv", "out.json"])
def test_no_rows_make_an_output_with_none(score, tmp_path, name):
    assert "Wrote 0 " in score(tmp_path / name, "--where", "false").out
    assert name != "out.parquet" or "uplift" in pd.read_parquet(tmp_path / name)


def test_a_csv_file_replaced_in_place_keeps_its_text_dialect_and_order(engine, cli, mail, score, tmp_path):
    lines = [
        "id;area;price;member;seen",
        "9;north;1,10;TRUE;2024-01-31T23:30:00-05:00",
        "007;south;N/A;FALSE;",
    ]
    for command in (["score"], ["allocate", "--cost", 0.5]):
        (path := tmp_path / "rows.csv").write_text("\n".join(lines) + "\n")
        run = cli(*command, "--model", mail.model, "--input", path, "--output", path, "--overwrite")
        assert run.code == 0, run.err
        assert [";".join(line.split(";")[:5]) for line in path.read_text().splitlines()] == lines
    assert score(tmp_path / "kept.csv", "--keep-cols", "price", source=path).code == 0
    assert [line.split(";")[0] for line in (tmp_path / "kept.csv").read_text().splitlines()] == [
        "price",
        "1,10",
        "N/A",
    ]


def test_split_and_allocate_choose_the_rows_that_python_does_and_keep_their_order(
    engine, cli, mail, tmp_path
):
    """With no id they hash whole rows, and number the copies of a row, which in Spark takes a shuffle."""
    lines = [f"{'north' if i % 3 else 'south'},{i * 7 % 40}.10" for i in range(120)]
    (source := tmp_path / "in.csv").write_text("\n".join(["area,price", *lines, ""]))
    train, test, audience = (tmp_path / f"{name}.csv" for name in "abc")
    assert cli("split", "--input", source, "--output", train, "--test-output", test).code == 0
    for path, expected in zip((train, test), spark_uplift.train_test_split(source), strict=True):
        pd.testing.assert_frame_equal(pd.read_csv(path), expected.to_pandas())

    words = ["--model", mail.model, "--cost", 0.5, "--budget", 10.5, "--output", audience]
    assert cli("allocate", "--input", source, *words).code == 0
    assert [",".join(line.split(",")[:2]) for line in audience.read_text().splitlines()[1:]] == lines
    scored = spark_uplift.UpliftTreeModel.load(mail.model).transform(source)
    expected = spark_uplift.allocate(scored, 0.5, budget=10.5).to_pandas()
    chosen = [rows.price[rows.action.astype(int) == 1].tolist() for rows in (pd.read_csv(audience), expected)]
    assert len(chosen[0]) == 21 and sorted(chosen[0]) == sorted(chosen[1])


def test_text_that_a_spreadsheet_would_run_stays_text_and_reads_back(engine, score, tmp_path):
    notes = ["=1+1", "@SUM(A1)", "+49 30 123456", "-1.5"]
    pd.DataFrame({"note": notes, "area": "north"}).to_parquet(tmp_path / "in")
    assert score(tmp_path / "out.csv", source=tmp_path / "in").code == 0
    assert pd.read_csv(tmp_path / "out.csv").note.tolist() == ["'=1+1", "'@SUM(A1)", *notes[2:]]
    assert score(tmp_path / "back", "--keep-cols", "note", source=tmp_path / "out.csv").code == 0
    assert pd.read_parquet(tmp_path / "back").note.tolist() == notes


def test_split_copies_text_to_csv_and_values_to_parquet(cli, tmp_path):
    (tmp_path / "in.csv").write_text("id,price\n" + "".join(f"{i},1.10\n" for i in range(50)))
    words = [
        "--input",
        tmp_path / "in.csv",
        "--output",
        tmp_path / "a.csv.gz",
        "--test-output",
        tmp_path / "b",
    ]
    assert cli("split", *words).code == 0
    header, *lines = gzip.decompress((tmp_path / "a.csv.gz").read_bytes()).decode().splitlines()
    held_out = pd.read_parquet(tmp_path / "b")
    assert header == ",".join(held_out) == "id,price" and set(held_out.price) == {1.1}
    assert lines == [f"{i},1.10" for i in range(50) if i not in set(held_out.id)]


def test_a_name_with_a_time_in_it_is_no_url(score, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert score("run-10:30.csv").code == 0
    assert "Wrote 600 " in score("run-10:45.csv", "--keep-cols", "id", source="run-10:30.csv").out


def test_one_file_holds_every_row_whatever_sparks_limit(spark, score, tmp_path):
    assert score(tmp_path / "out.csv", "--output-options", "maxRecordsPerFile=2").code == 0
    assert len(pd.read_csv(tmp_path / "out.csv")) == 600


def test_input_format_overrides_the_name(engine, score, tmp_path):
    (tmp_path / "rows.json").write_text("id,area\n7,north\n")
    assert score(tmp_path / "out", "--input-format", "csv", source=tmp_path / "rows.json").code == 0
    assert pd.read_parquet(tmp_path / "out").id.tolist() == [7]


def test_maps_are_json_in_a_csv_file(engine, score, tmp_path):
    score(tmp_path / "out.csv")
    first = pd.read_csv(tmp_path / "out.csv", float_precision="round_trip").iloc[0]
    assert json.loads(first.arm_uplift) == {"1": first.uplift}


@pytest.mark.parametrize("name", ["out.csv", "out.json"])
def test_a_text_output_keeps_microseconds_and_empty_columns(engine, score, tmp_path, name):
    rows = pd.DataFrame({"area": ["north"], "at": pd.Timestamp("2024-01-31 10:00:00.123456"), "blank": None})
    rows.astype({"blank": "string"}).to_parquet(tmp_path / "in", coerce_timestamps="us")
    assert score(tmp_path / name, source=tmp_path / "in").code == 0
    assert "10:00:00.123456" in (tmp_path / name).read_text() and "blank" in (tmp_path / name).read_text()


def test_nanoseconds_are_not_cut_silently(score, tmp_path):
    pd.DataFrame({"area": ["north"], "at": pd.Timestamp("2024-01-31 10:00:00.123456789")}).to_parquet(
        tmp_path / "in"
    )
    run = score(tmp_path / "out", source=tmp_path / "in")
    assert run.code == 2 and "Column 'at'" in run.err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("table:nowhere.t", "no database 'nowhere'"),
        ("table:t; DROP TABLE u", "cannot be used"),
        ("{}/notes.dat", "cannot be read as parquet"),
        ("{}/notes.json", "multiLine"),
        ("{}/notes.jsn", "does not exist"),
        ("{}/lake", "no Delta Lake"),
        ("jdbc:nodriver:db", "dbtable"),
    ],
)
def test_an_input_that_spark_cannot_read_gets_a_sentence(spark, score, tmp_path, source, message):
    (tmp_path / "notes.dat").write_text("not a table of any kind")
    (tmp_path / "notes.json").write_text('{"a": 1}\n{"a": ')
    (tmp_path / "lake/_delta_log").mkdir(parents=True)
    run = score(tmp_path / "out", source=source.format(tmp_path))
    assert run.code == 2 and message in run.err.splitlines()[-1]
