"""Tables in files and folders: reading them through Spark, and writing them with either engine."""

import atexit
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from spark_uplift.errors import InputError, cause_of
from spark_uplift.tables.rules import quoted
from spark_uplift.tables.stores import arrow_files
from spark_uplift.tables.stores.dataframes import Rows, Versioned, dataframe_of, with_nested_as_json
from spark_uplift.tables.stores.filesystems import (
    Files,
    LocalFiles,
    PathOutput,
    has_jvm,
    listed_by_spark,
    local_path,
    locate,
    no_wildcards,
)
from spark_uplift.tables.stores.local import format_of, needs_spark, read_local
from spark_uplift.tables.stores.location import Location
from spark_uplift.tables.stores.replacement import Committed, Output
from spark_uplift.tables.text.readings import Opened
from spark_uplift.tables.text.writer import WRITE_OPTIONS, for_spark, output_dialect, write_csv

_CODEC_ENDINGS = {"gzip": ".gz", "bzip2": ".bz2"}
_JSON_WRITING = {
    "timestampformat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",  # Spark's own formats stop at milliseconds.
    "timestampntzformat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
    "ignorenullfields": "false",  # Or a column of nulls would vanish.
}
_ELSEWHERE = "Name another output, or delete it yourself."


def _is_delta(spark: Any, name: str) -> bool:
    files, place = locate(name, spark)
    if files is None:
        return bool(listed_by_spark(spark, f"{no_wildcards(place)}/_delta_log/*.json"))
    return files.is_folder(place) and files.exists(f"{place}/_delta_log")


def is_local(location: Location) -> bool:
    """Whether this process can read or write it with no Spark."""
    if (path := local_path(location.name)) is None or not location.is_path:
        return False
    if location.side == "input":
        return not needs_spark(str(path), location.options, location.format)
    file_format, options = _output_format(None, location), dict(location.options)
    codec = options.pop("compression", "none").lower()
    known = WRITE_OPTIONS if file_format == "csv" else ()
    return codec in arrow_files.CODECS.get(file_format, ()) and set(options) <= set(known)


def read(spark: Any, location: Location, roles: Mapping[str, str], keep_text: bool) -> Opened:
    """Through Spark if there is a session, and Spark can read it."""
    files, place = locate(location.name, spark)
    name, on_disk = location.name, isinstance(files, LocalFiles) and os.path.exists(place)
    # Hadoop hides some names and rejects others. A name that matches nothing gets the nearest one as a hint.
    not_for_spark = format_of(name) == "excel" or re.match(r"[_.]|.*:", os.path.basename(place))
    is_missing = has_jvm(spark) and not on_disk and not re.search(r"[*?\[{]", name)
    if spark is None or (isinstance(files, LocalFiles) and (is_missing or (on_disk and not_for_spark))):
        return read_local(
            str(local_path(name)), roles, location.options, location.format, keep_text=keep_text
        )

    from spark_uplift.tables.spark.table import SparkTable
    from spark_uplift.tables.text.remote import read_csv, with_needed_types

    with location.refusals():
        pattern = no_wildcards(name) if on_disk else name
        file_format = location.format or _input_format(spark, name, pattern)
        if file_format == "csv":
            return read_csv(spark, pattern, roles, location.options, keep_text=keep_text)
        # By default, Spark turns a line of JSON that it cannot parse into a row of nulls.
        options = ({"mode": "FAILFAST"} if file_format == "json" else {}) | location.options
        try:
            df = spark.read.format(file_format).options(**options).load(pattern)
            _ = df.schema  # Under Spark Connect, nothing is opened before this.
        except Exception as error:
            raise InputError(_unreadable(name, file_format, error)) from error
        return Opened(SparkTable(with_needed_types(df, roles) if file_format == "json" else df))


def _input_format(spark: Any, name: str, pattern: str) -> str:
    """By the name's ending, or by that of the files inside."""
    if format_of(name) == "excel" or name.lower().endswith(".zip"):
        raise InputError(f"Spark cannot read {name}. Save or unpack it as CSV.")
    if known := "delta" if _is_delta(spark, name) else format_of(name):
        return known
    if not (files := listed_by_spark(spark, pattern)):
        raise InputError(f"The input {name} does not exist, or holds no files with data.")
    return format_of(files[0]) or "parquet"


def _unreadable(name: str, file_format: str, error: Exception) -> str:
    if file_format == "delta" and re.search("DATA_SOURCE_NOT_FOUND|ClassNotFound", str(error)):
        return "This Spark has no Delta Lake. Run under spark-submit with Delta's --packages and settings."
    mend = "If it has another format, set --input-format."
    if file_format == "json":
        mend = "Unless it has one record a line, add --input-options multiLine=true."
    return f"{name} cannot be read as {file_format}: {cause_of(error)[:200].rstrip('.')}. {mend}"


def _output_format(spark: Any, location: Location) -> str:
    """A folder keeps the format of its files, since a table may be defined on it."""
    if format_of(location.name) == "excel" or location.name.lower().endswith(".zip"):
        raise InputError(f"spark-uplift cannot write {location.name}. Name a .csv or .csv.gz file.")
    if known := location.format or ("delta" if _is_delta(spark, location.name) else format_of(location.name)):
        return known
    files, place = locate(location.name, spark)
    inside = files.files(place) if files and files.is_folder(place) else ()
    return next((format_of(file) for file in inside if file.startswith("part-")), None) or "parquet"


def output(spark: Any, location: Location) -> Output:
    file_format, (files, place) = _output_format(spark, location), locate(location.name, spark)
    if file_format == "delta":
        return _Delta(spark, location, files, place)
    layout = _Layout(spark, location, file_format)
    return _Unrenamable(spark, layout) if files is None else _TableFiles(spark, layout, files, place)


class _Layout:
    """How an output's rows become files."""

    def __init__(self, spark: Any, location: Location, file_format: str) -> None:
        self.spark, self.location, self.format = spark, location, file_format
        name, self.options = location.name, dict(location.options)
        by_ending = next((codec for codec, end in _CODEC_ENDINGS.items() if name.lower().endswith(end)), None)
        self.codec = self.options.pop("compression", by_ending)
        self.one_file = file_format in ("csv", "json") and format_of(name) is not None
        own = [key for key in self.options if key in WRITE_OPTIONS and file_format == "csv"]
        self._text_options = {key: self.options.pop(key) for key in own}
        if own:  # A setting that cannot be used is refused before the work.
            output_dialect(name, self._text_options)

    def write_here(self, path: str, rows: Rows) -> int:
        """A folder is laid out as Spark's are."""
        codec, file = arrow_files.checked_codec(self.format, self.codec), path
        if not self.one_file:
            os.mkdir(path)
            Path(path, "_SUCCESS").touch()
            ending = _CODEC_ENDINGS.get(codec or "", "") if self.format in ("csv", "json") else ""
            file = f"{path}/part-00000.{self.format}{ending}"
        if self.format == "csv":
            dialect = output_dialect(self.location.name, self._text_options, rows.like)
            codec = "bz2" if codec == "bzip2" else codec
            return write_csv(file, rows.table.schema, rows.table.batches(), dialect, codec)
        if self.format == "json":
            return arrow_files.write_json(file, rows.table, codec)
        return arrow_files.write_columnar(file, rows.table, self.format, codec)

    def write_by_spark(self, url: str, rows: Rows, mode: str = "error") -> int:
        df = dataframe_of(self.spark, rows.table)
        options = _JSON_WRITING if self.format == "json" else {}
        if self.format == "csv":
            dialect = output_dialect(self.location.name, self._text_options, rows.like)
            df, options = for_spark(with_nested_as_json(df), dialect)
        options = options | self.options | ({"compression": self.codec} if self.codec else {})
        if self.one_file:
            df, options = df.coalesce(1), options | {"maxrecordsperfile": "0"}
        with self.location.refusals():
            df.write.format(self.format).options(**options).mode(mode).save(url)
        reader = self.spark.read.format(self.format).options(**options).schema(df.schema)
        return int(reader.option("multiLine", self.format == "csv").load(no_wildcards(url)).count())


class _TableFiles(PathOutput):
    def __init__(self, spark: Any, layout: _Layout, files: Files, place: str) -> None:
        super().__init__(layout.location.name, files, place)
        self._layout, self.keeps_text = layout, layout.format == "csv"

    def obstacle(self) -> str | None:
        if not self.files.is_folder(self.place):
            if format_of(self.name) or re.match(b"PAR1|ORC|$", self.files.head(self.place, 4)):
                return None
            return f"is a file that holds no table. {_ELSEWHERE}"
        for file in self.contents():
            if re.match(r"[^/]+=[^/]*/", file):
                return f"is partitioned, and a table on it would read as empty once it was replaced. {_ELSEWHERE}"
            if not re.fullmatch(r"part-[^/]*", file):
                return f"is not an earlier output: it holds {file}. {_ELSEWHERE}"
        return None

    def fill(self, content: Rows) -> None:
        if self.is_local and not content.table.remote and is_local(self._layout.location):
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

    def __init__(self, spark: Any, layout: _Layout) -> None:
        self.name, self.keeps_text = layout.location.name, layout.format == "csv"
        self._spark, self._layout = spark, layout

    def exists(self) -> bool:
        return bool(listed_by_spark(self._spark, no_wildcards(self.name)))

    def obstacle(self) -> str | None:
        return f"exists, and this session cannot rename files there, so it cannot replace it safely. {_ELSEWHERE}"

    def stage(self, content: Rows) -> None:
        self._rows = content

    def transact(self) -> None:
        # The folder may be there, with no files, after a write that failed.
        self.n_rows = self._layout.write_by_spark(self.name, self._rows, "append")


class _Delta(Versioned):
    def __init__(self, spark: Any, location: Location, files: Files | None, place: str) -> None:
        self._files, self._place = files, place
        self._url = files.url(place) if files else place
        super().__init__(spark, location, "delta", f"delta.{quoted(self._url)}")

    def exists(self) -> bool:
        if self._files:
            return self._files.exists(self._place)
        return _is_delta(self._spark, self.name) or bool(
            listed_by_spark(self._spark, no_wildcards(self.name))
        )

    def obstacle(self) -> str | None:
        files, place = self._files, self._place
        if _is_delta(self._spark, self.name) or (
            files and files.is_folder(place) and not any(files.files(place))
        ):
            return None
        return f"is not a Delta table. {_ELSEWHERE}"

    def save(self, writer: Any) -> None:
        writer.save(self._url)

    def load(self) -> Any:
        return self._spark.read.format("delta").load(self._url)
