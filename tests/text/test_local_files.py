import gzip
import json
from datetime import UTC, date, datetime

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc

from spark_uplift.errors import InputError
from spark_uplift.tables.stores.local import needs_spark, open_local


def columns(path, roles=None, **options):
    return open_local(path, roles, options).to_native().to_pydict()


def test_a_folder_keeps_its_partitions_and_needs_one_header(saved, tmp_path):
    for name in ("wave=1/a.csv", "wave=2/a.csv", "old/a.csv", "wave=2/.a.csv.crc", "_SUCCESS"):
        saved("a,b\n1,2\n", f"data/{name}")
    saved("", "data/wave=1/0.csv")
    assert columns(tmp_path / "data") == {"a": [1, 1], "b": [2, 2], "wave": [1, 2]}
    assert columns(tmp_path / "data", recursiveFileLookup="true") == {"a": [1] * 3, "b": [2] * 3}
    assert columns(tmp_path / "data/{old,wave=2}/*.csv") == {"a": [1, 1], "b": [2, 2]}
    saved("b,a\n2,1\n", "data/wave=2/a.csv")
    with pytest.raises(InputError, match=r"same header: see .*wave=2"):
        columns(tmp_path / "data")


@pytest.mark.parametrize(("ending", "write"), [("parquet", pq.write_table), ("orc", orc.write_table)])
def test_columnar_files_keep_their_order_partitions_and_every_column(tmp_path, ending, write):
    parts = {
        "day=2024-01-31/zip=007": {"x": [1, 2]},
        "day=__HIVE_DEFAULT_PARTITION__/zip=a%2Fb": {"x": [3], "y": ["a"]},
    }
    for folder, values in parts.items():
        (tmp_path / folder).mkdir(parents=True)
        write(pa.table(values), str(tmp_path / folder / f"part.{ending}"))
    days = [date(2024, 1, 31)] * 2 + [None]
    assert columns(tmp_path) == {
        "x": [1, 2, 3],
        "y": [None, None, "a"],
        "day": days,
        "zip": ["007", "007", "a/b"],
    }
    assert open_local(tmp_path).select(["y"]).to_native()["y"].to_pylist() == [None, None, "a"]
    assert open_local(tmp_path).select(["day"]).to_native()["day"].to_pylist() == days


def test_int96_times_and_the_facts_of_both_engines_survive(tmp_path):
    late = datetime(9999, 12, 31, tzinfo=UTC)
    spark = {"fields": [{"name": "a", "metadata": {"spark_uplift": {"by": "spark"}}}]}
    fields = [
        ("at", pa.timestamp("us", "UTC")),
        ("a", pa.int64()),
        pa.field("b", pa.int64(), metadata={"spark_uplift": '{"by": "arrow"}'}),
    ]
    schema = pa.schema(fields, {"org.apache.spark.sql.parquet.row.metadata": json.dumps(spark)})
    pq.write_table(
        pa.table([[late], [1], [2]], schema=schema),
        tmp_path / "t.parquet",
        use_deprecated_int96_timestamps=True,
    )
    table = open_local(tmp_path / "t.parquet")
    assert [table.field(name).facts for name in "ab"] == [{"by": "spark"}, {"by": "arrow"}]
    assert table.to_native()["at"].to_pylist() == [late]


def test_a_spreadsheet(tmp_path):
    book = openpyxl.Workbook()
    for row in (
        ["Report"],
        [],
        ["id", "x", "zip", "day", "vip"],
        [1, 2.551, "007", date(2026, 2, 1), True],
        [2, 900, "10", None, False],
        ["Total", 902.551],
    ):
        book.active.append(row)
    book.create_sheet("Other").append(["only", "names"])
    book.save(path := tmp_path / "data.xlsx")
    with pytest.warns(UserWarning) as notes:
        found = columns(path, {"x": "feature"})
    assert found == {
        "id": [1, 2],
        "x": [2.551, 900],
        "zip": ["007", "10"],
        "day": [date(2026, 2, 1), None],
        "vip": [True, False],
    }
    assert all(
        word in " ".join(str(note.message) for note in notes) for word in ("sheet=", "Report", "Total")
    )
    with pytest.warns(UserWarning, match="only 'Other' was read"):
        assert columns(path, {"names": "feature"}) == {"only": [], "names": []}
    assert columns(path, sheet="Other") == {"only": [], "names": []}
    with pytest.raises(InputError, match="Did you mean 'Other'"):
        columns(path, sheet="Othr")


def test_only_the_text_of_a_spreadsheet_is_in_doubt(tmp_path):
    book = openpyxl.Workbook()
    for row in (["text", "number"], ["2.500", 2.551], ["900", 900]):
        book.active.append(row)
    book.save(path := tmp_path / "data.xlsx")
    assert columns(path, {"text": "integer", "number": "integer"}) == {
        "text": [2500, 900],
        "number": [2.551, 900],
    }


def test_json_gets_the_types_that_it_cannot_state(saved):
    records = [
        {"n": 1.5, "day": "31/01/2024", "a.b": "7", "at": "2024-01-31T23:30:00-05:00", "m": {"a": 1}},
        {"n": "NA", "day": None, "a.b": "8", "m": {"b": 0.5}, "late": 1},
    ]
    expected = {
        **{
            "n": [1.5, None],
            "day": [date(2024, 1, 31), None],
            "a.b": ["7", "8"],
            "at": [records[0]["at"], None],
        },
        **{"m": [{"a": 1, "b": None}, {"a": None, "b": 0.5}], "late": [None, 1]},
    }
    roles, lines = {"n": "feature", "day": "date"}, "\ufeff" + "\r\n".join(map(json.dumps, records))
    assert columns(saved(gzip.compress(lines.encode()), "data.jsonl.gz"), roles) == expected
    assert columns(saved(json.dumps(records, indent=1), "data.json"), roles, multiLine="true") == expected
    assert columns(saved(json.dumps(records, indent=1), "data.json"), roles) == expected
    assert columns(saved(lines.replace("\n", ""), "data.json"), roles) == expected


@pytest.mark.parametrize(
    ("name", "content", "asked", "message"),
    [
        ("data.csv", "a\n1\n", "dta.csv", "does not exist. Did you mean 'data.csv'"),
        ("data/_SUCCESS", "", "data", "holds no files with data"),
        ("data", "a,b\n1,2\n", "data", "cannot be read as parquet.*--input-format"),
        ("data.xlsx", "a,b\n1,2\n", "data.xlsx", "cannot be read as a spreadsheet"),
        ("data.json", '{"a": 1}\n{"a":\n', "data.json", "cannot be read as json.*multiLine=true"),
        ("data.json", "[1, 2]\n", "data.json", "not records"),
        ("data.zip", "PK", "data.zip", "Unpack it"),
        ("data/_delta_log/0.json", "{}", "data", "Only Spark can read"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(saved, tmp_path, name, content, asked, message):
    saved(content, name)
    with pytest.raises(InputError, match=message):
        open_local(tmp_path / asked)


def test_settings_that_only_spark_has_are_left_to_it(saved):
    folder = saved("a\n1\n", "data/part.csv").parent
    assert not needs_spark(folder, {"sep": ";"})
    assert needs_spark(folder, {"pathGlobFilter": "*.csv"})
    assert needs_spark("data.parquet", {"datetimeRebaseMode": "LEGACY"})
    assert needs_spark("data", format="avro")
