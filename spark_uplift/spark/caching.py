"""Keeping a fit's blocks between passes."""

from collections.abc import Callable
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession

from spark_uplift.spark.messages import FRAGMENT_BYTES


@dataclass
class Cached:
    frame: DataFrame
    _release: Callable[[], object] | None

    def release(self) -> None:
        release, self._release = self._release, None
        if release:
            release()


def cache(spark: SparkSession, build: Callable[[int], DataFrame]) -> Cached:
    """`build` makes a frame of messages, given their fragments' size. The first pass over it fills the cache."""
    frame = build(FRAGMENT_BYTES).persist()
    return Cached(frame, frame.unpersist)
