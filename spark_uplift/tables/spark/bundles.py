"""Sending many number columns to Python as one array column.

The JVM pays for each column of each row that it writes to Arrow, and far less for an array's elements.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_uplift.numerics.jit import kernel

_FEWEST_BUNDLED = 3
_BUNDLED_TYPES = ("double", "bigint")


@kernel
def _transpose(by_row: np.ndarray, by_column: np.ndarray) -> None:
    for start in range(0, len(by_row), 64):  # In tiles, so that both sides stay in the CPU's cache.
        tile = by_row[start : start + 64]
        for column in range(len(by_column)):
            out = by_column[column, start : start + 64]
            for i in range(len(tile)):
                out[i] = tile[i, column]


def _elements(bundle: pa.Array, width: int) -> list[pa.Array]:
    flat = bundle.flatten()
    by_row = np.frombuffer(flat.buffers()[1] or b"", np.int64, len(flat), 8 * flat.offset).reshape(-1, width)
    by_column = np.empty((width, len(bundle)), np.int64)
    _transpose(by_row, by_column)
    nulls = flat.is_null().to_numpy(zero_copy_only=False).reshape(-1, width) if flat.null_count else None
    values = by_column.view(flat.type.to_pandas_dtype())
    return [pa.array(values[j], mask=None if nulls is None else nulls[:, j].copy()) for j in range(width)]


@dataclass(frozen=True)
class Bundling:
    """For each column that crosses, the positions of those that it stands for."""

    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def _of_types(cls, df: DataFrame) -> Self:
        types = [data_type for _, data_type in df.dtypes]
        alike = [tuple(i for i, found in enumerate(types) if found == wanted) for wanted in _BUNDLED_TYPES]
        groups = [group for group in alike if len(group) >= _FEWEST_BUNDLED]
        return cls((*groups, *((i,) for i in sorted(set(range(len(types))).difference(*groups)))))

    @classmethod
    def of(cls, df: DataFrame, columns: list[Column]) -> tuple[Self, list[Column]]:
        """Also returns the columns to send."""
        bundling = cls._of_types(df.select(*columns))
        groups = [[columns[i] for i in group] for group in bundling.groups]
        return bundling, [F.array(*group) if len(group) > 1 else group[0] for group in groups]

    @classmethod
    def of_frame(cls, rows: DataFrame) -> tuple[Self, DataFrame]:
        """For a frame whose columns have plain names. As text, a thousand take one call to the JVM."""
        bundling, names = cls._of_types(rows), rows.columns
        lists = [", ".join(names[i] for i in group) for group in bundling.groups]
        return bundling, rows.selectExpr(
            *(f"{f'array({text})' if ',' in text else text} AS b{i}" for i, text in enumerate(lists))
        )

    def undo(self, arrays: Any) -> list[pa.Array]:
        columns: dict[int, pa.Array] = {}
        for group, array in zip(self.groups, arrays, strict=True):
            array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
            columns.update(
                zip(group, _elements(array, len(group)) if len(group) > 1 else [array], strict=True)
            )
        return [columns[i] for i in range(len(columns))]
