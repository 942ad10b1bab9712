"""The rule for replacing an output, on the tables of Spark's catalog."""

from pathlib import Path
from unittest.mock import MagicMock

import pytest

from spark_uplift.errors import InputError
from spark_uplift.tables.stores import catalog
from spark_uplift.tables.stores.dataframes import Rows
from spark_uplift.tables.stores.location import Location
from spark_uplift.tables.stores.replacement import replace
from spark_uplift.tables.stores.versioned import Versioned


@pytest.fixture
def rows(spark, mail):
    """The experiment, with a database that is dropped afterwards."""
    spark.sql("CREATE DATABASE crm")
    yield spark.read.parquet(str(mail.input))
    spark.sql("DROP DATABASE crm CASCADE")


def tables(spark):
    return sorted(table.name for table in spark.catalog.listTables("crm") if not table.isTemporary)


def test_a_table_is_replaced_only_when_asked_and_only_by_a_whole_one(spark, cli, score, rows):
    name = "spark_catalog.crm.scores"
    assert score(f"table:{name}", "--where", "id < 2").code == 0
    assert "exists. Add --overwrite" in score(f"table:{name}").err
    assert (
        "boom"
        in score(f"table:{name}", "--overwrite", "--where", "if(id < 9, true, raise_error('boom'))").err
    )
    run = cli(
        "allocate", "--input", f"table:{name}", "--output", f"table:{name}", "--cost", 0.5, "--overwrite"
    )
    assert run.code == 0, run.err
    assert sorted(row.id for row in spark.table(name).select("id", "action").collect()) == [0, 1]
    assert tables(spark) == ["scores"]


@pytest.mark.parametrize(("old", "new"), [("csv", ".csv"), ("text", ".parquet")])
def test_a_replaced_table_keeps_its_format_if_that_can_hold_the_rows(spark, score, rows, old, new):
    rows.select("area").write.format(old).saveAsTable("crm.scores")
    assert "Wrote 600 " in score("table:crm.scores", "--overwrite").out
    assert {Path(name).suffix for name in spark.table("crm.scores").inputFiles()} == {new}


def test_a_replaced_table_keeps_its_partitions_and_buckets(spark, score, rows):
    rows.filter("area = 'south'").write.partitionBy("area").bucketBy(2, "id").sortBy("id").saveAsTable(
        "crm.scores"
    )
    assert (
        "laid out by the column 'area'" in score("table:crm.scores", "--overwrite", "--keep-cols", "id").err
    )
    assert score("table:crm.scores", "--overwrite").code == 0 and tables(spark) == ["scores"]
    assert [row[0] for row in spark.sql("SHOW PARTITIONS crm.scores").collect()] == [
        "area=north",
        "area=south",
    ]
    assert [column.name for column in spark.catalog.listColumns("crm.scores") if column.isBucket] == ["id"]
    assert spark.table("crm.scores").filter("uplift IS NOT NULL").count() == 600


def test_a_partitioned_external_table_is_replaced_neither_by_name_nor_by_path(spark, score, rows, tmp_path):
    rows.write.partitionBy("area").option("path", str(tmp_path / "ext")).saveAsTable("crm.ext")
    assert "external table" in score("table:crm.ext", "--overwrite").err
    assert "is partitioned" in score(tmp_path / "ext", "--overwrite").err
    assert spark.table("crm.ext").count() == 600


def test_no_spelling_lets_an_output_replace_what_is_read(spark, cli, rows, tmp_path):
    rows.write.saveAsTable("crm.managed")
    rows.write.option("path", str(tmp_path / "ext")).saveAsTable("crm.ext")
    spark.sql("CREATE VIEW crm.some AS SELECT * FROM crm.managed WHERE id < 10")
    folder = catalog.described(spark, "crm.managed")["Location"]
    for read, train, test, message in [
        ("table:crm.managed", "table:spark_catalog.CRM.`Managed`", "table:crm.b", "is the input"),
        ("table:crm.managed", "table:crm.Part", "table:spark_catalog.crm.part", "two separate"),
        ("table:crm.ext", tmp_path / "ext", tmp_path / "b", "holds the input"),
        ("table:crm.ext", tmp_path / "ext/a", tmp_path / "b", "is inside the input"),
        (folder, "table:crm.managed", "table:crm.b", "holds the input"),
        ("table:crm.some", "table:crm.managed", "table:crm.b", "holds the input"),
        ("table:crm.ext", "table:crm.managed", folder, "two separate"),
    ]:
        run = cli("split", "--input", read, "--output", train, "--test-output", test, "--overwrite")
        assert message in run.err, (read, train)
    assert spark.table("crm.managed").count() == spark.table("crm.ext").count() == 600


def test_split_changes_both_tables_or_neither(spark, cli, mail, rows, monkeypatch):
    def split(seed):
        words = [
            "--output",
            "table:crm.train",
            "--test-output",
            "table:crm.test",
            "--id-col",
            "id",
            "--overwrite",
        ]
        code = cli("split", "--input", mail.input, *words, "--seed", seed).code
        return code, [{row.id for row in spark.table(f"crm.{name}").collect()} for name in ("train", "test")]

    rename, (_, before), broken = catalog._Catalog.rename, split(1), []

    def breaking(store, name, to):
        if to == "crm.test" and not broken:
            broken.append(name)
            raise KeyboardInterrupt
        rename(store, name, to)

    monkeypatch.setattr(catalog._Catalog, "rename", breaking)
    assert split(2) == (130, before) and tables(spark) == ["test", "train"]
    code, (train, test) = split(2)
    assert code == 0 and train != before[0] and sorted([*train, *test]) == list(range(600))


def test_a_catalog_that_cannot_rename_takes_new_tables_and_refuses_to_replace(
    spark, score, rows, monkeypatch
):
    def refuse(*_):
        raise RuntimeError("Table rename is not supported")

    monkeypatch.setattr(catalog._Catalog, "rename", refuse)
    assert score("table:crm.scores").code == 0
    run = score("table:crm.scores", "--overwrite", source="absent")
    assert run.code == 2 and "refuses a rename" in run.err and tables(spark) == ["scores"]


def versioned(file_format, name, calls):
    """A stand-in for a session, since no Delta Lake or Iceberg is installed. `calls` records what it is told."""
    calls.sql.return_value.first.return_value = {"version": 7}
    writer = getattr(calls, name).df.write.format.return_value
    writer.options.return_value = writer.mode.return_value = writer
    output = Versioned(calls, Location("output", f"table:{name}"), file_format, lambda: file_format)
    return output, Rows(getattr(calls, name)), writer


def test_delta_is_replaced_whole_whatever_the_sessions_overwrite_mode():
    pytest.importorskip("pyspark")
    output, content, writer = versioned("delta", "scores", MagicMock())
    replace({output: content}, overwrite=True)
    assert writer.options.call_args.kwargs["partitionoverwritemode"] == "static"
    writer.mode.assert_called_once_with("overwrite")
    writer.saveAsTable.assert_called_once_with("scores")


@pytest.mark.parametrize("failing", ["train", "test"])
def test_a_new_delta_table_never_stands_beside_an_old_one(failing):
    calls = MagicMock()
    made = {name: versioned("delta", name, calls) for name in ("train", "test")}
    made[failing][2].saveAsTable.side_effect = RuntimeError("boom")
    with pytest.raises(Exception, match="boom" if failing == "train" else "kept as its version 7"):
        replace({output: content for output, content, _ in made.values()}, overwrite=True)
    changes = [call.args[0] for call in calls.sql.call_args_list if "DESCRIBE" not in call.args[0]]
    assert changes == ["DELETE FROM test"] + ["RESTORE TABLE test TO VERSION AS OF 7"] * (failing == "train")


def test_two_outputs_that_cannot_step_aside_are_refused():
    made = [versioned("iceberg", name, MagicMock()) for name in ("train", "test")]
    with pytest.raises(InputError, match="cannot be replaced together"):
        replace({output: content for output, content, _ in made}, overwrite=True)
    assert not any(writer.saveAsTable.called for *_, writer in made)
