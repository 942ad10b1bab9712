"""What the stores that Spark writes have in common: the DataFrame to write, and writing it in place."""

import json
from abc import abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from spark_uplift.tables.rules import quoted
from spark_uplift.tables.stores.arrow_files import portable, spark_schema
from spark_uplift.tables.stores.location import Location
from spark_uplift.tables.stores.replacement import Committed

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from spark_uplift.tables.text.dialect import Dialect


class Rows(NamedTuple):
    """What a table's output is given to write."""

    table: Any  # A SparkTable or an ArrowTable.
    like: "Dialect | None" = None  # How the input was written, if it was CSV.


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


class Versioned(Committed):
    """A Delta or Iceberg table, whose own log makes a write atomic and keeps the old rows."""

    def __init__(self, spark: Any, location: Location, file_format: str, sql_name: str) -> None:
        self.name, self.can_step_aside = location.name, file_format == "delta"
        self._spark, self._location, self._format, self._sql_name = spark, location, file_format, sql_name
        self._version: int | None = None

    def stage(self, content: Rows) -> None:
        # In the dynamic mode, which a session may have set, partitions with no new rows would stay.
        options = {"partitionoverwritemode": "static"}
        self._writer = dataframe_of(self._spark, content.table).write.format(self._format)
        self._writer = self._writer.options(**options | self._location.options)
        self._writer = self._writer.mode("overwrite" if self.exists() else "error")

    def step_aside(self) -> None:
        self._version = self._spark.sql(f"DESCRIBE HISTORY {self._sql_name} LIMIT 1").first()["version"]
        self._spark.sql(f"DELETE FROM {self._sql_name}")

    @abstractmethod
    def save(self, writer: Any) -> None: ...

    def load(self) -> "DataFrame":
        return self._spark.table(self._sql_name)

    def transact(self) -> None:
        with self._location.refusals():
            self.save(self._writer)

    def commit(self) -> None:
        super().commit()
        self.n_rows = self.load().count()

    def put_back(self) -> None:
        if self._version is not None:
            self._spark.sql(f"RESTORE TABLE {self._sql_name} TO VERSION AS OF {self._version}")

    def kept(self) -> str | None:
        return None if self._version is None else f"its version {self._version}"
