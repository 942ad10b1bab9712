"""The two engines give the same values for the same rows."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spark_uplift import train_test_split
from spark_uplift.tables import expressions as e
from spark_uplift.tables.frames import as_table
from spark_uplift.tables.table import NewColumn

N = 300


def some(values, data_type, seed):
    picks = np.random.default_rng(seed).integers(0, len(values) + 1, N)
    return pa.array([[*values, None][pick] for pick in picks], data_type)


COLUMNS = {
    "double": ([0.0, -0.0, 1.0, 0.1 + 0.2, -1e300, np.nan, np.inf], pa.float64()),
    "float": ([0.1, -0.0, np.nan], pa.float32()),
    "long": ([0, -1, 2**63 - 1, -(2**63), 2**53 + 1], pa.int64()),
    "short": ([0, -7, 300], pa.int16()),
    "unsigned": ([0, 2**64 - 1], pa.uint64()),
    "flag": ([True, False], pa.bool_()),
    "text": (
        ["", "Köln", "it's ${x}", *("abcdefghi"[: n % 9] * (n // 9 + 1) for n in range(0, 99, 4))],
        pa.string(),
    ),
    "day": ([dt.date(1969, 12, 31), dt.date(2026, 3, 1)], pa.date32()),
    "moment": (
        [dt.datetime(1969, 12, 31, 23, 59, 59, 999_999), dt.datetime(2026, 3, 1)],
        pa.timestamp("us", "UTC"),
    ),
    "wall": ([dt.datetime(2024, 3, 31, 2, 30, 0, 5)], pa.timestamp("us")),
    "cents": ([Decimal("0.10"), Decimal("-1234567.89")], pa.decimal128(9, 2)),
    "key": (
        [Decimal(value) for value in (0, -1, 127, 128, -128, -129, 10**37, -(10**30))],
        pa.decimal128(38),
    ),
    "pair": ([[], [1.0, None], [np.nan, 2.0, 3.0]], pa.list_(pa.float64())),
}
NESTED = {
    "bytes": ([b"", b"\0\xff"], pa.binary()),
    "map": ([[("a", 1.5), ("é", -2e-9)], [("a", None)]], pa.map_(pa.string(), pa.float64())),
    "struct": ([{"a": 1.5, "é": 3.0}], pa.struct([("a", pa.float64()), ("é", pa.float64())])),
    "json": (['{"a":1.5,"é":-2E-9}', '{"\\u00e9": 7, "a": null}', "{}"], pa.string()),
}


@pytest.fixture(scope="module")
def engines(spark, tmp_path_factory):
    columns = {name: some(*pair, seed) for seed, (name, pair) in enumerate((COLUMNS | NESTED).items())}
    rows, path = (
        pa.table({"id": np.arange(N), **columns}),
        tmp_path_factory.mktemp("engines") / "rows.parquet",
    )
    pq.write_table(rows, path)
    return as_table(pa.Table.from_batches(rows.to_batches(70))), as_table(spark.read.parquet(str(path)))


def assert_alike(tables, reads):
    local, remote = (table.collect({"id": e.Plain("id")} | reads).sort_by("id") for table in tables)
    assert len(local) > 0
    for name in reads:
        assert str(local[name].to_pylist()) == str(remote[name].to_pylist()), name


def test_kinds_and_plain_values_agree(engines):
    local, remote = ([table.field(name).kind for name in table.names] for table in engines)
    assert local == remote
    assert_alike(engines, {name: e.Plain(name) for name in COLUMNS})


def test_hashes_agree_for_every_type(engines):
    reads = {f"stored {name}": e.Hash((e.Stored(name),)) for name in COLUMNS | NESTED}
    reads |= {f"plain {name}": e.Hash(("salt", -3, e.Plain(name))) for name in COLUMNS}
    reads |= {f"id {name}": engines[0].id_hash(name) for name in COLUMNS}
    assert_alike(engines, reads | {"row": engines[0].row_hash()})


def test_the_other_expressions_agree(engines):
    reads = {f"{name} {key}": e.Entry(name, key) for name in ("map", "struct", "json") for key in "aéz"}
    reads |= {
        "length": e.Length("pair"),
        "null": e.IsNull("double"),
        "number": e.Number("cents"),
        "text": e.Position("text", ("it's ${x}", "Köln")),
        "zero": e.Position("double", (0.0, np.inf)),
        "short": e.Plain("text", 2),
        "flag": e.Flag(e.Number("double")),
        "grid": e.Grid(e.Plain("double"), -2, 7, 10.0),
        "steps": e.Grid(e.Plain("long"), -1, 5),
    }
    assert_alike(engines, reads)


def test_a_table_kept_for_rereading_gives_the_same_values(engines):
    reads = {name: e.Plain(name) for name in ("id", *COLUMNS)}
    reads |= {"arm": e.Position("text", ("", "Köln")), "null": e.IsNull("map"), "y": e.Number("short")}
    made = {"hash": e.Hash(tuple(reads.values())), "grid": e.Grid(reads["float"], -2, 7, 10.0)}
    drawn = e.Drawn(e.Hash((reads["id"],)), 0.5)
    with engines[1].progress("test") as progress:
        tables = engines[0], engines[1].for_rereading(reads, N, progress)
        assert_alike(tables, reads)
        assert_alike([table.filter(drawn) for table in tables], reads | made | {"y": e.Flag(reads["y"])})
    assert not tables[1].df.storageLevel.useDisk


def test_held_rows_keep_their_values_and_facts(engines):
    added = [NewColumn("${new}.`one`", facts={"arms": ["a", "b"]})]
    table = engines[1].with_columns({"id": e.Plain("id")}, lambda batch: [batch["id"].to_numpy()], added)
    with table.held() as held:
        assert list(map(held.field, held.names)) == list(map(table.field, table.names))
        assert_alike([table, held], {"row": table.row_hash()})


def test_totals_filters_and_copies_agree(engines):
    reads = {
        "n": e.Number("short"),
        "some": e.IsNull("text"),
        "all": e.IsNull("double"),
        "no": e.IsNull("id"),
    }
    local, remote = (table.totals(e.Plain("double"), reads, 99) for table in engines)
    assert local == remote and len(local) == 6
    drawn = e.Drawn(e.Hash((e.Plain("id"),)), 0.3)
    assert_alike([table.filter(drawn, False) for table in engines], {"same": e.Plain("id")})
    reads = {name: e.Plain(name) for name in ("double", "short", "flag")}
    counted = (table.distinct(reads).collect({"copies": e.Plain("copies")})["copies"] for table in engines)
    assert len({tuple(sorted(copies.to_pylist())) for copies in counted}) == 1


@pytest.mark.parametrize("id_col", ["text", "short", None])
def test_a_split_takes_the_same_rows(spark, id_col):
    rows = (
        pa.table({name: some(*COLUMNS[name], 0) for name in ("text", "short", "day")}).drop_null().to_pandas()
    )
    in_spark = train_test_split(
        spark.createDataFrame(rows, "text string, short short, day date"), 0.5, id_col, 3
    )
    for local, remote in zip(train_test_split(rows, 0.5, id_col, 3), in_spark, strict=True):
        assert len(local) and sorted(local.itertuples(index=False, name=None)) == sorted(
            map(tuple, remote.collect())
        )
