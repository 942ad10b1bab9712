"""Judging a score on an experiment that it has not seen."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from spark_uplift.errors import InputError
from spark_uplift.evaluation.check import summarise
from spark_uplift.evaluation.measures import Measures
from spark_uplift.evaluation.offers import Offers, action_rule, fold_rule, true_effects
from spark_uplift.evaluation.policies import Policies
from spark_uplift.evaluation.results import Evaluation
from spark_uplift.evaluation.study import Study, given_roles
from spark_uplift.evaluation.verdict import find_doubt, lost_facts_note
from spark_uplift.experiment.arms import arm_name
from spark_uplift.experiment.holdout import PLANNED, refuse_earlier_arms
from spark_uplift.policy.effects import (
    Effects,
    ScoreColumns,
    column_names,
    direction,
    measure_roles,
    model_facts,
    prefix_of,
    uses_arm_uplift,
)
from spark_uplift.policy.prices import Amount, AmountByArm, Prices, refuse_recorded_cost
from spark_uplift.settings import USUAL_LEVEL, Roles, checked_setting, checked_value, column_roles
from spark_uplift.tables.frames import as_table
from spark_uplift.tables.table import Table

TRAINING_ROWS = "These are the rows that the model was trained on, so every figure flatters it."
_FIRST_FOLD = "The segments are those of the first fold alone: its outcomes shaped every other fold's scores."


def evaluate(
    scored: Any,
    treatment_col: str | None = None,
    outcome_col: str | None = None,
    control: Any = None,
    score_col: ScoreColumns = "uplift",
    *,
    compare_col: ScoreColumns | None = None,
    feature_cols: Sequence[str] | None = None,
    adjust_cols: Sequence[str] | None = None,
    categorical_cols: Sequence[str] | None = None,
    id_col: str | None = None,
    weight_col: str | None = None,
    propensity_col: str | None = None,
    value: Amount | None = None,
    cost: AmountByArm | None = None,
    conversion_cost: AmountByArm | None = None,
    action_col: str | None = None,
    fold_col: str | None = None,
    randomized: bool | None = None,
    higher_is_better: bool | None = None,
    adjust: bool = True,
    interval: float = USUAL_LEVEL,
    currency: str = "",
    labels: Mapping[Any, str] | None = None,
) -> Evaluation:
    """Say whether to target by a score, treat everyone or treat nobody, and measure how well the score ranks.

    Args:
        scored: Held-out rows of the experiment, with a score.
        treatment_col, outcome_col, control, feature_cols, adjust_cols, categorical_cols, id_col: As for the
            estimators. Each defaults to what the model behind the score used. Features serve to check balance
            and to describe segments.
        randomized: True makes a feature that predicts the arm an error.
        higher_is_better: False for an outcome such as churn. A model's scores tell it by themselves.
        score_col: The predicted change in the outcome, or a dict of such columns by treatment. Any column in the
            same order serves for the ranking's metrics.
        compare_col: A rival score, to compare on the same rows.
        weight_col, propensity_col: Row weights; the known probability of the arm that the row received.
            These too default to the model's, if the frame has those columns.
        value, cost, conversion_cost: As for `allocate`. With any of them, all advice is by net gain.
        action_col: Actions to judge, such as `allocate`'s, in place of treating where a gain is predicted.
        fold_col: The fold of each row, if the scores were made out of fold. `cross_predict`'s tell it.
        adjust: Correct for assignment that is not random, or withhold the verdict where that cannot be
            done. False takes the assignment on trust.
        interval: The level of every interval.
        currency: Such as "$" or "EUR", for the text and the report.
        labels: Your own words for them to use, by the name of a column or an arm. "rows" is what a row is.
    """
    column_names([score_col, compare_col, action_col, fold_col])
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
    given = {name: checked_setting(name, role) for name, role in given.items()}
    level, prices = checked_setting("interval", interval), (value, cost, conversion_cost)
    currency, words = checked_value("currency", currency, str, (), None), _checked_labels(labels or {})
    roles = column_roles(given) | measure_roles(score_col, compare_col, *prices)
    table = as_table(scored, roles | ({action_col: "arm"} if action_col else {}))
    # Rules give actions, and no score.
    lacks_score = score_col == "uplift" and not table.has("uplift")
    if lacks_score and table.has("action") and model_facts(table, "action"):
        action_col = action_col or "action"
    if lacks_score:
        score_col = PLANNED if table.has(PLANNED) else action_col or score_col
    fold_col = fold_col or known_folds(table, score_col)
    with table.progress("evaluate") as progress:
        study = Study(table, model_roles(table, given, score_col, adjust), level, progress, adjust)
        if not (treatment_col or action_col or study.from_holdout):
            refuse_earlier_arms(table, study.roles.treatment_col)
        study.from_holdout &= (
            not fold_col
        )  # Scores learned from the campaign itself are judged as any others.
        action_col = _judged_actions(study, action_col)
        score_col = action_col if action_col and lacks_score else score_col
        outputs = [score_col, compare_col, action_col, fold_col]
        offers = _offers(study, score_col, compare_col, action_col, fold_col, prices)
        measures = study.measure(offers, describe=True)
        doubt = find_doubt(study, offers, measures, outputs) if adjust else None
        result = _result(study, measures, doubt, score_col, compare_col, action_col)
        if adjust and not doubt and (note := lost_facts_note(study, outputs)):
            warnings.warn(note, stacklevel=2)
            result.notes.insert(0, note)
        return replace(result, currency=currency, experiment=replace(result.experiment, labels=words))


def known_folds(table: Table, score_col: ScoreColumns) -> str | None:
    """The column of folds that `cross_predict` added. In a text file, only its name is left to go by."""
    facts, usual = model_facts(table, score_col), f"{prefix_of(table, score_col)}fold"
    return (
        facts.get("fold_col")
        if facts or not (uses_arm_uplift(table, score_col) and table.has(usual))
        else usual
    )


def _judged_actions(study: Study, action_col: str | None) -> str | None:
    is_treatment = (action_col or "").casefold() == study.roles.treatment_col.casefold()
    if study.from_holdout and (is_treatment or action_col is None):
        return PLANNED
    if is_treatment:
        raise InputError(
            f"{action_col!r} is the treatment_col, so it cannot be the action_col. Actions are judged on rows whose "
            "arm was left to chance: an experiment, or what allocate gave with a holdout."
        )
    return action_col


def _checked_labels(labels: Any) -> dict[str, str]:
    if not isinstance(labels, Mapping):
        raise InputError(f"labels must be a dict, such as {{'rows': 'customers'}}, not {labels!r}.")
    return {
        arm_name(name): checked_value("Each of labels", own, str, (), None) for name, own in labels.items()
    }


def _among(arms: Sequence[str], given: Any) -> Any:
    return (
        {arm: own for arm, own in given.items() if arm_name(arm) in arms}
        if isinstance(given, Mapping)
        else given
    )


def _offers(
    study: Study,
    score_col: ScoreColumns,
    compare_col: ScoreColumns | None,
    action_col: str | None,
    fold_col: str | None,
    given_prices: tuple[Any, ...],
) -> Offers:
    table, arms, higher_is_better = study.table, study.experiment.arms, study.roles.higher_is_better
    if study.from_holdout:  # The plan may have had no use for some treatment.
        score_col, given_prices = _among(arms, score_col), tuple(_among(arms, own) for own in given_prices)
    score = None if score_col == action_col else Effects.of(table, score_col, arms[1:], higher_is_better)
    prices, (value, cost, conversion_cost) = None, given_prices
    if any(price is not None for price in given_prices):
        value, cost = 1.0 if value is None else value, 0.0 if cost is None else cost
        prices = Prices.of(table, arms, value, cost, conversion_cost, prefix_of(table, score_col))
        refuse_recorded_cost(table, study.roles.treatment_col, arms, cost, conversion_cost)
    return Offers(
        study.experiment,
        score,
        score and true_effects(table, study.experiment, score),
        None
        if compare_col is None
        else Effects.of(table, compare_col, arms[1:], direction(table, compare_col, higher_is_better)),
        prices,
        None if action_col is None else action_rule(table, arms, action_col),
        None if fold_col is None else fold_rule(table, fold_col),
        1 if higher_is_better else -1,
        study.from_holdout,
    )


def model_roles(table: Table, given: dict[str, Any], score_col: ScoreColumns, adjust: bool = True) -> Roles:
    """The roles that were given, and for the rest those of the model behind the score."""
    facts = model_facts(table, score_col)
    known: dict[str, Any] = {role: facts[role] for role in ("treatment_col", "outcome_col") if role in facts}
    if "arms" in facts:
        known["control"] = facts["arms"][0]
    for role in ("id_col", "weight_col", "propensity_col"):
        if role in facts and table.has(facts[role]):
            known[role] = facts[role]
    if table.has(PLANNED) and not table.has(known.get("treatment_col", Roles.treatment_col)):
        given = {"treatment_col": "action"} | given  # A campaign with a holdout is its own experiment.
    if given.get("treatment_col", "").casefold() not in ("", facts.get("treatment_col", "").casefold()):
        known.pop("propensity_col", None)  # It describes another assignment.
    known |= given
    known["higher_is_better"] = direction(table, score_col, given.get("higher_is_better"))
    learned, judged = facts.get("outcome_col", ""), known.get("outcome_col", "")
    if (
        learned.casefold() != judged.casefold()
        and facts.get("higher_is_better") is False
        and "higher_is_better" not in given
    ):
        raise InputError(
            f"The model learned {learned!r}, where lower is better. Set higher_is_better to false if the same "
            f"holds for {judged!r}. If not, give score_col a column of predicted changes in that outcome."
        )
    # The model may have learned another outcome, and the frame may have lost columns since.
    taken = {
        known.get(role, "").casefold()
        for role in ("treatment_col", "outcome_col", "id_col", "propensity_col")
    }
    usable = {name.casefold() for name in table.names} - taken
    for role in ("feature_cols", "adjust_cols")[: 1 + adjust]:
        known.setdefault(role, [name for name in facts.get(role, ()) if name.casefold() in usable])
    usable = {name.casefold() for name in [*known["feature_cols"], *known.get("adjust_cols", ())]}
    known.setdefault(
        "categorical_cols", [name for name in facts.get("categorical_cols", ()) if name.casefold() in usable]
    )
    roles = Roles(**known)
    for name in column_names([score_col]):
        if name.casefold() in (roles.treatment_col.casefold(), roles.outcome_col.casefold()):
            raise InputError(f"{name!r} is the treatment or the outcome, so it cannot be the score_col.")
    return roles


def _on_training_rows(study: Study, measures: Measures, score_col: ScoreColumns) -> bool:
    facts, survey = model_facts(study.table, score_col), measures.counts.survey
    if facts.get("arms") != list(study.experiment.arms) or facts.get("training_rows") != survey.rows.tolist():
        return False
    if facts["outcome_col"].casefold() != study.roles.outcome_col.casefold():
        return len(set(facts["training_rows"])) > 1  # Equal arms may be so by design.
    means = zip(facts["training_outcomes"], survey.plain_means.tolist(), strict=True)
    return all(math.isclose(trained, found, rel_tol=1e-8, abs_tol=1e-300) for trained, found in means)


def _result(
    study: Study,
    measures: Measures,
    doubt: str | None,
    score_col: ScoreColumns,
    compare_col: ScoreColumns | None,
    action_col: str | None,
) -> Evaluation:
    counted = measures.counts.survey.names
    experiment = summarise(study, measures, None)
    notes = list(experiment.notes)
    if on_training_rows := _on_training_rows(study, measures, score_col):
        notes.insert(0, TRAINING_ROWS)
        warnings.warn(f"{TRAINING_ROWS} Hold some out with train_test_split.", stacklevel=3)
    if len(study.experiment.arms) > 2 and "score_offer" not in counted:
        notes.append("The score does not tell the treatments apart, so they are pooled against the control.")
    if study.segments and "fold" in counted:
        notes.append(_FIRST_FOLD)
    if doubt is None and measures.is_too_small():
        doubt = "there are fewer than ten treated rows, control rows or ids that carry weight."
    elif doubt is None and measures.lacks_events():
        doubt = (
            f"{study.roles.outcome_col!r} varies in too few rows. At its overall rate, the treated or the control "
            "rows would have fewer than ten events. Use more rows, or a commoner outcome."
        )
    policies = Policies(measures, has_blankets=not study.from_holdout)
    recommendation, best, gain = policies.advice
    return Evaluation(
        recommendation="undecided" if doubt or on_training_rows else recommendation,
        best_blanket=study.experiment.arms[best],
        gain_over_blanket=gain.value,
        gain_interval=(gain.lower, gain.upper),
        actions=policies.actions(),
        beats_random=doubt is None and measures.beats_random(),
        doubt=doubt,
        on_training_rows=on_training_rows,
        from_holdout=study.from_holdout,
        experiment=experiment,
        score=", ".join(column_names([score_col])),
        rival=", ".join(column_names([compare_col])) or None,
        action_col=action_col,
        currency="",
        metrics=measures.metrics(),
        curve=measures.curve(),
        rival_curve=measures.curve("rival") if "rival" in counted else None,
        deciles=measures.deciles(),
        calibration=None if score_col == action_col else measures.calibration(),
        importances=model_facts(study.table, score_col).get("importances", {}),
        policies=policies.table(),
        segments=None if study.segments is None else measures.segments(study.segments.described),
        profit=policies.profit() if "dearest" in counted else None,
        comparison=pd.concat([measures.comparison(), policies.comparison()]) if "rival" in counted else None,
        true_error=measures.true_error() if "truth" in counted else None,
        qini_error_bound=measures.qini_error_bound(),
        notes=notes,
    )
