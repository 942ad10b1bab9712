"""Paths: on this machine's disks, or on any file system that a Spark session reaches."""

import ctypes
import errno
import os
import re
import shutil
import stat
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from spark_uplift.errors import InputError
from spark_uplift.tables.stores.replacement import Swapped

# What Spark, Hadoop's checksums, Databricks' commits and file browsers leave among the files of an output.
_LITTER = re.compile(
    r"(^|/)(_SUCCESS|_(common_)?metadata|_(committed|started)_\w+|\.[^/]+\.crc|\.DS_Store|Thumbs\.db|_temporary/.*)$"
)
_RACED = "Another writer replaced {} at the same time"


def local_path(name: str) -> Path | None:
    """The path on this machine, or None for a URL, a table or a database."""
    if name.startswith("file:"):
        return Path("/" + name.removeprefix("file:").lstrip("/"))
    return None if len(urlsplit(name).scheme) > 1 else Path(name)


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
    def url(self, name: str) -> str:
        return f"file:{name}"

    def resolve(self, name: str) -> str:
        return os.path.realpath(name)

    def draft_parent(self, name: str) -> str:
        """The nearest folder that exists, so that a write that fails has made no others."""
        return str(next((folder for folder in Path(name).parents if folder.exists()), name))

    def exists(self, name: str) -> bool:
        return os.path.lexists(name)

    def is_folder(self, name: str) -> bool:
        return os.path.isdir(name)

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
    if (
        spark is not None
        and re.match("(dbfs:)?/Volumes/", name)
        and "DATABRICKS_RUNTIME_VERSION" in os.environ
    ):
        return None, name  # Unity Catalog gives its credentials to Spark's readers and writers.
    if has_jvm(spark):
        files = HadoopFiles(spark, name)
        if local_path(name := files.url(name)) is None:
            return files, name
    if path := local_path(name):
        return LocalFiles(), os.path.realpath(path)
    return None, name.rstrip("/")


class PathOutput(Swapped):
    """A file or a folder. Its draft, and the old output during the swap, lie in a hidden folder beside it."""

    def __init__(self, name: str, files: Files, place: str) -> None:
        self.files, mark = files, uuid.uuid4().hex[:8]
        self.draft = f"{files.draft_parent(place).rstrip('/')}/.spark-uplift.{mark}.tmp"
        super().__init__(name, files, place, f"{self.draft}/new-{mark}", f"{self.draft}/old-{mark}")
        self.is_local = isinstance(files, LocalFiles)

    def contents(self) -> Iterator[str]:
        """The files in the folder that are anyone's work."""
        return (file for file in self.files.files(self.place) if not _LITTER.search(file))

    def check(self, overwrite: bool) -> None:
        if self.is_local:
            folder, path = Path(self.draft).parent, Path(self.place)
            if Path.cwd().is_relative_to(path):
                raise InputError(
                    f"{self.name} holds the current folder. Name an output of its own, such as out/result."
                )
            if path.exists() and not (path.is_file() or path.is_dir()):
                raise InputError(f"{self.name} is a pipe or a device. Name a file or a folder.")
            if not folder.is_dir() or not os.access(folder, os.W_OK):
                raise InputError(
                    f"{self.name} cannot be written: {folder} is not a folder that takes new files."
                )
        super().check(overwrite)

    @abstractmethod
    def fill(self, content: Any) -> None:
        """Write the file or the folder `new`."""

    def stage(self, content: Any) -> None:
        try:
            if self.is_local:
                os.mkdir(self.draft)
            self.fill(content)
        except OSError as error:
            if error.errno is None:
                raise
            raise OSError(f"{self.name} could not be written: {os.strerror(error.errno)}") from error
        if self.is_local:
            _keep_permissions(Path(self.place), Path(self.new))

    def locked(self) -> AbstractContextManager[Any]:
        return _lock(os.path.dirname(self.draft)) if self.is_local else nullcontext()

    def commit(self) -> None:
        if not self.is_local:
            return super().commit()
        # Hadoop checks a local file against a hidden checksum, which an earlier writer may have left.
        Path(self.place).with_name(f".{Path(self.place).name}.crc").unlink(missing_ok=True)
        if os.path.isfile(self.place) and os.path.isfile(self.new):
            os.replace(self.new, self.place)
        elif not _exchange(self.new, self.place):
            super().commit()

    def put_back(self) -> None:
        if not (self.kept() and self.exists()):
            super().put_back()
        elif self.files.is_folder(self.old):  # An object store moved only some of its files aside.
            for file in list(self.files.files(self.old)):
                if not self.files.exists(f"{self.place}/{file}"):
                    self.files.rename(f"{self.old}/{file}", f"{self.place}/{file}")

    def clean(self) -> None:
        self.files.delete(self.draft)


def _keep_permissions(old: Path, new: Path) -> None:
    """An output that only its owner could read must not become everyone's by being replaced."""
    if old.exists():
        mode = stat.S_IMODE(old.stat().st_mode)
        if old.is_dir() != new.is_dir():  # Whoever may read a folder must also be able to enter it.
            mode = mode & 0o666 | ((mode & 0o444) >> 2 if new.is_dir() else 0)
        with suppress(PermissionError):  # Mounted shares may have no permissions to set.
            new.chmod(mode)


@contextmanager
def _lock(folder: str) -> Iterator[None]:
    """A lock on the folder itself leaves no file behind, and ends with its process."""
    with ExitStack() as held:
        with suppress(ImportError, OSError):  # Windows and some network file systems have none.
            import fcntl

            held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _exchange(first: str, second: str) -> bool:
    """Swap two paths in one step, where the system can: Linux and macOS, on most file systems."""
    with suppress(OSError, TypeError):
        libc, names = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
        if hasattr(libc, "renameat2"):
            return bool(libc.renameat2(-100, names[0], -100, names[1], 2) == 0)  # AT_FDCWD, RENAME_EXCHANGE
        if hasattr(libc, "renamex_np"):
            return bool(libc.renamex_np(*names, 2) == 0)  # RENAME_SWAP
    return False
