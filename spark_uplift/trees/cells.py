"""Sums in fixed point. Integer sums do not depend on order, so neither does any model."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from spark_uplift.bins.blocks import CHUNK_ROWS, Block
from spark_uplift.bins.layout import CELL_BYTES, N_BAGS, N_CHANNELS, ROWS, SQUARES, SUM, WEIGHT
from spark_uplift.numerics.jit import kernel

_UNWEIGHTED = np.empty(0)
_NO_BASELINE = np.empty(0, np.float32)
_TOTAL_BITS = 60  # Leaves room for a source that has grown a little since it was scanned.
_ROW_BITS = 44  # More would only lengthen the messages.

# A packed cell is one int64: the sum of unweighted outcomes, above the number of rows. It makes a
# histogram a quarter of the size, so that deep levels stay in the CPU's cache.
COUNT_BITS = 24
PACKED_ROWS = 1 << 23  # With the block that passes it, as many rows as a packed cell can take.
_COARSE_BITS = 15


def _unit(largest: float, n_rows: int) -> float:
    """The power of two that is one step of a channel whose rows are at most `largest`."""
    bits = min(_ROW_BITS, _TOTAL_BITS - n_rows.bit_length())
    return math.ldexp(1.0, max(math.frexp(largest)[1] - bits, -1000))


class Values(NamedTuple):
    """A block's rows as `fill_cells` reads them. A weight or baseline that is absent is empty."""

    weight: np.ndarray
    baseline: np.ndarray
    centre: float
    largest_square: float
    steps: tuple[float, ...]  # How many steps make 1 in each channel.
    outcome: np.ndarray  # Last, because its type varies: see `kernel`.


@dataclass(frozen=True)
class Target:
    """What a row adds to a cell: 1, w, w·y and w·y², with y its outcome less `centre` and any baseline."""

    units: tuple[float, float, float, float]
    centre: float = 0.0
    uses_baseline: bool = False
    largest_square: float = math.inf  # One wild outcome must not round all the other squares to zero.
    exact_unit: float | None = None  # Set if the sums are coarse: the unit that they would have had.

    @classmethod
    def bounded(
        cls,
        n_rows: int,
        weight: float | None,
        reach: float,
        centre: float,
        uses_baseline: bool,
        wild: float = math.inf,
    ) -> Self:
        """For weights up to `weight` (None if there are none) and |y| up to `reach`. In the squares alone,
        a larger |y| than `wild` counts as that."""
        sums = (weight or 1) * reach, (weight or 1) * min(reach, wild) ** 2
        return cls(cls.from_largest(n_rows, weight, *sums).units, centre, uses_baseline, wild**2)

    @classmethod
    def from_largest(cls, n_rows: int, w: float | None, wy: float, wyy: float) -> Self:
        return cls((1.0, 1.0 if w is None else _unit(w, n_rows), _unit(wy, n_rows), _unit(wyy, n_rows)))

    def coarse(self, reach: float) -> Self:
        """Unweighted sums of 16-bit outcomes, with no squares: enough to choose splits, and packable."""
        unit = math.ldexp(1.0, math.frexp(reach)[1] - _COARSE_BITS)
        return replace(self, units=(1.0, 1.0, unit, 0.0), exact_unit=self.units[SUM])

    @property
    def packs(self) -> bool:
        return self.exact_unit is not None

    def read(self, block: Block) -> Values:
        weight = _UNWEIGHTED if block.weight is None else block.weight
        baseline = block.baseline if self.uses_baseline and block.baseline is not None else _NO_BASELINE
        steps = tuple(1 / unit if unit else 0.0 for unit in self.units)
        return Values(weight, baseline, float(self.centre), self.largest_square, steps, block.outcome)

    def real(self, sums: np.ndarray) -> np.ndarray:
        return sums * np.array(self.units)


COUNTED = Target((1.0, 1.0, 1.0, 1.0))  # An unweighted binary outcome is exact in whole numbers.


def zero_cells(n_cells: int) -> np.ndarray:
    """Cells aligned so that none straddles two cache lines."""
    raw = np.zeros((n_cells + 2) * N_CHANNELS, np.int64)
    skip = -raw.ctypes.data % (2 * CELL_BYTES) // 8
    return raw[skip : skip + n_cells * N_CHANNELS].reshape(n_cells, N_CHANNELS)


_spare = threading.local()


@contextmanager
def borrowed_cells(n_cells: int) -> Iterator[np.ndarray]:
    """Zeroed cells, which the borrower leaves zeroed. Fresh pages would cost more than filling them does.

    After an exception they may be dirty, so they are not lent again.
    """
    cells = vars(_spare).pop("cells", None)
    if cells is None or len(cells) < n_cells:
        cells = zero_cells(n_cells)
    yield cells[:n_cells]
    _spare.cells = cells


@intrinsic
def add_cell(typing_context: Any, targets: Any, target: Any, sources: Any, source: Any) -> Any:
    """`targets[target] += sources[source]` as one vector instruction, which LLVM does not find alone.

    Arrays of one dimension hold packed cells or plain counts.
    """
    width = N_CHANNELS if sources.ndim == 2 else 1
    lanes = ir.VectorType(ir.IntType(64), width) if width > 1 else ir.IntType(sources.dtype.bitwidth)

    size = sources.dtype.bitwidth // 8

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def address(position: int) -> Any:
            array = context.make_array(signature.args[position])(context, builder, arguments[position])
            index = context.cast(builder, arguments[position + 1], signature.args[position + 1], types.intp)
            first = builder.gep(array.data, [builder.mul(index, index.type(width))])
            return builder.bitcast(first, lanes.as_pointer())

        total = builder.add(builder.load(address(0), align=size), builder.load(address(2), align=size))
        builder.store(total, address(0), align=size)
        return context.get_dummy_value()

    return types.void(targets, target, sources, source), generate


@kernel
def fill_cells(values: Values, start: int, stop: int, cells: np.ndarray) -> None:
    """Write the cell of each row from `start` to `stop`, packed if `cells` has one dimension."""
    outcomes, weights, baselines = (
        values.outcome[start:stop],
        values.weight[start:stop],
        values.baseline[start:stop],
    )
    weighted, centred, centre = len(weights) > 0, len(baselines) > 0, values.centre
    _, per_weight, per_sum, per_square = values.steps
    flat = cells.reshape(-1)
    for i in range(len(outcomes)):
        y = (outcomes[i] - centre) - (baselines[i] if centred else 0.0)
        if cells.ndim == 1:
            flat[i] = (np.int64(np.rint(y * per_sum)) << COUNT_BITS) + 1
        else:
            w = weights[i] if weighted else 1.0
            flat[N_CHANNELS * i + ROWS] = 1
            flat[N_CHANNELS * i + WEIGHT] = np.int64(np.rint(w * per_weight))
            flat[N_CHANNELS * i + SUM] = np.int64(np.rint(w * y * per_sum))
            flat[N_CHANNELS * i + SQUARES] = np.int64(
                np.rint(w * min(y * y, values.largest_square) * per_square)
            )


@kernel
def _sum_bags(chunks: Any, arm: Any, values: Values, cells: np.ndarray, sums: np.ndarray) -> None:
    for chunk in range(len(chunks.bag)):
        start, stop = chunks.start[chunk], chunks.start[chunk + 1]
        fill_cells(values, start, stop, cells)
        arms, bag_sums = arm[start:stop], sums[chunks.bag[chunk]]
        for i in range(len(arms)):  # Into four copies, or each addition would wait for the one before.
            add_cell(bag_sums, 4 * np.int64(arms[i]) + (i & 3), cells, i)


def sum_bags(block: Block, target: Target, n_arms: int) -> np.ndarray:
    """Sums of shape [bag, arm, channel]."""
    sums = np.zeros((N_BAGS, 4 * n_arms, N_CHANNELS), np.int64)
    _sum_bags(block.chunks, block.arm, target.read(block), zero_cells(CHUNK_ROWS), sums)
    return sums.reshape(N_BAGS, n_arms, 4, N_CHANNELS).sum(axis=2)
