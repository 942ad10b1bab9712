"""The rows that a store is given to write, and their DataFrame."""

import json
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from spark_uplift.tables.rules import quoted
from spark_uplift.tables.stores.arrow_files import portable, spark_schema
from spark_uplift.tables.text.dialect import Dialect

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class Rows(NamedTuple):
    """What a table's output is given to write."""

    table: Any  # A SparkTable or an ArrowTable.
    like: Dialect | None = None  # How the input was written, if it was CSV.


def dataframe_of(spark: Any, table: Any) -> "DataFrame":
    """Rows that only this process could read, such as a workbook's, are sent to Spark."""
    if table.remote:
        return table.df
    from pyspark.sql.types import StructType

    schema, batches = portable(table)
    columns = [
        [None if pairs is None else dict(pairs) for pairs in column.to_pylist()]
        if pa.types.is_map(column.type)
        else column.to_pylist()
        for column in pa.Table.from_batches(batches, schema).columns
    ]
    struct = StructType.fromJson(json.loads(spark_schema(schema)))
    return spark.createDataFrame(list(zip(*columns, strict=True)), struct).coalesce(1)


def with_nested_as_json(df: "DataFrame") -> "DataFrame":
    """For CSV files and databases, which hold no maps, arrays or vectors."""
    from pyspark.sql import functions as F

    def flat(field: Any) -> Any:
        column = F.col(quoted(field.name))
        if field.dataType.simpleString() == "vector":
            from pyspark.ml.functions import vector_to_array  # pyspark.ml is slow to import.

            column = F.when(column.isNotNull(), vector_to_array(column))
        elif field.dataType.typeName() not in ("map", "array", "struct"):
            return column
        return F.to_json(column).alias(field.name)

    return df.select([flat(field) for field in df.schema.fields])
