import csv
import gzip
import io
from datetime import date, datetime

import pytest

from spark_uplift.cli.tables import read_input
from spark_uplift.errors import InputError
from spark_uplift.tables.stores.csv_files import find_layout

HEADER = ["spend", "city", "joined", "vip", "treatment", "outcome"]
ROWS = [
    (1204.5, 'Zürich; "old", town', date(2024, 1, 31), True, "mail", 1),
    (None, "O'Brien\\", date(2024, 2, 1), False, "none", 0),
    (0.25, None, None, True, "mail", 0),
]


def text_of(rows=ROWS, header=HEADER, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return out.getvalue()


CLEAN = text_of()
GERMAN = text_of(delimiter=";").replace("1204.5", "1204,5").replace("0.25", "0,25")


@pytest.fixture
def read(spark, parse, tmp_path):
    def read(content, *words, name="data.csv", features="spend,city,joined,vip", kinds=None):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        args = parse("train", "--input", tmp_path / name, "--output", "m", "--feature-cols", features, *words)
        return read_input(spark, args, kinds)

    return read


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        pytest.param(
            "\ufeff" + text_of(quoting=csv.QUOTE_ALL, lineterminator="\r\n"), [], id="bom-crlf-quotes"
        ),
        pytest.param("Report, May\n\n" + GERMAN + ";;;;;\n\n", [], id="title-decimal-comma-empty-rows"),
        pytest.param(text_of(delimiter="\t").replace("\n\t", "\nNA\t"), [], id="tabs-NA"),
        pytest.param(CLEAN.replace("\n,", "\nNULL,").encode("utf-16"), ["encoding=UTF-16"], id="utf-16"),
        pytest.param(
            GERMAN.replace("1204", "1.204").replace("2024-01-31", "31.1.2024").encode("latin-1"),
            ["thousands=.", "dateFormat=d.M.yyyy", "encoding=ISO-8859-1"],
            id="thousands-dates-latin-1",
        ),
    ],
)
def test_variations_give_the_clean_rows(read, content, settings):
    df = read(content, *(["--input-options", *settings] if settings else []))
    assert df.columns == HEADER
    assert [tuple(row) for row in df.collect()] == ROWS


def test_gzip_with_a_line_break_in_quotes_far_down(read):
    rows = [*ROWS * 100, (1.0, "two\nlines", None, None, "mail", 1)]
    content = gzip.compress(("\ufeff" + text_of(rows, lineterminator="\r\n")).encode())
    assert [tuple(row) for row in read(content, name="data.csv.gz").collect()] == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(CLEAN.replace("1204.5", '"1,204.5"'), "'spend'.*'1,204.5'.*thousands", id="thousands"),
        pytest.param(text_of([*ROWS * 100, ("?", *ROWS[0][1:])]), r"'\?' in 1 of 301.*nullValue", id="stray"),
        pytest.param(CLEAN.replace("\n,", "\n#DIV/0!,"), "'#DIV/0!' in 1 of 3", id="error-cell"),
        pytest.param(CLEAN.replace("2024-02-01", "01/02/2024"), "'joined'.*dateFormat", id="date"),
        pytest.param(CLEAN + "3.5,Bern", "'3.5,Bern' does not have the header's 6 fields", id="truncated"),
        pytest.param(CLEAN.encode("latin-1"), "not UTF-8.*encoding=", id="latin-1"),
        pytest.param(CLEAN.encode("utf-16"), "encoding=UTF-16", id="utf-16"),
        pytest.param(CLEAN.replace("spend", "spent"), "no column 'spend'. Did you mean 'spent'", id="name"),
        pytest.param("", "empty", id="empty"),
    ],
)
def test_what_is_unclear_is_refused_with_its_mend(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_misspelt_setting_is_refused(read):
    with pytest.raises(InputError, match="Did you mean 'encoding'"):
        read(CLEAN, "--input-options", "encodng=UTF-16")


def test_codes_and_ids_keep_every_character_and_a_missing_arm_is_null(read, capsys):
    df = read(
        "zip,id,country,at,treatment\n"
        "02134,12345678901234567890,NA,2024-03-10 02:30:00,None\n"
        "10001,1,DE,NA,NA\n",
        features="zip,country,at",
    )
    assert [tuple(row) for row in df.collect()] == [
        ("02134", "12345678901234567890", "NA", datetime(2024, 3, 10, 2, 30), "None"),
        ("10001", "1", "DE", None, None),
    ]
    assert "'zip' has leading zeros" in capsys.readouterr().err


def test_a_models_kinds_decide_how_a_file_is_read(read):
    kinds = {"code": "string", "n": "number", "day": "date", "v": "array"}
    df = read('CODE,n,day,v\n1.50,007,NA,"[1,2.5]"\n', features="code", kinds=kinds)
    assert tuple(df.head()) == ("1.50", 7, None, [1.0, 2.5])
    assert dict(df.dtypes)["day"] == "date"
    with pytest.raises(InputError, match=r"'n'.*'many'.*trained on numbers"):
        read("n\n1\nmany\n", name="other.csv", features="n", kinds={"n": "number"})


def test_a_folder_keeps_its_partitions_and_needs_one_header(read, tmp_path):
    for wave in (1, 2):
        (tmp_path / f"data/wave={wave}").mkdir(parents=True)
        (tmp_path / f"data/wave={wave}/part.csv").write_text("a,b\n1,2\n")
    assert sorted(map(tuple, read(None, name="data", features="a,wave").collect())) == [(1, 2, 1), (1, 2, 2)]
    (tmp_path / "data/wave=2/part.csv").write_text("b,a\n2,1\n")
    with pytest.raises(InputError, match="same header"):
        read(None, name="data", features="a")


def test_a_file_saved_by_r(read, real_data):
    df = read((real_data / "actg175.csv").read_bytes(), features="age,cd496").toPandas()
    assert df.groupby("arms").cd420.mean().round(2).tolist() == [336.14, 403.17, 372.04, 374.32]
    assert df.cd496.dtype.kind == "f"


@pytest.mark.parametrize(
    ("lines", "given", "sep", "names", "decimal"),
    [
        (["a;b", "1,5;2,5", "3,5;4,5"], {}, ";", ["a", "b"], ","),
        (["a;b, net", "1;2", "3;4"], {}, ";", ["a", "b, net"], "."),
        (["a;b", "1.234;950"], {}, ";", ["a", "b"], ","),
        (["a;b", "1.234;0.5"], {}, ";", ["a", "b"], "."),
        (["sep=|", "a | b", "1 | 2"], {}, "|", ["a", "b"], "."),
        (['"a","b"', '"1",5,6', '"2",5,7'], {}, ",", ["row_name", "a", "b"], "."),
        (["a,b", "x,5,6", "y,5,7"], {"rownames": "true"}, ",", ["row_name", "a", "b"], "."),
        (["a,b", "1,2,", "3,4,"], {}, ",", ["a", "b", "_c2"], "."),
        ([",a", "0,2"], {}, ",", ["_c0", "a"], "."),
        (["1::2"], {"header": "false", "sep": "::"}, "::", ["_c0", "_c1"], "."),
    ],
)
def test_layouts(lines, given, sep, names, decimal):
    layout = find_layout(lines, ["a"], given, "file")
    assert (layout.sep, layout.names, layout.decimal) == (sep, names, decimal)


@pytest.mark.parametrize(
    ("lines", "message"),
    [(["id,a", "1,12,5", "2,13,5"], "one field shorter.*rowNames=true"), (["a,a", "1,2"], "more than once")],
)
def test_unclear_layouts_are_refused(lines, message):
    with pytest.raises(InputError, match=message):
        find_layout(lines, ["a"], {}, "file")


def test_columns_that_only_pass_through_keep_what_they_say(read):
    df = read(
        "x,phone,icd,sku,offer,nanos\n"
        "+1,+4930123456,003.10,12E3,None,1700000000000000001\n"
        "1e3,+1555010999,250.1,45,10,1700000000000000002\n",
        features="x,nanos",
    )
    assert [tuple(row) for row in df.collect()] == [
        (1.0, "+4930123456", "003.10", "12E3", "None", 1700000000000000001),
        (1000.0, "+1555010999", "250.1", "45", "10", 1700000000000000002),
    ]


@pytest.mark.parametrize(
    ("cells", "arms"),
    [("0.0 1.0 NaN", [0, 1, None]), ("a b null", ["a", "b", None]), ("None 5", ["None", "5"])],
)
def test_a_missing_arm_is_never_an_arm_and_does_not_rename_the_others(read, cells, arms):
    df = read("x,treatment\n" + "".join(f"1,{cell}\n" for cell in cells.split()), features="x")
    assert [row.treatment for row in df.collect()] == arms


@pytest.mark.parametrize("last", ["c", '"c'], ids=["to the end", "to another quote"])
def test_a_quote_that_is_not_closed_loses_no_rows(read, last):
    content = f'x\tremark\n1\t"a\n2\tb\n3\t{last} d\n'
    with pytest.raises(InputError, match="is not closed"):
        read(content, features="x")
    assert read(content, "--input-options", "quote=", features="x").count() == 3


def test_rows_with_no_values_are_counted(read, capsys):
    assert read("x,y\n1,2\n,\n\n3,4\n", features="x").count() == 2
    assert "skipped: 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "settings"),
    [
        (["2024-07-01 12:00:00", "2024-07-01T14:00:00+02:00"], []),
        (
            ["1/7/2024 12:00 +0000", "1/7/2024 14:00 +0200"],
            ["--input-options", "timestampFormat=d/M/yyyy H:mm Z"],
        ),
    ],
)
def test_zones_in_the_file_count_and_the_sessions_does_not(spark, read, cells, settings):
    zone = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    try:
        df = read("\n".join(["at", *cells]), *settings, features="at")
        assert [row[0] for row in df.selectExpr("unix_seconds(at)").collect()] == [1719835200] * 2
    finally:
        spark.conf.set("spark.sql.session.timeZone", zone)


def test_json_gets_the_types_that_it_cannot_state(read):
    content = '{"n": 1.5, "day": "2024-01-31", "a.b": "7"}\n{"n": "NA", "day": null, "a.b": "8"}\n'
    df = read(content, name="data.json", features="n", kinds={"day": "date"})
    assert [tuple(row) for row in df.collect()] == [("7", date(2024, 1, 31), 1.5), ("8", None, None)]


def test_a_value_that_is_a_wanted_name_does_not_make_its_row_the_header():
    layout = find_layout(["group,y", "control,0", "treatment,1"], ["treatment", "outcome"], {}, "file")
    assert (layout.names, layout.above) == (["group", "y"], [])
    assert find_layout(["Report", "a,b,c", "1,2,3"], [], {}, "file").names == ["a", "b", "c"]
    assert find_layout(["a", '"1,2,3"', '"4,5,6"'], [], {}, "file").names == ["a"]
