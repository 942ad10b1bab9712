"""From whatever frame a user gives to a `Table`, and from a result back to that kind of frame."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from spark_uplift.errors import InputError
from spark_uplift.tables.arrow.table import MIXED, ArrowTable, Origin, source_parts
from spark_uplift.tables.table import FACTS, Table

Facts = dict[
    str, str
]  # JSON by column. A pandas frame keeps it in `attrs`, and a Polars one as an attribute.


def as_table(data: Any, roles: Mapping[str, str] | None = None) -> Table:
    """`roles` says what the columns are for, which gives them their types where a file has none."""
    libraries = {cls.__module__.partition(".")[0] for cls in type(data).__mro__}
    if isinstance(data, Table):
        return data
    if isinstance(data, str | os.PathLike):
        from spark_uplift.tables.stores.local import open_local

        return open_local(os.fspath(data), roles)
    if "pandas" in libraries and getattr(data, "ndim", 0) == 2:
        return _of_pandas(data)
    if "polars" in libraries and hasattr(data, "lazy"):
        return _of_polars(data)
    if isinstance(data, pa.Table | pa.RecordBatch):
        table = pa.table(data) if isinstance(data, pa.Table) else pa.Table.from_batches([data])
        return replace(
            ArrowTable.of_table(table), _origin=Origin(table.num_columns, partial(_as_arrow, table))
        )
    if "pyarrow" in libraries and hasattr(data, "scanner"):
        return ArrowTable.of_batches(data.schema, lambda names: data.to_batches(columns=names))
    if "pyspark" in libraries and hasattr(type(data), "mapInArrow"):
        from spark_uplift.tables.spark.table import SparkTable

        return SparkTable(data)
    raise InputError(
        f"A {type(data).__module__}.{type(data).__name__} is not a table. Give a Spark, pandas or Polars "
        "DataFrame, a pyarrow Table or Dataset, or the path of a local file."
    )


def like(data: Any, result: Table) -> Any:
    """`result` as the kind of thing that `data` is."""
    return result if isinstance(data, Table) else result.to_native()


def _of_columns(
    names: list[str], n_rows: int, column: Callable[[str], Any], facts: Facts, restore: Callable[..., Any]
) -> ArrowTable:
    """`column` gives a column's Arrow array, and whether its values were of mixed types."""
    column = cache(column)

    def field(name: str) -> pa.Field:
        values, mixed = column(name)
        metadata = ({MIXED: b""} if mixed else {}) | (
            {FACTS.encode(): facts[name].encode()} if name in facts else {}
        )
        return pa.field(name, values.type, metadata=metadata)

    def read(wanted: list[str]) -> Iterator[pa.RecordBatch]:
        return pa.table({name: column(name)[0] for name in wanted} or {"": pa.nulls(n_rows)}).to_batches()

    return ArrowTable(names, field, partial(source_parts, read, []), Origin(len(names), restore))


def _facts_in(added: pa.Table) -> Facts:
    known = {field.name: (field.metadata or {}).get(FACTS.encode()) for field in added.schema}
    return {name: facts.decode() for name, facts in known.items() if facts}


def _as_arrow(table: pa.Table, rows: np.ndarray, added: pa.Table, keep: bool) -> pa.Table:
    if not keep:
        return added
    table = table if len(rows) == len(table) else table.take(rows)
    for field, values in zip(added.schema, added.columns, strict=True):
        table = table.append_column(field, values)
    return table


def _by_key(maps: pa.ChunkedArray) -> dict[str, np.ndarray]:
    """The maps that we add have the same keys in every row."""
    keys = [key for key, _ in maps[0].as_py()] if len(maps) else [""]
    matrix = np.concatenate([np.empty(0), *(chunk.items for chunk in maps.chunks)]).reshape(-1, len(keys))
    return dict(zip(keys, matrix.T, strict=True))


def _as_dicts(maps: pa.ChunkedArray) -> np.ndarray:
    """Filled a key at a time: several times quicker than `dict(zip(...))` by row."""
    (first, firsts), *others = _by_key(maps).items()
    dicts = [{first: value} for value in firsts.tolist()]
    for key, values in others:
        for row, value in zip(dicts, values.tolist(), strict=True):
            row[key] = value
    return np.fromiter(dicts, object, len(dicts))


def _of_pandas(frame: Any) -> ArrowTable:
    names = [str(name) for name in frame.columns]

    def column(name: str) -> tuple[Any, bool]:
        series = frame.iloc[:, names.index(name)]
        if series.dtype == object and hasattr(
            next(iter(series.dropna()), None), "toArray"
        ):  # Spark's vectors.
            series = series.map(lambda vector: vector.toArray(), na_action="ignore")
        try:
            values = pa.array(series, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            return pa.array(series.astype(str).where(series.notna()), pa.string(), from_pandas=True), True
        # pandas gives an empty column any type.
        return pa.nulls(len(values)) if values.null_count == len(values) else values, False

    def restore(rows: np.ndarray, added: pa.Table, keep: bool) -> Any:
        restored = (
            (frame if keep else frame.iloc[:, :0]).take(rows).copy(deep=False)
        )  # Not a slice to warn of.
        for name, values in zip(added.column_names, added.columns, strict=True):
            restored[name] = _as_dicts(values) if pa.types.is_map(values.type) else values.to_numpy()
        if facts := _facts_in(added):
            restored.attrs = frame.attrs | {FACTS: frame.attrs.get(FACTS, {}) | facts}
        return restored

    return _of_columns(names, len(frame), column, frame.attrs.get(FACTS, {}), restore)


def _of_polars(given: Any) -> ArrowTable:
    import polars

    frame, facts = (
        given.collect() if isinstance(given, polars.LazyFrame) else given,
        vars(given).get(FACTS, {}),
    )

    def restore(rows: np.ndarray, added: pa.Table, keep: bool) -> Any:
        restored = (frame if len(rows) == len(frame) else frame[rows]).with_columns(
            polars.DataFrame(_by_key(values)).to_struct(name)
            if pa.types.is_map(values.type)
            else polars.Series(name, values)
            for name, values in zip(added.column_names, added.columns, strict=True)
        )
        restored = restored if keep else restored.select(added.column_names)
        restored = restored if frame is given else restored.lazy()
        vars(restored)[FACTS] = facts | _facts_in(added)
        return restored

    return _of_columns(
        frame.columns, len(frame), lambda name: (frame[name].to_arrow(), False), facts, restore
    )
