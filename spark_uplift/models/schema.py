"""A model as one NumPy archive: its header's keys, and its arrays' types and shapes.

docs/model-format.md describes it. The names here, and in each model's `arrays` and `read`, are those of
saved files, so they can never change. Nothing is pickled. The kernels do not check bounds, so reading
proves every index.
"""

import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from spark_uplift.bins.features import KINDS, Binner, Feature, InputColumn
from spark_uplift.bins.layout import N_BINS, NOTHING_RIGHT
from spark_uplift.settings import MAX_DEPTH
from spark_uplift.trees.routing import Ensemble, Trees

FORMAT_VERSION = 2
READABLE_VERSIONS = (1, 2)  # Version 2 only adds arrays.

_MOST_BYTES = 4 << 30
_NODE = np.dtype([("left", "u4"), ("levels", "u4"), ("feature", "u2"), ("shift", "u1"), ("threshold", "u1")])
_LEVEL_SET_BYTES = 32


@dataclass(frozen=True)
class Training:
    """What a model was trained on. Arm 0 is the control."""

    settings: dict[str, Any]
    arms: tuple[str, ...]
    binary: bool
    rows: tuple[int, ...]
    mean_outcomes: tuple[float, ...]
    notes: tuple[str, ...]
    importances: tuple[float, ...] = ()


# The keys of the header's records: each one's attribute, and its type. A tuple is saved as a list.
_RECORDS: dict[type, dict[str, tuple[str, Any]]] = {
    InputColumn: {
        "name": ("name", str),
        "kind": ("kind", str),
        "categorical": ("categorical", bool),
        "width": ("width", int),
    },
    Feature: {
        "name": ("name", str),
        "column": ("column", str),
        "kind": ("kind", str),
        "categorical": ("categorical", bool),
        "cuts": ("cuts", tuple),
        "has_nulls": ("has_nulls", bool),
        "element": ("element", int | None),
    },
    Training: {
        "settings": ("settings", dict),
        "arms": ("arms", tuple),
        "binary": ("binary", bool),
        "rows": ("rows", tuple),
        "mean_outcomes": ("mean_outcomes", tuple),
        "notes": ("notes", tuple),
        "importances": ("importances", tuple),
    },
}


def require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"its {what!r} is not valid")


def _record(value: Any) -> dict[str, Any]:
    return {key: getattr(value, attribute) for key, (attribute, _) in _RECORDS[type(value)].items()}


def _from_record(cls: type, record: dict[str, Any]) -> Any:
    values = {}
    for key, (attribute, kind) in _RECORDS[cls].items():
        values[attribute] = tuple(record[key]) if isinstance(record[key], list) else record[key]
        require(isinstance(values[attribute], kind), key)
    return cls(**values)


def trees_arrays(name: str, trees: Trees) -> dict[str, np.ndarray]:
    return {
        f"{name}.nodes": trees.nodes,
        f"{name}.start": trees.start,
        f"{name}.level_sets": trees.level_sets,
    }


def ensemble_arrays(name: str, ensemble: Ensemble) -> dict[str, np.ndarray]:
    leaves = {f"{name}.values": ensemble.values, f"{name}.cover": ensemble.cover}
    return trees_arrays(f"{name}.trees", ensemble.trees) | leaves


def packed(kind: str, binner: Binner, training: Training, arrays: Mapping[str, Any]) -> bytes:
    header = {"kind": kind, "binner": {"columns": binner.columns, "features": binner.features}}
    text = json.dumps(header | {"training": training}, default=_record)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in {"header": np.frombuffer(text.encode(), np.uint8), **arrays}.items():
            member = io.BytesIO()
            np.save(member, array, allow_pickle=False)
            # An explicit ZipInfo has a fixed date.
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), member.getvalue(), zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()


def _read_binner(record: dict[str, Any]) -> Binner:
    columns = tuple(_from_record(InputColumn, column) for column in record["columns"])
    features = tuple(_from_record(Feature, feature) for feature in record["features"])
    require(all(column.kind in KINDS and 0 < column.width <= len(features) for column in columns), "columns")
    declared = [(name, c.name, c.kind, c.categorical) for c in columns for name in c.feature_names]
    found = [(f.name, f.column, f.kind, f.categorical) for f in features]
    paged = {(c.name, c.name, c.kind, True) for c in columns if c.categorical and c.kind != "array"}
    require(
        declared and declared == found[: len(declared)] and paged >= {*found[len(declared) :]}, "features"
    )
    for feature in features:
        cuts, kind = feature.cuts, {"string": str, "number": float, "array": float}.get(feature.kind, int)
        require(feature.n_bins <= N_BINS and all(type(cut) is kind for cut in cuts), "cuts")
        require(kind is str or list(cuts) == sorted(set(cuts)), "cuts")
        require(kind is not int or all(-(2**63) <= cut < 2**63 for cut in cuts), "cuts")
    return Binner(columns, features)


class Archive:
    """A model's bytes, whose parts are checked as they are read. A part that is not valid raises ValueError."""

    def __init__(self, data: bytes) -> None:
        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()) > _MOST_BYTES:
            raise ValueError("it is larger than any model can be")
        self._arrays = np.load(io.BytesIO(data), allow_pickle=False)
        header = json.loads(self.array("header", np.uint8, None).tobytes())
        self.kind: str = header["kind"]
        self.binner = _read_binner(header["binner"])
        self.training: Training = _from_record(Training, header["training"])
        self.n_arms = len(arms := self.training.arms)
        require(len(set(arms)) == self.n_arms >= 2 and all(isinstance(arm, str) for arm in arms), "arms")
        require(len(self.training.rows) == self.n_arms, "rows")
        require(len(self.training.importances) == self.binner.n_own, "importances")

    def has(self, name: str) -> bool:
        return name in self._arrays

    def array(self, name: str, dtype: Any, *shape: int | None) -> np.ndarray:
        """None stands for any length. Floats must be finite."""
        array = self._arrays[name]
        require(np.issubdtype(array.dtype, str) if dtype is str else array.dtype == dtype, name)
        require(array.ndim == len(shape), name)
        require(all(wanted in (None, found) for wanted, found in zip(shape, array.shape, strict=True)), name)
        require(array.dtype.kind != "f" or np.isfinite(array).all(), name)
        return np.asarray(array, order="C")

    def trees(self, name: str) -> Trees:
        nodes, start = self.array(f"{name}.nodes", _NODE, None), self.array(f"{name}.start", np.int64, None)
        level_sets = self.array(f"{name}.level_sets", np.uint8, None, _LEVEL_SET_BYTES)
        require(start[0] == 0 and start[-1] == len(nodes) and (start[1:] > start[:-1]).all(), name)
        require(not level_sets[0].any() and (nodes["levels"] < len(level_sets)).all(), name)
        require((nodes["feature"] < len(self.binner.features)).all() and (nodes["shift"] <= 1).all(), name)
        trees = Trees(nodes, start, level_sets)
        leaves = nodes[trees.is_leaf]
        require(not leaves["levels"].any() and (leaves["threshold"] == NOTHING_RIGHT).all(), name)
        # Breadth first, the children are all the nodes but the roots, in order, and each follows its parent.
        inner = np.flatnonzero(~trees.is_leaf)
        children = np.delete(np.arange(len(nodes)), start[:-1])
        require(np.array_equal((trees.left[inner, None] + np.arange(2)).ravel(), children), name)
        ends = np.repeat(start[1:], np.diff(start))[inner]
        require(((inner < trees.left[inner]) & (trees.left[inner] + 1 < ends)).all(), name)
        require(trees.depth.max(initial=0) <= MAX_DEPTH, name)
        return trees

    def ensemble(self, name: str, n_outputs: int) -> Ensemble:
        trees = self.trees(f"{name}.trees")
        cover = self.array(f"{name}.cover", np.float64, int(trees.is_leaf.sum()))
        require((cover > 0).all(), f"{name}.cover")
        return Ensemble(trees, self.array(f"{name}.values", np.float64, len(cover), n_outputs), cover)
