"""Partial sums as messages: the occupied cells, in integers of variable length.

A message ends by stepping back to cell 0, so two messages joined are one message.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from spark_uplift.core.cells import COUNT_BITS
from spark_uplift.core.jit import inline, kernel
from spark_uplift.core.layout import N_CHANNELS, ROWS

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
def _drain(cells: np.ndarray, binary: bool, message: np.ndarray) -> Any:
    at, previous = np.uint64(0), 0
    for cell in range(len(cells)):
        if cells.ndim == 1:
            if not cells[cell]:
                continue
            rows, total = cells[cell] & ((1 << COUNT_BITS) - 1), cells[cell] >> COUNT_BITS
            channels = rows, rows, total, total * binary
        else:
            if not cells[cell, ROWS]:
                continue
            channels = cells[cell, 0], cells[cell, 1], cells[cell, 2], cells[cell, 3]
        cells[cell] = 0
        at, previous = _put(cell - previous, message, at), cell
        for value in channels:
            at = _put(value, message, at)
    for value in (-previous, 0, 0, 0, 0):
        at = _put(np.int64(value), message, at)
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


def drain(cells: np.ndarray, binary: bool = False) -> bytes:
    """Also zeroes the cells. Packed ones hold no squares, but those of a `binary` outcome are its sum."""
    message = np.empty((len(cells) + 1) * _MOST_ENCODED_BYTES, np.uint8)
    return message[: _drain(cells, binary, message)].tobytes()


def merge(messages: Iterable[bytes], cells: np.ndarray) -> np.ndarray:
    for message in messages:
        _add_message(np.frombuffer(message, np.uint8), cells)
    return cells
