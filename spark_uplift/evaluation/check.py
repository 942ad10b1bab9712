"""Looking at an experiment before any model is trained on it."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_uplift.errors import require_frame
from spark_uplift.evaluation.arguments import checked_roles
from spark_uplift.evaluation.results import ExperimentCheck, Ids
from spark_uplift.evaluation.study import Roles, Study
from spark_uplift.settings import USUAL_LEVEL, Settings, checked_setting
from spark_uplift.spark.columns import find_column
from spark_uplift.spark.session import plain_errors

_FEW_EVENTS = 30


@plain_errors()
def check_experiment(
    df: DataFrame,
    treatment_col: str = Settings.treatment_col,
    outcome_col: str = Settings.outcome_col,
    control: Any = None,
    *,
    feature_cols: Sequence[str] | None = None,
    categorical_cols: Sequence[str] | None = None,
    id_col: str | None = None,
    weight_col: str | None = None,
    propensity_col: str | None = None,
    adjust: bool = True,
    interval: float = USUAL_LEVEL,
) -> ExperimentCheck:
    """Count the arms and their events, and estimate each treatment's average effect.

    With `feature_cols`, also test that no feature predicts the arm; where one does, the effects are
    adjusted for the features unless `adjust` is false. With `id_col`, also count repeated ids. The other
    arguments mean what they do for the estimators.
    """
    require_frame("check_experiment", df)
    roles = checked_roles(
        treatment_col=treatment_col,
        outcome_col=outcome_col,
        control=control,
        id_col=id_col,
        weight_col=weight_col,
        propensity_col=propensity_col,
        feature_cols=feature_cols,
        categorical_cols=categorical_cols,
    )
    study = Study.of(df, Roles(**roles), checked_setting("interval", interval))
    balance = study.balance(study.sample())
    study = study.adjusted_for(balance) if adjust else study
    return summarise(study, study.measure({}, []).arm_table(), balance, _count_ids(study))


def _count_ids(study: Study) -> Ids | None:
    if study.roles.id_col is None:
        return None
    arm = study.experiment.arm
    by_id = study.df.groupBy(find_column(study.df, study.roles.id_col)[0].alias("id")).agg(
        (F.count(F.lit(1)) > 1).alias("repeated"), (F.min(arm) < F.max(arm)).alias("mixed")
    )
    counts = (F.count(F.when(condition, 1)) for condition in (F.lit(True), F.col("repeated"), F.col("mixed")))
    return Ids(*by_id.agg(*counts).collect()[0])


def summarise(
    study: Study, arms: pd.DataFrame, balance: pd.DataFrame | None, ids: Ids | None
) -> ExperimentCheck:
    roles, notes = study.roles, list(study.notes)
    if balance is not None and not balance["balanced"].all() and not study.adjustment:
        advice = (
            "It must be the probability of the arm that the row received. " if roles.propensity_col else ""
        )
        weighted = f", even when weighted by {roles.propensity_col!r}" if roles.propensity_col else ""
        notes.append(
            f"The arms differ in {balance.index[0]!r}{weighted}. {advice}The figures are not adjusted for "
            "that, and may be biased."
        )
    if arms["events"].min() < _FEW_EVENTS:
        notes.append(
            f"Arm {arms['events'].idxmin()!r} has only {arms['events'].min():,} rows where "
            f"{roles.outcome_col!r} is not zero, so the intervals are rough."
        )
    if ids is not None and ids.in_several_arms:
        notes.append(
            f"{ids.in_several_arms:,} values of {roles.id_col!r} appear in more than one arm. If that is the "
            "unit that was randomized, look for a faulty join or overlapping campaigns."
        )
    return ExperimentCheck(
        outcome=roles.outcome_col,
        binary=study.experiment.binary,
        level=study.level,
        arms=arms,
        balance=balance,
        ids=ids,
        adjusted=bool(study.adjustment),
        notes=notes,
    )
