"""Sending rows to Python in few values, since writing values to Arrow is most of the JVM's time.

It pays for each column of each row, and far less for an array's elements. So small integers share longs, and
then the longs and the doubles each travel as one array.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

import numpy as np
import pyarrow as pa

from spark_uplift.numerics.jit import kernel
from spark_uplift.tables.expressions import Expression, Flag, Grid, Position
from spark_uplift.tables.snapshot import batched
from spark_uplift.tables.spark.sql import Compiler
from spark_uplift.tables.table import Batch, Reads

_WORD_BITS = 63
_FEWEST_BUNDLED = 3
_BATCH_BYTES = 3 << 20  # Raw rows are held only until there are enough to work on efficiently.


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


def _bits(read: Expression) -> int:
    """What a read takes in a word, once 1 is added to it. 0 if it is not a small integer."""
    top = read.top if isinstance(read, Grid) else len(read.values) if isinstance(read, Position) else 2
    return (top + 1).bit_length() if isinstance(read, Grid | Position | Flag) else 0


def _array(values: Sequence[str]) -> str:
    """Neighbours in an array are copied by a loop. Hundreds of statements would be too long to compile."""
    found = [re.fullmatch(r"(c\d+)\[(\d+)]", text) for text in values]
    parts = []
    for source, run in groupby(range(len(values)), lambda i: (at := found[i]) and (at[1], int(at[2]) - i)):
        some = list(run)
        listed = f"array({', '.join(values[i] for i in some)})"
        parts.append(f"slice({source[0]}, {source[1] + some[0] + 1}, {len(some)})" if source else listed)
    return f"concat({', '.join(parts)})" if parts[1:] else parts[0]


@dataclass(frozen=True)
class Wire:
    """How some reads cross, and how to get them back."""

    places: dict[str, tuple[int, int, int]]  # Each read's value, and its shift and bits if that is a word.
    bundles: list[list[int]]  # For each column that crosses, the values in it.

    @classmethod
    def of(cls, compiler: Compiler, reads: Reads, bundle: bool = True) -> tuple[Self, list[str]]:
        """Also returns the SQL of the columns that cross."""
        values: list[str] = []
        used: dict[int, int] = {}  # The bits taken in each word.
        places = {}
        for name in sorted(reads, key=lambda name: -_bits(reads[name])):
            text, bits = compiler.text(reads[name]), _bits(reads[name])
            at = next((i for i in used if bits and used[i] + bits <= _WORD_BITS), len(values))
            places[name] = at, used.get(at, 0), bits
            if bits:
                text, used[at] = f"shiftleft({text} + 1, {used.get(at, 0)})", used.get(at, 0) + bits
            values[at : at + 1] = [" | ".join([*values[at : at + 1], text])]
        types = [kind for _, kind in compiler.df.selectExpr(*values).dtypes] if bundle else []
        alike = [[i for i, found in enumerate(types) if found == kind] for kind in ("double", "bigint")]
        bundles = [group for group in alike if len(group) >= _FEWEST_BUNDLED]
        bundles += [[i] for i in sorted(set(range(len(values))).difference(*bundles))]
        sent = [_array([values[i] for i in some]) if some[1:] else values[some[0]] for some in bundles]
        return cls({name: places[name] for name in reads}, bundles), sent

    def text(self, name: str) -> str:
        """The SQL of a read, given the columns that cross as c0, c1 and so on."""
        at, shift, bits = self.places[name]
        column, some = next((i, some) for i, some in enumerate(self.bundles) if at in some)
        value = f"c{column}[{some.index(at)}]" if some[1:] else f"c{column}"
        return f"((shiftright({value}, {shift}) & {(1 << bits) - 1}) - 1)" if bits else value

    def batch(self, arrays: Sequence[Any]) -> Batch:
        values: dict[int, pa.Array] = {}
        for some, array in zip(self.bundles, arrays, strict=True):
            array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
            values.update(zip(some, _elements(array, len(some)) if some[1:] else [array], strict=True))
        return {
            name: pa.array((values[at].to_numpy() >> shift & (1 << bits) - 1) - 1) if bits else values[at]
            for name, (at, shift, bits) in self.places.items()
        }

    def tables(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
        """A task's rows as they crossed, in runs of a good size."""
        return map(pa.Table.from_batches, batched(batches, _BATCH_BYTES))
