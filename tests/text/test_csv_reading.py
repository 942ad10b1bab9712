import bz2
import csv
import gzip
import io
import warnings
from datetime import date

import pytest

from spark_uplift.errors import InputError
from spark_uplift.tables.stores.local import open_local
from spark_uplift.tables.text import splitter, spool

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

HEADER = ["spend", "city", "joined", "vip", "treatment", "outcome"]
ROLES = dict.fromkeys(HEADER[:4], "feature") | {"treatment": "arm", "outcome": "measure"}
ROWS = [
    (1204.5, 'Zürich; "old", town', date(2024, 1, 31), True, "mail", 1),
    (None, "O'Brien\\", date(2024, 2, 1), False, "none", 0),
    (0.25, None, None, True, "mail", 0),
]


def text_of(rows=ROWS, header=HEADER, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return out.getvalue()


def rows_of(table):
    return [tuple(row.values()) for row in table.to_pylist()]


CLEAN = text_of()
GERMAN = text_of(delimiter=";").replace("1204.5", "1204,5").replace("0.25", "0,25")
VARIATIONS = {
    "bom, crlf, quotes": "\ufeff" + text_of(quoting=csv.QUOTE_ALL, lineterminator="\r\n"),
    "title, decimal commas, empty rows": "Report, May\n\n" + GERMAN + ";;;;;\n\n",
    "tabs, NA": text_of(delimiter="\t").replace("\n\t", "\nNA\t"),
    "Excel's Unicode text": text_of(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "big-endian": ("\ufeff" + CLEAN.rstrip()).encode("utf-16-be"),
    "windows-1252": GERMAN.replace("1204", "1.204").replace("2024-01-31", "31.1.2024").encode("cp1252"),
    "old Mac": text_of(lineterminator="\r"),
    "sep line": "sep=|\n" + text_of(delimiter="|"),
    "fence": f"```csv\n{CLEAN}```\n",
    "spaces": text_of(delimiter="|").replace("|", ", ").replace("\n,", "\n   \n,"),
    "group names above": "Who,,,,What,\n" + CLEAN,
    "dashes for units": CLEAN.replace("outcome\n", "outcome\n-,,,,,-\n"),
    "files joined": text_of(ROWS[:1]) + text_of(ROWS[1:]),
}


@pytest.mark.parametrize("content", VARIATIONS.values(), ids=VARIATIONS)
def test_variations_give_the_clean_rows_with_no_option(read, content):
    table = read(content, ROLES)
    assert (table.column_names, rows_of(table)) == (HEADER, ROWS)


@pytest.mark.parametrize(
    ("content", "options", "rows"),
    [
        ("1::2\n3::a:b\n", {"header": "false", "sep": "::"}, [(1, "2"), (3, "a:b")]),
        ("a\tb\n1,5\t2\n", {"delimiter": "\\t"}, [(1.5, 2)]),
        ('a,b\n1,"x \\"y\\", z"\n', {"escape": "\\"}, [(1, 'x "y", z')]),
        ('a,b\n1,C:\\temp\n2,"\\\\ \\""\n', {"escape": "\\"}, [(1, "C:\\temp"), (2, '\\ "')]),
        ('a,b\n1, "x, ""y"" ,z" \n', {}, [(1, 'x, "y" ,z')]),
        ("a,b\n1,'x,y'\n", {"quote": "'"}, [(1, "x,y")]),
        ('#top "\na,b\n#no,"\n1,"x\n#y"\n', {"comment": "#"}, [(1, "x\n#y")]),
        ("a,b~1,x~2,y", {"lineSep": "~"}, [(1, "x"), (2, "y")]),
        ("a,b\n1\n2,x\n3,y,z\n4,w\n", {"mode": "PERMISSIVE"}, [(1, None), (2, "x"), (3, "y"), (4, "w")]),
        ("a,b\n?,x\n2,?\n", {"nullValue": "?"}, [(None, "x"), (2, None)]),
        ("a,b\nx,5,6\ny,5,7\n", {"rowNames": "true"}, [("x", 5, 6), ("y", 5, 7)]),
        ("a,b\n1,Москва\n".encode("cp1251"), {"encoding": "windows-1251"}, [(1, "Москва")]),
        ("a,b\n1,é\n".encode("utf-16-le"), {"encoding": "UTF-16LE"}, [(1, "é")]),
        ("a,b\n1, x \n", {"ignoreLeadingWhiteSpace": "false", "multiLine": "true"}, [(1, " x ")]),
        ("a,b\n1, x \n", {}, [(1, "x")]),
        ("b,a\nx,1\nTotal,1\n", {"totalsRow": "false"}, [("x", 1), ("Total", 1)]),
    ],
)
def test_settings(read, content, options, rows):
    assert rows_of(read(content, {"a": "feature", "b": "label"}, **options)) == rows


@pytest.mark.parametrize(
    ("content", "names", "n_rows"),
    [
        ("a;b\n1,5;2,5\n3,5;4,5", ["a", "b"], 2),
        ("a;b, net\n1;2\n3;4", ["a", "b, net"], 2),
        ("a | b\n1 | 2", ["a", "b"], 1),
        ('"a","b"\n"1",5,6\n"2",5,7', ["row_name", "a", "b"], 2),
        ("a,b\n1,2,\n3,4,", ["a", "b", "_c2"], 2),
        (",a\n0,2", ["_c0", "a"], 1),
        ("group,y\ncontrol,0\ntreatment,1", ["group", "y"], 2),
        (",group,y\n0,control,0\n1,treatment,1", ["_c0", "group", "y"], 2),
        ("Report\na,b,c\n1,2,3", ["a", "b", "c"], 1),
        ('a\n"1,2,3"\n"4,5,6"', ["a"], 2),
        ("Report, May\nWho,,,What,\na,b,c,d,e\n1,2,3,4,5", list("abcde"), 1),
        ("a,b\n", ["a", "b"], 0),
    ],
)
@pytest.mark.parametrize("roles", [{}, {"a": "label", "treatment": "arm"}], ids=["no roles", "roles"])
def test_layouts(read, content, roles, names, n_rows):
    table = read(content, roles)
    assert (table.column_names, len(table)) == (names, n_rows)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN + "3.5,Bern", {}, "'3.5,Bern' does not have the header's 6 fields"),
        ("id,a\n1,12,5\n2,13,5", {}, "one field shorter.*rowNames=true"),
        ("a,a\n1,2", {}, "more than once"),
        ("", {}, "is empty"),
        (" \n\n", {}, "is empty"),
        (CLEAN.encode("cp1252"), {"encoding": "UTF-8"}, "not UTF-8 text.*encoding="),
        ("a,b\n1,2\n".encode("utf-16-le"), {}, "encoding=UTF-16"),
        (CLEAN, {"encodng": "UTF-16"}, "Did you mean 'encoding'"),
        (CLEAN, {"encoding": "klingon"}, "'klingon' is not an encoding"),
        (CLEAN, {"dateFormat": "d/M[/yyyy"}, "bracket with no partner"),
        ('a,b\n1,"x \\"y\\" z"\n', {}, "escape="),
    ],
)
def test_what_is_unclear_is_refused_with_its_mend(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, ROLES, **options)


@pytest.mark.parametrize("last", ["c", '"c'], ids=["to the end", "to another quote"])
def test_a_quote_that_is_not_closed_loses_no_rows(read, last):
    content = f'x\tremark\n1\t"a\n2\tb\n3\t{last} d\n'
    with pytest.raises(InputError, match="is not closed"):
        read(content)
    assert len(read(content, quote="")) == 3


@pytest.mark.parametrize(("ending", "compress"), [("gz", gzip.compress), ("bz2", bz2.compress)])
def test_a_file_of_many_chunks_keeps_its_order_on_disk(read, monkeypatch, ending, compress):
    monkeypatch.setattr(spool, "_SAMPLE_BYTES", 501)
    monkeypatch.setattr(splitter, "BLOCK_BYTES", 501)
    monkeypatch.setattr(spool, "_MOST_BYTES_IN_MEMORY", 1000)
    rows = [(i, '5" disk' if i % 7 else "two\r\nlines, é" * (i > 100) or "x") for i in range(400)]
    content = text_of(rows, ["i", "t"], lineterminator="\r\n").replace('"5"" disk"', '5" disk')
    for encoding in ("utf-8", "cp1252", "utf-16"):
        assert rows_of(read(compress(content.encode(encoding)), name=f"data.csv.{ending}")) == rows
    with pytest.raises(InputError, match="cannot be read"):
        read(compress(content.encode())[:-40], name=f"cut.csv.{ending}")


@pytest.mark.parametrize("text", ["K\ufffdln", "\ufffd", "KÃ¶ln", "榴愤", "\x1b[31mé"])
def test_valid_utf8_is_never_taken_for_another_encoding(read, text):
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert rows_of(read(f"id,city\n1,{text}\n")) == [(1, text)]


def test_each_file_of_a_folder_has_its_own_encoding(saved, tmp_path):
    for encoding in ("cp1252", "utf-16", "utf-8"):
        saved("id,city\n1,Köln\n".encode(encoding), f"data/{encoding}.csv")
    assert open_local(tmp_path / "data").to_native()["city"].to_pylist() == ["Köln"] * 3


def test_a_guess_of_the_encoding_is_said(read):
    with pytest.warns(UserWarning, match="read as windows-1252"):
        assert rows_of(read("id,city\n1,Köln €\n".encode("cp1252"))) == [(1, "Köln €")]


@pytest.mark.parametrize("last", ["Total,3400,", "Total,3400", ",Grand total:,12.5", '"SUMME","3400",""\n,,'])
def test_a_totals_row_is_named_and_is_no_customer(read, last):
    with pytest.warns(UserWarning, match="(?i)hold totals, such as .*(total|summe).*totalsRow=false"):
        assert rows_of(read(f"id,x,y\n1,2500,1\n2,900,1\n{last}\n")) == [(1, 2500, 1), (2, 900, 1)]


@pytest.mark.parametrize(
    "content",
    [
        "id,x\nTotal (2 rows),3400\n1,2500\nSubtotal,2500\n2,900\n",
        "id,x\n1,2500\n2,900\nTotal,3400\nAverage,1700\n",
    ],
)
def test_totals_in_other_places(read, content):
    with pytest.warns(UserWarning, match="hold totals"):
        assert read(content)["x"].to_pylist() == [2500, 900]


def test_a_remark_below_numbered_rows_is_no_customer(read):
    with pytest.warns(UserWarning, match="only a remark were skipped: 1"):
        assert rows_of(read("id,x\n1,5\n2,\nSource: CRM,\n")) == [(1, 5), (2, None)]


def test_a_customer_called_total_is_kept(read):
    assert len(read("firm,x,city\nShell,1,London\nTotal,2,Paris\n")) == 2
    assert len(read("rating,x\nGood,1\nAverage,2\n")) == 2
    assert len(read("firm,x\nTotal,1\nShell,2\n")) == 2
    assert len(read("plan,x\nTotal,1\nBasic,2\nTotal,3\n")) == 3


def test_rows_with_no_values_are_counted(read):
    with pytest.warns(UserWarning, match="no value in any column were skipped: 1"):
        assert len(read("x,y\n1,2\n,\n\n3,4\n")) == 2


@pytest.mark.parametrize("name", ["_in.csv", "12:30.csv", "a [1]*.CSV"])
def test_any_name_of_a_file_is_read(read, name):
    assert rows_of(read("x,y\n1,2\n", name=name)) == [(1, 2)]


def test_names_that_differ_in_case_are_two_columns(read):
    assert read("id,x,ID\n007,2,007\n", {"ID": "number"}).to_pylist() == [{"id": "007", "x": 2, "ID": 7}]


def test_a_cell_of_200_000_characters_is_read(read):
    long = "a, b" * 50_000
    assert rows_of(read(f'x,t\n1,"{long}"\n   \n')) == [(1, long)]


def test_too_many_features_are_refused_before_the_rows_are_read(read):
    names = [f"x{i}" for i in range(5001)]
    with pytest.raises(InputError, match="limit of 5,000 features"):
        read(text_of([[1] * 5001, ["ragged"]], names), dict.fromkeys(names, "feature"))


def test_a_file_saved_by_r(real_data):
    df = open_local(real_data / "actg175.csv", {"cd496": "feature"}).to_native().to_pandas()
    assert df.groupby("arms").cd420.mean().round(2).tolist() == [336.14, 403.17, 372.04, 374.32]
    assert df.cd496.dtype.kind == "f"
