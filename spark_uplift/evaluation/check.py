"""Looking at an experiment before any model is trained on it."""

from collections.abc import Sequence
from typing import Any

from spark_uplift.evaluation.measures import Measures
from spark_uplift.evaluation.results import ExperimentCheck, Ids
from spark_uplift.evaluation.study import Study, given_roles
from spark_uplift.settings import USUAL_LEVEL, Roles, checked_setting
from spark_uplift.tables.expressions import Plain
from spark_uplift.tables.frames import as_table
from spark_uplift.tables.table import Table

_FEW_EVENTS = 30


def check_experiment(
    df: Any,
    treatment_col: str = Roles.treatment_col,
    outcome_col: str = Roles.outcome_col,
    control: Any = None,
    *,
    feature_cols: Sequence[str] | None = None,
    adjust_cols: Sequence[str] | None = None,
    categorical_cols: Sequence[str] | None = None,
    id_col: str | None = None,
    weight_col: str | None = None,
    propensity_col: str | None = None,
    randomized: bool = False,
    higher_is_better: bool = True,
    adjust: bool = True,
    interval: float = USUAL_LEVEL,
) -> ExperimentCheck:
    """Count the arms and their events, and estimate each treatment's average effect.

    With `feature_cols`, also test that they do not predict the arm. Where they do, or with `adjust_cols`, the
    effects are adjusted, unless `adjust` is false. With `id_col`, also count repeated ids. The other arguments
    mean what they do for the estimators.
    """
    given = given_roles(
        treatment_col=treatment_col,
        outcome_col=outcome_col,
        control=control,
        id_col=id_col,
        weight_col=weight_col,
        propensity_col=propensity_col,
        feature_cols=feature_cols,
        adjust_cols=adjust_cols,
        categorical_cols=categorical_cols,
        randomized=randomized,
        higher_is_better=higher_is_better,
    )
    roles, level = Roles(**given), checked_setting("interval", interval)
    table = as_table(df, roles.column_roles)
    with table.progress("check_experiment") as progress:
        study = Study(table, roles, level, progress, adjust)
        return summarise(study, study.measure(None), _count_ids(study) if id_col else None)


def _count_ids(study: Study) -> Ids:
    def ids_and_repeats(ids: Table) -> tuple[int, int]:
        (group,) = ids.totals(None, {"copies": Plain("copies")}, 1).values()
        return group.n_rows, group.n_rows - group.totals["copies"].n_flags

    table, reads = study.table, study.experiment.reads
    by_arm = table.distinct({"id": reads["id"], "arm": reads["arm"]}).select(["id"])
    in_several_arms = ids_and_repeats(by_arm.distinct({"id": Plain("id")}))[1]
    return Ids(*ids_and_repeats(table.distinct({"id": reads["id"]})), in_several_arms)


def summarise(study: Study, measures: Measures, ids: Ids | None) -> ExperimentCheck:
    roles, balance, arms = study.roles, study.balance, measures.arm_table()
    notes = list(filter(None, study.notes(measures, arms)))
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
            f"Arm {arms['events'].idxmin()!r} has {arms['events'].min():,} rows where "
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
        adjusted=study.adjustment is not None,
        notes=notes,
        higher_is_better=roles.higher_is_better,
    )
