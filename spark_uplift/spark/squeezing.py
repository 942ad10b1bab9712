"""Sending training rows to Python in few values, since writing values to Arrow is most of a fit's JVM time.

Binning needs to know only between which cuts a number lies. If a feature's cuts are all multiples of one
power of ten, the JVM rounds the number up to that grid, which takes few bits, and packs several into a
long. A table then gives each cell of the grid its bin.
"""

from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_uplift.bins.features import Feature
from spark_uplift.bins.intake import Intake
from spark_uplift.numerics.jit import kernel
from spark_uplift.tables.spark.bundles import Bundling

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
def _look_up(words: np.ndarray, shift: int, table: np.ndarray, out: np.ndarray) -> None:
    mask = np.uint64(len(table) - 1)
    for i in range(len(words)):
        out[i] = table[np.uint64(words[i] >> shift) & mask]


def _table(grid: _Grid, feature: Feature | None) -> np.ndarray:
    """Each code's bin or, if it is not a feature's, its value."""
    codes = np.arange(1 << grid.bits)
    if feature is None:
        return (codes + grid.first - 1).astype(np.int16)
    values = codes + (grid.first - 1) if grid.scale is None else (codes + grid.first - 1.5) / grid.scale
    bins = np.empty(len(codes), np.uint8)
    feature.write_bins(pa.array(values, mask=codes == 0), bins)
    return bins


@dataclass(frozen=True)
class Squeezer:
    names: list[str]
    kept: list[str]  # Sent as they are, before the words.
    packed: dict[str, tuple[int, int, _Grid, Feature | None]]  # The word and the shift come first.
    bundling: Bundling

    @classmethod
    def of(cls, rows: DataFrame, intake: Intake, sample: pa.Table | None) -> tuple[Self, DataFrame]:
        """Also returns the frame to send. Without a sample, no feature is squeezed."""
        names, features = rows.columns, {feature.column: feature for feature in intake.binner.features}
        grids = {"arm": _Grid(-1, len(intake.facts.arms))}
        if intake.facts.binary:
            grids["outcome"] = _Grid(-1, 1)
            rows = rows.withColumn(
                "outcome", F.expr("CASE outcome WHEN 0 THEN 0L WHEN 1 THEN 1L ELSE 2L END")
            )
        squeezed = {
            name: features[column.name]
            for name, column in zip(names, intake.binner.columns, strict=False)
            if column.kind != "array"
        }
        if sample is not None:
            found = ((name, _grid_of(feature, sample[name])) for name, feature in squeezed.items())
            grids |= islice(((name, grid) for name, grid in found if grid), _affordable(intake))

        packed, used = {}, [0]
        terms: list[list[str]] = [[]]
        for name in sorted(grids, key=lambda name: -grids[name].bits):
            grid = grids[name]
            word = next((i for i, bits in enumerate(used) if bits + grid.bits <= _WORD_BITS), len(used))
            if word == len(used):
                used.append(0)
                terms.append([])
            packed[name] = word, used[word], grid, squeezed.get(name)
            terms[word].append(f"shiftleft({grid.sql(name)}, {used[word]})")
            used[word] += grid.bits
        kept = [name for name in names if name not in packed]
        rows = rows.selectExpr(*kept, *(f"{' | '.join(word)} AS word{i}" for i, word in enumerate(terms)))
        bundling, sent = Bundling.of_frame(rows)
        return cls(names, kept, packed, bundling), sent

    @cached_property
    def _tables(self) -> dict[str, np.ndarray]:
        return {name: _table(grid, feature) for name, (_, _, grid, feature) in self.packed.items()}

    def restore(self, batches: list[pa.RecordBatch]) -> dict[str, Any]:
        """The columns as Intake reads them, with the squeezed features already binned."""
        arrays = self.bundling.undo(pa.Table.from_batches(batches).columns)
        columns: dict[str, Any] = dict(zip(self.kept, arrays, strict=False))
        words = [array.to_numpy() for array in arrays[len(self.kept) :]]
        for name, (word, shift, _, _) in self.packed.items():
            columns[name] = np.empty(len(words[word]), self._tables[name].dtype)
            _look_up(words[word], shift, self._tables[name], columns[name])
        return {name: columns[name] for name in self.names}
