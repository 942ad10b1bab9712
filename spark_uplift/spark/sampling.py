"""A bounded sample of rows that depends on their content alone, for learning the bins."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_uplift.bins.intake import grouped_batches
from spark_uplift.tables.spark.bundles import Bundling
from spark_uplift.tables.spark.messages import Batches, collected

_ROWS = 100_000
_FEWEST_ROWS = 4_000
_VALUES = 6_000_000


class Sample(NamedTuple):
    table: pa.Table
    whole: bool = False  # Whether it is every row.
    repetitive: bool = False  # Whether many rows repeat others exactly.


def _as_tables(batches: Batches) -> Iterator[pa.Table]:
    return (pa.Table.from_batches(group).combine_chunks() for group in grouped_batches(batches))


def collect_table(rows: DataFrame, most: int | None = None) -> pa.Table:
    """All the rows, or any `most` of them. The columns must have plain names."""
    bundling, sent = Bundling.of_frame(rows)
    tables = collected(sent.limit(most) if most else sent, _as_tables)
    return pa.table(bundling.undo(pa.concat_tables(tables).columns), rows.columns) if tables else pa.table({})


def _below(hashes: Column, share: float) -> Column:
    return hashes < int(share * 2**64) - 2**63


def sample_rows(rows: DataFrame, n_rows: int, n_features: int) -> Sample:
    size = max(min(_ROWS, _VALUES // n_features), _FEWEST_ROWS)
    if n_rows <= 1.5 * size:
        return Sample(collect_table(rows), whole=True)

    # Identical rows share a hash, so they are all drawn or all missed. If such clumps matter, the
    # sample's size or its number of hashes gives them away.
    share, content = size / n_rows, F.expr(f"xxhash64({', '.join(rows.columns)})")
    for hashes in [F.col("id"), content] if "id" in rows.columns else [content]:
        table = collect_table(rows.withColumn("hash", hashes).filter(_below(F.col("hash"), share)), 2 * size)
        if (
            abs(len(table) - size) < 6 * math.sqrt(size)
            and pc.count_distinct(table["hash"]).as_py() > size / 10
        ):
            return Sample(table)

    # Then count each distinct row's copies, and draw it in proportion to them.
    counted = rows.groupBy(*rows.columns).agg(F.count(F.lit(1)).alias("copies"))
    drawn = counted.filter(content / 2.0**64 + 0.5 < F.col("copies") * share)
    return Sample(
        collect_table(drawn.withColumn("copies", F.greatest("copies", F.lit(round(1 / share))))),
        repetitive=True,
    )
