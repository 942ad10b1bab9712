"""Writing tables as files and folders, with either engine."""

import atexit
import os
import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from spark_uplift.errors import InputError
from spark_uplift.tables.stores.arrow_files import write_columnar, write_json
from spark_uplift.tables.stores.dataframes import Rows, dataframe_of, with_nested_as_json
from spark_uplift.tables.stores.drafts import PathOutput
from spark_uplift.tables.stores.filesystems import Files, listed_by_spark, locate, no_wildcards
from spark_uplift.tables.stores.local import format_of
from spark_uplift.tables.stores.location import Location
from spark_uplift.tables.stores.paths import is_delta
from spark_uplift.tables.stores.replacement import Committed, Output
from spark_uplift.tables.stores.versioned import Versioned
from spark_uplift.tables.text.writer import WRITE_OPTIONS, for_spark, output_dialect, write_csv

# The codecs that need no Spark, from Spark's names to pyarrow's. None stands for the default.
_UNCOMPRESSED: dict[str | None, str | None] = {"none": None, "uncompressed": None}
_CODECS = {
    "parquet": _UNCOMPRESSED | {None: "snappy", "snappy": "snappy", "gzip": "gzip", "zstd": "zstd"},
    "orc": _UNCOMPRESSED | {None: "snappy", "snappy": "snappy", "zlib": "zlib", "zstd": "zstd"},
    **dict.fromkeys(["csv", "json"], _UNCOMPRESSED | {None: None, "gzip": "gzip", "bzip2": "bz2"}),
}
_ENDINGS = {"gzip": ".gz", "bzip2": ".bz2"}
_JSON_WRITING = {
    "timestampformat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",  # Spark's own formats stop at milliseconds.
    "timestampntzformat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
    "ignorenullfields": "false",  # Or a column of nulls would vanish.
}
_PART = re.compile(r"part-[^/]*\.(parquet|orc|csv|json)(\.\w+)?")
_ELSEWHERE = "Name another output, or delete it yourself."


def is_written_here(location: Location) -> bool:
    """Of a local path: whether it needs no Spark."""
    return _Layout(None, location).needs_no_spark


def output(spark: Any, location: Location) -> Output:
    layout, (files, place) = _Layout(spark, location), locate(location.name, spark)
    if layout.format == "delta":
        found = partial(_delta_or_other, spark, location.name)
        return Versioned(spark, location, "delta", found, files.url(place) if files else place)
    return _TableFiles(layout, files, place) if files else _Unrenamable(layout)


def _delta_or_other(spark: Any, name: str) -> str | None:
    if is_delta(spark, name):
        return "delta"
    return "other" if listed_by_spark(spark, no_wildcards(name)) else None


def _format(spark: Any, location: Location) -> str:
    """A folder keeps the format of its files, since a table may be defined on it."""
    if format_of(name := location.name) == "excel" or name.lower().endswith((".zip", ".zst")):
        raise InputError(f"spark-uplift cannot write {name}. Name a .csv or .csv.gz file.")
    if known := location.format or ("delta" if is_delta(spark, name) else format_of(name)):
        return known
    files, place = locate(name, spark)
    inside = files.files(place) if files and files.is_folder(place) else ()
    return next((part[1] for part in map(_PART.fullmatch, inside) if part), "parquet")


class _Layout:
    """How an output's rows become files."""

    def __init__(self, spark: Any, location: Location) -> None:
        self.spark, self.location, self.format = spark, location, _format(spark, location)
        name, self.options = location.name, dict(location.options)
        by_ending = next((codec for codec, end in _ENDINGS.items() if name.lower().endswith(end)), None)
        self.codec = self.options.pop("compression", "").lower() or by_ending
        self.one_file = self.format in ("csv", "json") and format_of(name) is not None
        own = WRITE_OPTIONS & set(self.options) if self.format == "csv" else ()
        self._dialect = partial(output_dialect, name, {key: self.options.pop(key) for key in own})
        self._dialect()  # A setting that cannot be used is refused before the work.
        self.needs_no_spark = self.codec in _CODECS.get(self.format, ()) and not self.options

    def write_here(self, path: str, rows: Rows) -> int:
        """A folder is laid out as Spark's are."""
        codec, table = _CODECS[self.format][self.codec], rows.table
        if not self.one_file:
            os.mkdir(path)
            Path(path, "_SUCCESS").touch()
            ending = _ENDINGS.get(self.codec or "", "") if self.format in ("csv", "json") else ""
            path = f"{path}/part-00000.{self.format}{ending}"
        if self.format == "csv":
            return write_csv(path, table.schema, table.batches(), self._dialect(rows.like), codec)
        if self.format == "json":
            return write_json(path, table, codec)
        return write_columnar(path, table, self.format, codec)

    def write_by_spark(self, url: str, rows: Rows, mode: str = "error") -> int:
        df = dataframe_of(self.spark, rows.table)
        options = _JSON_WRITING if self.format == "json" else {}
        if self.format == "csv":
            df, options = for_spark(with_nested_as_json(df), self._dialect(rows.like))
        options = options | self.options | ({"compression": self.codec} if self.codec else {})
        if self.one_file:
            df, options = df.coalesce(1), options | {"maxrecordsperfile": "0"}
        with self.location.refusals():
            df.write.format(self.format).options(**options).mode(mode).save(url)
        reader = self.spark.read.format(self.format).options(**options).schema(df.schema)
        return int(reader.option("multiLine", self.format == "csv").load(no_wildcards(url)).count())


class _TableFiles(PathOutput):
    def __init__(self, layout: _Layout, files: Files, place: str) -> None:
        super().__init__(layout.location.name, files, place)
        self._layout, self.keeps_text, self.is_one_file = layout, layout.format == "csv", layout.one_file

    def obstacle(self) -> str | None:
        if not self.files.is_folder(self.place):
            if format_of(self.name) or re.match(b"PAR1|ORC|$", self.files.head(self.place, 4)):
                return None
            return f"is a file that holds no table. {_ELSEWHERE}"
        for file in self.contents():
            if re.match(r"[^/]+=[^/]*/", file):
                return f"is partitioned, and a table on it would read as empty once it was replaced. {_ELSEWHERE}"
            if not _PART.fullmatch(file):
                return f"is not an earlier output: it holds {file}. {_ELSEWHERE}"
        return None

    def fill(self, content: Rows) -> None:
        if self.is_local and not content.table.remote and self._layout.needs_no_spark:
            self.n_rows = self._layout.write_here(self.new, content)
            return
        folder = f"{self.draft}/parts"
        try:
            self.n_rows = self._layout.write_by_spark(self.files.url(folder), content)
        except KeyboardInterrupt:
            if self.is_local:  # Spark's tasks run on, and one that starts late makes the folder again.
                atexit.register(shutil.rmtree, self.draft, ignore_errors=True)
            raise
        parts = (file for file in self.files.files(folder) if file.startswith("part-"))
        if (first := next(parts, None)) is None:  # Spark writes one even for no rows.
            raise InputError(
                f"Spark's executors do not share this machine's {os.path.dirname(self.place)}. Name an output "
                "on shared storage, by its URL, or a table."
            )
        if self._layout.one_file:
            self.files.rename(f"{folder}/{first}", self.new)
        else:
            self.new = folder


class _Unrenamable(Committed):
    """A path that only Spark's jobs reach. An overwrite would delete first, so there is none."""

    def __init__(self, layout: _Layout) -> None:
        self.name, self.keeps_text = layout.location.name, layout.format == "csv"
        self._layout = layout

    def exists(self) -> bool:
        return bool(listed_by_spark(self._layout.spark, no_wildcards(self.name)))

    def obstacle(self) -> str | None:
        return f"exists, and this session cannot rename files there, so it cannot replace it safely. {_ELSEWHERE}"

    def stage(self, content: Rows) -> None:
        self._rows = content

    def transact(self) -> None:
        # The folder may be there, with no files, after a write that failed.
        self.n_rows = self._layout.write_by_spark(self.name, self._rows, "append")
