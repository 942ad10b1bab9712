"""A bounded sample of features, for checking their balance and for describing whom a score favours."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_uplift.core.settings import MAX_FEATURES
from spark_uplift.errors import InputError
from spark_uplift.evaluation.snapshot import collect_columns
from spark_uplift.spark.columns import find_column
from spark_uplift.spark.experiment import Experiment

SAMPLE_ROWS = 100_000
_SAMPLE_VALUES = 10_000_000
_TICKETS = 1 << 40
MISSING_LEVEL = "(missing)"
SCALAR_TYPES = (T.NumericType, T.BooleanType, T.StringType, T.DateType, T.TimestampType, T.TimestampNTZType)


@dataclass(frozen=True)
class Feature:
    """`values` is text for a category. Otherwise it is a double or null: days or seconds, for times."""

    name: str
    kind: str  # category, number, date or timestamp
    values: Column


def _number(name: str, values: Column, kind: str = "number") -> Feature:
    return Feature(name, kind, F.nanvl(values.cast("double"), F.lit(None).cast("double")))


def _features_of(df: DataFrame, name: str, categorical: bool) -> list[Feature]:
    column, data_type = find_column(df, name)
    if isinstance(data_type, VectorUDT):
        column, data_type = vector_to_array(column), T.ArrayType(T.DoubleType())
    if isinstance(data_type, T.ArrayType) and isinstance(data_type.elementType, T.NumericType):
        first = df.filter(find_column(df, name)[0].isNotNull()).select(F.size(column)).first()
        width = min(first[0], MAX_FEATURES + 1) if first else 0
        return [_number(f"{name}[{i}]", F.get(column, i)) for i in range(width)]
    if not isinstance(data_type, SCALAR_TYPES):
        raise InputError(
            f"Column {name!r} holds {data_type.simpleString()}, which cannot be a feature. "
            "Take it out of feature_cols."
        )
    if categorical or isinstance(data_type, T.StringType | T.BooleanType):
        return [Feature(name, "category", F.coalesce(column.cast("string"), F.lit(MISSING_LEVEL)))]
    if isinstance(data_type, T.DateType):
        return [_number(name, F.unix_date(column), "date")]
    if isinstance(data_type, T.TimestampNTZType):
        since = column - F.expr("TIMESTAMP_NTZ '1970-01-01 00:00:00'")
        return [_number(name, since.cast("long"), "timestamp")]
    return [_number(name, column, "timestamp" if isinstance(data_type, T.TimestampType) else "number")]


def read_features(df: DataFrame, names: Sequence[str], categorical: Sequence[str]) -> list[Feature]:
    as_levels = {name.casefold() for name in categorical}
    features = [feature for name in names for feature in _features_of(df, name, name.casefold() in as_levels)]
    if len(features) > MAX_FEATURES:
        raise InputError(f"There are more than {MAX_FEATURES:,} features. List fewer in feature_cols.")
    return features


@dataclass(frozen=True)
class Sample:
    """Distinct rows, in an order that does not depend on the source's.

    `rows` has `arm`, `responded`, `copies`, and the sums over the copies of `weight` and its `square`.
    """

    features: list[Feature]
    values: list[np.ndarray]
    rows: pd.DataFrame


def draw_sample(
    df: DataFrame,
    experiment: Experiment,
    features: list[Feature],
    unit: Column | None,
    averaged: dict[str, Column] | None = None,
) -> Sample:
    """Sample by a hash of the features and the id. It does not look at the arm, so balance is kept."""
    weight = F.lit(1.0) if experiment.weight is None else experiment.weight
    weight = weight if experiment.propensity is None else weight / experiment.propensity
    keys = {f"f{i}": feature.values for i, feature in enumerate(features)}
    keys |= {} if unit is None else {"unit": unit}
    ticket = F.xxhash64(F.lit("sample"), *keys.values())
    keys |= {"arm": experiment.arm, "responded": experiment.outcome != 0, "ticket": ticket}
    aggregates = {"copies": F.count(F.lit(1)), "weight": F.sum(weight), "square": F.sum(weight * weight)}
    aggregates |= {name: F.avg(column) for name, column in (averaged or {}).items()}

    wanted = min(SAMPLE_ROWS, _SAMPLE_VALUES // len(features))
    rate = wanted / experiment.n_rows
    while True:
        drawn = df if rate >= 1 else df.filter(F.pmod(ticket, F.lit(_TICKETS)) < int(rate * _TICKETS))
        grouped = drawn.groupBy(*(column.alias(name) for name, column in keys.items()))
        distinct = grouped.agg(*(column.alias(name) for name, column in aggregates.items()))
        rows = pd.DataFrame(collect_columns(distinct, {name: F.col(name) for name in keys | aggregates}))
        if rate >= 1 or len(rows) >= wanted // 20:
            break
        # Few distinct rows came back, so most rows are copies, and a larger share is still small.
        rate *= wanted / (2 * len(rows) + 20)
    rows = rows.sort_values(["ticket", "arm", "responded"], ignore_index=True)
    if unit is not None:
        # Rows of one id need not be independent; this bounds the variance of their sum.
        rows["square"] *= rows.groupby("unit")["copies"].transform("sum")
    return Sample(features, [rows.pop(f"f{i}").to_numpy() for i in range(len(features))], rows)
