"""Keeping messages between passes: in Spark's cache, or in a scratch folder where that is refused."""

import os
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession

from spark_uplift.errors import InputError
from spark_uplift.tables.spark.folders import discard, make_empty
from spark_uplift.tables.spark.messages import FRAGMENT_BYTES, SCHEMA

SCRATCH_VARIABLE = "SPARKML_TEMP_DFS_PATH"  # As in Spark ML, setting it replaces the cache.
_MEND = (
    f"Set the environment variable {SCRATCH_VARIABLE} to a folder that the whole cluster can write to, "
    "such as /Volumes/CATALOG/SCHEMA/VOLUME/tmp."
)
# A reader may split a file between any two row groups, so a message must be one row to stay whole.
_WHOLE_MESSAGE_BYTES = 2**31 - 1
# Rows of megabytes: left alone, Parquet would buffer 100 before it first looked at their size.
# Messages are compressed already.
_PARQUET = {
    "compression": "none",
    "parquet.enable.dictionary": "false",
    "parquet.block.size": str(64 << 20),
    "parquet.page.size.row.check.min": "1",
    "parquet.page.size.row.check.max": "4",
}


@dataclass
class Cached:
    frame: DataFrame
    _release: Callable[[], object] | None

    def release(self) -> None:
        release, self._release = self._release, None
        if release:
            release()


def cache(spark: SparkSession, build: Callable[[int], DataFrame]) -> Cached:
    """`build` makes a frame of messages, given their fragments' size. Pass over it once to fill the cache.

    A scratch copy comes back in other partitions, so a pass must not depend on which messages share one.
    """
    if scratch := os.environ.get(SCRATCH_VARIABLE):
        return _scratch_copy(spark, build(_WHOLE_MESSAGE_BYTES), scratch)
    frame = build(FRAGMENT_BYTES)
    try:
        frame = frame.persist()
    except Exception as error:  # Each platform refuses with an exception of its own.
        raise InputError(f"This compute refused to cache a DataFrame. {_MEND}") from error
    return Cached(frame, frame.unpersist)


def _scratch_copy(spark: SparkSession, frame: DataFrame, scratch: str) -> Cached:
    folder = f"{scratch.rstrip('/')}/spark-uplift-{uuid.uuid4().hex}"
    try:
        make_empty(spark, folder, "error")
    except Exception as error:  # So does each file system.
        raise InputError(f"Spark cannot write in {scratch}. {_MEND}") from error
    with ExitStack() as cleanup:
        cleanup.callback(discard, spark, folder)
        frame.write.options(**_PARQUET).parquet(f"{folder}/messages")
        return Cached(spark.read.schema(SCHEMA).parquet(f"{folder}/messages"), cleanup.pop_all().close)
