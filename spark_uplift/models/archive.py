"""Opening a saved model of any kind. `schema` has the layout of its bytes."""

import os
from typing import Any

from spark_uplift.errors import InputError
from spark_uplift.models.base import Model
from spark_uplift.models.boosting import BoostingModel
from spark_uplift.models.forest import ForestModel
from spark_uplift.models.policy_tree import PolicyModel
from spark_uplift.models.schema import FORMAT_VERSION, READABLE_VERSIONS, Archive, packed
from spark_uplift.models.storage import read_saved
from spark_uplift.models.tree import TreeModel

MODEL_CLASSES: dict[str, type[Model]] = {
    model.kind: model for model in (TreeModel, ForestModel, BoostingModel, PolicyModel)
}


def to_bytes(model: Model) -> bytes:
    """Equal models give equal bytes."""
    return packed(model.kind, model.binner, model.training, model.arrays)


def from_bytes(data: bytes) -> Model:
    saved = Archive(data)
    return MODEL_CLASSES[saved.kind].opened(saved)


def read_model(path: str | os.PathLike[str], spark: Any = None) -> tuple[dict[str, Any], Model]:
    """The Spark ML metadata and the model."""
    metadata, data = read_saved(path, spark)
    return metadata, opened(path, metadata, data)


def opened(path: str | os.PathLike[str], metadata: dict[str, Any], data: bytes | None) -> Model:
    if data is None:
        raise InputError(f"{path} holds an Estimator's parameters, not a model.")
    if (version := metadata["spark_uplift"].get("format_version")) not in READABLE_VERSIONS:
        raise InputError(
            f"The model at {path} has format version {version!r}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade spark-uplift."
        )
    try:
        return from_bytes(data)
    except Exception as error:  # Zip, NumPy and JSON each have exceptions of their own.
        raise InputError(
            f"The model at {path} is damaged ({error}). Copy it again whole, or retrain."
        ) from None


def load(path: str | os.PathLike[str]) -> Model:
    """Open a saved model from a local folder. It needs neither pyspark nor Java."""
    return read_model(path)[1]
