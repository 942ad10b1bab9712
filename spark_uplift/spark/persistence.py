"""Spark ML's writer and reader for the Estimators and their models."""

import os
import time
from collections.abc import Callable
from typing import Any

from pyspark.ml.util import MLReader, MLWriter

from spark_uplift.errors import InputError
from spark_uplift.models.archive import FORMAT_VERSION, read_model, to_bytes
from spark_uplift.models.base import Model
from spark_uplift.models.storage import read_saved, write_saved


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

    def save(self, path: str | os.PathLike[str]) -> None:
        seal = {"spark_uplift": {"format_version": FORMAT_VERSION}} if self._model else {}
        data = to_bytes(self._model) if self._model else None
        write_saved(path, self._metadata() | seal, data, self.shouldOverwrite, self.sparkSession)

    def saveImpl(self, path: str) -> None:
        self.save(path)


class Reader(MLReader):
    """`build` makes the stage from its parameters and, if `with_model`, its model."""

    def __init__(self, build: Callable[[Any], Any], with_model: bool) -> None:
        super().__init__()
        self._build, self._with_model = build, with_model

    def load(self, path: str | os.PathLike[str]) -> Any:
        metadata, model = (read_model if self._with_model else read_saved)(path, self.sparkSession)
        if not {"uid", "paramMap"} <= set(metadata):
            raise InputError(f"The metadata at {path} is damaged. Copy it again whole, or retrain.")
        stage = self._build(model)._resetUid(metadata["uid"])
        return stage.setParams(**metadata["paramMap"])
