"""Files and folders, on any file system that Spark reaches."""

import atexit
import ctypes
import os
import re
import shutil
import uuid
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from spark_uplift.cli.local_files import keep_permissions, local_path, refuse_existing, refuse_overlap
from spark_uplift.cli.messages import cause_of
from spark_uplift.cli.session import has_jvm
from spark_uplift.errors import InputError, suggestion
from spark_uplift.tables.stores.csv_files import read_csv
from spark_uplift.tables.stores.location import Location, Needs, with_nested_as_json
from spark_uplift.tables.stores.text_types import with_needed_types

_FORMAT_OF_ENDING = {
    **dict.fromkeys(["csv", "tsv", "tab", "txt"], "csv"),
    **dict.fromkeys(["json", "jsonl", "ndjson"], "json"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    "orc": "orc",
    "delta": "delta",
}
_CODECS = {"gz": "gzip", "bz2": "bzip2"}
_NOT_FOR_SPARK = (".xlsx", ".xls", ".ods", ".zip")
_TEXT_WRITING = {  # Spark's own formats stop at milliseconds.
    "timestampformat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",
    "timestampntzformat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
}
_CSV_WRITING = _TEXT_WRITING | {
    "header": "true",
    "escape": '"',
    "ignoreleadingwhitespace": "false",
    "ignoretrailingwhitespace": "false",
}


def _endings(name: str) -> tuple[str, str]:
    """("csv", "gz") for data.csv.gz; ("orc", "") for data.orc."""
    match = re.search(r"\.(\w+?)(?:\.(gz|bz2))?$", name.lower())
    return (match[1], match[2] or "") if match else ("", "")


def _hadoop(spark: Any, name: str) -> tuple[Any, Any]:
    """The file system and the full path. Only a session with a JVM of its own has them."""
    path = spark._jvm.org.apache.hadoop.fs.Path(name)
    file_system = path.getFileSystem(spark._jsparkSession.sessionState().newHadoopConf())
    return file_system, file_system.makeQualified(path)


def on_this_machine(spark: SparkSession, name: str) -> Path | None:
    """On a cluster, a path without a scheme is on the default file system, such as HDFS."""
    return local_path(_hadoop(spark, name)[1].toString() if has_jvm(spark) else name)


def exists(spark: SparkSession, name: str) -> bool:
    """Under Spark Connect a remote path cannot be seen, and Spark's writer does the refusing."""
    if path := on_this_machine(spark, name):
        return os.path.lexists(path)
    if not has_jvm(spark):
        return False
    file_system, full = _hadoop(spark, name)
    return bool(file_system.exists(full))


def read(spark: SparkSession, location: Location, needs: Needs) -> DataFrame:
    path = on_this_machine(spark, location.name)
    if path and not path.exists() and not re.search(r"[*?\[{]", location.name) and has_jvm(spark):
        beside = [file.name for file in path.parent.glob("[!.]*")]
        hint = suggestion(path.name, beside) if beside else "For a catalog table, write table:NAME."
        raise InputError(f"The input {location.name} does not exist. {hint}")
    if path and path.exists():
        location = replace(location, name=_no_wildcards(location.name))
    with location.refusals():
        file_format = location.format or _format_of_input(spark, location.name, path)
        if file_format == "csv":
            return read_csv(spark, location, needs)
        # By default, Spark turns a line of JSON that it cannot parse into a row of nulls.
        options = ({"mode": "FAILFAST"} if file_format == "json" else {}) | location.options
        try:
            df = spark.read.format(file_format).options(**options).load(location.name)
            _ = df.schema  # Under Spark Connect, nothing is opened before this.
        except Exception as error:
            raise InputError(_unreadable(location, file_format, error)) from error
        return with_needed_types(df, needs) if file_format == "json" else df


def _no_wildcards(name: str) -> str:
    return re.sub(r"[*?\[\]{}]", r"\\\g<0>", name)


def _format_of_input(spark: SparkSession, name: str, path: Path | None) -> str:
    """By the name's ending, or by that of the files inside."""
    if name.lower().endswith(_NOT_FOR_SPARK):
        raise InputError(f"Spark cannot read {name}. Save or unpack it as CSV.")
    if exists(spark, f"{name}/_delta_log"):
        return "delta"
    if known := _FORMAT_OF_ENDING.get(_endings(name)[0]):
        return known
    files = spark.read.format("binaryFile").option("recursiveFileLookup", "true").load(name).inputFiles()
    if not files:
        raise InputError(f"The input {name} holds no files with data.")
    return _FORMAT_OF_ENDING.get(_endings(min(files))[0], "parquet")


def _unreadable(location: Location, file_format: str, error: Exception) -> str:
    if file_format == "delta" and re.search("DATA_SOURCE_NOT_FOUND|ClassNotFound", str(error)):
        return "This Spark has no Delta Lake. Run under spark-submit with Delta's --packages and settings."
    mend = "If it has another format, set --input-format."
    if file_format == "json":
        mend = "Unless it has one record a line, add --input-options multiLine=true."
    return f"{location.name} cannot be read as {file_format}: {cause_of(error)[:200].rstrip('.')}. {mend}"


def check_output(spark: SparkSession, location: Location, args: Namespace) -> None:
    refuse_overlap(location.name, args, may_be_input=True)
    if location.name.lower().endswith(_NOT_FOR_SPARK):
        raise InputError(f"Spark cannot write {location.name}. Name a .csv or .csv.gz file.")
    path = on_this_machine(spark, location.name)
    if path and path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{location.name} is a pipe or a device. Name a file or a folder.")
    if exists(spark, location.name):
        refuse_existing(location.name, args)


def write(spark: SparkSession, location: Location, df: DataFrame, *, overwrite: bool) -> int:
    """Write in a hidden folder beside the output, and move the result into place once it is whole."""
    ending, codec = _endings(location.name)
    is_delta = exists(spark, f"{location.name}/_delta_log")
    file_format = location.format or ("delta" if is_delta else _FORMAT_OF_ENDING.get(ending, "parquet"))
    one_file = file_format in ("csv", "json") and ending in _FORMAT_OF_ENDING
    options = {"compression": _CODECS[codec]} if codec else {}
    if file_format == "csv":
        df = with_nested_as_json(df)
        options |= _CSV_WRITING | ({"sep": "\t"} if ending in ("tsv", "tab") else {})
    elif file_format == "json":
        options |= _TEXT_WRITING | {"ignorenullfields": "false"}  # Or a column of nulls would vanish.
    options |= location.options | ({"maxrecordsperfile": "0"} if one_file else {})
    writer = (df.coalesce(1) if one_file else df).write.format(file_format).options(**options)

    def save(name: str, mode: str = "error") -> int:
        with location.refusals():
            writer.mode(mode).save(name)
        reader = spark.read.format(file_format).options(**options, multiLine=file_format == "csv")
        if file_format == "delta":
            return reader.load(name).count()
        return reader.schema(df.schema).load(_no_wildcards(name)).count()

    if file_format == "delta":  # Its own log makes the write atomic.
        return save(location.name, "overwrite" if overwrite else "error")
    if path := on_this_machine(spark, location.name):
        return _write_locally(path.resolve(), save, one_file)
    if not has_jvm(spark):  # With no way to rename, an overwrite would delete first.
        return save(location.name)
    return _write_remotely(spark, location.name, save, one_file)


def _draft_name() -> str:
    return f".spark-uplift.{uuid.uuid4().hex[:8]}.tmp"


def _write_locally(path: Path, save: Callable[[str], int], one_file: bool) -> int:
    draft = path.with_name(_draft_name())
    try:
        rows = save(f"file:{draft}/new")
        if not (parts := list(draft.glob("new/**/part-*"))):  # Spark writes one even for no rows.
            raise InputError(
                f"Spark's executors do not share this machine's {path.parent}. Name an output on shared "
                "storage, by its URL, or a table."
            )
        new = parts[0] if one_file else draft / "new"
        keep_permissions(path, new)
        # Hadoop checks a local file against a hidden checksum, which an earlier writer may have left.
        path.with_name(f".{path.name}.crc").unlink(missing_ok=True)
        if not path.exists() or (path.is_file() and new.is_file()):
            new.replace(path)
        elif not _exchange(new, path):
            try:
                path.rename(draft / "old")
                new.rename(path)
            finally:
                if not path.exists():
                    (draft / "old").rename(path)
        return rows
    except KeyboardInterrupt:
        # Spark's tasks run on until the session stops, and one that starts late makes the folder again.
        atexit.register(shutil.rmtree, draft, ignore_errors=True)
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system can: Linux and macOS, on most file systems."""
    with suppress(OSError, TypeError):
        libc, names = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
        if hasattr(libc, "renameat2"):
            return bool(libc.renameat2(-100, names[0], -100, names[1], 2) == 0)  # AT_FDCWD, RENAME_EXCHANGE
        if hasattr(libc, "renamex_np"):
            return bool(libc.renamex_np(*names, 2) == 0)  # RENAME_SWAP
    return False


def _write_remotely(spark: Any, name: str, save: Callable[[str], int], one_file: bool) -> int:
    file_system, target = _hadoop(spark, name)
    folder = f"{target.getParent().toString()}/{_draft_name()}"
    draft, new, old, parts = (_hadoop(spark, folder + end)[1] for end in ("", "/new", "/old", "/new/part-*"))
    try:
        rows = save(new.toString())
        new = file_system.globStatus(parts)[0].getPath() if one_file else new
        if (file_system.exists(target) and not file_system.rename(target, old)) or not file_system.rename(
            new, target
        ):
            raise OSError(f"The new output could not be moved to {name}")
        return rows
    finally:
        if file_system.exists(target) or not file_system.exists(old) or file_system.rename(old, target):
            file_system.delete(draft, True)
