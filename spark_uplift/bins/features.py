"""Features as a model knows them, and turning their values into bins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_uplift.bins.layout import MISSING_BIN, N_BINS, OTHER_BIN
from spark_uplift.bins.spellings import find_levels, level_keys
from spark_uplift.errors import InputError
from spark_uplift.numerics.jit import kernel
from spark_uplift.tables.arrow.values import filled

KINDS = ("number", "integer", "boolean", "date", "timestamp", "string", "array")
_TILE_ROWS = 512
_MAGNITUDE = np.int64(2**63 - 1)  # A float's bits but its sign.
_INFINITY = np.float64(np.inf).view(np.int64)
_NUMERIC_KINDS = {"number", "integer", "boolean"}


@dataclass(frozen=True)
class InputColumn:
    """A column of features. Dates arrive as days, and timestamps as microseconds, since 1970 in UTC."""

    name: str
    kind: str
    categorical: bool = False
    width: int = 1  # The number of features in an array.

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name}[{i}]" for i in range(self.width)] if self.kind == "array" else [self.name]

    def require_kind(self, found: str) -> None:
        if found != self.kind and not {found, self.kind} <= _NUMERIC_KINDS:
            raise InputError(
                f"Column {self.name!r} holds {found} values, but the model was trained on {self.kind} "
                "values. Cast it to the type that it had in training."
            )

    def unpack(self, values: pa.Array) -> list[pa.Array]:
        """One Arrow array for each feature: strings, which may be dictionary-encoded, int64 or float64."""
        if self.kind == "string":
            # A slice of a column keeps the whole column's dictionary, which may outnumber its rows.
            encoded = pa.types.is_dictionary(values.type) and len(values.dictionary) <= len(values)
            return [values if encoded else values.cast(pa.string())]
        if self.kind != "array":
            wanted = pa.float64() if pa.types.is_floating(values.type) else pa.int64()
            return [values if values.type == wanted else values.cast(wanted)]
        lengths = pc.list_value_length(values).drop_null().to_numpy()
        if (lengths != self.width).any():
            raise InputError(
                f"Column {self.name!r} has a row of {lengths[lengths != self.width][0]} values, but the "
                f"model was trained on rows of {self.width}. Give every row that many."
            )
        present = values.flatten().cast(pa.float64()).to_numpy(zero_copy_only=False)
        matrix = np.full((self.width, len(values)), np.nan)
        matrix[:, values.is_valid().to_numpy(zero_copy_only=False)] = present.reshape(-1, self.width).T
        return [pa.array(row) for row in matrix]


@kernel
def _search(words: Any, magnitude: np.int64, cuts: np.ndarray, bins: np.ndarray, room: np.ndarray) -> None:
    """Compare many rows at once with every 16th cut, and finish each by a binary search with no branch.

    Integers compare sooner than floats. Flipping a negative float's `magnitude` bits puts its word in order, and
    for integers that is 0.
    """
    keys, below = room[0], room[1].view(np.uint64)
    for first in range(0, len(words), len(keys)):
        tile, out = words[first : first + len(keys)], bins[first:]
        for i in range(len(tile)):
            key, passed = tile[i] ^ (tile[i] >> 63 & magnitude), 0
            for cut in range(15, N_BINS - 1, 16):
                passed += cuts[cut] < key
            keys[i], below[i] = key, 16 * passed
        for i in range(len(tile)):
            key, at = keys[i], below[i]
            for level in range(3, -1, -1):
                at += np.uint64(cuts[at + np.uint64((1 << level) - 1)] < key) << np.uint64(level)
            below[i] = at
        for i in range(len(tile)):
            out[i] = (below[i] + np.uint64(1)) * np.uint64(tile[i] & magnitude <= _INFINITY)


@dataclass(frozen=True)
class Feature:
    """An ordered feature puts x in bin j + 1 or lower when x <= cuts[j]. A categorical one has its
    levels in `cuts`, from bin 2 on."""

    name: str
    column: str
    kind: str
    categorical: bool
    cuts: tuple[Any, ...]
    has_nulls: bool = False  # Whether the sample that set the cuts had any.
    element: int | None = None  # Its position in an array column.

    @property
    def n_bins(self) -> int:
        return len(self.cuts) + 2

    @cached_property
    def keys(self) -> tuple[Any, ...]:
        """The cuts as values are compared with them: text in its normal spelling."""
        return level_keys(self.cuts) if self.kind == "string" else self.cuts

    @cached_property
    def _float_cuts(self) -> np.ndarray:
        words = (np.array([*self.cuts, *[np.inf] * (N_BINS - len(self.cuts))], np.float64) + 0.0).view(
            np.int64
        )
        return words ^ (words >> 63 & _MAGNITUDE)

    @cached_property
    def _integer_cuts(self) -> np.ndarray:
        return np.array([*self.cuts, *[2**63 - 1] * (N_BINS - len(self.cuts))], np.int64)

    def _text_bins(self, values: pa.Array) -> np.ndarray:
        if pa.types.is_dictionary(values.type):
            by_code = pa.array(self._text_bins(values.dictionary))
            return filled(by_code.take(values.indices), MISSING_BIN)
        found = find_levels(values.cast(pa.string()), pa.array(self.keys, pa.string()))
        bins = (found + (OTHER_BIN + 1)).astype(np.uint8)
        if values.null_count:
            bins[values.is_null().to_numpy(zero_copy_only=False)] = MISSING_BIN
        return bins

    def write_bins(self, values: pa.Array, bins: np.ndarray) -> None:
        room = np.empty((2, _TILE_ROWS), np.int64)
        exact = pa.types.is_integer(values.type) and self.kind not in ("number", "array")
        if self.kind == "string":
            bins[:] = self._text_bins(values)
        elif self.categorical:
            if not exact:
                values = pc.add(values.cast(pa.float64(), safe=False), 0.0)  # Adding makes -0.0 into 0.0.
            position = pc.index_in(values, value_set=pa.array(self.cuts).cast(values.type, safe=False))
            bins[:] = position.fill_null(-1).to_numpy() + OTHER_BIN + 1
            bins[values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)] = MISSING_BIN
        elif exact:  # Integers above 2**53 would collide as floats.
            _search(filled(values, 0), 0, self._integer_cuts, bins, room)
            if values.null_count:
                bins[values.is_null().to_numpy(zero_copy_only=False)] = MISSING_BIN
        else:
            numbers = values if values.type == pa.float64() else values.cast(pa.float64(), safe=False)
            _search(filled(numbers, np.nan).view(np.int64), _MAGNITUDE, self._float_cuts, bins, room)


def feature_values(columns: Sequence[InputColumn], arrays: Sequence[pa.Array]) -> Iterator[pa.Array]:
    for column, array in zip(columns, arrays, strict=True):
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        yield from [array] if isinstance(array, np.ndarray) else column.unpack(array)


@dataclass(frozen=True)
class Binner:
    """The columns' features may be followed by pages: further levels of a categorical one, under its name."""

    columns: tuple[InputColumn, ...]
    features: tuple[Feature, ...]

    @property
    def n_own(self) -> int:
        return sum(column.width for column in self.columns)

    @cached_property
    def owners(self) -> np.ndarray:
        """For each feature, its own position, or for a page that of the feature that it continues."""
        by_column = {feature.column: index for index, feature in enumerate(self.features[: self.n_own])}
        return np.array(
            [*range(self.n_own), *(by_column[page.column] for page in self.features[self.n_own :])], int
        )

    def bin(self, arrays: Sequence[Any]) -> np.ndarray:
        """Bins of shape [feature, row], from an Arrow array for each column, or a numpy array of its bins."""
        bins = np.empty((len(self.features), len(arrays[0])), np.uint8)
        paged = set(self.owners[self.n_own :].tolist())
        for owner, values in enumerate(feature_values(self.columns, arrays)):
            if owner in paged and isinstance(values, pa.StringArray):
                values = values.dictionary_encode()
            for index in np.flatnonzero(self.owners == owner) if owner in paged else [owner]:
                if isinstance(values, np.ndarray):
                    bins[index] = values
                else:
                    self.features[index].write_bins(values, bins[index])
        return bins
