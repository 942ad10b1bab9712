"""A checked experiment in a Spark frame, and the steps that `check_experiment` and `evaluate` share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_uplift.errors import listing
from spark_uplift.evaluation.balance import CLEAR, balance_table
from spark_uplift.evaluation.counts import count, prepare
from spark_uplift.evaluation.delta_method import N_GROUPS
from spark_uplift.evaluation.measures import Measures
from spark_uplift.evaluation.sampling import Inputs, Sample, draw_sample
from spark_uplift.evaluation.snapshot import CHANGED, Rule, snapshot
from spark_uplift.settings import Settings, require_distinct
from spark_uplift.spark.adjusting import adjustment_columns
from spark_uplift.spark.columns import id_hash
from spark_uplift.spark.experiment import Experiment, scan_experiment
from spark_uplift.spark.loading import scan

SUSPECT = 0.01  # A p-value for balance below this is worth the cost of fitting an adjustment.


@dataclass(frozen=True, kw_only=True)
class Roles:
    """Which column is which."""

    treatment_col: str = Settings.treatment_col
    outcome_col: str = Settings.outcome_col
    control: Any = None
    id_col: str | None = None
    weight_col: str | None = None
    propensity_col: str | None = None
    feature_cols: Sequence[str] = ()
    categorical_cols: Sequence[str] = ()

    def settings(self) -> Settings:
        """These roles, checked as an estimator would check them."""
        return Settings(**vars(self))


def _as_scanned(experiment: Experiment) -> Column:
    """Whether a row is still one that the scan would have accepted."""
    outcome, weight, propensity = experiment.outcome, experiment.weight, experiment.propensity
    holds = (outcome == 0) | (outcome == 1) if experiment.binary else F.abs(outcome) < math.inf
    if weight is not None:
        holds &= (weight >= 0) & (weight < math.inf)
    if propensity is not None:
        holds &= (propensity > 0) & (propensity < 1)
    return holds & (experiment.arm >= 0)


@dataclass(frozen=True)
class Study:
    df: DataFrame
    roles: Roles
    experiment: Experiment
    inputs: Inputs
    level: float
    adjustment: dict[str, Column] = field(default_factory=dict)  # `propensity` and `baseline`
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, df: DataFrame, roles: Roles, level: float) -> "Study":
        if roles.feature_cols:
            experiment, _, columns, plain = scan(df, roles.settings())
            return cls(df, roles, experiment, dict(zip(columns, plain.values(), strict=False)), level)
        require_distinct(roles.treatment_col, roles.outcome_col)
        experiment = scan_experiment(
            df,
            roles.treatment_col,
            roles.outcome_col,
            roles.control,
            weight_col=roles.weight_col,
            propensity_col=roles.propensity_col,
            id_col=roles.id_col,
        )
        return cls(df, roles, experiment, {}, level)

    @cached_property
    def unit(self) -> Column | None:
        return None if self.roles.id_col is None else id_hash(self.df, self.roles.id_col)

    def sample(self, averaged: dict[str, Column] | None = None) -> Sample | None:
        """None where there are no features."""
        if not self.inputs:
            return None
        return draw_sample(self.df, self.experiment, self.inputs, self.unit, averaged or {})

    def balance(self, sample: Sample | None) -> pd.DataFrame | None:
        return sample and balance_table(sample.bins, sample.rows, len(self.experiment.arms))

    def adjusted(self, p_value: float, cause: str) -> "Study":
        """This study with doubly robust outcomes, if `cause` predicts the arm with such a p-value."""
        if p_value >= SUSPECT or self.adjustment or self.roles.propensity_col or not self.roles.feature_cols:
            return self
        fitted = adjustment_columns(self.df, self.roles.settings())
        if not fitted.confounded and p_value >= CLEAR:
            return self
        note = (
            f"Assignment was not random: it follows {cause}. The figures are adjusted for the features, "
            "and hold only if nothing else drove both the arm and the outcome."
        )
        adjustment = {"propensity": fitted.propensity, "baseline": fitted.baseline}
        return replace(self, adjustment=adjustment, notes=(*self.notes, note, *fitted.notes))

    def adjusted_for(self, balance: pd.DataFrame | None) -> "Study":
        if balance is None:
            return self
        return self.adjusted(
            balance["p_value"].min(), listing(balance.index[balance["p_value"] < SUSPECT], 5)
        )

    def measure(self, columns: dict[str, Column], rules: list[Rule]) -> Measures:
        """Count the rows, with further columns as counting.py names them."""
        experiment = self.experiment
        known = {
            "arm": experiment.arm.cast("byte"),
            "outcome": (experiment.outcome == 1).cast("byte") if experiment.binary else experiment.outcome,
            "weight": experiment.weight,
            "propensity": experiment.propensity,
            "group": None if self.unit is None else F.pmod(self.unit, F.lit(N_GROUPS)).cast("short"),
        }
        columns = {name: column for name, column in known.items() if column is not None} | columns
        rules = [*rules, Rule(_as_scanned(experiment), "The input changed between two reads,", CHANGED)]
        with snapshot(self.df, experiment.n_rows, columns | self.adjustment, rules, prepare) as rows:
            return Measures(count(rows, len(experiment.arms), experiment.binary), experiment.arms, self.level)
