"""Sums in fixed point. Integer sums do not depend on order, so neither does any model."""

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from spark_uplift.core.blocks import CHUNK_ROWS, Block
from spark_uplift.core.jit import inline, kernel
from spark_uplift.core.layout import CELL_BYTES, N_BAGS, N_CHANNELS, ROWS, SQUARES, SUM, WEIGHT

_UNWEIGHTED = np.empty(0)
_TOTAL_BITS = 60  # Leaves room for a source that has grown a little since it was scanned.
_ROW_BITS = 44  # More would only lengthen the messages.
_MOST_ENCODED_BYTES = 50


def _unit(largest: float, n_rows: int) -> float:
    """The power of two that is one step of a channel whose rows are at most `largest`."""
    bits = min(_ROW_BITS, _TOTAL_BITS - n_rows.bit_length())
    return math.ldexp(1.0, max(math.frexp(largest)[1] - bits, -1000))


@dataclass(frozen=True)
class Target:
    """What a row adds to a cell: 1, w, w·y and w·y², with y its outcome less `centre` and any baseline."""

    units: tuple[float, float, float, float]
    centre: float = 0.0
    uses_baseline: bool = False

    @classmethod
    def bounded(
        cls, n_rows: int, weight: float | None, reach: float, centre: float, uses_baseline: bool
    ) -> Self:
        """For weights up to `weight` (None if there are none) and |y| up to `reach`."""
        return cls.from_largest(
            n_rows, weight, (weight or 1) * reach, (weight or 1) * reach**2, centre, uses_baseline
        )

    @classmethod
    def from_largest(
        cls,
        n_rows: int,
        w: float | None,
        wy: float,
        wyy: float,
        centre: float = 0,
        uses_baseline: bool = False,
    ) -> Self:
        units = (1.0, 1.0 if w is None else _unit(w, n_rows), _unit(wy, n_rows), _unit(wyy, n_rows))
        return cls(units, centre, uses_baseline)

    @property
    def steps(self) -> np.ndarray:
        """How many steps make 1 in each channel."""
        return 1 / np.array(self.units)

    def read(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """The rows' w (empty if all are 1) and y."""
        y = block.outcome - self.centre if self.centre else block.outcome.astype(np.float64, copy=False)
        if self.uses_baseline:
            y = y - block.baseline
        return (_UNWEIGHTED if block.weight is None else block.weight), y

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
    """`targets[target] += sources[source]` as one vector instruction, which LLVM does not find alone."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def address(position: int) -> Any:
            array = context.make_array(signature.args[position])(context, builder, arguments[position])
            index = context.cast(builder, arguments[position + 1], signature.args[position + 1], types.intp)
            first = builder.gep(array.data, [builder.mul(index, index.type(N_CHANNELS))])
            return builder.bitcast(first, ir.VectorType(ir.IntType(64), N_CHANNELS).as_pointer())

        total = builder.add(builder.load(address(0), align=8), builder.load(address(2), align=8))
        builder.store(total, address(0), align=8)
        return context.get_dummy_value()

    return types.void(targets, target, sources, source), generate


@kernel
def fill_cells(
    w: np.ndarray, y: np.ndarray, start: int, stop: int, steps: np.ndarray, cells: np.ndarray
) -> None:
    """Write the cell of each row from `start` to `stop`."""
    per_weight, per_sum, per_square = steps[WEIGHT], steps[SUM], steps[SQUARES]
    weighted, weights, values = len(w) > 0, w[start:stop], y[start:stop]
    flat = cells.reshape(-1)
    for i in range(len(values)):
        weight = weights[i] if weighted else 1.0
        flat[N_CHANNELS * i + ROWS] = 1
        flat[N_CHANNELS * i + WEIGHT] = np.int64(np.rint(weight * per_weight))
        flat[N_CHANNELS * i + SUM] = np.int64(np.rint(weight * values[i] * per_sum))
        flat[N_CHANNELS * i + SQUARES] = np.int64(np.rint(weight * values[i] * values[i] * per_square))


@kernel
def _sum_bags(chunks: Any, arm: Any, w: Any, y: Any, steps: Any, cells: np.ndarray, sums: np.ndarray) -> None:
    for chunk in range(len(chunks.bag)):
        start, stop = chunks.start[chunk], chunks.start[chunk + 1]
        fill_cells(w, y, start, stop, steps, cells)
        arms, bag_sums = arm[start:stop], sums[chunks.bag[chunk]]
        for i in range(len(arms)):
            add_cell(bag_sums, arms[i], cells, i)


def sum_bags(block: Block, target: Target, n_arms: int) -> np.ndarray:
    """Sums of shape [bag, arm, channel]."""
    sums = np.zeros((N_BAGS, n_arms, N_CHANNELS), np.int64)
    _sum_bags(block.chunks, block.arm, *target.read(block), target.steps, zero_cells(CHUNK_ROWS), sums)
    return sums


@inline
def _put(value: int, message: np.ndarray, at: Any) -> Any:
    bits = np.uint64((value << 1) ^ (value >> 63))
    while bits >= np.uint64(128):
        message[at] = bits | np.uint64(128)
        bits >>= np.uint64(7)
        at += np.uint64(1)
    message[at] = bits
    return at + np.uint64(1)


@inline
def _get(message: np.ndarray, at: Any) -> tuple[Any, Any]:
    bits = shift = np.uint64(0)
    while True:
        byte = np.uint64(message[at])
        at += np.uint64(1)
        bits |= (byte & np.uint64(127)) << shift
        shift += np.uint64(7)
        if byte < np.uint64(128):
            return np.int64(bits >> np.uint64(1)) ^ -np.int64(bits & np.uint64(1)), at


@kernel
def _drain(cells: np.ndarray, message: np.ndarray) -> Any:
    at, previous = np.uint64(0), 0
    for cell in range(len(cells)):
        if cells[cell, ROWS]:
            at = _put(cell - previous, message, at)
            previous = cell
            for channel in range(N_CHANNELS):
                at = _put(cells[cell, channel], message, at)
                cells[cell, channel] = 0
    return at


@kernel
def _add_message(message: np.ndarray, cells: np.ndarray) -> None:
    at, cell = np.uint64(0), 0
    while at < len(message):
        gap, at = _get(message, at)
        cell += gap
        for channel in range(N_CHANNELS):
            value, at = _get(message, at)
            cells[cell, channel] += value


def drain(cells: np.ndarray) -> bytes:
    """The occupied cells as variable-length integers, a small share of their dense size. Zeroes them."""
    message = np.empty(len(cells) * _MOST_ENCODED_BYTES, np.uint8)
    return message[: _drain(cells, message)].tobytes()


def merge(messages: Iterable[bytes], cells: np.ndarray) -> np.ndarray:
    for message in messages:
        _add_message(np.frombuffer(message, np.uint8), cells)
    return cells
