"""Tables in Spark's catalog: a Hive metastore, Unity Catalog or any other."""

import re
import uuid
from functools import cached_property
from itertools import dropwhile
from typing import Any

from spark_uplift.errors import InputError, cause_of, suggestion
from spark_uplift.tables.stores.dataframes import Rows, dataframe_of, with_nested_as_json
from spark_uplift.tables.stores.location import Location
from spark_uplift.tables.stores.replacement import Output, Swapped
from spark_uplift.tables.stores.versioned import Versioned

# Spark replaces a table of these formats by dropping it before it writes. Delta and Iceberg do not.
_PLAIN_FORMATS = ("parquet", "orc", "json", "csv", "avro")


def read(spark: Any, location: Location) -> Any:
    name = str(location.table)
    with location.refusals():
        if not spark.catalog.tableExists(name):
            database, _, table = name.rpartition(".")
            _check_database(spark, database)
            listed = spark.sql(f"SHOW TABLES IN {database}" if database else "SHOW TABLES").collect()
            hint = suggestion(table, [row.tableName for row in listed]) if listed else "There are none."
            raise InputError(f"There is no table {name!r}. {hint}")
        return spark.read.options(**location.options).table(name)


def _check_database(spark: Any, database: str) -> None:
    if database and not spark.catalog.databaseExists(database):
        known = [row[0] for row in spark.sql("SHOW DATABASES").collect()]
        raise InputError(f"There is no database {database!r}. {suggestion(database, known)}")


def described(spark: Any, name: str) -> dict[str, str]:
    """A table's details, which follow its columns. Empty if there is no such table."""
    if not spark.catalog.tableExists(name):
        return {}
    rows = [(row[0], row[1]) for row in spark.sql(f"DESCRIBE TABLE EXTENDED {name}").collect()]
    return {"Provider": ""} | dict(dropwhile(lambda row: not row[0].startswith("# Detailed"), rows))


def output(spark: Any, location: Location) -> Output:
    name = str(location.table)

    def find_format() -> str | None:
        return details["Provider"].lower() if (details := described(spark, name)) else None

    with location.refusals():
        # This also parses the name, so that what reaches SQL below is one identifier and nothing else.
        found = find_format()
        _check_database(spark, name.rpartition(".")[0])
    # A table keeps its format, and so a Delta table its history, if that is one that can be replaced safely.
    inherited = found if found in (*_PLAIN_FORMATS, "delta", "iceberg") else None
    file_format = location.format or inherited or _default_format(spark)
    if file_format in _PLAIN_FORMATS:
        return _PlainTable(spark, location, file_format)
    return Versioned(spark, location, file_format, find_format)


def _default_format(spark: Any) -> str:
    from pyspark.errors import AnalysisException

    try:
        return str(spark.conf.get("spark.sql.sources.default")).lower()
    except AnalysisException:  # Databricks' serverless compute hides the setting.
        return "delta"


class _Catalog:
    def __init__(self, spark: Any) -> None:
        self._spark = spark

    def exists(self, name: str) -> bool:
        return bool(self._spark.catalog.tableExists(name))

    def rename(self, name: str, to: str) -> None:
        # Spark's own catalog takes no catalog's name in the new name.
        to = re.sub(r"(?i)^`?spark_catalog`?\.(?=.*\.)", "", to)
        self._spark.sql(f"ALTER TABLE {name} RENAME TO {to}")
        # Some catalogs move a table's folder, and go on looking for its partitions in the old one.
        if any(column.isPartition for column in self._spark.catalog.listColumns(to)):
            self._spark.sql(f"MSCK REPAIR TABLE {to} SYNC PARTITIONS")

    def delete(self, name: str) -> None:
        self._spark.sql(f"DROP TABLE IF EXISTS {name}")


def _sibling(name: str) -> str:
    database, dot, _ = name.rpartition(".")
    return f"{database}{dot}spark_uplift_{uuid.uuid4().hex[:12]}"


class _PlainTable(Swapped):
    """A new table is written under its own name, since a catalog that cannot rename must still take it."""

    def __init__(self, spark: Any, location: Location, file_format: str) -> None:
        name = str(location.table)
        super().__init__(location.name, _Catalog(spark), name, _sibling(name), _sibling(name))
        self._spark, self._location, self._format = spark, location, file_format
        self._details = described(spark, name)

    def obstacle(self) -> str | None:
        if "path" in self._location.options or self._details.get("Type") != "MANAGED":
            return (
                "is a view or an external table, which cannot be replaced safely. Name a managed table, or, "
                "unless it is partitioned, write to the table's path."
            )
        return self._rename_obstacle

    @cached_property
    def _rename_obstacle(self) -> str | None:
        """Some catalogs, such as Glue's, cannot rename. An empty table finds that out before the work."""
        try:
            self._spark.sql(f"CREATE TABLE {self.new} (trial int) USING parquet")
            self.store.rename(self.new, self.old)
        except Exception as error:
            return f"cannot be replaced safely, as its catalog refuses a rename ({cause_of(error)}). Drop it first."
        finally:
            super().clean()
        return None

    def stage(self, content: Rows) -> None:
        df = dataframe_of(self._spark, content.table)
        df = with_nested_as_json(df) if self._format == "csv" else df
        self._writer = df.write.format(self._format).options(**self._location.options)
        if self._details:
            columns = self._spark.catalog.listColumns(self.place)
            names = {name.casefold() for name in df.columns}
            for column in columns:
                if (column.isPartition or column.isBucket) and column.name.casefold() not in names:
                    raise InputError(
                        f"{self.name} is laid out by the column {column.name!r}, which the new rows lack. Keep "
                        "that column, or drop the table first."
                    )
            self._writer = self._writer.partitionBy([column.name for column in columns if column.isPartition])
            if n_buckets := self._details.get("Num Buckets"):
                self._writer = self._writer.bucketBy(int(n_buckets), self._listed("Bucket Columns"))
                if order := self._listed("Sort Columns"):
                    self._writer = self._writer.sortBy(order)
            self._save(self.new)

    def _listed(self, detail: str) -> list[str]:
        return re.findall("`(.+?)`", self._details.get(detail, ""))

    def _save(self, name: str) -> None:
        with self._location.refusals():
            self._writer.saveAsTable(name)
        self.n_rows = self._spark.table(name).count()

    def commit(self) -> None:
        if self._details:
            super().commit()
            if self._spark.table(self.place).count() != self.n_rows:
                raise OSError(f"The catalog of {self.name} loses rows when it renames a table")
        else:
            self._save(self.place)
            self._committing = True
