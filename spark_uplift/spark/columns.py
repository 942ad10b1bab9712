"""Finding a user's columns, whatever their names hold."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_uplift.errors import InputError, find_name


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def find_column(df: DataFrame, name: str) -> tuple[Column, T.DataType]:
    """The column that `name` means, and its type."""
    schema = df.schema
    exact = find_name(name, schema.names)
    return F.col(quoted(exact)), schema[exact].dataType


def numeric_column(df: DataFrame, name: str) -> Column:
    """A number or boolean column, as doubles."""
    column, data_type = find_column(df, name)
    if not isinstance(data_type, T.NumericType | T.BooleanType):
        raise InputError(
            f"Column {name!r} holds {data_type.simpleString()}, but must hold numbers or booleans. Cast it first."
        )
    return column.cast("double")


def id_hash(df: DataFrame, name: str) -> Column:
    """A 64-bit hash of an id that is the same for every width of integer."""
    column, data_type = find_column(df, name)
    return F.xxhash64(column.cast("long") if isinstance(data_type, T.IntegralType) else column)


def refuse_existing(df: DataFrame, names: list[str]) -> None:
    """Spark would silently replace these columns, whatever their letter case."""
    taken = {name.casefold() for name in names}
    for name in df.columns:
        if name.casefold() in taken:
            raise InputError(f"The input already has a column {name!r}. Drop or rename it first.")
