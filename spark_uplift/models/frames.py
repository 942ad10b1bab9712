"""Reading feature columns from a pandas frame, as scoring in Spark would see them."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from spark_uplift.bins.features import InputColumn
from spark_uplift.errors import InputError, find_name

_KIND_TESTS = {
    "boolean": (pa.types.is_boolean,),
    "integer": (pa.types.is_integer,),
    "number": (pa.types.is_floating, pa.types.is_decimal),
    "string": (pa.types.is_string, pa.types.is_large_string),
    "date": (pa.types.is_date,),
    "timestamp": (pa.types.is_timestamp,),
    "array": (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list),
}


def arrow_kind(data_type: pa.DataType) -> str:
    return next(
        (kind for kind, tests in _KIND_TESTS.items() if any(test(data_type) for test in tests)),
        str(data_type),
    )


def _converted(series: Any, column: InputColumn) -> pa.Array:
    if column.kind == "array":  # Spark's ML vectors arrive in pandas as objects.
        series = series.map(lambda value: value.toArray() if hasattr(value, "toArray") else value)
    try:
        values = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(
            f"Column {column.name!r} mixes kinds of values ({error}). Give it one type."
        ) from None
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def plain_array(series: Any, column: InputColumn) -> pa.Array:
    values = _converted(series, column)
    if values.null_count == len(values):  # pandas gives an empty column any type.
        return pa.nulls(len(values), pa.list_(pa.float64()) if column.kind == "array" else pa.float64())
    kind = arrow_kind(values.type)
    if (kind, column.kind) == ("timestamp", "date"):  # pandas has no type of its own for dates.
        values, kind = values.cast(pa.date32(), safe=False), "date"
    column.require_kind(kind)
    if kind == "date":
        return values.cast(pa.date32()).cast(pa.int32())
    if kind == "timestamp":
        return values.cast(pa.timestamp("us", values.type.tz), safe=False)
    if pa.types.is_decimal(values.type):
        whole = column.kind == "integer" and values.type.scale == 0 and values.type.precision <= 18
        # By way of text, because Arrow's direct cast is not correctly rounded and Spark's is.
        return values.cast(pa.string()).cast(pa.int64() if whole else pa.float64())
    return values


def frame_arrays(frame: Any, columns: Sequence[InputColumn]) -> list[pa.Array]:
    if not hasattr(type(frame), "iloc") or frame.ndim != 2:
        raise InputError(
            f"predict takes a pandas DataFrame, not {type(frame).__name__}. For Spark, use transform."
        )
    by_text = {str(name): name for name in frame.columns}
    names = [str(name) for name in frame.columns]
    return [plain_array(frame[by_text[find_name(column.name, names)]], column) for column in columns]
