"""A bounded sample of features, for checking their balance and for describing whom a score favours."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_uplift.core.settings import MAX_FEATURES
from spark_uplift.errors import InputError
from spark_uplift.evaluation.snapshot import collect_arrays
from spark_uplift.spark.experiment import Experiment
from spark_uplift.spark.inputs import training_columns

SAMPLE_ROWS = 100_000
_SAMPLE_VALUES = 10_000_000
_TICKETS = 1 << 40
MISSING_LEVEL = "(missing)"


@dataclass(frozen=True)
class Feature:
    """`values` is text for a category. Otherwise it is a double or null: days or microseconds, for times."""

    name: str
    kind: str  # category, number, date or timestamp
    values: Column


def _number(name: str, values: Column, kind: str = "number") -> Feature:
    return Feature(name, kind, F.nanvl(values.cast("double"), F.lit(None).cast("double")))


def _features_of(df: DataFrame, name: str, values: Column, kind: str, categorical: bool) -> list[Feature]:
    if kind == "array":
        first = df.filter(values.isNotNull()).select(F.size(values)).first()
        width = min(first[0], MAX_FEATURES + 1) if first else 0
        return [_number(f"{name}[{i}]", F.get(values, i)) for i in range(width)]
    if categorical or kind in ("string", "boolean"):
        text = (values.cast("boolean") if kind == "boolean" else values).cast("string")
        return [Feature(name, "category", F.coalesce(text, F.lit(MISSING_LEVEL)))]
    return [_number(name, values, "number" if kind == "integer" else kind)]


def read_features(df: DataFrame, names: Sequence[str], categorical: Sequence[str]) -> list[Feature]:
    as_levels = {name.casefold() for name in categorical}
    features = [
        feature
        for name, values, kind in training_columns(df, list(names))
        for feature in _features_of(df, name, values, kind, name.casefold() in as_levels)
    ]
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
    content = F.xxhash64(F.lit("sample"), *keys.values())
    keys |= {"arm": experiment.arm, "responded": experiment.outcome != 0, "ticket": content}
    aggregates = {"copies": F.count(F.lit(1)), "weight": F.sum(weight), "square": F.sum(weight * weight)}
    aggregates |= {name: F.avg(column) for name, column in (averaged or {}).items()}

    wanted = min(SAMPLE_ROWS, _SAMPLE_VALUES // len(features))
    rate = wanted / experiment.n_rows

    def drawn(ticket: Column, rate: float, most: int | None = None) -> pd.DataFrame:
        kept = df if rate >= 1 else df.filter(F.pmod(ticket, F.lit(_TICKETS)) < int(rate * _TICKETS))
        grouped = kept.groupBy(*(column.alias(name) for name, column in keys.items()))
        distinct = grouped.agg(*(column.alias(name) for name, column in aggregates.items()))
        return pd.DataFrame(collect_arrays(distinct if most is None else distinct.limit(most)))

    rows = pd.DataFrame()
    if unit is not None and rate < 1:  # An id alone is far cheaper to hash, and will do if ids are many.
        rows = drawn(F.xxhash64(F.lit("sample"), unit), rate, 2 * wanted)
    if not 0 < len(rows) < 2 * wanted or rows["unit"].nunique() < wanted // 20:
        rows = drawn(content, rate)
    while rate < 1 and len(rows) < wanted // 20:
        # Few distinct rows came back, so most rows are copies, and a larger share is still small.
        rate *= wanted / (2 * len(rows) + 20)
        rows = drawn(content, rate)
    rows = rows.sort_values(["ticket", "arm", "responded"], ignore_index=True)
    if unit is not None:
        # Rows of one id need not be independent; this bounds the variance of their sum.
        rows["square"] *= rows.groupby("unit")["copies"].transform("sum")
    return Sample(features, [rows.pop(f"f{i}").to_numpy() for i in range(len(features))], rows)
