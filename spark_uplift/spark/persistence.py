"""Saving and loading through Spark's own readers and writers, so that any file system it reaches will do."""

import json
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from pyspark.errors import AnalysisException
from pyspark.ml.util import MLReader, MLWriter
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from spark_uplift.errors import InputError
from spark_uplift.models.base import Model
from spark_uplift.models.storage import SPARE, read_model, to_chunks
from spark_uplift.tables.spark.folders import make_empty


def _read_lines(spark: SparkSession, path: str) -> list[str]:
    try:
        return [row[0] for row in spark.read.text(f"{path}/metadata").head(1)]
    except AnalysisException:
        return []


def _read(spark: SparkSession, path: str) -> tuple[list[str], Callable[[], list[bytes]]]:
    def read_chunks() -> list[bytes]:
        try:
            rows = spark.read.schema("position int, chunk binary").parquet(f"{path}/data").collect()
        except Exception as error:  # Spark has no one exception for a file that is missing or cut short.
            raise OSError("its data cannot be read") from error
        return [bytes(chunk) for _, chunk in sorted(rows)]

    return _read_lines(spark, path), read_chunks


def read_saved(spark: SparkSession, path: str) -> tuple[dict[str, Any], Model]:
    return read_model(path, partial(_read, spark))


class Writer(MLWriter):
    """Writes a stage's parameters and, if it has one, its model."""

    def __init__(self, stage: Any, model: Model | None = None) -> None:
        super().__init__()
        self._stage, self._model = stage, model

    def _metadata(self) -> dict[str, Any]:
        stage = self._stage
        return {
            "class": f"{type(stage).__module__}.{type(stage).__name__}",
            "timestamp": round(time.time() * 1000),
            "sparkVersion": self.sparkSession.version,
            "uid": stage.uid,
            "paramMap": {
                param.name: stage.getOrDefault(param) for param in stage.params if stage.isSet(param)
            },
            "defaultParamMap": {},
        }

    def _write(self, path: str, metadata: dict[str, Any], chunks: list[bytes]) -> None:
        spark = self.sparkSession
        if chunks:
            data = spark.createDataFrame(list(enumerate(chunks)), "position int, chunk binary")
            data.write.mode("overwrite").option("compression", "none").parquet(f"{path}/data")
        line = json.dumps(
            metadata, default=lambda value: value.tolist() if hasattr(value, "tolist") else list(value)
        )
        spark.range(0, 1, 1, 1).select(F.lit(line)).write.mode("overwrite").text(f"{path}/metadata")

    def _holds_whole_model(self, path: str) -> bool:
        try:
            read_model(
                path, lambda folder: _read(self.sparkSession, folder) if folder == path else ([], list)
            )
        except InputError:
            return False
        return True

    def save(self, path: str | os.PathLike[str]) -> None:
        """Spark cannot rename, so an overwrite keeps a whole model readable at every moment another way:
        it first writes a spare copy, which loading falls back on, and empties it at the end."""
        path, spark = os.fspath(path), self.sparkSession
        seal, chunks = to_chunks(self._model) if self._model else ({}, [])
        metadata = self._metadata() | seal
        try:
            make_empty(spark, path, "error")
        except AnalysisException as error:
            if "already exists" not in str(error):
                raise
            if not self.shouldOverwrite:
                raise InputError(
                    f"{path} already exists. To replace it, use write().overwrite().save(path)."
                ) from None
            if chunks and self._holds_whole_model(path):
                self._write(f"{path}/{SPARE}", metadata, chunks)
            elif not _read_lines(spark, f"{path}/{SPARE}"):
                make_empty(spark, path, "overwrite")
            self._write(path, metadata, chunks)
            make_empty(spark, f"{path}/{SPARE}", "overwrite")
        else:
            self._write(path, metadata, chunks)

    def saveImpl(self, path: str) -> None:
        self.save(path)


class Reader(MLReader):
    """`build` makes the stage from its parameters and, if `with_model`, its model."""

    def __init__(self, build: Callable[[Any], Any], with_model: bool) -> None:
        super().__init__()
        self._build, self._with_model = build, with_model

    def load(self, path: str | os.PathLike[str]) -> Any:
        path, model = os.fspath(path), None
        if self._with_model:
            metadata, model = read_saved(self.sparkSession, path)
        elif lines := _read_lines(self.sparkSession, path):
            metadata = json.loads(lines[0])
        else:
            raise InputError(f"Nothing is saved at {path}: it has no metadata. Check the path.")
        if not {"uid", "paramMap"} <= set(metadata):
            raise InputError(f"The metadata at {path} is damaged. Copy it again whole, or retrain.")
        stage = self._build(model)._resetUid(metadata["uid"])
        return stage.setParams(**metadata["paramMap"])
