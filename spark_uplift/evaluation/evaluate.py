"""Judging a score on an experiment that it has not seen."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import pandas as pd
from pyspark.sql import DataFrame

from spark_uplift.errors import InputError, require_frame
from spark_uplift.evaluation import scores
from spark_uplift.evaluation.arguments import checked_roles
from spark_uplift.evaluation.check import summarise
from spark_uplift.evaluation.confounding import find_doubt
from spark_uplift.evaluation.measures import Measures
from spark_uplift.evaluation.offers import Targeting
from spark_uplift.evaluation.results import Evaluation
from spark_uplift.evaluation.scores import Amount, AmountByArm, ScoreColumns
from spark_uplift.evaluation.segments import describe
from spark_uplift.evaluation.study import Roles, Study
from spark_uplift.settings import USUAL_LEVEL, checked_setting
from spark_uplift.spark.session import plain_errors

TRAINING_ROWS = "These are the rows that the model was trained on, so every figure flatters it."


@plain_errors()
def evaluate(
    scored: DataFrame,
    treatment_col: str | None = None,
    outcome_col: str | None = None,
    control: Any = None,
    score_col: ScoreColumns = "uplift",
    *,
    compare_col: ScoreColumns | None = None,
    feature_cols: Sequence[str] | None = None,
    categorical_cols: Sequence[str] | None = None,
    id_col: str | None = None,
    weight_col: str | None = None,
    propensity_col: str | None = None,
    value: Amount | None = None,
    cost: AmountByArm | None = None,
    conversion_cost: AmountByArm | None = None,
    action_col: str | None = None,
    adjust: bool = True,
    interval: float = USUAL_LEVEL,
) -> Evaluation:
    """Measure how well a score ranks the rows of an experiment by the effect of treating them.

    Args:
        scored: Held-out rows of the experiment, with a score.
        treatment_col, outcome_col, control, feature_cols, categorical_cols, id_col: As for the estimators.
            Each defaults to what the model behind the score used. Features serve to check balance and to
            describe segments.
        score_col: Any column where higher means "treat first", or a dict of such by treatment.
        compare_col: A rival score, to compare on the same rows.
        weight_col, propensity_col: Row weights; the known probability of the arm that the row received.
            These too default to the model's, if the frame has those columns.
        value, cost, conversion_cost: As for `allocate`. Any of them adds profit to the result.
        action_col: Actions to judge, such as `allocate`'s, in place of treating where a gain is predicted.
        adjust: Correct for assignment that is not random, or withhold the verdict where that cannot be
            done. False takes the assignment on trust.
        interval: The level of every interval.
    """
    require_frame("evaluate", scored)
    outputs = [score_col, compare_col, action_col]
    scores.column_names(outputs)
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
    study, targeting = open_study(scored, roles, score_col, checked_setting("interval", interval))
    targeting.add_truth()
    if compare_col is not None:
        targeting.add_rival(compare_col)
    arms = study.experiment.arms
    if any(price is not None for price in (value, cost, conversion_cost)):
        value, cost = 1.0 if value is None else value, 0.0 if cost is None else cost
        targeting.add_prices(scores.read_prices(scored, arms, value, cost, conversion_cost, targeting.rules))
    if action_col is not None:
        targeting.add_actions(action_col)

    averaged = {"score": targeting.columns["score"]}
    if len(targeting.effects) > 1:
        averaged |= {f"effect{i}": effect for i, effect in enumerate(targeting.effects)}
    sample = study.sample(averaged)
    segments = None
    if sample is not None and (described := describe(sample, study.inputs, arms[1:])) is not None:
        segments, targeting.columns["segment"] = described
    balance = study.balance(sample)
    study, measures = measure(study, targeting, balance, adjust)
    doubt = find_doubt(study, targeting, measures, balance, outputs) if adjust else None
    return _result(study, measures, balance, segments, doubt, score_col, compare_col)


def _completed(scored: DataFrame, given: dict[str, Any], facts: dict[str, Any]) -> Roles:
    """The roles that were given, and the model's for the rest."""
    known: dict[str, Any] = {role: facts[role] for role in ("treatment_col", "outcome_col") if role in facts}
    if "arms" in facts:
        known["control"] = facts["arms"][0]
    for role in ("id_col", "weight_col", "propensity_col"):
        if role in facts and scores.has_column(scored, facts[role]):
            known[role] = facts[role]
    if given.get("treatment_col", "").casefold() not in ("", facts.get("treatment_col", "").casefold()):
        known.pop("propensity_col", None)  # It describes another assignment.
    known |= given
    # The model may have learned another outcome, and the frame may have lost columns since.
    taken = {
        known.get(role, "").casefold()
        for role in ("treatment_col", "outcome_col", "id_col", "propensity_col")
    }
    usable = {name.casefold() for name in scored.columns} - taken
    for role in ("feature_cols", "categorical_cols"):
        known[role] = known.get(role) or [name for name in facts.get(role, ()) if name.casefold() in usable]
        usable = {name.casefold() for name in known[role]}
    return Roles(**known)


def open_study(
    scored: DataFrame, given: dict[str, Any], score_col: ScoreColumns, level: float
) -> tuple[Study, Targeting]:
    """Check the experiment. `given` holds the roles that the user set."""
    roles = _completed(scored, given, scores.model_facts(scored, score_col))
    for name in scores.column_names([score_col]):
        if name.casefold() in (roles.treatment_col.casefold(), roles.outcome_col.casefold()):
            raise InputError(f"{name!r} is the treatment or the outcome, so it cannot be the score_col.")
    study = Study.of(scored, roles, level)
    targeting = Targeting(scored, study.experiment)
    targeting.add_score(score_col)
    return study, targeting


def measure(
    study: Study, targeting: Targeting, balance: pd.DataFrame | None, adjust: bool
) -> tuple[Study, Measures]:
    """Count the rows, adjusted if the features or the score predict the arm."""
    study = study.adjusted_for(balance) if adjust else study
    measures = study.measure(targeting.columns, targeting.rules)
    if adjust and (adjusted := study.adjusted(measures.score_balance(), "the score")) is not study:
        return adjusted, adjusted.measure(targeting.columns, targeting.rules)
    return study, measures


def _on_training_rows(study: Study, measures: Measures, score_col: ScoreColumns) -> bool:
    facts, survey = scores.model_facts(study.df, score_col), measures.counts.survey
    if facts.get("arms") != list(study.experiment.arms) or facts.get("training_rows") != survey.rows.tolist():
        return False
    if facts["outcome_col"].casefold() != study.roles.outcome_col.casefold():
        return len(set(facts["training_rows"])) > 1  # Equal arms may be so by design.
    means = zip(facts["training_outcomes"], survey.plain_means.tolist(), strict=True)
    return all(math.isclose(trained, found, rel_tol=1e-8, abs_tol=1e-300) for trained, found in means)


def _result(
    study: Study,
    measures: Measures,
    balance: pd.DataFrame | None,
    segments: pd.DataFrame | None,
    doubt: str | None,
    score_col: ScoreColumns,
    compare_col: ScoreColumns | None,
) -> Evaluation:
    counted = measures.counts.survey.names
    experiment = summarise(study, measures.arm_table(), balance, None)
    notes = list(experiment.notes)
    if on_training_rows := _on_training_rows(study, measures, score_col):
        notes.insert(0, TRAINING_ROWS)
        warnings.warn(f"{TRAINING_ROWS} Hold some out with train_test_split.", stacklevel=4)
    if len(study.experiment.arms) > 2 and "score_offer" not in counted:
        notes.append("The score does not tell the treatments apart, so they are pooled against the control.")
    if doubt is None and measures.is_too_small():
        doubt = "there are fewer than ten treated rows, control rows or ids that carry weight."
    elif doubt is None and measures.lacks_events():
        doubt = (
            f"{study.roles.outcome_col!r} varies in too few rows. At its overall rate, the treated or the control "
            "rows would have fewer than ten events. Use more rows, or a commoner outcome."
        )
    return Evaluation(
        beats_random=doubt is None and measures.beats_random(),
        doubt=doubt,
        on_training_rows=on_training_rows,
        experiment=experiment,
        score=", ".join(scores.column_names([score_col])),
        rival=", ".join(scores.column_names([compare_col])) or None,
        metrics=measures.metrics(),
        curve=measures.curve(),
        rival_curve=measures.curve("rival") if "rival" in counted else None,
        deciles=measures.deciles(),
        policies=measures.policies(),
        segments=None if segments is None else measures.segments(segments),
        profit=measures.profit() if "yield" in counted else None,
        comparison=measures.comparison() if "rival" in counted else None,
        true_error=measures.true_error() if "truth" in counted else None,
        qini_error_bound=measures.qini_error_bound(),
        notes=notes,
    )
