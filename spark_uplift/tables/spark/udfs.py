"""Adding columns that a function of some others gives, with every other column left in the JVM."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_uplift.tables.spark.sql import Compiler
from spark_uplift.tables.spark.wire import Wire
from spark_uplift.tables.table import FACTS, Batch, NewColumn, Reads

_ARROW_TYPES = {"array<double>": pa.list_(pa.float64()), "string": pa.string(), "boolean": pa.bool_()}
_SPARK_TYPES: dict[type, Any] = {
    np.float64: T.DoubleType(),
    np.int32: T.IntegerType(),
    np.bool_: T.BooleanType(),
}
_STRUCT, _IDLE = "spark_uplift_struct", "spark_uplift_idle"

Flat = Callable[[Sequence[pa.Array]], list[np.ndarray]]  # From the columns that cross, to those that return.


def _flat(
    wire: Wire, function: Callable[[Batch], Sequence[np.ndarray]], added: Sequence[NewColumn], arrays: Any
) -> list[np.ndarray]:
    """Each value crosses once and flat: the JVM builds maps and text faster than Arrow can hand them over."""
    return [
        part.astype(np.int32 if column.labels else column.dtype, copy=False)
        for column, values in zip(added, function(wire.batch(arrays[: len(wire.bundles)])), strict=True)
        for part in (values.T if column.keys else [values])
    ]


def _through_arrow(df: DataFrame, sent: list[str], flat: Flat, schema: T.StructType) -> Column:
    def apply(*arrays: pa.Array) -> pa.Array:
        return pa.StructArray.from_arrays(list(map(pa.array, flat(arrays))), schema.names)

    return F.arrow_udf(apply, schema)(*map(F.expr, sent))  # type: ignore[call-overload]


def _through_pandas(df: DataFrame, sent: list[str], flat: Flat, schema: T.StructType) -> Column:
    """For Spark before 4.1, which has no Arrow UDF."""
    # pandas makes floats of integers beside nulls, and loses digits, so their nulls travel apart.
    kinds = [kind for _, kind in df.selectExpr(*sent).dtypes]
    whole = [i for i, kind in enumerate(kinds) if kind == "bigint"]
    types = [pa.int64() if kind == "bigint" else _ARROW_TYPES.get(kind, pa.float64()) for kind in kinds]
    filled = [f"coalesce({text}, 0L)" if i in whole else text for i, text in enumerate(sent)]

    def apply(*series: Any) -> Any:
        import pandas as pd

        arrays = [
            pa.array(values, kind, from_pandas=True) for values, kind in zip(series, types, strict=False)
        ]
        for i, nulls in zip(whole, series[len(types) :], strict=True):
            arrays[i] = pc.if_else(pa.array(nulls), None, arrays[i])
        return pd.DataFrame(dict(zip(schema.names, flat(arrays), strict=True)))

    apply.__annotations__ = {}  # pyspark would try to resolve them.
    inputs = [*filled, *(f"isnull({sent[i]})" for i in whole)]
    return F.pandas_udf(apply, schema)(*map(F.expr, inputs))  # type: ignore[call-overload]


def _unpacked(column: NewColumn, parts: list[Column]) -> Column:
    texts = F.array(*map(F.lit, column.labels or column.keys))
    values = (
        F.map_from_arrays(texts, F.array(*parts))
        if column.keys
        else texts[parts[0]]
        if column.labels
        else parts[0]
    )
    return values.alias(column.name, metadata={FACTS: column.facts} if column.facts else {})


def with_columns(
    compiler: Compiler,
    reads: Reads,
    function: Callable[[Batch], Sequence[np.ndarray]],
    added: Sequence[NewColumn],
) -> DataFrame:
    """It is one UDF that returns a struct, because some platforms limit the UDFs in a query."""
    has_arrow = hasattr(F, "arrow_udf")
    wire, sent = Wire.of(compiler, reads, bundle=has_arrow)
    parts = [[f"part{i}_{k}" for k in range(len(column.keys) or 1)] for i, column in enumerate(added)]
    schema = T.StructType()
    for column, names in zip(added, parts, strict=True):
        for name in names:
            schema.add(name, T.IntegerType() if column.labels else _SPARK_TYPES[column.dtype])
    # Straight above a file scan, Spark 4.3 copies every other column from batches to rows and back, which is
    # slower than starting from rows. A projection in between makes rows, and the optimiser keeps it if its
    # one new column is used twice. If it does not, only that time is lost.
    df = compiler.df.selectExpr("*", f"isnull({compiler.text(next(iter(reads.values())))}) AS {_IDLE}")
    through = _through_arrow if has_arrow else _through_pandas
    struct = through(df, [*sent, _IDLE, _IDLE], partial(_flat, wire, function, added), schema)
    columns = (
        _unpacked(column, [F.col(_STRUCT)[name] for name in names])
        for column, names in zip(added, parts, strict=True)
    )
    return (
        df.select("*", struct.alias(_STRUCT))
        .select("*", *columns)
        .drop(_STRUCT, _IDLE, *compiler.spare.values())
    )
