"""Sending training rows to Python in few values, since writing values to Arrow is most of a fit's JVM time.

Binning needs to know only between which cuts a number lies. If a feature's cuts are all multiples of one
power of ten, the JVM rounds the number up to that grid, which takes few bits, and packs several into a
long. Python gets back the middle of the grid's cell, which lies in the same bin as the number did.
"""

import math
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_uplift.core.features import Feature
from spark_uplift.core.jit import kernel
from spark_uplift.spark.bundling import Bundling
from spark_uplift.training.intake import Intake

_WORD_BITS = 63
_MOST_BITS = 21
# A number equal to a cut must not round past it. This outweighs a product's error up to the largest code.
_NUDGE = 1e-8
_LARGEST_CODE = 10**7


class _Grid(NamedTuple):
    """Code 0 is a null, code 1 is anything up to `first`, and the last code is anything above `last`."""

    first: int
    last: int
    scale: float | None = None  # Steps to the unit. Integers have none.

    @property
    def bits(self) -> int:
        return (self.last - self.first + 2).bit_length()

    def sql(self, name: str) -> str:
        if self.scale is None:
            value, missing, suffix = name, f"{name} IS NULL", "L"
        else:
            value, missing, suffix = (
                f"({name} * {self.scale!r}D - {_NUDGE!r}D)",
                f"{name} IS NULL OR isnan({name})",
                "D",
            )
        inside = f"{value if self.scale is None else f'ceil{value}'} - ({self.first - 1}L)"
        return (
            f"CASE WHEN {missing} THEN 0L WHEN {value} <= {self.first}{suffix} THEN 1L "
            f"WHEN {value} > {self.last}{suffix} THEN {self.last - self.first + 2}L ELSE {inside} END"
        )


def _grid_of(feature: Feature, sample: pa.ChunkedArray) -> _Grid | None:
    cuts = feature.cuts
    if feature.categorical or not cuts or max(map(abs, cuts)) > 2**62:
        return None
    if feature.kind != "number":
        grid = _Grid(cuts[0], cuts[-1])
        return grid if grid.bits <= _MOST_BITS else None
    digits = max(-int(Decimal(repr(cut)).normalize().as_tuple().exponent) for cut in cuts)
    if abs(digits) > 20 or max(map(abs, cuts)) * 10.0**digits > _LARGEST_CODE:
        return None
    grid = _Grid(round(cuts[0] * 10.0**digits), round(cuts[-1] * 10.0**digits), 10.0**digits)
    # Computed values such as 0.1 + 0.2 can lie above a cut by less than the nudge.
    values = np.sort(sample.to_numpy())
    above = values[np.minimum(np.searchsorted(values, cuts, "right"), len(values) - 1)] - cuts
    return (
        grid
        if grid.bits <= _MOST_BITS and not ((above > 0) & (above * 10.0**digits < 2 * _NUDGE)).any()
        else None
    )


def _affordable(intake: Intake) -> int:
    """How many features may be squeezed.

    Spark generates one Java method for the whole projection, and the JVM does not compile a method of over
    8,000 bytes. These are the bytes that an arm, a column and a grid were measured to add, rounded up.
    """
    return max((7000 - 90 * len(intake.facts.arms) - 110 * len(intake.binner.columns)) // 450, 0)


@kernel
def _middles(
    words: np.ndarray, shift: int, bits: int, origin: float, step: float, values: np.ndarray
) -> None:
    for i in range(len(words)):
        code = (words[i] >> shift) & ((1 << bits) - 1)
        values[i] = (code + origin) * step if code else math.nan


def _restored(words: np.ndarray, shift: int, grid: _Grid) -> pa.Array:
    if grid.scale is None:
        codes = (words >> shift) & ((1 << grid.bits) - 1)
        return pa.array(codes + (grid.first - 1), mask=None if codes.all() else codes == 0)
    values = np.empty(len(words))
    _middles(words, shift, grid.bits, grid.first - 1.5, 1 / grid.scale, values)
    return pa.array(values)


@dataclass(frozen=True)
class Squeezer:
    names: list[str]
    kept: list[str]  # Sent as they are, before the words.
    packed: dict[str, tuple[int, int, _Grid]]  # The word and the shift.
    bundling: Bundling

    @classmethod
    def of(cls, rows: DataFrame, intake: Intake, sample: pa.Table | None) -> tuple[Self, DataFrame]:
        """Also returns the frame to send. Without a sample, no feature is squeezed."""
        names, features = rows.columns, {feature.column: feature for feature in intake.binner.features}
        grids: dict[str, Any] = {"arm": _Grid(-1, len(intake.facts.arms))}
        if intake.facts.binary:
            grids["outcome"] = _Grid(-1, 1)
            rows = rows.withColumn(
                "outcome", F.expr("CASE outcome WHEN 0 THEN 0L WHEN 1 THEN 1L ELSE 2L END")
            )
        if sample is not None:
            columns = zip(names, intake.binner.columns, strict=False)
            found = (
                (name, _grid_of(features[c.name], sample[name])) for name, c in columns if c.kind != "array"
            )
            grids |= islice(((name, grid) for name, grid in found if grid), _affordable(intake))

        packed, used = {}, [0]
        terms: list[list[str]] = [[]]
        for name in sorted((name for name in grids if grids[name]), key=lambda name: -grids[name].bits):
            grid = grids[name]
            word = next((i for i, bits in enumerate(used) if bits + grid.bits <= _WORD_BITS), len(used))
            if word == len(used):
                used.append(0)
                terms.append([])
            packed[name] = word, used[word], grid
            terms[word].append(f"shiftleft({grid.sql(name)}, {used[word]})")
            used[word] += grid.bits
        kept = [name for name in names if name not in packed]
        rows = rows.selectExpr(*kept, *(f"{' | '.join(word)} AS word{i}" for i, word in enumerate(terms)))
        bundling, sent = Bundling.of(rows, [F.col(name) for name in rows.columns])
        return cls(names, kept, packed, bundling), rows.select(
            *(column.alias(f"b{i}") for i, column in enumerate(sent))
        )

    def restore(self, batches: list[pa.RecordBatch]) -> pa.Table:
        arrays = self.bundling.undo(
            [column.combine_chunks() for column in pa.Table.from_batches(batches).columns]
        )
        columns = dict(zip(self.kept, arrays, strict=False))
        words = [array.to_numpy() for array in arrays[len(self.kept) :]]
        columns |= {
            name: _restored(words[word], shift, grid) for name, (word, shift, grid) in self.packed.items()
        }
        return pa.table({name: columns[name] for name in self.names})
