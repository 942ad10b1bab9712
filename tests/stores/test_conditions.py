"""A condition picks the same rows in this process as in Spark."""

from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spark_uplift.errors import InputError
from spark_uplift.tables.arrow.table import ArrowTable
from spark_uplift.tables.stores import conditions
from spark_uplift.tables.stores.conditions import left_to_spark, where

TIMES = [datetime(2024, 1, 31, 12), datetime(2024, 2, 5), None, datetime(2023, 12, 1), datetime(2100, 1, 1)]
ROWS = pa.table(
    {
        "id": range(5),
        "y": [1.7, float("nan"), None, float("inf"), -2.5],
        "single": pa.array([0.1, 0.5, None, 0.0, 1.0], pa.float32()),
        "price": pa.array(
            [Decimal("1.50"), None, Decimal("2.60"), Decimal(0), Decimal(-1)], pa.decimal128(9, 2)
        ),
        "Net spend.`€`": [-7, 0, 7, None, 2**60],
        "name": ["O'Brien", " köln ", "", None, "a_b"],
        "zip": ["01234", "1234", "9", None, "7"],
        "member": [True, False, None, True, False],
        "day": [time and time.date() for time in TIMES],
        "seen": pa.array(TIMES, pa.timestamp("us")),
        "sent": pa.array([time and time.replace(tzinfo=UTC) for time in TIMES], pa.timestamp("us", "UTC")),
        "effects": pa.array(
            [[("a", 1.0)], [("a", 0.0)], None, [("a", 2.0)], [("a", None)]],
            pa.map_(pa.string(), pa.float64()),
        ),
        "home": [{"city": "Bonn"}, {"city": None}, None, {"city": "Ulm"}, {"city": "Bonn"}],
    }
)
PICKS = {
    "double(`y`) BETWEEN -1e+30 AND 1e+30": [0, 4],
    "double(`y`) > 0 AND double(`y`) < 1e3": [0],
    "double(member) BETWEEN 0 AND 1.7976931348623157e+308": [0, 1, 3, 4],
    "NOT isnan(y)": [0, 2, 3, 4],
    "y > 100": [1, 3],
    "`Net spend.``€``` % 3 = -1": [0],
    "`net SPEND.``€``` = 1152921504606846977": [],
    "ID / 2 = 0.5 OR -id * 2 + 1 - 1 <= -8": [1, 4],
    "single > 0.1": [0, 1, 4],
    "CAST(price AS int) IN (1, 2) AND id != 5": [0, 2],
    "int(single) = 0": [0, 1, 3],
    "floor(price) = 1 OR ceil(price) == 3 OR abs(price) = 1": [0, 2, 4],
    'name = "O\'Brien"': [0],
    "name = 'O\\'Brien' OR name <=> NULL": [0, 3],
    "name IS DISTINCT FROM ''": [0, 1, 3, 4],
    "name NOT IN ('', 'a_b')": [0, 1],
    "upper(trim(name)) = 'KÖLN' AND length(name) = 6 AND lower(name) = name": [1],
    "name LIKE 'a_b' OR name ILIKE 'o%'": [0, 4],
    "name RLIKE 'l.' OR name NOT LIKE '_%'": [1, 2],
    "startswith(zip, '0') OR contains(name, '_') OR endswith(zip, '9')": [0, 2, 4],
    "substring(zip, 2, 2) = '23'": [1],
    "zip = 1234": [0, 1],
    "try_cast(name AS double) IS NULL AND string(id) = '1'": [1],
    "member": [0, 3],
    "NOT member OR member IS NULL": [1, 2, 4],
    "coalesce(member, true) AND nullif(id, 0) IS NOT NULL": [2, 3],
    "CASE WHEN id < 2 THEN y > 2 ELSE if(member, true, false) END": [1, 3],
    "day >= '2024-01-31' AND day < DATE '2024-02-06'": [0, 1],
    "year(day) = 2024 AND month(seen) = 1 AND day(day) = 31": [0],
    "seen > '2024-01-31' AND to_date(seen) <= '2024-02-05'": [0, 1],
    "sent BETWEEN '2024-01-01' AND TIMESTAMP '2024-02-03 00:00:00'": [0],
    "day > date_sub(current_date(), 30)": [4],
    "datediff(day, '2024-01-31') = 5 OR day + INTERVAL 1 DAY = '2023-12-02'": [1, 3],
    "effects['a'] > 0.5": [0, 3],
    "home.city = 'Bonn'": [0, 4],
    "false": [],
}


def picked(condition):
    table = where(ArrowTable.of_table(pa.Table.from_batches(ROWS.to_batches(2))), condition)
    return [value for batch in table.batches() for value in batch["id"].to_pylist()]


@pytest.mark.parametrize("condition", PICKS)
def test_a_condition_picks_its_rows(condition):
    assert left_to_spark(condition) is None
    assert picked(condition) == PICKS[condition]


def test_spark_picks_the_same(spark, tmp_path):
    pq.write_table(ROWS, tmp_path / "rows.parquet")
    df = spark.read.parquet(str(tmp_path / "rows.parquet"))
    met = df.sort("id").selectExpr(*PICKS).collect()
    assert {
        condition: [i for i, row in enumerate(met) if row[c]] for c, condition in enumerate(PICKS)
    } == PICKS


@pytest.mark.parametrize(
    "condition",
    [
        "hash(id) % 2 = 0",
        "rand() < 0.5",
        "substring(zip, 0, 2) = '01'",
        r"name LIKE 'a\_b'",
        "to_date(zip, 'yyyy') IS NULL",
        "dayofweek(day) = 1",
        "id IN (SELECT id FROM customers)",
    ],
)
def test_what_may_mean_something_else_is_left_to_spark(condition):
    assert left_to_spark(condition)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("nmae = 'a'", "Did you mean 'name'"),
        ("id >", "cannot be parsed"),
        ("name = 'open", "cannot be parsed"),
        ("id = 1; id = 2", "one condition"),
        ("id + 1", "not true or false"),
        ("name = 1", "cannot be used.*--engine spark"),
    ],
)
def test_a_bad_condition_gets_a_sentence(condition, message):
    with pytest.raises(InputError, match=message):
        left_to_spark(condition) or picked(condition)


def test_duckdb_reads_no_files(tmp_path):
    (tmp_path / "other.csv").write_text("id\n1\n")
    with pytest.raises(InputError, match="disabled"):
        conditions._met(ArrowTable.of_table(ROWS), f"1 IN (SELECT 1 FROM read_csv('{tmp_path}/other.csv'))")
