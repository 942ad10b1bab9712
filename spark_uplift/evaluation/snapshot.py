"""Reading a few columns of a frame once, so that later passes are cheap and all see the same rows."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_uplift.errors import InputError
from spark_uplift.evaluation.passes import Block, LocalRows, Rows, Summary, merge

LOCAL_ROWS = 1_000_000  # Up to here the driver holds the rows, and every distinct score is a point.
_BLOCK_BYTES = 8 << 20
_DIRECT_BLOCKS = 128  # With more, executors merge the summaries, so the driver's traffic stays bounded.
_MERGERS = 16


@dataclass(frozen=True)
class Rule:
    """What every row must satisfy. The error reads "<fault> in 3 of 90 rows. <mend>"."""

    holds: Column
    fault: str
    mend: str


def _first_broken(rules: list[Rule]) -> Column:
    broken = [F.when(~F.coalesce(rule.holds, F.lit(False)), i) for i, rule in enumerate(rules)]
    return F.coalesce(*broken, F.lit(len(rules))).cast("short").alias("broken")


def _refuse_broken(rules: list[Rule], counts: Counter[int]) -> None:
    for i, rule in enumerate(rules):
        if counts[i]:
            raise InputError(f"{rule.fault} in {counts[i]:,} of {counts.total():,} rows. {rule.mend}")


def enforce(df: DataFrame, rules: list[Rule]) -> None:
    """Check the rules without keeping the rows."""
    found = df.groupBy(_first_broken(rules)).count().collect()
    _refuse_broken(rules, Counter({row[0]: row[1] for row in found}))


def _tables(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    held: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if size >= _BLOCK_BYTES:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)


def _pack(
    batches: Iterable[pa.RecordBatch], n_rules: int, prepare: Callable[[Block], Block]
) -> Iterator[pa.RecordBatch]:
    for table in _tables(batches):
        counts = np.bincount(table["broken"].to_numpy(), minlength=n_rules + 1)
        block = {}
        if not counts[:n_rules].any():
            block = prepare({name: table[name].to_numpy() for name in table.column_names if name != "broken"})
        yield pa.record_batch([[pickle.dumps(block, protocol=5)], [counts.tolist()]], ["block", "counts"])


def _summarise(
    batches: Iterable[pa.RecordBatch], summary_of: Callable[[Block], Summary]
) -> Iterator[pa.RecordBatch]:
    total = None
    for batch in batches:
        for cell in batch.column(0):
            summary = summary_of(pickle.loads(cell.as_buffer()))
            total = summary if total is None else merge(total, summary)
    if total is not None:
        yield pa.record_batch([[pickle.dumps(total, protocol=5)]], ["summary"])


@dataclass(frozen=True)
class ClusterRows:
    """Rows cached on the executors: each binary cell of `blocks` is one block."""

    blocks: DataFrame
    n_blocks: int
    n_rows: int

    def summarise(self, summary_of: Callable[[Block], Summary]) -> Summary:
        parts = self.blocks.mapInArrow(partial(_summarise, summary_of=summary_of), "summary binary")
        if self.n_blocks > _DIRECT_BLOCKS:
            parts = parts.repartition(_MERGERS).mapInArrow(
                partial(_summarise, summary_of=dict), "summary binary"
            )
        return reduce(merge, (pickle.loads(row[0]) for row in parts.collect()))


def _collected(blocks: DataFrame) -> Block:
    parts = [pickle.loads(row[0]) for row in blocks.collect()]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} if parts else {}


def _packed(
    df: DataFrame, columns: dict[str, Column], rules: list[Rule], prepare: Callable[[Block], Block]
) -> DataFrame:
    narrow = df.select(*(column.alias(name) for name, column in columns.items()), _first_broken(rules))
    return narrow.mapInArrow(
        partial(_pack, n_rules=len(rules), prepare=prepare), "block binary, counts array<long>"
    )


def collect_columns(df: DataFrame, columns: dict[str, Column]) -> Block:
    """Columns of a small frame as arrays. Unlike toPandas, this uses Arrow whatever the session's confs."""
    return _collected(_packed(df, columns, [], dict).select("block"))


@contextmanager
def snapshot(
    df: DataFrame, columns: dict[str, Column], rules: list[Rule], prepare: Callable[[Block], Block] = dict
) -> Iterator[Rows]:
    """Check the rules and hold the columns, as `prepare` leaves them, until the context ends."""
    packed = _packed(df, columns, rules, prepare)
    try:
        packed, cached = packed.persist(), True
    except PySparkException:  # Older serverless compute has no cache: each pass reads the source.
        cached = False
    try:
        per_block = [row[0] for row in packed.select("counts").collect()]
        counts = Counter({i: sum(column) for i, column in enumerate(zip(*per_block, strict=True))})
        _refuse_broken(rules, counts)
        if counts.total() <= LOCAL_ROWS:
            yield LocalRows(_collected(packed.select("block")), counts.total())
        else:
            yield ClusterRows(packed.select("block"), len(per_block), counts.total())
    finally:
        if cached:
            packed.unpersist()
