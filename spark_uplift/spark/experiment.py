"""Checking an experiment's treatment, outcome, weight, propensity and id columns in one narrow scan."""

from dataclasses import dataclass
from typing import Any

from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_uplift.core.arms import arm_name, order_arms
from spark_uplift.core.settings import MAX_ARMS
from spark_uplift.errors import InputError
from spark_uplift.spark.columns import find_column, numeric_column, quoted

_LARGEST = 1e100  # Squares of sums must stay finite.


@dataclass(frozen=True)
class Experiment:
    """Checked columns of the frame that was scanned, and what the scan found. Arm 0 is the control."""

    arms: tuple[str, ...]
    arm: Column  # The index into `arms`; -1 for a value that the scan did not see.
    outcome: Column
    weight: Column | None
    propensity: Column | None
    binary: bool
    by_arm: tuple[Row, ...]  # `rows`, and each of the caller's extra aggregates.

    @property
    def n_rows(self) -> int:
        return sum(arm["rows"] for arm in self.by_arm)


def scan_experiment(
    df: DataFrame,
    treatment_col: str,
    outcome_col: str,
    control: Any = None,
    *,
    weight_col: str | None = None,
    propensity_col: str | None = None,
    id_col: str | None = None,
    extra: dict[str, Column] | None = None,
) -> Experiment:
    """Refuse what cannot be used, naming the column and the mend. `extra` aggregates share the scan."""
    treatment, treatment_type = find_column(df, treatment_col)
    if not isinstance(treatment_type, T.StringType | T.NumericType | T.BooleanType):
        raise InputError(f"Column {treatment_col!r} must hold arms as strings, integers or booleans.")
    outcome = numeric_column(df, outcome_col)
    weight = numeric_column(df, weight_col) if weight_col else None
    propensity = numeric_column(df, propensity_col) if propensity_col else None

    faults = [(treatment_col, "null", "{} IS NOT NULL")]
    if isinstance(treatment_type, T.FloatType | T.DoubleType):
        faults = [(treatment_col, "null or NaN", "{0} IS NOT NULL AND NOT isnan({0})")]
    faults.append((outcome_col, "null, NaN or infinite", f"abs(double({{}})) < {_LARGEST}"))
    if weight_col:
        faults.append((weight_col, "null, negative or not finite", f"double({{}}) BETWEEN 0 AND {_LARGEST}"))
    if propensity_col:
        faults.append((propensity_col, "null or outside (0, 1)", "double({0}) > 0 AND double({0}) < 1"))
    if id_col:
        find_column(df, id_col)
        faults.append((id_col, "null", "{} IS NOT NULL"))
    filters = [valid.format(quoted(name)) for name, _, valid in faults]

    aggregates = {
        "rows": F.count(F.lit(1)),
        "binary": F.min((outcome == 0) | (outcome == 1)),
        **({} if weight is None else {"largest_weight": F.max(weight)}),
        **{f"valid_{i}": F.count(F.when(F.expr(valid), 1)) for i, valid in enumerate(filters)},
        **(extra or {}),
    }
    grouped = df.groupBy(treatment.alias("arm")).agg(*(c.alias(name) for name, c in aggregates.items()))
    found = grouped.coalesce(1).limit(MAX_ARMS + 2).collect()

    if len(found) <= MAX_ARMS + 1:
        n_rows = sum(arm["rows"] for arm in found)
        for i, (name, fault, _) in enumerate(faults):
            if n_bad := n_rows - sum(arm[f"valid_{i}"] for arm in found):
                raise InputError(
                    f"Column {name!r} is {fault} in {n_bad:,} of {n_rows:,} rows. "
                    f"Mend those rows, or leave them out with df.filter({filters[i]!r})."
                )
    by_value = {arm["arm"]: arm for arm in found if arm["arm"] is not None}
    values = order_arms(by_value, control, treatment_col)
    for value in values:
        if weight is not None and by_value[value]["largest_weight"] == 0:
            raise InputError(
                f"Column {weight_col!r} is 0 throughout arm {arm_name(value)!r}. Mend the weights."
            )

    index = F.when(treatment == F.lit(values[0]), 0)
    for position, value in enumerate(values[1:], 1):
        index = index.when(treatment == F.lit(value), position)
    return Experiment(
        arms=tuple(arm_name(value) for value in values),
        arm=index.otherwise(-1),
        outcome=outcome,
        weight=weight,
        propensity=propensity,
        binary=all(arm["binary"] for arm in found),
        by_arm=tuple(by_value[value] for value in values),
    )
