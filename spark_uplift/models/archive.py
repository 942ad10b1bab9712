"""A model as bytes: one NumPy archive, with nothing pickled. docs/model-format.md describes it."""

import io
import json
import os
import zipfile
from dataclasses import asdict, fields, is_dataclass
from typing import Any, get_type_hints

import numpy as np

from spark_uplift.bins.features import Binner, Feature, InputColumn
from spark_uplift.errors import InputError
from spark_uplift.models.base import Model, Training
from spark_uplift.models.boosting import BoostingModel
from spark_uplift.models.forest import ForestModel
from spark_uplift.models.storage import read_saved
from spark_uplift.models.tree import TreeModel
from spark_uplift.models.validation import check_model

FORMAT_VERSION = 1
MODEL_CLASSES: dict[str, type[Model]] = {
    model.kind: model for model in (TreeModel, ForestModel, BoostingModel)
}

_MOST_BYTES = 4 << 30
_SHARED_FIELDS = {spec.name for spec in fields(Model)}


def _flatten(value: Any, prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    for spec in fields(value):
        if spec.name not in _SHARED_FIELDS:
            part, name = getattr(value, spec.name), prefix + spec.name
            arrays.update(_flatten(part, f"{name}.", {}) if is_dataclass(part) else {name: np.asarray(part)})
    return arrays


def _assemble(cls: Any, prefix: str, arrays: Any, **shared: Any) -> Any:
    parts, hints = {}, get_type_hints(cls)
    for name in (spec.name for spec in fields(cls) if spec.name not in shared):
        if is_dataclass(hints[name]):
            parts[name] = _assemble(hints[name], f"{prefix}{name}.", arrays)
        else:
            array = arrays[prefix + name]
            parts[name] = (
                np.ascontiguousarray(array) if hints[name] is np.ndarray else hints[name](array.item())
            )
    return cls(**parts, **shared)


def _with_tuples(record: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in record.items()}


def to_bytes(model: Model) -> bytes:
    """Equal models give equal bytes."""
    header = {"kind": model.kind, "binner": asdict(model.binner), "training": asdict(model.training)}
    arrays = _flatten(model, "", {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            member = io.BytesIO()
            np.save(member, array, allow_pickle=False)
            # An explicit ZipInfo has a fixed date.
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), member.getvalue(), zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()


def from_bytes(data: bytes) -> Model:
    if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()) > _MOST_BYTES:
        raise ValueError("it is larger than any model can be")
    arrays = np.load(io.BytesIO(data), allow_pickle=False)
    header = json.loads(arrays["header"].tobytes())
    binner = Binner(
        tuple(InputColumn(**column) for column in header["binner"]["columns"]),
        tuple(Feature(**_with_tuples(feature)) for feature in header["binner"]["features"]),
    )
    training = Training(**_with_tuples(header["training"]))
    model = _assemble(MODEL_CLASSES[header["kind"]], "", arrays, binner=binner, training=training)
    check_model(model)
    return model


def read_model(path: str | os.PathLike[str], spark: Any = None) -> tuple[dict[str, Any], Model]:
    """The Spark ML metadata and the model."""
    metadata, data = read_saved(path, spark)
    if data is None:
        raise InputError(f"{path} holds an Estimator's parameters, not a model.")
    if (version := metadata["spark_uplift"].get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"The model at {path} has format version {version!r}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade spark-uplift."
        )
    try:
        return metadata, from_bytes(data)
    except Exception as error:  # Zip, NumPy and JSON each have exceptions of their own.
        raise InputError(
            f"The model at {path} is damaged ({error}). Copy it again whole, or retrain."
        ) from None


def load(path: str | os.PathLike[str]) -> Model:
    """Open a saved model from a local folder. It needs neither pyspark nor Java."""
    return read_model(path)[1]
