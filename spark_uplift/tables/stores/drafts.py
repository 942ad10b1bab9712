"""Replacing a file or a folder by a draft that is written beside it."""

import ctypes
import os
import re
import stat
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from spark_uplift.errors import InputError
from spark_uplift.tables.stores.filesystems import Files, LocalFiles
from spark_uplift.tables.stores.replacement import Swapped

# What Spark, Hadoop's checksums, Databricks' commits and file browsers leave among the files of an output.
_LITTER = re.compile(
    r"(^|/)(_SUCCESS|_(common_)?metadata|_(committed|started)_\w+|\.[^/]+\.crc|\.DS_Store|Thumbs\.db|_temporary/.*)$"
)


class PathOutput(Swapped):
    """A file or a folder. Its draft, and the old output during the swap, lie in a hidden folder beside it."""

    def __init__(self, name: str, files: Files, place: str) -> None:
        self.files, mark = files, uuid.uuid4().hex[:8]
        self.draft = f"{files.draft_parent(place).rstrip('/')}/.spark-uplift.{mark}.tmp"
        super().__init__(name, files, place, f"{self.draft}/new-{mark}", f"{self.draft}/old-{mark}")
        self.is_local = isinstance(files, LocalFiles)
        is_special = (
            self.is_local and os.path.exists(place) and not (os.path.isfile(place) or os.path.isdir(place))
        )
        self.is_stream = is_special or name.startswith(("/dev/std", "/dev/fd/"))  # They may lead to a log.

    def contents(self) -> Iterator[str]:
        """The files in the folder that are anyone's work."""
        return (file for file in self.files.files(self.place) if not _LITTER.search(file))

    def check(self, overwrite: bool) -> None:
        if self.is_local:
            folder, path = Path(self.draft).parent, Path(self.place)
            if Path.cwd().is_relative_to(path):
                raise InputError(f"{self.name} holds the current folder. Name another, such as out/result.")
            if self.is_stream or self.name == "-":
                raise InputError(f"{self.name} is a pipe or a device. Name a file or a folder.")
            if not folder.is_dir() or not os.access(folder, os.W_OK):
                raise InputError(f"{self.name} cannot be written: {folder} is not a writable folder.")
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
