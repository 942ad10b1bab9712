"""Checking an experiment's treatment, outcome, weight, propensity and id columns in one narrow scan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_uplift.bins.intake import Facts
from spark_uplift.errors import InputError
from spark_uplift.experiment.arms import arm_name, order_arms
from spark_uplift.settings import MAX_ARMS
from spark_uplift.spark.columns import find_column, id_hash, numeric_column, quoted

_LARGEST = 1e30  # Baselines are kept in single precision.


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

    @property
    def facts(self) -> Facts:
        by_arm, given = self.by_arm, self.propensity is not None
        return Facts(
            arms=self.arms,
            rows=tuple(arm["rows"] for arm in by_arm),
            mean_outcomes=tuple(arm["mean_outcome"] for arm in by_arm),
            binary=self.binary,
            lowest=min(arm["lowest_outcome"] for arm in by_arm),
            highest=max(arm["highest_outcome"] for arm in by_arm),
            largest_weight=None if self.weight is None else max(arm["largest_weight"] for arm in by_arm),
            least_propensity=min(arm["least_propensity"] for arm in by_arm) if given else None,
            propensities_complete=given and not any(_implausible(arm, 1.0, by_arm, 0.1) for arm in by_arm),
        )


def _implausible(arm: Row, expected: float, by_arm: Sequence[Row], slack: float) -> bool:
    """Weighted by 1 / propensity, each arm stands for the whole table: `expected` times it, if arms were
    filtered out. Is this one further off than chance and `slack` explain?"""
    whole = expected * sum(other["total_weight"] for other in by_arm)
    # The rows of a unit share their arm, so chance is in the units. Their count is approximate, but fixed.
    rows_per_unit = max(arm["rows"] / max(arm["units"], 1), 1)
    return abs(arm["inverse"] - whole) > slack * whole + 4 * math.sqrt(arm["inverse_squares"] * rows_per_unit)


def _require_own_propensities(by_arm: Sequence[Row], names: Sequence[str], column: str) -> None:
    whole = sum(arm["total_weight"] for arm in by_arm)
    typical = sum(arm["inverse"] for arm in by_arm) / len(by_arm) / whole
    if any(_implausible(arm, typical, by_arm, 0.05) for arm in by_arm):
        sizes = ", ".join(
            f"{name!r} {arm['inverse'] / whole:.2f}" for name, arm in zip(names, by_arm, strict=True)
        )
        raise InputError(
            f"Column {column!r} cannot be the probability of the arm that each row received: weighted by its "
            f"inverse, the arms should each be 1.00 times the table, but are {sizes}. If it is the probability "
            "of treatment, use 1 minus it in control rows. If an arm was downsampled, set weight_col."
        )


def _propensity_sums(propensity: Column, weight: Column) -> dict[str, Column]:
    inverse = F.when(propensity > 0, weight / propensity)
    sums = {"total_weight": weight, "inverse": inverse, "inverse_squares": inverse * inverse}
    return {"least_propensity": F.min(propensity), **{name: F.sum(values) for name, values in sums.items()}}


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
        id_hash(df, id_col)
        faults.append((id_col, "null", "{} IS NOT NULL"))
    # Under names of ours, since Spark rewrites a name such as ${a} inside SQL text.
    checked = {f"spark_uplift_valid_{i}": find_column(df, name)[0] for i, (name, _, _) in enumerate(faults)}
    tests = {alias: F.expr(valid.format(alias)) for alias, (_, _, valid) in zip(checked, faults, strict=True)}

    aggregates = {
        "rows": F.count(F.lit(1)),
        "binary": F.min((outcome == 0) | (outcome == 1)),
        "mean_outcome": F.avg(outcome),
        "lowest_outcome": F.min(outcome),
        "highest_outcome": F.max(outcome),
        **(
            {}
            if propensity is None
            else _propensity_sums(propensity, F.lit(1.0) if weight is None else weight)
        ),
        **({} if weight is None else {"largest_weight": F.max(weight)}),
        **{alias: F.count(F.when(test, 1)) for alias, test in tests.items()},
        **(extra or {}),
    }
    if propensity_col:
        aggregates["units"] = (
            F.approx_count_distinct(find_column(df, id_col)[0]) if id_col else aggregates["rows"]
        )
    df = df.select("*", *(column.alias(alias) for alias, column in checked.items()))
    grouped = df.groupBy(treatment.alias("arm")).agg(*(c.alias(name) for name, c in aggregates.items()))
    found = grouped.coalesce(1).limit(MAX_ARMS + 2).collect()

    if len(found) <= MAX_ARMS + 1:
        n_rows = sum(arm["rows"] for arm in found)
        for alias, (name, fault, valid) in zip(checked, faults, strict=True):
            if n_bad := n_rows - sum(arm[alias] for arm in found):
                raise InputError(
                    f"Column {name!r} is {fault} in {n_bad:,} of {n_rows:,} rows. "
                    f"Mend those rows, or leave them out with df.filter({valid.format(quoted(name))!r})."
                )
    by_value = {arm["arm"]: arm for arm in found if arm["arm"] is not None}
    values = order_arms(by_value, control, treatment_col)
    for value in values:
        if weight is not None and by_value[value]["largest_weight"] == 0:
            raise InputError(
                f"Column {weight_col!r} is 0 throughout arm {arm_name(value)!r}. Mend the weights."
            )

    if propensity_col:
        _require_own_propensities(
            [by_value[value] for value in values], list(map(arm_name, values)), propensity_col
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
