"""Turn a recipe for rows into a lazy Spark DataFrame, or into a Table in this process."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from spark_uplift.datasets.draws import Draws
from spark_uplift.errors import InputError
from spark_uplift.numerics.threads import in_parallel
from spark_uplift.settings import checked_value
from spark_uplift.tables.arrow.table import ArrowTable

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

Columns = dict[str, np.ndarray]
# Row i of the result may depend on row i of the draws alone. That rules out matrix products,
# whose rounding changes with the size of the batch.
Recipe = Callable[[Draws], Columns]

# Passed in place of a session, it asks for a Table in this process, whose rows are made as they are read.
STREAMED: Any = object()

_PARTITION_ROWS = 1_000_000
MAX_ROWS = 10**13
_ROWS_PER_BATCH = 16_384  # A batch's temporaries stay in the CPU's cache.
_SQL_TYPES = {"int32": "int", "int64": "bigint", "float64": "double"}


def whole(name: str, value: int, low: int, high: int) -> int:
    return checked_value(name, value, int, (), (low, high))


def number(name: str, value: float, low: float, high: float) -> float:
    return float(checked_value(name, value, float, (), (low, high)))


def checked_seed(name: str, value: int) -> int:
    return whole(name, value, -(2**63), 2**63 - 1)


def experiment(
    features: Sequence[np.ndarray],
    *,
    treatment: np.ndarray,
    outcome: np.ndarray,
    propensity: np.ndarray | float,
    uplifts: Sequence[np.ndarray],
) -> Columns:
    """Name the columns. `uplifts` holds the effects of arms 1, 2, ... over arm 0."""
    suffixes = [""] if len(uplifts) == 1 else [f"_{arm + 1}" for arm in range(len(uplifts))]
    return {
        **{f"x{j}": feature for j, feature in enumerate(features, 1)},
        "treatment": treatment,
        "outcome": outcome,
        "propensity": np.full(len(treatment), propensity),
        **{f"true_uplift{suffix}": uplift for suffix, uplift in zip(suffixes, uplifts, strict=True)},
    }


def _rows(recipe: Recipe, seed: int, ids: np.ndarray) -> Columns:
    return {"id": ids, **recipe(Draws(ids, seed))}


def _batches(recipe: Recipe, seed: int, id_batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in id_batches:
        yield pa.RecordBatch.from_pydict(_rows(recipe, seed, batch.column(0).to_numpy()))


def _streamed_table(recipe: Recipe, seed: int, n: int, empty: Columns) -> ArrowTable:
    def batch(names: list[str], start: int) -> pa.RecordBatch:
        rows = _rows(recipe, seed, np.arange(start, min(start + _ROWS_PER_BATCH, n), dtype=np.int64))
        return pa.RecordBatch.from_pydict({name: rows[name] for name in names})

    return ArrowTable.of_batches(
        pa.table(empty).schema, lambda names: in_parallel(partial(batch, names), range(0, n, _ROWS_PER_BATCH))
    )


def generate(spark: SparkSession, n: int, recipe: Recipe, seed: int, partitions: int | None) -> Any:
    """The rows with ids 0 to n - 1."""
    if spark is not STREAMED and not hasattr(spark, "range"):
        raise InputError(
            f"The first argument must be a SparkSession, not {type(spark).__name__}. "
            "For a pandas frame, call spark_uplift.datasets.local(name, n)."
        )
    n, seed = whole("n", n, 0, MAX_ROWS), checked_seed("seed", seed)
    if partitions is not None:
        partitions = whole("partitions", partitions, 1, 1_000_000)
    empty = _rows(recipe, seed, np.arange(0, dtype=np.int64))
    if spark is STREAMED:
        return _streamed_table(recipe, seed, n, empty)
    schema = ", ".join(f"{name} {_SQL_TYPES[column.dtype.name]}" for name, column in empty.items())
    if partitions is None and n > _PARTITION_ROWS * 4:  # So that a written table has files of a usual size.
        partitions = 1 << ((n - 1) // _PARTITION_ROWS).bit_length()
    ids = spark.range(0, n, numPartitions=partitions)
    return ids.mapInArrow(partial(_batches, recipe, seed), schema)  # type: ignore[arg-type]
