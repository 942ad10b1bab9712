"""A table in this process. Each pass streams its source, so a file may be larger than memory."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from spark_uplift.errors import find_name
from spark_uplift.numerics.jit import kernel
from spark_uplift.numerics.threads import in_parallel
from spark_uplift.tables.arrow.values import as_keys, columns_in, decoded, evaluate, filled, keys_of, kind_of
from spark_uplift.tables.arrow.xxhash import SEED, fold
from spark_uplift.tables.copies import CopyCounter
from spark_uplift.tables.expressions import Drawn, Hash, Plain, Stored
from spark_uplift.tables.progress import Progress
from spark_uplift.tables.snapshot import LocalSnapshot, Recipe, Snapshot
from spark_uplift.tables.table import FACTS, Batch, Field, Group, NewColumn, Reads, T, Table, Totals

MIXED = b"spark_uplift_mixed"  # Marks the text that stands for a pandas column with no one type.
_BATCH_ROWS, _FEWEST_BATCH_ROWS, _BATCH_VALUES = 1 << 16, 1 << 12, 1 << 22


class Part(NamedTuple):
    """Some rows, in order."""

    rows: np.ndarray  # Their positions in the source.
    columns: dict[str, pa.Array]  # Text may be dictionary-encoded, though its field is not.

    def column(self, field: pa.Field) -> pa.Array:
        values = self.columns[field.name]
        return values if values.type == field.type else decoded(values)

    def read(self, reads: Reads) -> Batch:
        return {name: evaluate(read, self.columns, len(self.rows)) for name, read in reads.items()}

    def where(self, kept: np.ndarray) -> "Part":
        at = pa.array(positions := np.flatnonzero(kept))
        return Part(self.rows[positions], {name: values.take(at) for name, values in self.columns.items()})


# From the names that are wanted to the work that makes each part, which any thread may do.
Parts = Callable[[list[str]], Iterable[Callable[[], Part]]]
Read = Callable[[list[str]], Iterable[pa.RecordBatch]]


class Origin(NamedTuple):
    """A user's frame. `restore(rows, added, keep)` gives those rows of it, with or without its own columns."""

    n_columns: int
    restore: Callable[[np.ndarray, pa.Table, bool], Any]


def source_parts(read: Read, any_name: list[str], names: list[str]) -> Iterator[Callable[[], Part]]:
    names, start = names or any_name[:1], 0
    size = min(max(_BATCH_VALUES // max(len(names), 1), _FEWEST_BATCH_ROWS), _BATCH_ROWS)
    for batch in read(names):
        for first in range(0, len(batch), size):
            some = batch.slice(first, size)
            columns = dict(zip(some.schema.names, some.columns, strict=True))
            yield partial(Part, np.arange(start, start := start + len(some)), columns)


def _needed(reads: Reads) -> list[str]:
    return [name for read in reads.values() for name in columns_in(read)]


@kernel
def _add_totals(group: np.ndarray, values: np.ndarray, totals: np.ndarray) -> None:
    for i in range(len(group)):
        value, own = values[i], totals[group[i]]
        if value == value:
            own[0] += 1
            own[1] += (value == 0) | (value == 1)
            own[2] = min(own[2], value)
            own[3] = max(own[3], value)
            own[4] += value


def _groups(most: int, batch: Batch) -> dict[Any, Group]:
    keys = as_keys(batch.pop("")).dictionary_encode(null_encoding="encode")
    group, n_groups = keys.indices.to_numpy(), len(keys.dictionary)

    def totals_of(values: pa.Array) -> np.ndarray:
        totals = np.tile([0, 0, np.inf, -np.inf, 0], (n_groups, 1))
        _add_totals(group, filled(values.cast(pa.float64(), safe=False), np.nan), totals)
        return totals

    # Most reads ask whether a column is null, and it never is.
    zeros = totals_of(pa.array(np.zeros(len(group))))
    found = {
        name: zeros if values.type == pa.bool_() and values.false_count == len(group) else totals_of(values)
        for name, values in batch.items()
    }
    return {
        key: Group(int(zeros[i, 0]), {name: Totals.of(*totals[i].tolist()) for name, totals in found.items()})
        for i, key in enumerate(keys.dictionary[:most].to_pylist())
    }


def _merged_groups(most: int, groups: dict[Any, Group], more: dict[Any, Group]) -> dict[Any, Group]:
    for key, group in more.items():
        if key in groups:
            totals = {name: own.plus(group.totals[name]) for name, own in groups[key].totals.items()}
            groups[key] = Group(groups[key].n_rows + group.n_rows, totals)
        elif len(groups) < most:
            groups[key] = group
    return groups


def _new_array(column: NewColumn, values: np.ndarray) -> pa.Array:
    if column.labels:
        return pa.array(column.labels).take(values)
    if not column.keys:
        return pa.array(values.astype(column.dtype, copy=False))
    n_rows, width = values.shape
    keys = pa.array(column.keys).take(np.tile(np.arange(width, dtype=np.int32), n_rows))
    return pa.MapArray.from_arrays(
        np.arange(n_rows + 1, dtype=np.int32) * width, keys, values.astype(column.dtype).reshape(-1)
    )


def _new_field(column: NewColumn) -> pa.Field:
    example = _new_array(column, np.zeros((1, len(column.keys)) if column.keys else 1, np.int32))
    return pa.field(
        column.name, example.type, metadata={FACTS: json.dumps(column.facts)} if column.facts else None
    )


@dataclass(frozen=True)
class ArrowTable(Table):
    remote = False
    _names: list[str]
    _field: Callable[[str], pa.Field]  # By exact name. A pandas column is converted only if it is asked for.
    _parts: Parts
    _origin: Origin | None = None  # Set while the first columns are still those of a user's frame.

    @classmethod
    def of_batches(cls, schema: pa.Schema, read: Read) -> Self:
        """`read(names)` yields those columns of all the rows, in order."""
        return cls(schema.names, schema.field, partial(source_parts, read, schema.names))

    @classmethod
    def of_table(cls, table: pa.Table) -> Self:
        return cls.of_batches(table.schema, lambda names: table.select(names).to_batches())

    @property
    def names(self) -> list[str]:
        return self._names

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([self._field(find_name(name, self._names)) for name in self._names])

    def field(self, name: str) -> Field:
        found = self._field(find_name(name, self._names))
        if MIXED in (metadata := found.metadata or {}):
            return Field(found.name, "other", "mixed kinds of values", {})
        facts = json.loads(metadata.get(FACTS.encode(), "{}"))
        return Field(found.name, kind_of(found.type), str(found.type), facts)

    def _each(self, names: Iterable[str], function: Callable[[Part], T]) -> Iterator[T]:
        def work(make: Callable[[], Part]) -> list[T]:
            return [function(part)] if len((part := make()).rows) else []

        for results in in_parallel(work, self._parts(list(dict.fromkeys(names)))):
            yield from results

    def _mapped(self, reads: Reads, function: Callable[[Batch], T]) -> Iterator[T]:
        return self._each(_needed(reads), lambda part: function(part.read(reads)))

    def batches(self) -> Iterator[pa.RecordBatch]:
        """Every column of every row, in order."""
        schema = self.schema
        return self._each(
            self._names, lambda part: pa.record_batch([*map(part.column, schema)], schema=schema)
        )

    def map_keys(self, name: str) -> list[str]:
        firsts = self._mapped({"": Stored(name)}, lambda batch: batch[""].drop_null()[:1].to_pylist())
        return next((keys_of(value) for first in firsts for value in first), [])

    def count(self, stable: Hash | None = None) -> int:
        return sum(self._each([], lambda part: len(part.rows)))

    def totals(self, by: Plain | None, reads: Reads, most: int) -> dict[Any, Group]:
        def summarise(part: Part) -> dict[Any, Group]:
            keys = pa.nulls(len(part.rows), pa.int8()) if by is None else part.read({"": by})[""]
            return _groups(most, part.read(reads) | {"": keys})

        found = self._each([*_needed(reads), *columns_in(by)], summarise)
        return reduce(partial(_merged_groups, most), found, {})

    def reduce(self, reads: Reads, summarise: Callable[[Batch], T], merge: Callable[[T, T], T]) -> T | None:
        summaries = self._mapped(reads, summarise)
        return next((reduce(merge, summaries, first) for first in summaries), None)

    def collect(self, reads: Reads, most: int | None = None) -> pa.Table:
        tables, n_rows = [], 0
        for table in self._mapped(reads, pa.table):
            tables.append(table)
            if most and (n_rows := n_rows + len(table)) >= most:
                break
        return pa.concat_tables(tables)[:most] if tables else pa.table({})

    def snapshot(self, reads: Reads, recipe: Recipe, progress: Progress) -> Snapshot:
        return LocalSnapshot.of(self._mapped(reads, recipe.make), recipe, progress.report)

    def progress(self, name: str) -> Progress:
        return Progress(name)

    def _then(
        self, needs: Callable[[list[str]], list[str]], change: Callable[[Part, list[str]], Part]
    ) -> Self:
        """A further step on each part. Both functions get the names that are wanted of it."""

        def parts(names: list[str]) -> Iterator[Callable[[], Part]]:
            for make in self._parts(list(dict.fromkeys(needs(names)))):
                yield partial(lambda make: change(make(), names), make)

        return replace(self, _parts=parts)

    def _adding(
        self, reads: Reads, compute: Callable[[Part], Sequence[Any]], added: Sequence[NewColumn]
    ) -> Self:
        fields = {column.name: _new_field(column) for column in added}

        def needs(names: list[str]) -> list[str]:
            own = [name for name in names if name not in fields]
            return own + _needed(reads) if own != names else own

        def change(part: Part, names: list[str]) -> Part:
            if not len(part.rows):
                return Part(part.rows, part.columns | {f.name: pa.nulls(0, f.type) for f in fields.values()})
            pairs = zip(added, compute(part), strict=True) if fields.keys() & names else ()
            new = {
                column.name: _new_array(column, values) for column, values in pairs if column.name in names
            }
            return Part(part.rows, part.columns | new)

        return replace(
            self._then(needs, change),
            _names=[*self._names, *fields],
            _field=lambda name: fields.get(name) or self._field(name),
        )

    def with_columns(
        self, reads: Reads, function: Callable[[Batch], Sequence[np.ndarray]], added: Sequence[NewColumn]
    ) -> Self:
        return self._adding(reads, lambda part: function(part.read(reads)), added)

    def _with_counts(self, column: NewColumn, counted: Iterable[tuple[np.ndarray, np.ndarray]]) -> Self:
        """With a column of these counts at these positions in the source, and of 0 elsewhere."""
        pairs = list(counted)
        counts = np.zeros(max((rows[-1] for rows, _ in pairs if len(rows)), default=0) + 2, column.dtype)
        while pairs:
            counts.put(*pairs.pop())
        return self._adding({}, lambda part: [counts.take(part.rows, mode="clip")], [column])

    def numbered(self, name: str, key: Hash, only: Plain | None = None) -> Self:
        def keyed(part: Part) -> tuple[np.ndarray, np.ndarray]:
            part = part if only is None else part.where(part.columns[only.name].to_numpy() != 0)
            return part.rows, part.read({"": key})[""].to_numpy().view(np.uint64)

        counter, found = CopyCounter(), self._each([*columns_in(key), *columns_in(only)], keyed)
        numbers = ((rows, counter.count(keys) + 1) for rows, keys in found)
        return self._with_counts(NewColumn(name, np.int32), numbers)

    def distinct(self, reads: Reads) -> Self:
        def keyed(part: Part) -> tuple[np.ndarray, np.ndarray]:
            keys = np.full(len(part.rows), SEED, np.uint64)
            for values in part.columns.values():
                keys = fold(fold(keys, values, skip_nan=True), values.is_null(nan_is_null=True))
            return part.rows, keys

        read = self._then(lambda _: _needed(reads), lambda part, _: Part(part.rows, part.read(reads)))
        empty = Part(np.arange(0), {name: pa.nulls(0, self._field(name).type) for name in _needed(reads)})
        read = replace(
            read, _names=list(reads), _field=pa.table(empty.read(reads)).schema.field, _origin=None
        )
        counter, firsts = CopyCounter(), []
        for rows, keys in read._each(reads, keyed):
            is_first = counter.count(keys) == 0
            firsts.append((rows[is_first], keys[is_first]))
        copies = ((rows, counter.count(keys, 0)) for rows, keys in firsts)
        return read._with_counts(NewColumn("copies", np.int64), copies)._then(
            lambda names: [*names, "copies"],
            lambda part, _: part.where(part.columns["copies"].to_numpy() > 0),
        )

    def filter(self, drawn: Drawn, keep: bool = True) -> Self:
        return self._then(
            lambda names: [*names, *columns_in(drawn)],
            lambda part, _: part.where(part.read({"": drawn})[""].to_numpy(zero_copy_only=False) == keep),
        )

    def select(self, names: Sequence[str] | Mapping[str, str]) -> Self:
        old = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
        renamed = self._then(
            lambda wanted: [old[name] for name in wanted],
            lambda part, wanted: Part(part.rows, {name: part.columns[old[name]] for name in wanted}),
        )
        return replace(
            renamed,
            _names=list(old),
            _field=lambda name: self._field(old[name]).with_name(name),
            _origin=None,
        )

    def drop(self, *names: str) -> Self:
        return replace(self, _names=[name for name in self._names if name not in names])

    @contextmanager
    def held(self) -> Iterator[Self]:
        """In a private temporary file, which the system keeps in memory while there is room."""
        with tempfile.TemporaryDirectory(prefix="spark-uplift-") as folder:
            with pa.ipc.new_stream(path := f"{folder}/rows.arrows", self.schema) as writer:
                for batch in self.batches():
                    writer.write_batch(batch)
            yield type(self).of_table(pa.ipc.open_stream(pa.memory_map(path)).read_all())

    def _restored(self, fields: list[pa.Field], keep: bool) -> Any:
        parts = list(self._each([field.name for field in fields], lambda part: part))
        columns = [pa.chunked_array([part.column(field) for part in parts], field.type) for field in fields]
        rows, table = (
            np.concatenate([np.arange(0), *(part.rows for part in parts)]),
            pa.table(columns, schema=pa.schema(fields)),
        )
        return self._origin.restore(rows, table, keep) if self._origin else table

    def to_native(self) -> Any:
        return self._restored(
            list(map(self._field, self._names[self._origin.n_columns :]) if self._origin else self.schema),
            True,
        )

    def last_columns(self, n: int) -> Any:
        """As `to_native`, with only the last columns that were added."""
        return self._restored(list(map(self._field, self._names[-n:])), False)
