"""Delta and Iceberg tables, whose own log makes a write atomic and keeps the old rows."""

from collections.abc import Callable
from typing import Any

from spark_uplift.tables.rules import quoted
from spark_uplift.tables.stores.dataframes import Rows, dataframe_of
from spark_uplift.tables.stores.location import Location
from spark_uplift.tables.stores.replacement import Committed


class Versioned(Committed):
    """A table of the catalog, or else a Delta table at `url`. `find_format` gives that of what is there."""

    def __init__(
        self,
        spark: Any,
        location: Location,
        file_format: str,
        find_format: Callable[[], str | None],
        url: str = "",
    ) -> None:
        self.name, self.can_step_aside = location.name, file_format == "delta"
        self._spark, self._location, self._format, self._url = spark, location, file_format, url
        self._find_format, self._sql_name = find_format, location.table or f"delta.{quoted(url)}"
        self._version: int | None = None

    def exists(self) -> bool:
        return self._find_format() is not None

    def obstacle(self) -> str | None:
        if self._find_format() != self._format:  # Spark would delete it before writing.
            return f"is no {self._format} table, and cannot become one safely. Name another output."
        return None

    def stage(self, content: Rows) -> None:
        # In the dynamic mode, which a session may have set, partitions with no new rows would stay.
        options = {"partitionoverwritemode": "static"} | self._location.options
        writer = dataframe_of(self._spark, content.table).write.format(self._format).options(**options)
        self._writer = writer.mode("overwrite" if self.exists() else "error")

    def step_aside(self) -> None:
        self._version = self._spark.sql(f"DESCRIBE HISTORY {self._sql_name} LIMIT 1").first()["version"]
        self._spark.sql(f"DELETE FROM {self._sql_name}")

    def transact(self) -> None:
        with self._location.refusals():
            self._writer.save(self._url) if self._url else self._writer.saveAsTable(self._sql_name)

    def commit(self) -> None:
        super().commit()
        reader = self._spark.read.format(self._format)
        self.n_rows = (reader.load(self._url) if self._url else reader.table(self._sql_name)).count()

    def put_back(self) -> None:
        if self._version is not None:
            self._spark.sql(f"RESTORE TABLE {self._sql_name} TO VERSION AS OF {self._version}")

    def kept(self) -> str | None:
        return None if self._version is None else f"its version {self._version}"
