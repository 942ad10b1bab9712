"""Read the real Criteo uplift benchmark, which users download for themselves."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from spark_uplift.errors import InputError, listing

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_TYPES = {
    **{f"f{j}": "double" for j in range(12)},
    **dict.fromkeys(["treatment", "conversion", "visit", "exposure"], "int"),
}


def read_criteo(spark: SparkSession, path: str | os.PathLike[str]) -> DataFrame:
    """Criteo's uplift CSV, gzipped or not, with f0 to f11 as doubles and the four flags as integers.

    Spark reads a gzip file in one task, so write the result to Parquet once and train on that.
    A malformed line fails the job that reads it.
    """
    from pyspark.errors import AnalysisException

    path = os.fspath(path)
    try:
        header = spark.read.csv(path, header=True).columns
    except AnalysisException as error:
        raise InputError(f"Spark cannot read {path!r}: {str(error).splitlines()[0]}") from None
    if sorted(header) != sorted(_TYPES):
        raise InputError(
            f"{path!r} is not Criteo's uplift CSV, whose header has f0 to f11, treatment, conversion, "
            f"visit and exposure. Its first line has {listing(header, most=20) or 'nothing'}."
        )
    schema = ", ".join(f"{name} {_TYPES[name]}" for name in header)
    # With enforceSchema off, every file of a folder must have this header, or its columns could be swapped.
    return spark.read.csv(path, schema, header=True, enforceSchema=False, mode="FAILFAST").select(*_TYPES)
