"""Tables in a database, through Spark's JDBC source."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from spark_uplift.errors import InputError, cause_of, find_name
from spark_uplift.tables.rules import quoted
from spark_uplift.tables.stores.dataframes import Rows, dataframe_of, with_nested_as_json
from spark_uplift.tables.stores.filesystems import has_jvm
from spark_uplift.tables.stores.location import Location
from spark_uplift.tables.stores.replacement import Committed

_PARTITIONING = ("partitioncolumn", "lowerbound", "upperbound", "numpartitions")
# With no fetch size, PostgreSQL's driver holds a whole partition in memory.
_DEFAULTS = {"fetchsize": "10000", "batchsize": "10000"}
# java.sql.DatabaseMetaData's NO ACTION and INITIALLY DEFERRED. Such a key is only checked, and only at the commit.
_CHECKED_AT_COMMIT = (3, 5)


def _options(location: Location) -> dict[str, str]:
    if "dbtable" not in location.options and (location.side == "output" or "query" not in location.options):
        raise InputError(f"Name the database's table with --{location.side}-options dbtable=SCHEMA.TABLE.")
    return {**_DEFAULTS, **location.options, "url": location.name}


def _load(spark: Any, options: dict[str, str]) -> Any:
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


def read(spark: Any, location: Location) -> Any:
    """With `partitionColumn`, read in parallel. Bounds that are not given are the column's own."""
    options = _options(location)
    with _database_errors(location):
        whole = _load(spark, {key: value for key, value in options.items() if key not in _PARTITIONING})
    if "partitioncolumn" not in options:
        return whole
    column = quoted(find_name(options["partitioncolumn"], whole.columns))
    if not {"lowerbound", "upperbound"} <= set(options):
        low, high = whole.selectExpr(f"string(min({column}))", f"string(max({column}))").collect()[0]
        if low is None:
            return whole
        # Spark takes whole numbers and whole seconds. Rows beyond a bound go to the outer partitions.
        options = {"lowerbound": low.partition(".")[0], "upperbound": high.partition(".")[0], **options}
    with _database_errors(location):
        return _load(spark, {"numpartitions": "8", **options})


class DatabaseTable(Committed):
    """A staging table is filled in parallel, and its rows are then moved in one transaction.

    Spark's own overwrite drops the table first and commits each partition apart. This way readers see the
    old rows or the new, and the table keeps its grants, indexes and views.
    """

    def __init__(self, spark: Any, location: Location) -> None:
        self._spark, self._location, self._options = spark, location, _options(location)
        self._table = self._options["dbtable"]
        self.name = f"The table {self._table}"
        schema, dot, _ = self._table.rpartition(".")
        self._staging = f"{schema}{dot}spark_uplift_{uuid.uuid4().hex[:12]}"

    def _rows_of(self, table: str) -> Any:
        return _load(self._spark, self._options | {"dbtable": table})

    def _has(self, table: str) -> bool:
        try:
            with _database_errors(self._location):
                self._rows_of(table)
        except InputError as error:
            # Databases word a missing table differently, but each names it.
            own_name = table.rpartition(".")[2].strip('"`[]')
            if own_name and own_name.casefold() in cause_of(_trace(error.__cause__ or error)).casefold():
                return False
            raise
        return True

    def exists(self) -> bool:
        return self._has(self._table)

    def obstacle(self) -> str | None:
        if not has_jvm(self._spark):
            return "exists, and Spark Connect cannot replace it safely. Drop it, or name a new table."
        with self._connection() as connection:
            about = connection.getMetaData()
            schema, table = [None, *(_as_stored(about, part) for part in self._table.split("."))][-2:]
            scope = (None, schema) if about.supportsSchemasInTableDefinitions() else (schema, None)
            kinds, keys = about.getTables(*scope, table, None), about.getExportedKeys(*scope, table)
            while kinds.next():
                if kinds.getString("TABLE_NAME") == table and "VIEW" in kinds.getString("TABLE_TYPE"):
                    return "is a view, so replacing it would delete another table's rows. Name a table."
            while keys.next():
                other = keys.getString("FKTABLE_SCHEM"), keys.getString("FKTABLE_NAME")
                rule = keys.getInt("DELETE_RULE"), keys.getInt("DEFERRABILITY")
                if other != (keys.getString("PKTABLE_SCHEM"), table) and rule != _CHECKED_AT_COMMIT:
                    return (
                        f"is referred to by a foreign key of {other[1]}, whose rows replacing it would delete, "
                        "change or orphan. Name another table."
                    )
        return None

    def stage(self, content: Rows) -> None:
        self._df = with_nested_as_json(dataframe_of(self._spark, content.table))
        self._is_new = not self.exists()
        known = self._df.columns if self._is_new else self._rows_of(self._table).columns
        if extra := [name for name in self._df.columns if name not in known]:
            raise InputError(f"{self.name} has no column {extra[0]!r}. Add it, or drop the table first.")
        if has_jvm(self._spark):
            self._fill(self._staging)

    def _fill(self, table: str) -> None:
        """Each task commits by itself, so one that Spark runs twice adds its rows twice."""
        self._df.write.format("jdbc").options(**self._options | {"dbtable": table}).save()
        self.n_rows = self._df.count()
        n_written = int(self._rows_of(f"(SELECT count(*) AS n FROM {table}) counted").first()[0])
        if n_written != self.n_rows:
            raise OSError(
                f"The database took {n_written:,} rows in {table} for the {self.n_rows:,} that there are. A task "
                "ran twice, or the input changed"
            )

    def transact(self) -> None:
        if not has_jvm(self._spark):
            return self._fill(self._table)
        columns = ", ".join(map(self._dialect().quoteIdentifier, self._df.columns))
        move = f"INSERT INTO {self._table} ({columns}) SELECT {columns} FROM {self._staging}"
        if not self._is_new:
            return self._run(f"DELETE FROM {self._table}", move)
        self._df.limit(0).write.format("jdbc").options(**self._options).save()
        try:
            self._run(move)
        except BaseException:
            self._run(f"DROP TABLE {self._table}")
            raise

    def clean(self) -> None:
        if has_jvm(self._spark) and self._has(self._staging):
            self._run(f"DROP TABLE {self._staging}")

    def _dialect(self) -> Any:
        return self._spark._jvm.org.apache.spark.sql.jdbc.JdbcDialects.get(self._options["url"])

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        """One transaction, on a connection made as Spark makes its own."""
        jvm = self._spark._jvm
        parsed = jvm.org.apache.spark.sql.execution.datasources.jdbc.JDBCOptions(
            jvm.PythonUtils.toScalaMap(self._options)
        )
        connection = self._dialect().createConnectionFactory(parsed).apply(-1)
        try:
            connection.setAutoCommit(False)
            yield connection
            connection.commit()
        finally:
            connection.rollback()
            connection.close()

    def _run(self, *statements: str) -> None:
        with self._connection() as connection:
            for statement in statements:
                connection.createStatement().executeLargeUpdate(statement)


def _as_stored(about: Any, name: str) -> str:
    """One part of a table's name, as the database's own metadata spells it."""
    if name[0] in '"`[':
        return name[1:-1]
    if about.storesUpperCaseIdentifiers():
        return name.upper()
    return name.lower() if about.storesLowerCaseIdentifiers() else name
