"""Telling rows apart: by an id, or else by everything that they hold."""

from collections.abc import Iterable

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_uplift.evaluation.snapshot import Rule
from spark_uplift.spark.columns import find_column, quoted


def _hashable(column: Column, data_type: T.DataType) -> list[Column]:
    """Spark hashes neither maps nor variants, and skips nulls, so that (null, 1) would equal (1, null)."""
    kind = data_type.simpleString()
    if isinstance(data_type, T.MapType) and kind.count("<") == 1 and "variant" not in kind:
        return [F.map_keys(column), F.map_values(column), column.isNull()]
    if "map<" in kind or "variant" in kind:
        return [F.to_json(F.struct(column))]
    return [column, column.isNull()]


def content_hash(df: DataFrame, names: Iterable[str] | None = None) -> Column:
    """A 64-bit hash of the named columns, or of all."""
    columns = (find_column(df, name) for name in (df.columns if names is None else names))
    return F.xxhash64(*(part for column in columns for part in _hashable(*column)))


def id_rule(df: DataFrame, id_col: str) -> Rule:
    valid = f"{quoted(id_col)} IS NOT NULL"
    mend = f"Mend those rows, or leave them out with df.filter({valid!r})."
    return Rule(find_column(df, id_col)[0].isNotNull(), f"Column {id_col!r} is null", mend)


def spare_name(df: DataFrame, name: str) -> str:
    """A name for a working column that the frame does not use."""
    taken = {column.casefold() for column in df.columns}
    while name in taken:
        name += "_"
    return name
