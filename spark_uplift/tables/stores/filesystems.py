"""Paths: on this machine's disks, or on any file system that a Spark session reaches."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

_RACED = "Another writer replaced {} at the same time"


def local_path(name: str) -> Path | None:
    """The path on this machine, or None for a URL, a table or a database."""
    if name.startswith("file:"):
        return Path("/" + name.removeprefix("file:").lstrip("/"))
    return None if re.match(r"table:|jdbc:|[A-Za-z][\w+.-]+:/", name) else Path(name)


def has_jvm(spark: Any) -> bool:
    """False under Spark Connect, which gives no way to rename a file or to hold a transaction."""
    return hasattr(spark, "_jvm")


def no_wildcards(name: str) -> str:
    return re.sub(r"[*?\[\]{}]", r"\\\g<0>", name)


def listed_by_spark(spark: Any, pattern: str) -> list[str]:
    """The URLs of the files at or below a path, but for those that Spark hides. It works under Spark Connect."""
    from pyspark.errors import AnalysisException

    try:
        reader = spark.read.format("binaryFile").option("recursiveFileLookup", "true")
        return sorted(map(unquote, reader.load(pattern).inputFiles()))
    except AnalysisException:
        return []


class LocalFiles:
    exists = staticmethod(os.path.lexists)
    is_folder = staticmethod(os.path.isdir)

    def url(self, name: str) -> str:
        return f"file:{name}"

    def resolve(self, name: str) -> str:
        return os.path.realpath(name)

    def draft_parent(self, name: str) -> str:
        """The nearest folder that exists, so that a write that fails has made no others."""
        return str(next((folder for folder in Path(name).parents if folder.exists()), name))

    def files(self, folder: str) -> Iterator[str]:
        """Every file below a folder, hidden ones too, by its path from there."""
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.is_dir(follow_symlinks=False):
                yield from (f"{entry.name}/{file}" for file in self.files(entry.path))
            else:
                yield entry.name

    def head(self, name: str, n_bytes: int) -> bytes:
        with open(name, "rb") as file:
            return file.read(n_bytes)

    def rename(self, name: str, to: str) -> None:
        Path(to).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.rename(name, to)
        except OSError as error:
            if error.errno == errno.ENOTEMPTY:
                raise FileExistsError(_RACED.format(to)) from error
            raise

    def delete(self, name: str) -> None:
        if os.path.isdir(name):
            shutil.rmtree(name)
        else:
            Path(name).unlink(missing_ok=True)


class HadoopFiles:
    """The same calls through a session's JVM."""

    def __init__(self, spark: Any, name: str) -> None:
        self._jvm, self._path = spark._jvm, spark._jvm.org.apache.hadoop.fs.Path
        self._system = self._path(name).getFileSystem(spark._jsparkSession.sessionState().newHadoopConf())

    def url(self, name: str) -> str:
        return str(self._system.makeQualified(self._path(name)).toString())

    def resolve(self, name: str) -> str:
        """Through mount tables and links, as far as the path exists."""
        path, rest = self._path(self.url(name)), ""
        while not path.isRoot() and not self._system.exists(path):
            path, rest = path.getParent(), f"/{path.getName()}{rest}"
        with suppress(Exception):  # The root of a mount table resolves to nothing.
            path = self._system.resolvePath(path)
        return f"{path.toString().rstrip('/')}{rest}"

    def draft_parent(self, name: str) -> str:
        return name.rpartition("/")[0]

    def exists(self, name: str) -> bool:
        return bool(self._system.exists(self._path(name)))

    def is_folder(self, name: str) -> bool:
        return bool(self._system.isDirectory(self._path(name)))

    def files(self, folder: str) -> Iterator[str]:
        for status in self._system.listStatus(self._path(folder)):
            name = status.getPath().getName()
            if status.isDirectory():
                yield from (f"{name}/{file}" for file in self.files(f"{folder}/{name}"))
            else:
                yield name

    def head(self, name: str, n_bytes: int) -> bytes:
        n_bytes = min(n_bytes, self._system.getFileStatus(self._path(name)).getLen())
        stream = self._system.open(self._path(name))
        try:
            return bytes(self._jvm.org.apache.commons.io.IOUtils.toByteArray(stream, n_bytes))
        finally:
            stream.close()

    def rename(self, name: str, to: str) -> None:
        # Hadoop moves a folder into one that has appeared since we looked, and calls that success.
        last = name.rpartition("/")[2]
        may_nest = self.is_folder(name) and not self.exists(f"{name}/{last}")
        self._system.mkdirs(self._path(to).getParent())
        if not self._system.rename(self._path(name), self._path(to)):
            raise OSError(f"{name} could not be moved to {to}")
        if may_nest and self.exists(f"{to}/{last}"):
            self.delete(f"{to}/{last}")
            raise FileExistsError(_RACED.format(to))

    def delete(self, name: str) -> None:
        if self.exists(name):
            self._system.delete(self._path(name), True)


Files = LocalFiles | HadoopFiles


def locate(name: str, spark: Any = None) -> tuple[Files | None, str]:
    """A path's file system and its full name there. There is none where only Spark's jobs reach the path.

    With a session, a path without a scheme is on Spark's default file system, such as HDFS.
    """
    if spark and re.match("(dbfs:)?/Volumes/", name) and "DATABRICKS_RUNTIME_VERSION" in os.environ:
        return None, name  # Unity Catalog gives its credentials to Spark's readers and writers.
    if has_jvm(spark):
        name = re.sub(r"^(?!file:)(?=[^/]*:[^/])", "./", name)  # Hadoop would take 10:30.csv for a URL.
        files = HadoopFiles(spark, name)
        if local_path(name := files.url(name)) is None:
            return files, name
    if path := local_path(name):
        return LocalFiles(), os.path.realpath(path)
    return None, name.rstrip("/")
