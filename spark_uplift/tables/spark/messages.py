"""Python objects as DataFrame rows, between the tasks of one fit. They never reach a saved model.

Spark sizes its cache and Arrow batches in rows, 10,000 by default, so rows of megabytes would make a
whole partition one batch. A message is therefore cut into short rows, which bounds every batch.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

FRAGMENT_BYTES = 4096
SCHEMA = "key int, position long, last boolean, data binary"

Batches = Iterator[pa.RecordBatch]


def _dumps(message: Any) -> np.ndarray:
    """The plain length, and then compressed: the number of parts, their sizes, and the parts.

    The parts are a pickle and then its arrays, each aligned.
    """
    buffers: list[pickle.PickleBuffer] = []
    parts: list[Any] = [
        pickle.dumps(message, protocol=5, buffer_callback=buffers.append),
        *(buffer.raw() for buffer in buffers),
    ]
    pieces = [np.array([len(parts), *map(len, parts)], np.int64).view(np.uint8)]
    for part in parts:
        pieces += [np.frombuffer(part, np.uint8), np.zeros(-len(part) % 8, np.uint8)]
    plain = np.concatenate(pieces)
    # The JVM copies each byte several times in every pass, which costs more than LZ4 does.
    return np.concatenate(
        [
            np.array([len(plain)], np.int64).view(np.uint8),
            np.frombuffer(pa.compress(plain, "lz4_raw"), np.uint8),
        ]
    )


def _loads(pieces: list[np.ndarray]) -> Any:
    whole = np.concatenate(pieces)
    # The message's arrays are views of this.
    data = np.frombuffer(pa.decompress(whole[8:], int(whole[:8].view(np.int64)[0]), "lz4_raw"), np.uint8)
    n_parts = int(data[:8].view(np.int64)[0])
    start, parts = 8 * (n_parts + 1), []
    for size in data[8:start].view(np.int64).tolist():
        parts.append(data[start : start + size].data)
        start += size + -size % 8
    return pickle.loads(parts[0], buffers=parts[1:])


def to_batches(messages: Iterable[tuple[int, Any]], fragment_bytes: int = FRAGMENT_BYTES) -> Batches:
    """From (key, object). Sorting by key and position restores the fragments' order after a shuffle."""
    from pyspark import TaskContext

    task = TaskContext.get()
    position = (task.partitionId() if task else 0) << 36
    for key, message in messages:
        data = _dumps(message)
        offsets = np.append(np.arange(0, len(data), fragment_bytes), len(data)).astype(np.int32)
        count = np.arange(len(offsets) - 1)
        fragments = pa.Array.from_buffers(
            pa.binary(), len(count), [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        )
        columns = [np.full(len(count), key, np.int32), position + count, count == count[-1], fragments]
        yield pa.RecordBatch.from_arrays(columns, ["key", "position", "last", "data"])
        position += len(count)


def from_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Any]]:
    begun: list[np.ndarray] = []
    for batch in batches:
        if not len(batch):
            continue
        fragments = batch.column("data")
        offset_buffer, data = fragments.buffers()[1], np.frombuffer(fragments.buffers()[2], np.uint8)
        offset_type = np.int64 if pa.types.is_large_binary(fragments.type) else np.int32
        offsets = np.frombuffer(offset_buffer, offset_type, len(batch) + fragments.offset + 1)[
            fragments.offset :
        ]
        start = offsets[0]
        for row in np.flatnonzero(batch.column("last").to_numpy(zero_copy_only=False)):
            yield batch.column("key")[row].as_py(), _loads([*begun, data[start : offsets[row + 1]]])
            begun, start = [], offsets[row + 1]
        if start < offsets[-1]:
            begun.append(data[start : offsets[-1]])


def collected(frame: DataFrame, produce: Callable[[Batches], Iterable[Any]]) -> list[Any]:
    """What `produce` yields in all the partitions."""

    def task(batches: Batches) -> Batches:
        for message in produce(batches):
            yield pa.RecordBatch.from_arrays([pa.array([pickle.dumps(message, protocol=5)])], ["data"])

    return [pickle.loads(row[0]) for row in frame.mapInArrow(task, "data binary").collect()]


def _murmur3(keys: np.ndarray) -> np.ndarray:
    """Spark's hash of an int column."""

    def rotated(bits: np.ndarray, by: int) -> np.ndarray:
        return bits << np.uint32(by) | bits >> np.uint32(32 - by)

    bits = rotated(keys.astype(np.uint32) * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    bits = (rotated(bits ^ np.uint32(42), 13) * np.uint32(5) + np.uint32(0xE6546B64)) ^ np.uint32(4)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ bits >> np.uint32(shift)) * np.uint32(factor)
    return bits.view(np.int32)


def spread_keys(n: int) -> list[int]:
    """Keys that `shuffled` sends to n different partitions. With 0 to n - 1, a third would stay empty."""
    candidates = np.arange(30 * n + 100)
    return np.unique(_murmur3(candidates) % n, return_index=True)[1].tolist()


def shuffled(frame: DataFrame, n_partitions: int) -> DataFrame:
    """Messages with equal keys together, to be read as a stream."""
    return frame.repartition(n_partitions, "key").sortWithinPartitions("key", "position")
