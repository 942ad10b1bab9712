"""Simulated experiments with known effects, and a reader for Criteo's real one.

Every row is a pure function of `seed` and its `id`, whatever the partitioning. Nothing here imports pyspark.
"""

from collections.abc import Callable
from inspect import signature
from typing import Any

import pandas as pd

from spark_uplift.datasets.criteo import criteo_like
from spark_uplift.datasets.criteo_file import read_criteo
from spark_uplift.datasets.cts_design import cts
from spark_uplift.datasets.logistic_design import logistic
from spark_uplift.datasets.tables import STREAMED
from spark_uplift.datasets.two_arm_designs import athey_imbens, nie_wager
from spark_uplift.errors import InputError, suggestion

__all__ = [
    "GENERATORS",
    "athey_imbens",
    "criteo_like",
    "cts",
    "local",
    "logistic",
    "nie_wager",
    "read_criteo",
]

_MOST_LOCAL_CELLS = 500_000_000

# Each is called as generator(spark, n, **options); its signature lists the options and their defaults.
GENERATORS: dict[str, Callable[..., Any]] = {
    "athey_imbens": athey_imbens,
    "criteo_like": criteo_like,
    "cts": cts,
    "logistic": logistic,
    "nie_wager": nie_wager,
}


def local(name: str, n: int, **options: Any) -> pd.DataFrame:
    """The rows that the generator `name` makes in Spark, as a pandas frame, with no Spark or Java."""
    if name not in GENERATORS:
        raise InputError(f"There is no generator {name!r}. {suggestion(str(name), GENERATORS)}")
    known = list(signature(GENERATORS[name]).parameters)[2:]
    for option in options:
        if option not in known:
            raise InputError(f"{name} has no option {option!r}. {suggestion(option, known)}")
    table = GENERATORS[name](STREAMED, n, **options)
    if n * len(table.names) > _MOST_LOCAL_CELLS:
        raise InputError(
            f"{n:,} rows of {len(table.names)} columns exceed the {_MOST_LOCAL_CELLS:,} cells of a local table. "
            "Lower n, or generate the table in Spark."
        )
    return table.to_native().to_pandas()
