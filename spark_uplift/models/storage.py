"""The folder of a saved model or Estimator. docs/model-format.md describes it.

It holds `metadata` (one JSON line, as Spark ML expects) and, for a model, `data` (its bytes, in Parquet
chunks). What the bytes mean is no concern of this module.
"""

import hashlib
import json
import os
import random
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from spark_uplift.errors import InputError
from spark_uplift.tables.stores.drafts import PathOutput
from spark_uplift.tables.stores.filesystems import (
    Files,
    LocalFiles,
    has_jvm,
    listed_by_spark,
    locate,
    no_wildcards,
)
from spark_uplift.tables.stores.replacement import Output, replace

SPARE = "spare"  # Holds the new model while the old one is being replaced, where nothing can be renamed.

_CHUNK_BYTES = 1 << 19
_CHUNKS = "position int, chunk binary"
_OWN_FILE = re.compile(rf"({SPARE}/)?(metadata|data)/part-[^/]*")
_ATTEMPTS = 4


class _Content(NamedTuple):
    line: str
    chunks: list[bytes]


def write_saved(
    path: str | os.PathLike[str],
    metadata: dict[str, Any],
    data: bytes | None,
    overwrite: bool,
    spark: Any = None,
) -> None:
    """Save whole or not at all. A local path needs no session; with one, Spark resolves the path."""
    chunks = []
    if data is not None:
        seal = metadata.get("spark_uplift", {}) | {"sha256": hashlib.sha256(data).hexdigest()}
        metadata = metadata | {"spark_uplift": seal}
        chunks = [data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES)]
    line = json.dumps(
        metadata, default=lambda value: value.tolist() if hasattr(value, "tolist") else list(value)
    )
    replace({model_output(path, spark): _Content(line, chunks)}, overwrite)


def read_saved(path: str | os.PathLike[str], spark: Any = None) -> tuple[dict[str, Any], bytes | None]:
    """The metadata, and the data if it is a model's. An overwrite that was cut short left them in SPARE."""
    name = os.fspath(path)
    files, place = _locate(name, spark)
    reader = None if isinstance(files, LocalFiles) else spark
    try:
        return _read(name, place, reader)
    except InputError as error:
        for folder in (f"{place}/{SPARE}", place):  # Or it was swapped between our reads of its two parts.
            with suppress(InputError):
                return _read(name, folder, reader)
        raise error from None


def model_output(path: str | os.PathLike[str], spark: Any = None) -> Output:
    name = os.fspath(path)
    files, place = _locate(name, spark)
    return _Unrenamable(name, spark) if files is None else _Folder(name, files, place, spark)


def _locate(name: str, spark: Any) -> tuple[Files | None, str]:
    if spark is not None and not has_jvm(spark):
        return None, name.rstrip("/")  # Under Spark Connect, a Pipeline's other stages are on the server.
    files, place = locate(name, spark)
    if files is None and spark is None:
        raise InputError(
            f"{name} is not on this machine. Start a Spark session first, or name a local folder."
        )
    return files, place


def _read_line(folder: str, spark: Any) -> str | None:
    """With no session, the folder is on this machine."""
    if spark is None:
        texts = (part.read_text("utf-8", "replace") for part in Path(folder, "metadata").glob("part-*"))
        return next((text.partition("\n")[0] for text in texts if text), None)
    from pyspark.errors import AnalysisException

    with suppress(AnalysisException):
        for row in spark.read.text(f"{no_wildcards(folder)}/metadata").head(1):
            return str(row[0])
    return None


def _read_data(folder: str, spark: Any) -> bytes:
    if spark is None:
        parts = [pq.ParquetFile(part).read() for part in Path(folder, "data").glob("part-*")]
        return b"".join(pa.concat_tables(parts).sort_by("position")["chunk"].to_pylist())
    try:
        rows = spark.read.schema(_CHUNKS).parquet(f"{no_wildcards(folder)}/data").collect()
    except Exception as error:  # Spark has no one exception for a file that is missing or cut short.
        raise OSError("its data cannot be read") from error
    return b"".join(chunk for _, chunk in sorted(rows))


def _read(name: str, folder: str, spark: Any) -> tuple[dict[str, Any], bytes | None]:
    try:
        if (line := _read_line(folder, spark)) is None:
            raise InputError(f"There is no saved model at {name}: it has no metadata. Check the path.")
        metadata = json.loads(line)
        if "spark_uplift" not in metadata and not str(metadata.get("class")).startswith("spark_uplift."):
            raise InputError(
                f"{name} is not a spark-uplift model. If it is a pipeline, load it with PipelineModel."
            )
        if "sha256" not in metadata.get("spark_uplift", {}):
            return metadata, None
        data = _read_data(folder, spark)
        if hashlib.sha256(data).hexdigest() != metadata["spark_uplift"]["sha256"]:
            raise ValueError("its data does not match its checksum")
        return metadata, data
    except InputError:
        raise
    except Exception as error:  # JSON, Parquet and Spark each have exceptions of their own.
        raise InputError(
            f"The model at {name} is damaged ({error}). Copy it again whole, or retrain."
        ) from None


def _write(folder: str, content: _Content, spark: Any) -> None:
    """The metadata comes last, so that a folder which has it is whole."""
    if spark is None:
        Path(folder, "metadata").mkdir(parents=True)
        if content.chunks:
            Path(folder, "data").mkdir()
            positions = pa.array(range(len(content.chunks)), pa.int32())
            chunks = pa.table({"position": positions, "chunk": content.chunks})
            pq.write_table(
                chunks, f"{folder}/data/part-00000.parquet", compression="none", write_statistics=False
            )
        Path(folder, "metadata", "part-00000.txt").write_text(content.line + "\n", "utf-8")
        return
    from pyspark.sql import functions as F

    if content.chunks:
        data = spark.createDataFrame(list(enumerate(content.chunks)), _CHUNKS)
        data.write.mode("overwrite").option("compression", "none").parquet(f"{folder}/data")
    spark.range(0, 1, 1, 1).select(F.lit(content.line)).write.mode("overwrite").text(f"{folder}/metadata")


def _stranger(files: Iterable[str], folder: str, spark: Any) -> str | None:
    """Why a folder with these files is not one that we saved. A damaged model is still ours."""
    mend, is_empty = "Name another folder, or delete it yourself.", True
    for file in files:
        if not _OWN_FILE.fullmatch(file):
            return f"is not a saved model: it holds {file}. {mend}"
        is_empty = False
    if is_empty or any(
        "spark_uplift" in (_read_line(at, spark) or "") for at in (folder, f"{folder}/{SPARE}")
    ):
        return None
    return f"is not a spark-uplift model. {mend}"


class _Folder(PathOutput):
    def __init__(self, name: str, files: Files, place: str, spark: Any) -> None:
        super().__init__(name, files, place)
        self._spark = None if self.is_local else spark

    def obstacle(self) -> str | None:
        if not self.files.is_folder(self.place):
            return "is a file, and a model is a folder. Name another, or delete it yourself."
        return _stranger(self.contents(), self.place, self._spark)

    def fill(self, content: _Content) -> None:
        _write(self.new, content, self._spark)


class _Unrenamable(Output):
    """A folder that only Spark's jobs reach. Its draft is SPARE, on which reading falls back."""

    def __init__(self, name: str, spark: Any) -> None:
        self.name, self._place, self._spark = name, name.rstrip("/"), spark
        self._spare, self._is_first, self._is_damaged = f"{self._place}/{SPARE}", False, False

    def _contents(self) -> list[str]:
        urls = listed_by_spark(self._spark, no_wildcards(self._place))
        # The server spells the folder its own way, so its last part tells where a file's path begins.
        last = re.escape(self._place.rpartition("/")[2])
        found = (re.search(rf"/{last}/({_OWN_FILE.pattern})$", url) or url for url in urls)
        return [file.rpartition("/")[2] if isinstance(file, str) else file[1] for file in found]

    def _is_whole(self, folder: str) -> bool:
        with suppress(InputError):
            return bool(_read(self.name, folder, self._spark))
        return False

    def exists(self) -> bool:
        return not self._is_first and bool(self._contents())

    def obstacle(self) -> str | None:
        return _stranger(self._contents(), self._place, self._spark)

    def stage(self, content: _Content) -> None:
        self._content, self._is_first = content, not self.exists()
        # If the last overwrite was cut short, the spare is the only whole copy, and stays so until we are done.
        self._is_damaged = not self._is_first and not self._is_whole(self._place)
        if not self._is_first and not self._is_damaged:
            self._write_whole(self._spare)

    def commit(self) -> None:
        self._is_damaged = True
        self._write_whole(self._place)
        self._is_damaged = False

    def _write_whole(self, folder: str) -> None:
        """Two writers may mix their parts. The last to look finds that, and writes again."""
        for attempt in range(_ATTEMPTS):
            time.sleep(attempt * random.random())
            try:
                _write(folder, self._content, self._spark)
                _read(self.name, folder, self._spark)
                return
            except Exception:
                if attempt == _ATTEMPTS - 1:
                    raise

    def withdraw(self) -> None:
        if self._is_first:
            self._empty(f"{self._place}/metadata", f"{self._place}/data")

    def clean(self) -> None:
        if not self._is_first and not self._is_damaged:
            self._empty(self._spare)

    def _empty(self, *folders: str) -> None:
        from spark_uplift.tables.spark.folders import make_empty

        for folder in folders:
            make_empty(self._spark, folder, "overwrite")
