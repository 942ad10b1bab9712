"""Tables in a database, through Spark's JDBC source."""

import re
import uuid
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_uplift.cli.local_files import refuse_existing
from spark_uplift.cli.messages import cause_of
from spark_uplift.cli.session import has_jvm
from spark_uplift.errors import InputError, find_name
from spark_uplift.tables.rules import quoted
from spark_uplift.tables.stores.location import Location, with_nested_as_json

_PARTITIONING = ("partitioncolumn", "lowerbound", "upperbound", "numpartitions")
# With no fetch size, PostgreSQL's driver holds a whole partition in memory.
_DEFAULTS = {"fetchsize": "10000", "batchsize": "10000"}


def _options(location: Location) -> dict[str, str]:
    if "dbtable" not in location.options and (location.side == "output" or "query" not in location.options):
        raise InputError(f"Name the database's table with --{location.side}-options dbtable=SCHEMA.TABLE.")
    return {**_DEFAULTS, **location.options, "url": location.name}


def _load(spark: SparkSession, options: dict[str, str]) -> DataFrame:
    df = spark.read.format("jdbc").options(**options).load()
    _ = df.schema  # Under Spark Connect, nothing reaches the database before this.
    return df


def _trace(error: BaseException) -> str:
    """Spark 4 words a database's error itself, and keeps the database's own words in the JVM's trace."""
    return f"{error}\n{getattr(error, '_stackTrace', None) or ''}"


@contextmanager
def _database_errors(location: Location) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        trace = _trace(error)
        cause = cause_of(trace)
        if "No suitable driver" in trace or "ClassNotFoundException" in trace:
            raise InputError(
                f"There is no JDBC driver for {location.name}. Add --jars DRIVER.jar, or give spark-submit "
                "both --jars and --driver-class-path."
            ) from error
        if re.search(r"java\.net\.\w+Exception", trace):
            raise ConnectionError(f"{location.name} does not answer: {cause}") from error  # Worth a retry.
        raise InputError(f"The {location.side} {location.name} cannot be used: {cause}") from error


def read(spark: SparkSession, location: Location) -> DataFrame:
    """With `partitionColumn`, read in parallel. Bounds that are not given are the column's own."""
    options = _options(location)
    with _database_errors(location):
        whole = _load(spark, {key: value for key, value in options.items() if key not in _PARTITIONING})
    if "partitioncolumn" not in options:
        return whole
    column = F.col(quoted(find_name(options["partitioncolumn"], whole.columns)))
    if not {"lowerbound", "upperbound"} <= set(options):
        low, high = whole.select(F.min(column).cast("string"), F.max(column).cast("string")).collect()[0]
        if low is None:
            return whole
        # Spark takes whole numbers and whole seconds. Rows beyond a bound go to the outer partitions.
        options = {"lowerbound": low.partition(".")[0], "upperbound": high.partition(".")[0], **options}
    with _database_errors(location):
        return _load(spark, {"numpartitions": "8", **options})


def _exists(spark: SparkSession, location: Location) -> bool:
    try:
        with _database_errors(location):
            _load(spark, _options(location))
    except InputError as error:
        # Databases word a missing table differently, but each names it.
        table = location.options.get("dbtable", "").rpartition(".")[2].strip('"`[]')
        if table and table.casefold() in cause_of(_trace(error.__cause__ or error)).casefold():
            return False
        raise
    return True


def check_output(spark: SparkSession, location: Location, args: Namespace) -> None:
    if _exists(spark, location):
        refuse_existing(f"The table {location.options['dbtable']}", args)


def write(spark: SparkSession, location: Location, df: DataFrame, *, overwrite: bool) -> int:
    """Fill a staging table in parallel, then move its rows in one transaction.

    Spark's own overwrite drops the table first and commits each partition apart. This way readers see the
    old rows or the new, and the table keeps its grants, indexes and views.
    """
    options, df = _options(location), with_nested_as_json(df)
    table = options["dbtable"]
    replacing = overwrite and _exists(spark, location)
    if not has_jvm(spark):
        if replacing:
            raise InputError(f"Spark Connect cannot replace {table} safely. Drop it, or name a new table.")
        df.write.format("jdbc").options(**options).save()
        return _load(spark, options).count()
    if replacing:
        _check_columns(df, _load(spark, options), table)

    schema, dot, _ = table.rpartition(".")
    staging = f"{schema}{dot}spark_uplift_{uuid.uuid4().hex[:12]}"
    try:
        df.write.format("jdbc").options(**{**options, "dbtable": staging}).save()
        if not replacing:
            df.limit(0).write.format("jdbc").options(**options).save()
        columns = ", ".join(map(_dialect(spark, options).quoteIdentifier, df.columns))
        move = f"INSERT INTO {table} ({columns}) SELECT {columns} FROM {staging}"
        return _in_one_transaction(spark, options, f"DELETE FROM {table}", move)
    finally:
        if _exists(spark, Location("output", location.name, None, {**options, "dbtable": staging})):
            _in_one_transaction(spark, options, f"DROP TABLE {staging}")


def _check_columns(new: DataFrame, old: DataFrame, table: str) -> None:
    if extra := [name for name in new.columns if name not in old.columns]:
        raise InputError(f"The table {table} has no column {extra[0]!r}. Add it, or drop the table first.")


def _dialect(spark: Any, options: dict[str, str]) -> Any:
    return spark._jvm.org.apache.spark.sql.jdbc.JdbcDialects.get(options["url"])


def _in_one_transaction(spark: Any, options: dict[str, str], *statements: str) -> int:
    """Run the statements on a connection made as Spark makes its own. Count the last one's rows."""
    jvm = spark._jvm
    parsed = jvm.org.apache.spark.sql.execution.datasources.jdbc.JDBCOptions(
        jvm.PythonUtils.toScalaMap(options)
    )
    connection = _dialect(spark, options).createConnectionFactory(parsed).apply(-1)
    try:
        connection.setAutoCommit(False)
        counts = [connection.createStatement().executeLargeUpdate(statement) for statement in statements]
        connection.commit()
        return int(counts[-1])
    finally:
        connection.rollback()
        connection.close()
