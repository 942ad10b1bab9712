"""A table in Spark. Totals, samples and filters stay in the JVM; all else is Python on the executors."""

import copy
import os
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyspark import StorageLevel
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_uplift.errors import CARRIED, SOURCE_CHANGED, InputError, find_name, listing
from spark_uplift.numerics.threads import N_CORES
from spark_uplift.tables.expressions import Drawn, Expression, Hash, IsNull, Plain, Stored
from spark_uplift.tables.progress import Progress
from spark_uplift.tables.rules import quoted
from spark_uplift.tables.snapshot import LocalSnapshot, Recipe, Snapshot
from spark_uplift.tables.spark import udfs
from spark_uplift.tables.spark.cache import SCRATCH_VARIABLE
from spark_uplift.tables.spark.cluster import ClusterSnapshot, Cores
from spark_uplift.tables.spark.messages import Batches, collected, plain_errors, reduced
from spark_uplift.tables.spark.sql import Compiler, kind_of
from spark_uplift.tables.spark.wire import Wire
from spark_uplift.tables.table import FACTS, Batch, Field, Group, NewColumn, Reads, T, Table, Totals

_AUTO_DRIVER_BYTES = 32 << 20
_AUTO_LAPTOP_BYTES = 128 << 20
_MOST_DRIVER_BYTES = 768 << 20  # Spark's default cap on what a job may return is 1 GB.
_WIDE = 100  # Above this many columns Spark builds every row, even those that a filter drops.
_KEPT_VALUES, _KEPT_WIDE_VALUES = 10_000_000, 250_000_000  # For each core.
_DESCRIPTION = "spark.job.description"
_TOTALS = (
    "count({0})",
    "count_if({0} = 0 OR {0} = 1)",
    "coalesce(min({0}), double('inf'))",
    "coalesce(max({0}), double('-inf'))",
    "coalesce(sum({0}), 0D)",
)
_NULL_TOTALS = ("count(1)", "count(1)", "double(sum({0}) = count(1))", "double(sum({0}) > 0)", "sum({0})")
# A task costs more than opening a small file does. This many still fill a cluster that grows with its work.
_FEWEST_TASKS = 32


def _mapped(wire: Wire, function: Callable[[Batch], T], batches: Batches) -> Iterator[T]:
    """A thread works on one run of rows while the JVM is writing the next."""
    with ThreadPoolExecutor(1) as thread:
        begun = (
            thread.submit(lambda rows: function(wire.batch(rows.columns)), rows)
            for rows in wire.tables(batches)
        )
        for previous, _ in pairwise(chain(begun, [None])):
            yield previous.result()  # type: ignore[union-attr]


def _aliased(texts: Sequence[str]) -> list[str]:
    return [f"{text} AS c{i}" for i, text in enumerate(texts)]


class SparkTable(Table):
    remote = True

    def __init__(self, df: DataFrame) -> None:
        self.df, self._fields, self._cores = df, df.schema.fields, Cores.of(df.sparkSession)
        self._by_name = {field.name: field for field in self._fields}
        self._spellings = Counter(name.casefold() for name in self.names)
        self._kept: dict[Expression, str] = {}

    def _over(self, df: DataFrame, kept: dict[Expression, str]) -> Self:
        """The same columns. If any reads are `kept`, `df` holds only those."""
        table = copy.copy(self)
        table.df, table._kept = df, kept
        return table

    @property
    def names(self) -> list[str]:
        return [field.name for field in self._fields]

    def field(self, name: str) -> Field:
        if name not in self._by_name or self._spellings[name.casefold()] > 1:
            name = find_name(name, self.names)
        if self._spellings[name.casefold()] > 1:
            try:
                self.df.select(quoted(name)).schema  # noqa: B018  # Spark Connect analyses only when asked.
            except AnalysisException:
                twins = listing(column for column in self.names if column.casefold() == name.casefold())
                raise InputError(
                    f"Spark cannot tell the columns {twins} apart. Rename one with toDF."
                ) from None
        found = self._by_name[name]
        facts = dict((found.metadata or {}).get(FACTS, {}))
        return Field(name, kind_of(found.dataType), found.dataType.simpleString(), facts)

    def _compiler(self) -> Compiler:
        return Compiler(self.df, {name: field.dataType for name, field in self._by_name.items()}, self._kept)

    def _in_few_tasks(self, df: DataFrame) -> DataFrame:
        return df.coalesce(max(4 * self._cores.n, _FEWEST_TASKS))

    def _sent(self, reads: Reads) -> tuple[Wire, DataFrame]:
        wire, sent = Wire.of(compiler := self._compiler(), reads)
        return wire, compiler.df.selectExpr(*_aliased(sent))

    def _keys(self, reads: Sequence[Any]) -> DataFrame:
        """As the columns c0, c1 and so on, for grouping."""
        texts = _aliased(list(map((compiler := self._compiler()).key, reads)))
        return self._in_few_tasks(compiler.df.selectExpr(*texts))

    @plain_errors()
    def map_keys(self, name: str) -> list[str]:
        column = (compiler := self._compiler()).map(name)
        first = compiler.df.filter(f"{column} IS NOT NULL").selectExpr(f"map_keys({column})").first()
        return sorted(map(str, first[0])) if first else []

    @plain_errors()
    def count(self, stable: Hash | None = None) -> int:
        """Two reads must agree, since a lazy result relies on a third doing so."""
        if stable is None:
            return self._in_few_tasks(self.df).count()
        first, second = (
            self._keys([stable]).selectExpr("count(1)", "sum(shiftright(c0, 32))").collect()[0]
            for _ in range(2)
        )
        if first != second:
            raise InputError(SOURCE_CHANGED)
        return int(first[0])

    @plain_errors()
    def totals(self, by: Plain | None, reads: Reads, most: int) -> dict[Any, Group]:
        sums = [
            F.expr(total.format(f"double(c{i})"))
            for i, read in enumerate(reads.values())
            for total in (_NULL_TOTALS if isinstance(read, IsNull) else _TOTALS)
        ]
        keys = self._keys([*reads.values(), by or 0]).groupBy(f"c{len(reads)}")
        return {
            (key if by else None): Group(
                n_rows, {name: Totals.of(*found[5 * i : 5 * i + 5]) for i, name in enumerate(reads)}
            )
            for key, n_rows, *found in keys.agg(F.expr("count(1)"), *sums).coalesce(1).limit(most).collect()
        }

    def reduce(self, reads: Reads, summarise: Callable[[Batch], T], merge: Callable[[T, T], T]) -> T | None:
        wire, sent = self._sent(reads)
        return reduced(sent, partial(_mapped, wire, summarise), merge, 4 * self._cores.n)

    def collect(self, reads: Reads, most: int | None = None) -> pa.Table:
        wire, sent = self._sent(reads)
        sent = self._in_few_tasks(sent).limit(most) if most else sent.coalesce(4 * self._cores.n)
        tables = collected(sent, wire.tables)
        return pa.table(wire.batch(pa.concat_tables(tables).columns) if tables else {})

    def snapshot(self, reads: Reads, recipe: Recipe, progress: Progress) -> Snapshot:
        if recipe.execution == "driver" and recipe.n_bytes > _MOST_DRIVER_BYTES:
            raise InputError(
                f"The binned rows need {recipe.n_bytes >> 20:,} MB, too many for execution='driver'. Use 'cluster'."
            )
        wire, sent = self._sent(reads)
        make, cores = partial(_mapped, wire, recipe.make), self._cores
        # Where the executors have no more cores than the driver, passes through Spark only add time.
        most_bytes = _AUTO_LAPTOP_BYTES if cores.known and cores.n <= N_CORES else _AUTO_DRIVER_BYTES
        if recipe.execution == "cluster" or (recipe.execution == "auto" and recipe.n_bytes > most_bytes):
            return ClusterSnapshot.of(sent, make, recipe, progress)
        return LocalSnapshot.of(collected(sent.coalesce(4 * cores.n), make), recipe, progress.report)

    def progress(self, name: str) -> Progress:
        if not self._cores.known:
            return Progress(name)
        describe = partial((context := self.df.sparkSession.sparkContext).setLocalProperty, _DESCRIPTION)
        progress = Progress(name, lambda step: describe(f"{name}: {step}"))
        progress.callback(describe, context.getLocalProperty(_DESCRIPTION))
        return progress

    def with_columns(
        self, reads: Reads, function: Callable[[Batch], Sequence[np.ndarray]], added: Sequence[NewColumn]
    ) -> Self:
        return type(self)(udfs.with_columns(self._compiler(), reads, function, added))

    def numbered(self, name: str, key: Hash, only: Plain | None = None) -> Self:
        # Only copies of a row may tie, and a hash alone cannot tell [1, null] from [null, 1].
        nested = [Stored(field.name) for field in self._fields if "<" in field.dataType.simpleString()]
        carried = [quoted(name) for name in self.names if name.startswith(CARRIED)]
        text = (compiler := self._compiler()).text
        order = ", ".join([text(self.row_hash()), *map(text, nested), *carried])
        number = F.expr(f"row_number() OVER (PARTITION BY {text(key)} ORDER BY {order})")
        if only is None:
            df = compiler.df.withColumn(name, number)
        else:  # So that only those rows are shuffled.
            others, chosen = (compiler.df.filter(f"{text(only)} {test} 0") for test in ("=", "!="))
            df = others.withColumn(name, F.lit(0)).union(chosen.withColumn(name, number))
        return type(self)(df.drop(*compiler.spare.values()))

    def distinct(self, reads: Reads) -> Self:
        keys = self._keys(list(reads.values()))
        return type(self)(keys.groupBy(*keys.columns).count().toDF(*reads, "copies"))

    def filter(self, drawn: Drawn, keep: bool = True) -> Self:
        condition = (compiler := self._compiler()).text(drawn)
        kept = compiler.df.filter(condition if keep else f"NOT ({condition})")
        return self._over(kept.drop(*compiler.spare.values()) if compiler.spare else kept, self._kept)

    def select(self, names: Sequence[str] | Mapping[str, str]) -> Self:
        old = list(names.values() if isinstance(names, Mapping) else names)
        return type(self)(self.df.select(*map(quoted, old)).toDF(*names))

    def drop(self, *names: str) -> Self:
        return type(self)(self.df.drop(*names))

    @contextmanager
    def held(self) -> Iterator[Self]:
        if not self._cores.known or self.df.is_cached:  # Serverless compute may have no cache.
            yield self
            return
        rows = self.df.selectExpr("struct(*) AS whole").persist()  # The cache copies a struct in one piece.
        try:
            yield type(self)(rows.select("whole.*"))
        finally:
            rows.unpersist()

    def for_rereading(self, reads: Reads, n_rows: int, progress: Progress) -> Self:
        """Caching costs a small table little, and its source may be slow. A wide table's always is."""
        most_values = self._cores.n * (_KEPT_WIDE_VALUES if len(reads) > _WIDE else _KEPT_VALUES)
        if not self._cores.known or os.environ.get(SCRATCH_VARIABLE) or n_rows * len(reads) > most_values:
            return self
        wire, sent = self._sent(reads)
        # The last column makes the plan differ from any other's, so that no cache entry is shared.
        kept = sent.selectExpr("*", repr(uuid.uuid4().hex)).coalesce(4 * self._cores.n)
        progress.callback(kept.persist(StorageLevel.DISK_ONLY).unpersist)
        return self._over(kept, {read: wire.text(name) for name, read in reads.items()})

    def to_native(self) -> DataFrame:
        return self.df
