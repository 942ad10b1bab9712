"""Tables in Spark's catalog: a Hive metastore, Unity Catalog or any other."""

import uuid
from argparse import Namespace

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from spark_uplift.cli.local_files import refuse_existing
from spark_uplift.errors import InputError, suggestion
from spark_uplift.tables.stores.location import Location, with_nested_as_json

# Spark replaces a table of these formats by dropping it before it writes. Delta and Iceberg do not.
_PLAIN_FORMATS = ("parquet", "orc", "json", "csv", "avro")


def read(spark: SparkSession, location: Location) -> DataFrame:
    name = str(location.table)
    with location.refusals():
        if not spark.catalog.tableExists(name):
            database, _, table = name.rpartition(".")
            _check_database(spark, database)
            listed = spark.sql(f"SHOW TABLES IN {database}" if database else "SHOW TABLES").collect()
            hint = (
                suggestion(table, [row.tableName for row in listed]) if listed else "Its database is empty."
            )
            raise InputError(f"There is no table {name!r}. {hint}")
        return spark.read.options(**location.options).table(name)


def _check_database(spark: SparkSession, database: str) -> None:
    if database and not spark.catalog.databaseExists(database):
        known = [row[0] for row in spark.sql("SHOW DATABASES").collect()]
        raise InputError(f"There is no database {database!r}. {suggestion(database, known)}")


def check_output(spark: SparkSession, location: Location, args: Namespace) -> None:
    name = str(location.table)
    with location.refusals():
        # This also parses the name, so that what reaches SQL below is one identifier and nothing else.
        if spark.catalog.tableExists(name):
            refuse_existing(location.name, args)
        _check_database(spark, name.rpartition(".")[0])


def write(spark: SparkSession, location: Location, df: DataFrame, *, overwrite: bool) -> int:
    name = str(location.table)
    with location.refusals():
        replacing = overwrite and spark.catalog.tableExists(name)
        file_format = location.format or (replacing and _format_of(spark, name)) or _default_format(spark)
        df = with_nested_as_json(df) if file_format == "csv" else df
        writer = df.write.format(file_format).options(**location.options)
        if not replacing:
            writer.saveAsTable(name)
        elif file_format not in _PLAIN_FORMATS:
            writer.mode("overwrite").saveAsTable(name)
        elif "path" in location.options or spark.catalog.getTable(name).tableType != "MANAGED":
            raise InputError(
                f"{location.name} is a view or an external table, which cannot be replaced safely. "
                "Write to the table's path instead, or name a managed table."
            )
        else:
            new, old = _sibling(name), _sibling(name)
            try:
                writer.saveAsTable(new)
                _swap(spark, name, new, old)
            finally:
                spark.sql(f"DROP TABLE IF EXISTS {new}")
    return spark.table(name).count()


def _format_of(spark: SparkSession, name: str) -> str | None:
    """A table keeps its format, and so a Delta table its history, if that is one that can be replaced safely."""
    described = {row[0]: row[1] for row in spark.sql(f"DESCRIBE TABLE EXTENDED {name}").collect()}
    provider = str(described.get("Provider")).lower()
    return provider if provider in (*_PLAIN_FORMATS, "delta", "iceberg") else None


def _default_format(spark: SparkSession) -> str:
    try:
        return str(spark.conf.get("spark.sql.sources.default")).lower()
    except AnalysisException:  # Databricks' serverless compute hides the setting.
        return "delta"


def _sibling(name: str) -> str:
    database, dot, _ = name.rpartition(".")
    return f"{database}{dot}spark_uplift_{uuid.uuid4().hex[:12]}"


def _swap(spark: SparkSession, name: str, new: str, old: str) -> None:
    try:
        spark.sql(f"ALTER TABLE {name} RENAME TO {old}")
        spark.sql(f"ALTER TABLE {new} RENAME TO {name}")
    finally:
        if not spark.catalog.tableExists(name):
            spark.sql(f"ALTER TABLE {old} RENAME TO {name}")
    spark.sql(f"DROP TABLE {old}")
