"""Partial sums as messages: the occupied cells, in integers of variable length.

A message ends by stepping back to cell 0, so two messages joined are one message.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from spark_uplift.core.cells import COUNT_BITS
from spark_uplift.core.jit import inline, kernel
from spark_uplift.core.layout import N_BINS, N_CHANNELS, ROWS

_MOST_ENCODED_BYTES = 50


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
    for cell in range(len(cells) * (N_BINS if cells.ndim == 3 else 1)):
        if cells.ndim == 3:
            counts, value = cells[np.uint64(cell) // np.uint64(N_BINS)], np.uint8(cell)
            events, rows = np.int64(counts[1, value]), np.int64(counts[0, value]) + np.int64(counts[1, value])
            channels = rows, rows, events, events
            counts[0, value] = counts[1, value] = 0
        elif cells.ndim == 2:
            channels = cells[cell, 0], cells[cell, 1], cells[cell, 2], cells[cell, 3]
            cells[cell] = 0
        else:
            rows = np.int64(cells[cell] & ((1 << COUNT_BITS) - 1))
            channels = rows, rows, cells[cell] >> COUNT_BITS, np.int64(0)
            cells[cell] = 0
        if channels[ROWS]:
            at, previous = _put(cell - previous, message, at), cell
            for total in channels:
                at = _put(total, message, at)
    for closing in (-previous, 0, 0, 0, 0):
        at = _put(np.int64(closing), message, at)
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
    """Also zeroes the cells. They are `[cell, channel]`, packed, or counts of `[histogram, outcome, bin]`."""
    message = np.empty((cells.nbytes // 8 + 1) * _MOST_ENCODED_BYTES, np.uint8)
    return message[: _drain(cells, message)].tobytes()


def merge(messages: Iterable[bytes], cells: np.ndarray) -> np.ndarray:
    for message in messages:
        _add_message(np.frombuffer(message, np.uint8), cells)
    return cells
