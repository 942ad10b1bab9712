"""A bounded sample of features, for checking their balance and for describing whom a score favours."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_uplift.bins.cuts import learn_bins
from spark_uplift.bins.features import Feature, InputColumn
from spark_uplift.bins.layout import N_BINS
from spark_uplift.errors import InputError
from spark_uplift.evaluation.snapshot import CHANGED
from spark_uplift.spark.experiment import Experiment
from spark_uplift.spark.sampling import collect_table

SAMPLE_ROWS = 100_000
_SAMPLE_VALUES = 10_000_000
_MOST_LEVELS = 50
_TICKETS = 1 << 40

Inputs = dict[InputColumn, Column]  # Feature columns, with their plain values in the frame.


@dataclass(frozen=True)
class Sample:
    """A row of the sample stands for one or more rows of the frame that agree in every feature.

    `rows` has `arm`, `responded`, `copies`, and the sums over the copies of `weight` and its `square`.
    """

    bins: dict[Feature, np.ndarray]
    rows: pd.DataFrame


def binned(
    columns: Sequence[InputColumn], arrays: Sequence[pa.Array], copies: np.ndarray
) -> dict[Feature, np.ndarray]:
    """Each feature, cut as a model would cut it but with fewer levels, and the rows' bins."""
    bins: dict[Feature, np.ndarray] = {}
    for column, array in zip(columns, arrays, strict=True):
        binner = learn_bins([column], [array], copies, _MOST_LEVELS + 1 if column.categorical else N_BINS - 1)
        bins.update(zip(binner.features, binner.bin([array]), strict=True))
    return bins


def _named(columns: dict[str, Column]) -> list[Column]:
    return [column.alias(name) for name, column in columns.items()]


def _share_of(df: DataFrame, keys: list[Column], share: float) -> DataFrame:
    return df.filter(F.pmod(F.xxhash64(F.lit("sample"), *keys), F.lit(_TICKETS)) < int(share * _TICKETS))


def draw_sample(
    df: DataFrame, experiment: Experiment, inputs: Inputs, unit: Column | None, averaged: dict[str, Column]
) -> Sample:
    """Sample by a hash of the id, or else of the features. It does not look at the arm, so balance is kept."""
    weight = F.lit(1.0) if experiment.weight is None else experiment.weight
    weight = weight if experiment.propensity is None else weight / experiment.propensity
    names = [f"c{i}" for i in range(len(inputs))]
    content = dict(zip(names, inputs.values(), strict=True)) | ({} if unit is None else {"unit": unit})
    keys = content | {"arm": experiment.arm, "responded": experiment.outcome != 0}
    summed = {"copies": F.lit(1), "weight": weight, "square": weight * weight}
    wanted = min(SAMPLE_ROWS, _SAMPLE_VALUES // sum(column.width for column in inputs))
    share, few = wanted / experiment.n_rows, wanted // 20

    def by_content(share: float) -> pa.Table:
        """Copies are drawn together and may be many, so they are merged."""
        aggregates = {name: F.sum(column) for name, column in summed.items()}
        aggregates |= {name: F.avg(column) for name, column in averaged.items()}
        drawn = _share_of(df, list(content.values()), min(share, 1))
        table = collect_table(drawn.groupBy(*_named(keys)).agg(*_named(aggregates)))
        if share >= 1 or len(table) >= few:
            return table
        return by_content(share * wanted / (2 * len(table) + 20))  # A larger share is still small.

    if share >= 1:
        table = collect_table(df.select(*_named(keys | summed | averaged)))
    elif unit is None:
        table = by_content(share)
    else:  # An id alone is far cheaper to hash, and will do if ids are many.
        drawn = _share_of(df, [unit], share).select(*_named(keys | summed | averaged))
        table = collect_table(drawn, 2 * wanted)
        if not 0 < len(table) < 2 * wanted or pc.count_distinct(table["unit"]).as_py() < few:
            table = by_content(share)

    rows = table.drop_columns(names).to_pandas() if len(table) else None
    if rows is None or rows["arm"].min() < 0 or not np.isfinite(rows["weight"]).all():
        raise InputError(f"The input changed between two reads. {CHANGED}")
    if unit is not None:
        # Rows of one id need not be independent; this bounds the variance of their sum.
        rows["square"] *= rows.groupby("unit")["copies"].transform("sum")
    return Sample(binned(list(inputs), [table[name] for name in names], rows["copies"].to_numpy()), rows)
