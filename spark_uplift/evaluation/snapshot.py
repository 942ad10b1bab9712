"""Reading a few columns of a frame once, so that later passes are cheap and all see the same rows."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_uplift.bins.intake import grouped_batches
from spark_uplift.errors import InputError
from spark_uplift.evaluation.packing import Packing
from spark_uplift.evaluation.passes import Block, LocalRows, Rows, Summary, merge
from spark_uplift.tables.spark.cache import cache
from spark_uplift.tables.spark.messages import SCHEMA, Batches, collected, from_batches, shuffled, to_batches

LOCAL_ROWS = 1_000_000  # Up to here the driver holds the rows, and every distinct score is a point.
_BLOCK_BYTES = 8 << 20
_TASK_ROWS = 2_000_000  # A pass is so cheap that fewer rows do not repay starting a task.
_DIRECT_TASKS = 64  # With more, executors merge the summaries, so the driver's traffic stays bounded.
_MERGERS = 16
_BLOCK, _COUNTS = range(2)  # The keys of the cached messages.
CHANGED = "Its source is not deterministic, or was written to meanwhile. Save it, and use the saved copy."


@dataclass(frozen=True)
class Rule:
    """What every row must satisfy. The error reads "<fault> in 3 of 90 rows. <mend>"."""

    holds: Column
    fault: str
    mend: str


def _first_broken(rules: list[Rule]) -> Column:
    # Not coalesce: Spark shares work with the other columns only where an expression is always evaluated.
    broken = [F.when(~F.coalesce(rule.holds, F.lit(False)), i) for i, rule in enumerate(rules)]
    return F.least(*broken, F.lit(len(rules))).cast("short").alias("broken")


def _refuse_broken(rules: list[Rule], counts: Counter[int]) -> None:
    for i, rule in enumerate(rules):
        if counts[i]:
            raise InputError(f"{rule.fault} in {counts[i]:,} of {counts.total():,} rows. {rule.mend}")


def enforce(df: DataFrame, rules: list[Rule]) -> None:
    """Check the rules without keeping the rows."""
    found = df.groupBy(_first_broken(rules)).count().collect()
    _refuse_broken(rules, Counter({row[0]: row[1] for row in found}))


def _pack(
    batches: Batches, packing: Packing, n_rules: int, prepare: Callable[[Block], Block]
) -> Iterator[tuple[int, object]]:
    for group in grouped_batches(batches, _BLOCK_BYTES):
        block = packing.undo(pa.Table.from_batches(group))
        counts = np.bincount(block.pop("broken"), minlength=n_rules + 1)
        yield _COUNTS, counts
        if not counts[:n_rules].any():
            yield _BLOCK, prepare(block)


def _contents(batches: Batches) -> Iterator[Any]:
    return (message for _, message in from_batches(batches))


def _summary(batches: Batches, summary_of: Callable[[Block], Summary]) -> Iterator[Summary]:
    summaries = map(summary_of, _contents(batches))
    for first in summaries:
        yield reduce(merge, summaries, first)


def _summary_to_merge(batches: Batches, summary_of: Callable[[Block], Summary]) -> Batches:
    task = TaskContext.get()
    key = task.partitionId() if task else 0
    return to_batches((key, summary) for summary in _summary(batches, summary_of))


@dataclass(frozen=True)
class ClusterRows:
    """Blocks cached on the executors."""

    blocks: DataFrame
    n_tasks: int
    n_rows: int

    def summarise(self, summary_of: Callable[[Block], Summary]) -> Summary:
        messages = self.blocks.coalesce(self.n_tasks)
        if self.n_tasks > _DIRECT_TASKS:
            parts = messages.mapInArrow(partial(_summary_to_merge, summary_of=summary_of), SCHEMA)
            messages, summary_of = shuffled(parts, _MERGERS), dict
        return reduce(merge, collected(messages, partial(_summary, summary_of=summary_of)))


def _joined(blocks: list[Block]) -> Block:
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]} if blocks else {}


def _check_counts(rules: list[Rule], per_block: list[np.ndarray], n_rows: int) -> None:
    counts = Counter(dict(enumerate(np.sum(per_block, axis=0).tolist())) if per_block else {})
    _refuse_broken(rules, counts)
    if counts.total() != n_rows:
        raise InputError(f"The input had {n_rows:,} rows, and then {counts.total():,}. {CHANGED}")


@contextmanager
def snapshot(
    df: DataFrame,
    n_rows: int,
    columns: dict[str, Column],
    rules: list[Rule],
    prepare: Callable[[Block], Block],
) -> Iterator[Rows]:
    """Check the rules and hold the columns, as `prepare` leaves them, until the context ends."""
    narrow = df.select(*(column.alias(name) for name, column in columns.items()), _first_broken(rules))
    packing, narrow = Packing.of(narrow)
    pack = partial(_pack, packing=packing, n_rules=len(rules), prepare=prepare)
    if n_rows <= LOCAL_ROWS:
        messages = collected(narrow, pack)
        _check_counts(rules, [counts for key, counts in messages if key == _COUNTS], n_rows)
        yield LocalRows(_joined([block for key, block in messages if key == _BLOCK]), n_rows)
        return

    def packed(fragment_bytes: int) -> DataFrame:
        return narrow.mapInArrow(lambda batches: to_batches(pack(batches), fragment_bytes), SCHEMA)

    cached = cache(df.sparkSession, packed)
    try:
        blocks, counts = (cached.frame.filter(F.col("key") == key) for key in (_BLOCK, _COUNTS))
        fragments = pa.RecordBatch.from_pylist([row.asDict() for row in counts.collect()])  # Fills the cache.
        _check_counts(rules, list(_contents(iter([fragments]))), n_rows)
        yield ClusterRows(blocks, 2 + n_rows // _TASK_ROWS, n_rows)
    finally:
        cached.release()
