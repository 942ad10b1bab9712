"""What one fit asks of its Spark session: caching, progress, and errors as sentences."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from spark_uplift.errors import InputError
from spark_uplift.tables.spark.cache import Cached, cache

_ASSUMED_CORES = 32  # Spark Connect does not say how many there are.
_DESCRIPTION = "spark.job.description"
_QUIET_SECONDS = 3


def _context(spark: SparkSession) -> Any:
    """The SparkContext, or None under Spark Connect and on shared compute."""
    try:
        return spark.sparkContext
    except Exception:  # Each platform refuses with an exception of its own.
        return None


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise a task's InputError as itself, not as a trace from the JVM."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"spark_uplift\.errors\.InputError: (.*)", str(error)):
            raise InputError(found[1]) from None
        raise


class FitSession(ExitStack):
    """Leaving it, for any reason, releases everything that it cached."""

    def __init__(self, spark: SparkSession, name: str) -> None:
        from tqdm import tqdm  # Executors import this module too, and need not have it.

        super().__init__()
        self.spark, self._name, self._context = spark, name, _context(spark)
        self.knows_cores = self._context is not None
        self.n_cores = self._context.defaultParallelism if self._context else _ASSUMED_CORES
        self.enter_context(plain_errors())
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        bar = tqdm(
            total=4, desc=name, delay=_QUIET_SECONDS, leave=False, disable=not watched, bar_format=layout
        )
        self._bar = self.enter_context(bar)
        self._steps_begun = 0
        if self._context:
            self.callback(
                self._context.setLocalProperty, _DESCRIPTION, self._context.getLocalProperty(_DESCRIPTION)
            )

    def expect(self, n_steps: int) -> None:
        self._bar.total = self._steps_begun + n_steps

    def report(self, step: str, done: int = 0, total: int = 1) -> None:
        """Begin a step, if `done` is 0, or say how far it has come."""
        if done == 0:
            self._steps_begun += 1
            self._bar.total = max(self._bar.total, self._steps_begun)
            self._bar.set_postfix_str(step, refresh=False)
            if self._context:
                self._context.setLocalProperty(_DESCRIPTION, f"{self._name}: {step}")
        self._bar.update(self._steps_begun - 1 + done / total - self._bar.n)

    def cache(self, build: Callable[[int], DataFrame]) -> Cached:
        cached = cache(self.spark, build)
        self.callback(cached.release)
        return cached
