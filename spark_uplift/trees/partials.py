"""Partial sums as messages: the occupied cells, in integers of variable length.

A message is its kind of cell, then the occupied cells, then a zero, so two messages joined are one message.
A cell is twice its rows, plus 1 if a gap follows; the gap, if any; and the channels that its kind leaves open.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from spark_uplift.bins.layout import ROWS, SQUARES, SUM, WEIGHT
from spark_uplift.numerics.jit import inline, kernel
from spark_uplift.trees.targets import COUNT_BITS

_MOST_ENCODED_BYTES = 50
_FULL, _COUNTS = 2, 3  # A kind is its cells' number of dimensions. Packed ones have 1.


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
    at, previous = _put(np.int64(cells.ndim), message, np.uint64(0)), -1
    for cell in range(cells.shape[1] if cells.ndim == _COUNTS else len(cells)):
        if cells.ndim == _COUNTS:
            total, rows = (
                np.int64(cells[1, cell, 0]),
                np.int64(cells[0, cell, 0]) + np.int64(cells[1, cell, 0]),
            )
            cells[0, cell, 0] = cells[1, cell, 0] = 0
        elif cells.ndim == _FULL:
            rows, cells[cell, ROWS] = cells[cell, ROWS], 0
        else:
            total, rows = cells[cell] >> COUNT_BITS, np.int64(cells[cell] & ((1 << COUNT_BITS) - 1))
            cells[cell] = 0
        if rows:
            gap, previous = cell - previous - 1, cell
            at = _put(2 * rows + (gap > 0), message, at)
            if gap:
                at = _put(gap, message, at)
            if cells.ndim == _FULL:
                for channel in range(WEIGHT, cells.shape[1]):
                    at, cells[cell, channel] = _put(cells[cell, channel], message, at), 0
            else:
                at = _put(total, message, at)
    return _put(np.int64(0), message, at)


@kernel
def _add_message(message: np.ndarray, cells: np.ndarray) -> None:
    at = np.uint64(0)
    while at < len(message):
        kind, at = _get(message, at)
        head, at = _get(message, at)
        cell = np.int64(-1)
        while head:
            gap = np.int64(0)
            if head & 1:
                gap, at = _get(message, at)
            cell += gap + 1
            sums = cells[np.uint64(cell)]
            sums[ROWS] += head >> 1
            if kind == _FULL:
                for channel in range(WEIGHT, len(sums)):
                    value, at = _get(message, at)
                    sums[channel] += value
            else:
                total, at = _get(message, at)
                sums[WEIGHT] += head >> 1
                sums[SUM] += total
                sums[SQUARES] += total if kind == _COUNTS else 0
            head, at = _get(message, at)


def drain(cells: np.ndarray) -> bytes:
    """Also zeroes the cells. They are `[cell, channel]`, packed, or counts of `[outcome, cell, 1]`."""
    message = np.empty((cells.nbytes // 8 + 1) * _MOST_ENCODED_BYTES, np.uint8)
    return message[: _drain(cells, message)].tobytes()


def merge(messages: Iterable[bytes], cells: np.ndarray) -> np.ndarray:
    for message in messages:
        _add_message(np.frombuffer(message, np.uint8), cells)
    return cells
