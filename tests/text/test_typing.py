import csv
import io
from datetime import UTC, date, datetime

import pytest

from spark_uplift.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
JANUARY, FEBRUARY = date(2026, 1, 31), date(2026, 2, 1)
NOON = datetime(2024, 7, 1, 12, tzinfo=UTC)


@pytest.fixture
def column(read):
    """The values of a column whose cells are given with bars between."""

    def column(cells, role, sep=",", **options):
        text = io.StringIO()
        csv.writer(text, delimiter=sep).writerows([("id", "x"), *enumerate(cells.split("|"))])
        return read(text.getvalue(), {"X": role} if role else {}, **options)["x"].to_pylist()

    return column


@pytest.mark.parametrize(
    ("cells", "role", "values"),
    [
        ("2,500|900", "integer", [2500, 900]),
        ("2.551|900", "integer", [2551, 900]),
        ("2.551|900", "number", [2.551, 900.0]),
        ("2.551|3.100", "feature", [2.551, 3.1]),
        ("2.551|900|0.5", "feature", [2.551, 900.0, 0.5]),
        ("2,500|1,204.5", "feature", [2500.0, 1204.5]),
        ("2.500|1.204,5", "measure", [2500.0, 1204.5]),
        ("2,500|12,5", "feature", [2.5, 12.5]),
        ("2.500|1.000.000", "feature", [2500.0, 1e6]),
        ("1\xa0234,5|1'000|\u22123|(4)|\uff11\uff12", "feature", [1234.5, 1000.0, -3.0, -4.0, 12.0]),
        ("1,23,456.5|+1|1e3|-inf|.5|5.", "feature", [123456.5, 1.0, 1000.0, float("-inf"), 0.5, 5.0]),
        ("USD 255.10|USD -3.00|NA", "feature", [255.1, -3.0, None]),
        ("R$ 255.10|R$ 1,000.00", "feature", [255.1, 1000.0]),
        ("255 points|30 points", "feature", [255, 30]),
        ("1 year|2 years|10+ years", "feature", ["1 year", "2 years", "10+ years"]),
        ("2551 kr|900 kr", "feature", [2551, 900]),
        ("$255.10|-$3|($4.50)", "number", [255.1, -3.0, -4.5]),
        ("12,5 €|3 €", "measure", [12.5, 3.0]),
        ("1 234,567|12,50-", "measure", [1234.567, -12.5]),
        ("12.5%|7%", "feature", [0.125, 0.07]),
        ("1|NA|n/a|#N/A|NULL|NaN|None|\\N|.| ", "feature", [1] + [None] * 9),
        ("1700000000000000001|2", "feature", [1700000000000000001, 2]),
        ("007|8", "number", [7, 8]),
        ("TRUE|false|NA", "feature", [True, False, None]),
        ("1|0", "boolean", [1, 0]),
        ("[1,2.5]|[3, -1e3]|", "array", [[1.0, 2.5], [3.0, -1000.0], None]),
        ("31/01/2026|01/02/2026", "feature", [JANUARY, FEBRUARY]),
        ("1/31/2026|2/1/2026", "date", [JANUARY, FEBRUARY]),
        ("01.02.2026|2026/01/31", "feature", [FEBRUARY, JANUARY]),
        ("31 Jan 2026|February 1, 2026", "feature", [JANUARY, FEBRUARY]),
        ("1/31/2026 12:05 AM|2/1/2026", "feature", [datetime(2026, 1, 31, 0, 5), datetime(2026, 2, 1)]),
        ("2024-03-10 02:30:00.25", "feature", [datetime(2024, 3, 10, 2, 30, 0, 250000)]),
        ("2024-07-01 12:00:00|2024-07-01T14:00:00+02:00", "feature", [NOON, NOON]),
        ("2026-01-31", "timestamp", [datetime(2026, 1, 31)]),
        ("NA", "date", [None]),
        ("1.50|NA", "string", ["1.50", "NA"]),
        ("02134|10001", "feature", ["02134", "10001"]),
        ("NA|DE", "feature", ["NA", "DE"]),
        ("1|2|4 or more", "feature", ["1", "2", "4 or more"]),
        ("Store 1|Store 2|Q1", "feature", ["Store 1", "Store 2", "Q1"]),
        ("0.0|1.0|NaN", "arm", [0.0, 1.0, None]),
        ("a|b|null", "arm", ["a", "b", None]),
        ("None|5|NA", "arm", ["None", "5", None]),
        ("Caf\xe9|Cafe\u0301", "arm", ["Caf\xe9"] * 2),
        ("0%|10%", "arm", ["0%", "10%"]),
        ("12345678901234567890|1", "label", ["12345678901234567890", "1"]),
    ],
)
def test_a_role_and_all_the_cells_give_the_values(column, cells, role, values):
    assert [(value, type(value)) for value in column(cells, role)] == [
        (value, type(value)) for value in values
    ]


@pytest.mark.parametrize(
    ("cells", "role", "message"),
    [
        ("2.551|900", "feature", r"'2.551', which may mean 2551 or 2.551.*thousands='\.'.*decimal='\.'"),
        ("2,500|900", "measure", "may mean 2500 or 2.500.*thousands=','"),
        ("2,500|900", "number", "may mean 2500 or 2.500"),
        ("2.000|900", "integer", "may mean 2000 or 2.000"),
        ("1.5|2,5", "feature", "'2,5' and '1.5', which no one decimal mark fits"),
        ("$5|€6", "feature", r"in '\$' and numbers in '€'"),
        ("5 kr|6", "feature", "in 'kr' and numbers with no unit"),
        (
            "01/02/2026|03/04/2026",
            "feature",
            "day or the month first.*dateFormat=d/M/yyyy or dateFormat=M/d/yyyy",
        ),
        ("31/01/2026|01/31/2026", "date", "day is first in one and second in the other"),
        ("31/01/26", "feature", "dateFormat=d/M/yy"),
        ("2026-02-31|2026-01-01", "feature", "'2026-02-31' in 1 of 2 cells"),
        ("1|" * 300 + "?", "feature", r"'\?' in 1 of 301.*nullValue='\?'.*--categorical-cols x"),
        ("1.5|#DIV/0!|0.25", "feature", "'#DIV/0!' in 1 of 3"),
        ("10²|" + "|".join(map(str, range(30))), "feature", "'10²'"),
        ("|".join(f"{n},500|{n}" for n in range(1, 30)) + "|1500", "feature", "may mean 1500 or 1.500"),
        ("1.5 l|250 ml", "feature", "in 'l' and numbers in 'ml'"),
        ("1.200 €|2.900 €", "feature", "may mean 1200 € or 1.200 €"),
        ("1|many", "number", "'many'.*trained on numbers"),
        ("45188", "date", "'45188'.*trained on dates"),
        ("yes|no", "measure", "must hold numbers"),
        ("[1,2]|[a]", "array", r"'\[a\]'.*trained on arrays"),
    ],
)
def test_what_is_unclear_is_never_guessed(column, cells, role, message):
    with pytest.raises(InputError, match=message):
        column(cells, role)


@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        ("2.551|900", {"thousands": "."}, [2551, 900]),
        ("2.551|900", {"decimal": "."}, [2.551, 900]),
        ("2,500|1.000", {"decimal": ",", "thousands": "."}, [2.5, 1000]),
        ("1_000|2", {"thousands": "_"}, [1000, 2]),
        ("01/02/2026", {"dateFormat": "d/M/yyyy"}, [FEBRUARY]),
        ("02/01/26|2026-01-31", {"dateFormat": "MM/dd/yy"}, [FEBRUARY, JANUARY]),
        ("20260131", {"dateFormat": "yyyyMMdd"}, [JANUARY]),
        ("Sat 31-Jan-26", {"dateFormat": "EEE d-MMM-yy"}, [JANUARY]),
        ("1/7/2024 12:00 +0000|1/7/2024 14:00 +0200", {"timestampFormat": "d/M/yyyy H:mm Z"}, [NOON, NOON]),
        ("1/7/2024 at 1:00 PM", {"timestampFormat": "d/M/yyyy 'at' h:mm[:ss] a"}, [datetime(2024, 7, 1, 13)]),
    ],
)
def test_a_setting_settles_it(column, cells, options, values):
    assert column(cells, "feature", **options) == values


@pytest.mark.parametrize("content", ['id,x,items\n1,"2,500","1,2"\n', "id;x;day\n1;2.500;31.12\n"])
def test_another_column_settles_no_mark(read, content):
    with pytest.raises(InputError, match=r"may mean 2500 or 2\.500"):
        read(content, {"x": "feature"})
    assert read(content, {"x": "integer"})["x"].to_pylist() == [2500]


def test_many_whole_numbers_beside_only_groups_of_three_are_thousands(column):
    values = list(range(0, 3000, 37))
    assert column("|".join(f"{value:,}" for value in values), "feature") == values


@pytest.mark.parametrize(
    "cells",
    [
        *(
            "+4930123456|+1555010999",
            "003.10|250.1",
            "12E3|45",
            "None|10",
            "007|8",
            "1,2|3,4",
            "$5|$6",
            "2.551|900",
        ),
        *(
            "9007199254740993|1.5",
            "9999999999999999999|1",
            "123456789.1234567891",
            "0.12345678901234567891",
            "192.168.100.200",
            "123 456 789",
            "01/02/2026",
            " a |b",
        ),
        *("2024-01-31T23:30:00-05:00", "2024-01-31T23:30:00.123456789"),
    ],
)
def test_a_column_with_no_role_stays_text_where_a_type_would_lose_something(column, cells):
    assert column(cells, None) == cells.split("|")


def test_a_column_with_no_role_is_otherwise_typed(column):
    assert column("9007199254740993|N/A", None) == [9007199254740993, None]
    assert column("0.30000000000000004|1.10", None) == [0.1 + 0.2, 1.1]
    assert column("12,5|3", None, sep=";") == [12.5, 3]
    assert column("31/01/2026", None) == [JANUARY]


@pytest.mark.parametrize(
    ("cells", "note"),
    [
        ("02134|10001", "leading zeros"),
        ("1|2|many", "both text and numbers"),
        ("5 kr", "'kr'"),
        ("5%", "50% is 0.5"),
    ],
)
def test_a_choice_is_said(column, cells, note):
    with pytest.warns(UserWarning, match=note):
        column(cells, "feature")
