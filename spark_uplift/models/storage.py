"""The saved form of a model. docs/model-format.md describes it.

A folder holds `metadata` (one JSON line, as Spark ML expects) and `data` (Parquet chunks of one NumPy
archive). Nothing is pickled, and nothing that the files name is imported.
"""

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Callable
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spark_uplift.bins.features import Binner, Feature, InputColumn
from spark_uplift.errors import InputError
from spark_uplift.models.base import Model, Training
from spark_uplift.models.boosting import BoostingModel
from spark_uplift.models.forest import ForestModel
from spark_uplift.models.tree import TreeModel
from spark_uplift.models.validation import check_model

FORMAT_VERSION = 1
SPARE = "spare"  # Holds the new model while the old one is being replaced.
MODEL_CLASSES: dict[str, type[Model]] = {
    model.kind: model for model in (TreeModel, ForestModel, BoostingModel)
}

_CHUNK_BYTES = 1 << 19
_MOST_BYTES = 4 << 30
_SHARED_FIELDS = {spec.name for spec in fields(Model)}

# From a folder to the lines in its `metadata`, and a function that reads the chunks in its `data`.
Reader = Callable[[str], tuple[list[str], Callable[[], list[bytes]]]]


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


def to_chunks(model: Model) -> tuple[dict[str, Any], list[bytes]]:
    """What the metadata must say of the data, and the data."""
    data = to_bytes(model)
    seal = {"format_version": FORMAT_VERSION, "sha256": hashlib.sha256(data).hexdigest()}
    return {"spark_uplift": seal}, [
        data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES)
    ]


def _read_folder(path: str, read: Reader) -> tuple[dict[str, Any], Model]:
    try:
        lines, read_chunks = read(path)
        if not lines:
            raise InputError(f"There is no saved model at {path}: it has no metadata. Check the path.")
        metadata = json.loads(lines[0])
        if "spark_uplift" not in metadata:
            raise InputError(
                f"{path} is not a spark-uplift model. If it is a pipeline, load it with PipelineModel."
            )
        if (version := metadata["spark_uplift"]["format_version"]) != FORMAT_VERSION:
            raise InputError(
                f"The model at {path} has format version {version!r}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade spark-uplift."
            )
        data = b"".join(read_chunks())
        if hashlib.sha256(data).hexdigest() != metadata["spark_uplift"]["sha256"]:
            raise ValueError("its data does not match its checksum")
        return metadata, from_bytes(data)
    except InputError:
        raise
    except Exception as error:  # The parsers of five formats each have exceptions of their own.
        raise InputError(
            f"The model at {path} is damaged ({error}). Copy it again whole, or retrain."
        ) from None


def read_model(path: str, read: Reader) -> tuple[dict[str, Any], Model]:
    """The Spark ML metadata and the model. An overwrite that was cut short left the new model in SPARE."""
    try:
        return _read_folder(path, read)
    except InputError as error:
        try:
            return _read_folder(f"{path.rstrip('/')}/{SPARE}", read)
        except InputError:
            raise error from None


def _read_locally(path: str) -> tuple[list[str], Callable[[], list[bytes]]]:
    def read_chunks() -> list[bytes]:
        parts = [pq.ParquetFile(part).read() for part in Path(path, "data").glob("part-*")]
        return pa.concat_tables(parts).sort_by("position")["chunk"].to_pylist()

    parts = Path(path, "metadata").glob("part-*")
    return [line for part in parts for line in part.read_text("utf-8").splitlines()], read_chunks


def load(path: str | os.PathLike[str]) -> Model:
    """Open a saved model from a local folder. It needs neither pyspark nor Java."""
    return read_model(os.fspath(path), _read_locally)[1]
