"""The cross-fitted propensity and baseline of each row, as columns, for doubly robust evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from spark_uplift.adjustment.stage import fit_adjustment
from spark_uplift.bins.bags import labelled_as_first_copies
from spark_uplift.settings import Settings
from spark_uplift.spark.loading import load, scan
from spark_uplift.spark.session import FitSession
from spark_uplift.tables.spark.udfs import RowUdf

_SCHEMA = T.StructType([T.StructField(name, T.DoubleType()) for name in ("propensity", "baseline")])


@dataclass(frozen=True)
class AdjustmentColumns:
    confounded: bool
    notes: tuple[str, ...]
    propensity: Column  # Of the arm that the row received.
    baseline: Column  # The expected outcome with the arms at their overall shares.


def adjustment_columns(df: DataFrame, settings: Settings) -> AdjustmentColumns:
    """Columns of `df`. Both come from one UDF, which Spark runs once if they are selected together."""
    with FitSession(df.sparkSession, "Adjusting") as session:
        scanned = scan(df, settings)
        source, intake, _ = load(session, df, scanned, settings)
        adjustment = fit_adjustment(source, intake, settings)
    names = list(scanned.plain)
    mean = float(np.average(intake.facts.mean_outcomes, weights=intake.facts.rows))

    def predict(arrays: Sequence[pa.Array]) -> list[np.ndarray]:
        block = intake.block(dict(zip(names, arrays, strict=True)))
        if not intake.has_id:
            block = labelled_as_first_copies(block, intake.seed)
        order = np.argsort(block.bucket, kind="stable")
        packed, values = block.take(order), np.empty((2, len(block)))
        values[0, order] = (
            adjustment.balance(packed)[0] if adjustment.propensities else adjustment.shares[packed.arm]
        )
        values[1, order] = adjustment.baseline(packed) if adjustment.baselines else mean
        return list(values)

    struct = RowUdf(list(scanned.plain.values()), predict, _SCHEMA).struct(df)
    return AdjustmentColumns(
        bool(adjustment.propensities), tuple(adjustment.notes), struct["propensity"], struct["baseline"]
    )
