"""Python objects as DataFrame rows, between the tasks of one fit. They never reach a saved model.

Spark sizes its cache and Arrow batches in rows, 10,000 by default, so rows of megabytes would make a
whole partition one batch. A message is therefore cut into short rows, which bounds every batch.
"""

import gc
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_uplift.errors import InputError
from spark_uplift.tables.arrow.xxhash import offsets_and_bytes

FRAGMENT_BYTES = 4096
SCHEMA = "key int, position long, last boolean, data binary"
_DIRECT_TASKS = 128  # With more, executors merge their summaries, so that the driver's traffic stays bounded.
_MERGERS = 16
_MANY_OBJECTS = 50_000
_spread_keys: dict[int, list[int]] = {1: [0]}

Batches = Iterator[pa.RecordBatch]


def _dumps(message: Any) -> np.ndarray:
    """The pickle's length, and then the pickle compressed.

    The JVM copies each byte several times in every pass, which costs more than LZ4 does.
    """
    plain = pickle.dumps(message, protocol=5)
    length = np.array([len(plain)], np.int64).view(np.uint8)
    return np.concatenate([length, np.frombuffer(pa.compress(plain, "lz4_raw"), np.uint8)])


def _loads(pieces: list[np.ndarray]) -> Any:
    whole = np.concatenate(pieces)
    return pickle.loads(pa.decompress(whole[8:], int(whole[:8].view(np.int64)[0]), "lz4_raw"))


def _task_number() -> int:
    task = TaskContext.get()
    return task.partitionId() if task else 0


def to_batches(messages: Iterable[tuple[int, Any]], fragment_bytes: int = FRAGMENT_BYTES) -> Batches:
    """From (key, object). Sorting by key and position restores the fragments' order after a shuffle."""
    position = _task_number() << 36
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
        offsets, data = offsets_and_bytes(batch.column("data"))
        start = offsets[0]
        for row in np.flatnonzero(batch.column("last").to_numpy(zero_copy_only=False)):
            yield batch.column("key")[row].as_py(), _loads([*begun, data[start : offsets[row + 1]]])
            begun, start = [], offsets[row + 1]
        if start < offsets[-1]:
            begun.append(data[start : offsets[-1]])


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise a task's InputError as itself, not as a trace from the JVM."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"spark_uplift\.errors\.InputError: (.*)", str(error)):
            raise InputError(found[1]) from None
        raise


def _spare_the_collector() -> None:
    """Spark collects a worker's garbage after each task. Visiting all of numba's objects takes longer than most
    tasks do, so once they are there, they are set aside."""
    if len(gc.get_objects()) > _MANY_OBJECTS:
        gc.collect()
        gc.freeze()


@plain_errors()
def collected(frame: DataFrame, produce: Callable[[Batches], Iterable[Any]]) -> list[Any]:
    """What `produce` yields in all the partitions."""

    def task(batches: Batches) -> Batches:
        for message in produce(batches):
            yield pa.RecordBatch.from_arrays([pa.array([pickle.dumps(message, protocol=5)])], ["data"])
        _spare_the_collector()

    return [pickle.loads(row[0]) for row in frame.mapInArrow(task, "data binary").collect()]


def contents(batches: Batches) -> Iterator[Any]:
    return (message for _, message in from_batches(batches))


def _merged(
    produce: Callable[[Any], Iterable[Any]], merge: Callable[[Any, Any], Any], source: Any
) -> list[Any]:
    summaries = iter(produce(source))
    return [reduce(merge, summaries, first) for first in summaries]


def _keyed_by_task(produce: Callable[[Batches], Iterable[Any]], batches: Batches) -> Batches:
    return to_batches((_task_number(), message) for message in produce(batches))


def reduced(
    frame: DataFrame,
    produce: Callable[[Batches], Iterable[Any]],
    merge: Callable[[Any, Any], Any],
    n_tasks: int,
) -> Any:
    """All that `produce` yields, merged. None if that is nothing."""
    frame, produce = frame.coalesce(n_tasks), partial(_merged, produce, merge)
    if n_tasks > _DIRECT_TASKS:
        frame = shuffled(frame.mapInArrow(partial(_keyed_by_task, produce), SCHEMA), _MERGERS)
        produce = partial(_merged, contents, merge)
    return next(iter(_merged(iter, merge, collected(frame, produce))), None)


def spread_keys(spark: SparkSession, n: int) -> list[int]:
    """Keys that `shuffled` sends to n different partitions. With 0 to n - 1, a third would stay empty."""
    if n not in _spread_keys:
        candidates = spark.range(0, 30 * n + 100, 1, 1).selectExpr("int(id) AS key").coalesce(1)
        found = candidates.groupBy(F.expr(f"pmod(hash(key), {n})")).min("key").collect()
        _spread_keys[n] = sorted(key for _, key in found)
    return _spread_keys[n]


def shuffled(frame: DataFrame, n_partitions: int) -> DataFrame:
    """Messages with equal keys together, to be read as a stream."""
    return frame.repartition(n_partitions, "key").sortWithinPartitions("key", "position")
