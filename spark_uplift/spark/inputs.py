"""Raw feature columns, as the plain Arrow types that binning reads."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_uplift.bins.features import InputColumn
from spark_uplift.errors import InputError
from spark_uplift.spark.columns import exact_names, quoted

_KIND_AS_IT_IS = {"double": "number", "long": "integer"}
_MICROS_PER_DAY = 86_400_000_000


def _is_vector(data_type: T.DataType) -> bool:
    return type(data_type).__name__ == "VectorUDT"


def _plain(name: str, data_type: T.DataType) -> tuple[Column, str]:
    """The column as doubles, longs, strings or arrays of doubles, and its kind."""
    column = F.col(quoted(name))
    if kind := _KIND_AS_IT_IS.get(data_type.typeName()):  # Each cast is several calls to the JVM.
        return column, kind
    whole_decimal = (
        isinstance(data_type, T.DecimalType) and data_type.scale == 0 and data_type.precision <= 18
    )
    if isinstance(data_type, T.IntegralType) or whole_decimal:
        return column.cast("long"), "integer"
    if isinstance(data_type, T.NumericType):
        return column.cast("double"), "number"
    if isinstance(data_type, T.BooleanType):
        return column.cast("long"), "boolean"
    if isinstance(data_type, T.StringType | T.CharType | T.VarcharType):
        return column.cast("string"), "string"
    if isinstance(data_type, T.DateType):
        return F.unix_date(column).cast("long"), "date"
    if isinstance(data_type, T.TimestampType):
        return F.unix_micros(column), "timestamp"
    if isinstance(data_type, T.TimestampNTZType):  # Read as UTC. A cast would bring in the session's zone.
        seconds = (F.hour(column) * 60 + F.minute(column)) * 60 + F.extract(F.lit("SECOND"), column)
        return F.unix_date(column.cast("date")) * _MICROS_PER_DAY + (seconds * 1_000_000).cast(
            "long"
        ), "timestamp"
    if _is_vector(data_type):
        from pyspark.ml.functions import vector_to_array

        return F.when(column.isNotNull(), vector_to_array(column)), "array"
    if isinstance(data_type, T.ArrayType) and isinstance(
        data_type.elementType, T.NumericType | T.BooleanType
    ):
        return column.cast("array<double>"), "array"
    raise InputError(
        f"Column {name!r} holds {data_type.simpleString()}, which cannot be a feature. Select its parts as "
        "numbers, strings, booleans, dates, timestamps or arrays of numbers."
    )


def training_columns(df: DataFrame, names: list[str]) -> list[tuple[str, Column, str]]:
    """Each feature column's exact name, plain values and kind."""
    types = {field.name: field.dataType for field in df.schema}
    return [(name, *_plain(name, types[name])) for name in exact_names(df, names)]


def scoring_columns(df: DataFrame, columns: tuple[InputColumn, ...]) -> list[Column]:
    types, plain = {field.name: field.dataType for field in df.schema}, []
    for column, name in zip(columns, exact_names(df, [column.name for column in columns]), strict=True):
        if isinstance(types[name], T.NullType):
            plain.append(F.lit(None).cast("array<double>" if column.kind == "array" else "double"))
            continue
        values, kind = _plain(name, types[name])
        column.require_kind(kind)
        plain.append(values)
    return plain
