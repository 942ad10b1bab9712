"""Reading tables from files and folders, through Spark if there is a session."""

import os
import re
from collections.abc import Mapping
from typing import Any

from spark_uplift.errors import InputError, cause_of
from spark_uplift.tables.stores.filesystems import (
    LocalFiles,
    has_jvm,
    listed_by_spark,
    local_path,
    locate,
    no_wildcards,
)
from spark_uplift.tables.stores.local import format_of, needs_spark, read_local
from spark_uplift.tables.stores.location import Location
from spark_uplift.tables.text.readings import Opened


def is_delta(spark: Any, name: str) -> bool:
    files, place = locate(name, spark)
    if files is None:
        return bool(listed_by_spark(spark, f"{no_wildcards(place)}/_delta_log/*.json"))
    return files.is_folder(place) and files.exists(f"{place}/_delta_log")


def is_read_here(location: Location) -> bool:
    """Of a local path: whether it needs no Spark."""
    return not needs_spark(str(local_path(location.name)), location.options, location.format)


def read(spark: Any, location: Location, roles: Mapping[str, str], keep_text: bool) -> Opened:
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
    if known := "delta" if is_delta(spark, name) else format_of(name):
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
