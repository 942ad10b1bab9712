"""Local files of text that we write: reports, queries and summaries."""

import os
import re
from pathlib import Path

from spark_uplift.errors import InputError
from spark_uplift.tables.stores.drafts import PathOutput
from spark_uplift.tables.stores.filesystems import LocalFiles, local_path
from spark_uplift.tables.stores.replacement import replace

# How each kind begins, in every release.
_BEGINNINGS = {
    "report": rb"\s*<!doctype html>.{0,300}content=\"default-src 'none'; img-src data:",
    "query": rb"WITH _uplift_stage1 AS",
    "summary": rb".{0,200}\"exit_code\":",
}


class Document(PathOutput):
    """It replaces only an earlier one of its kind, or an empty file."""

    def __init__(self, name: str | os.PathLike[str], kind: str) -> None:
        path = local_path(name := os.fspath(name))
        if path is None or path.is_dir():
            raise InputError(f"{name} must name a file on this machine.")
        super().__init__(name, LocalFiles(), os.path.realpath(path))
        self._kind = kind

    def obstacle(self) -> str | None:
        head = self.files.head(self.place, 1000)
        if head and not re.match(_BEGINNINGS[self._kind], head, re.DOTALL):
            return f"exists and is not an earlier {self._kind}. Name another file, or delete it yourself."
        return None

    def check(self, overwrite: bool) -> None:
        if not self.is_stream:
            super().check(overwrite)

    def fill(self, content: str) -> None:
        Path(self.new).write_text(content, encoding="utf-8")

    def write(self, text: str, overwrite: bool = True) -> None:
        if self.is_stream:  # A pipe or a device is written to, never replaced.
            with open(self.name, "a", encoding="utf-8") as stream:
                stream.write(text)
        else:
            replace({self: text}, overwrite)
