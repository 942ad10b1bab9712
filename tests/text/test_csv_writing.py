import csv
import io
import json
import re
from datetime import UTC, date, datetime
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_uplift.errors import InputError
from spark_uplift.tables.stores.local import open_local, read_local
from spark_uplift.tables.text import splitter
from spark_uplift.tables.text.dialect import Dialect
from spark_uplift.tables.text.writer import output_dialect, write_csv

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def copied(path, roles=None, name="copy.csv", options=None):
    opened = read_local(path, roles, keep_text=True)
    table, copy = opened.as_written(opened.table), path.with_name(name)
    write_csv(copy, table.schema, table.batches(), output_dialect(name, options, opened.dialect))
    return copy.read_bytes()


def written(path, table, dialect=None, compression=None):
    assert write_csv(path, table.schema, table.to_batches(2), dialect or Dialect(), compression) == len(table)
    return path


@pytest.mark.parametrize(
    "content",
    [
        "x,a,b,c,d,e,f,g\n"
        '1.50,1.10,12345678.90,"1,2",TRUE,N/A,2024-01-31T23:30:00-05:00,9007199254740993\n'
        '2e0,1.2,1,"3,4",FALSE,5,2024-01-31T23:30:00Z,1.5\n',
        "\ufeffx;city\r\n1.204,50;Köln\r\n3; a, b \r\n",
        "x;city\r\n12,50 €;Köln\r\n".encode("cp1252"),
        "x\tcity\r\n1\t榴愤\r\n".encode("utf-16"),
        '"x","t"\n"1","say ""hi"""\n',
        ",x\n0,5\n1,6\n",
        "x, t\n1, a\n",
    ],
)
def test_csv_to_csv_keeps_every_byte(saved, content):
    path = saved(content)
    assert copied(path, {"x": "feature"}) == path.read_bytes()


def test_the_outputs_name_and_settings_win_over_the_inputs_dialect(saved):
    assert copied(saved("a;b\n1;x\n"), name="copy.tsv") == b"a\tb\n1\tx\n"
    assert copied(saved("a\tb\n1\tx\n", "data.tsv")) == b"a,b\n1,x\n"
    assert copied(saved("a;b\n1;\n"), options={"sep": "|", "header": "false", "nullValue": "NA"}) == b"1|NA\n"


def test_new_numbers_get_the_inputs_decimal_mark(saved, tmp_path):
    dialect = read_local(saved("x;y\n1,5;2\n")).dialect
    assert (
        written(tmp_path / "o.csv", pa.table({"u": [0.25], "n": [3]}), dialect).read_text() == "u;n\n0,25;3\n"
    )


def test_text_that_the_encoding_lacks_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"'榴' cannot be written in cp1252.*encoding=UTF-8"):
        written(tmp_path / "o.csv", pa.table({"t": ["榴"]}), Dialect(encoding="cp1252"))


FORMULAS = [
    "=1+1",
    "@SUM(A1)",
    "+A1",
    "-2+3",
    "-A1",
    "\t=1",
    "'=1+1",
    "''@a",
    "+1+cmd|' /C calc'!A0",
    "=1\n2",
]
HARMLESS = [
    "-5",
    "-1.5e-7",
    "+49 30 123-456",
    "+1 (555) 010-9999",
    "-1.204,50 €",
    "-$5",
    "-",
    "'a",
    "'-5",
    "a=b",
]


def test_a_formula_stays_text_and_is_read_back_as_it_was(tmp_path):
    path = written(tmp_path / "o.csv", pa.table({"=t": FORMULAS + HARMLESS, "n": [-1] * 20}))
    cells = [row[0] for row in csv.reader(io.StringIO(path.read_text()))]
    assert cells == ["'" + text for text in ["=t", *FORMULAS]] + HARMLESS
    assert open_local(path).to_native().to_pydict() == {"=t": FORMULAS + HARMLESS, "n": [-1] * 20}


@pytest.mark.parametrize(("name", "compression"), [("o.csv.gz", "gzip"), ("o.csv.bz2", "bz2")])
def test_nested_values_are_json(tmp_path, name, compression):
    maps = [{'é"': 0.5, "b": None}, None, {}, {"b": -1.0}]
    lists = [[1.0, 2.5], [], None, [None]]
    structs = [{"s": "a\n", "l": [1], "d": "2024-01-31"}, None, {"s": None, "l": None, "d": None}, None]
    pairs = pa.array([m if m is None else list(m.items()) for m in maps], pa.map_(pa.string(), pa.float64()))
    table = pa.table({"i": range(4), "m": pairs, "l": lists, "s": structs})
    back = open_local(written(tmp_path / name, table, compression=compression)).to_native()
    assert [[text and json.loads(text) for text in back[c].to_pylist()] for c in "mls"] == [
        maps,
        lists,
        structs,
    ]


LATIN = "abZ09 ,;|\t\"'\\\r\n=-+@.#éß€"
VALUES = {
    "integer": (pa.int64(), st.integers(-(2**63) + 2**60, 2**63 - 2**60)),
    "number": (
        pa.float64(),
        st.floats(allow_nan=False).filter(lambda x: not re.fullmatch(r"-?\d{1,3}\.\d{3}", str(x))),
    ),
    "boolean": (pa.bool_(), st.booleans()),
    "date": (pa.date32(), st.dates(date(1000, 1, 1))),
    "timestamp": (
        pa.timestamp("us", "UTC"),
        st.datetimes(datetime(1700, 1, 1), datetime(2200, 1, 1), timezones=st.just(UTC)),
    ),
}


@st.composite
def tables(draw):
    dialect = Dialect(
        sep=draw(st.sampled_from(",;\t|")),
        encoding=(encoding := draw(st.sampled_from(["utf-8", "utf-16", "cp1252"]))),
        bom=encoding == "utf-8" and draw(st.booleans()),
        line_end=draw(st.sampled_from(["\n", "\r\n", "\r"])),
        quote_all=draw(st.booleans()),
        decimal=draw(st.sampled_from(".,")),
    )
    texts = st.text(LATIN + "榴\ufffd😀\x00" * (encoding != "cp1252"), min_size=1).filter(str.strip)
    n_rows, columns, roles = draw(st.integers(0, 12)), {}, {"id": "integer"}
    for i, kind in enumerate(
        draw(st.lists(st.sampled_from([*VALUES, "text", "text"]), min_size=1, max_size=5))
    ):
        data_type, values = VALUES.get(kind, (pa.string(), texts))
        columns[f"c{i}"] = pa.array(
            draw(st.lists(st.none() | values, min_size=n_rows, max_size=n_rows)), data_type
        )
        roles[f"c{i}"] = "string" if kind == "text" else kind
    return pa.table({"id": pa.array(range(n_rows), pa.int64()), **columns}), roles, dialect


@settings(max_examples=60)
@given(tables())
def test_any_table_in_any_dialect_is_read_back_equal_and_copied_unchanged(tmp_path_factory, drawn):
    table, roles, dialect = drawn
    path = written(tmp_path_factory.mktemp("round") / "data.csv", table, dialect)
    back = open_local(path, roles, {"ignoreLeadingWhiteSpace": "false"}).to_native()
    assert back.to_pydict() == table.to_pydict()

    def cells(content):
        encoding = dialect.encoding.replace("utf-8", "utf-8-sig")
        return list(csv.reader(io.StringIO(content.decode(encoding), newline=""), delimiter=dialect.sep))

    original = path.read_bytes()
    assert len(cells(original)) == len(table) + 1
    assert cells(copied(path)) == cells(original)
    assert copied(path, roles) == original


NOTATIONS = {
    "number": lambda x, comma: f"{x / 100:,.2f}".translate(str.maketrans(".,", ",.") if comma else {}),
    "date": lambda x, comma: (
        f"{date.fromordinal(730_000 + abs(x) % 9999):{'%d.%m.%Y' if comma else '%b %d, %Y'}}"
    ),
}


@settings(max_examples=60)
@given(st.data())
def test_what_another_program_writes_is_read_equal_and_copied_unchanged(tmp_path_factory, data):
    sep, comma = data.draw(st.sampled_from(",;\t|")), data.draw(st.booleans())
    encoding = data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]))
    marks = {
        "delimiter": sep,
        "lineterminator": data.draw(st.sampled_from(["\n", "\r\n"])),
        "quoting": data.draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    }
    # Formulas, which a copy guards, have a test of their own.
    texts = st.text(LATIN.replace("\r", "")).filter(lambda text: not re.match(r"'*[-=+@\t]", text))
    drawn = data.draw(
        st.lists(st.tuples(st.integers(-(10**9), 10**9), texts, texts), min_size=1, max_size=20)
    )
    rows = [["x", "day", "a", "b"]]
    rows += [[NOTATIONS["number"](x, comma), NOTATIONS["date"](x, comma), a, b] for x, a, b in drawn]
    path = tmp_path_factory.mktemp("other") / "data.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **marks).writerows([["Report"]] * data.draw(st.integers(0, 1)) + rows)
    roles = {"x": "feature", "day": "feature"}
    with mock.patch.object(splitter, "BLOCK_BYTES", data.draw(st.sampled_from([30, 1000]))):
        back, copy = open_local(path, roles).to_native(), copied(path, roles).decode(encoding)
    assert back["x"].to_pylist() == [x / 100 for x, _, _ in drawn]
    assert back["day"].to_pylist() == [date.fromordinal(730_000 + abs(x) % 9999) for x, _, _ in drawn]
    assert list(csv.reader(io.StringIO(copy, newline=""), delimiter=sep)) == rows
