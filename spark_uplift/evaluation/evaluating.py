"""Judging a score on an experiment that it has not seen."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
from pyspark.sql import DataFrame

from spark_uplift.errors import InputError, listing
from spark_uplift.evaluation import scores
from spark_uplift.evaluation.arguments import checked_level
from spark_uplift.evaluation.balance import CLEAR, balance_table, follows_treatment
from spark_uplift.evaluation.checking import summarise
from spark_uplift.evaluation.describing import describe
from spark_uplift.evaluation.measuring import Measures
from spark_uplift.evaluation.results import Evaluation
from spark_uplift.evaluation.sampling import SCALAR_TYPES
from spark_uplift.evaluation.scores import Amount, AmountByArm, ScoreColumns
from spark_uplift.evaluation.study import Roles, Study
from spark_uplift.evaluation.targeting import Targeting

_MODEL_OUTPUT = ("uplift", "best_arm", "leaf", "uplift_lower", "uplift_upper", "uplift_base", "action")
_MOST_UNNAMED = 200
_NAME_THE_CAUSES = "Give feature_cols (the columns known before the treatment) or propensity_col."
TRAINING_ROWS = "These are the rows that the model was trained on, so every figure flatters it."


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
    interval: float = 0.95,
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
        value, cost, conversion_cost: As for `allocate`. Any of them adds profit to the result.
        action_col: Actions to judge, such as `allocate`'s, in place of treating where a gain is predicted.
        adjust: Correct for assignment that is not random, or withhold the verdict where that cannot be
            done. False takes the assignment on trust.
        interval: The level of every interval.
    """
    roles = Roles(
        treatment_col=treatment_col or "",
        outcome_col=outcome_col or "",
        control=control,
        id_col=id_col,
        weight_col=weight_col,
        propensity_col=propensity_col,
        feature_cols=feature_cols or (),
        categorical_cols=categorical_cols or (),
    )
    study, targeting = open_study(scored, roles, score_col, checked_level(interval))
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
    sample = study.sample(study.roles.feature_cols, averaged)
    segments = None
    if sample is not None and (described := describe(sample, arms[1:])) is not None:
        segments, targeting.columns["segment"] = described
    balance = study.balance(sample)
    study, measures = measure(study, targeting, balance, adjust)
    doubt = (
        _doubt(study, targeting, measures, balance, [score_col, compare_col, action_col]) if adjust else None
    )
    return _result(study, measures, balance, segments, doubt, score_col, compare_col)


def open_study(
    scored: DataFrame, roles: Roles, score_col: ScoreColumns, level: float
) -> tuple[Study, Targeting]:
    """Fill in the roles from the model behind the score, and check the experiment."""
    facts = scores.model_facts(scored, score_col)
    roles = replace(
        roles,
        treatment_col=roles.treatment_col or facts.get("treatment_col", "treatment"),
        outcome_col=roles.outcome_col or facts.get("outcome_col", "outcome"),
    )
    for name in _names([score_col]):
        if name.casefold() in (roles.treatment_col.casefold(), roles.outcome_col.casefold()):
            raise InputError(f"{name!r} is the treatment or the outcome, so it cannot be the score_col.")
    if roles.control is None and "arms" in facts:
        roles = replace(roles, control=facts["arms"][0])
    if roles.id_col is None and facts.get("id_col") and scores.has_column(scored, facts["id_col"]):
        roles = replace(roles, id_col=facts["id_col"])
    if not roles.feature_cols:
        # The model may have learned another outcome, and the frame may have lost columns since.
        taken = {name.casefold() for name in _names([roles.outcome_col, roles.id_col, roles.propensity_col])}
        usable = {name.casefold() for name in scored.columns} - taken
        features, categorical = (
            [name for name in facts.get(key) or () if name.casefold() in usable]
            for key in ("feature_cols", "categorical_cols")
        )
        roles = replace(roles, feature_cols=features, categorical_cols=roles.categorical_cols or categorical)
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


def _names(given: Sequence[ScoreColumns | None]) -> list[str]:
    return [name for one in given if one for name in ([one] if isinstance(one, str) else one.values())]


def _doubt(
    study: Study,
    targeting: Targeting,
    measures: Measures,
    balance: pd.DataFrame | None,
    outputs: Sequence[ScoreColumns | None],
) -> str | None:
    """Why no verdict can be given, if there is visible confounding that was not corrected."""
    roles, score_is_balanced = study.roles, measures.score_balance() >= CLEAR
    if roles.propensity_col:
        if score_is_balanced and (balance is None or balance["balanced"].all()):
            return None
        return (
            f"the arms are not alike even when weighted by {roles.propensity_col!r}. It must be the "
            "probability of the arm that the row received."
        )
    if study.adjustment:
        if score_is_balanced or _explains_score(study, outputs[0]):
            return None
        return (
            "the score predicts the arm in a way that the features do not explain. List all in feature_cols."
        )
    if not score_is_balanced:
        return f"the score predicts the arm, so assignment was not random. {_NAME_THE_CAUSES}"
    if not roles.feature_cols and measures.beats_random():
        return _doubt_from_unnamed(study, targeting, outputs)
    return None


def _explains_score(study: Study, score_col: Any) -> bool:
    """Whether the score is a function of the features that were adjusted for."""
    used = scores.model_facts(study.df, score_col).get("feature_cols")
    return bool(used) and {name.casefold() for name in used or ()} <= {
        name.casefold() for name in study.roles.feature_cols
    }


def _doubt_from_unnamed(
    study: Study, targeting: Targeting, outputs: Sequence[ScoreColumns | None]
) -> str | None:
    """Look for confounding in columns whose role is unknown.

    A column that differs between the arms may be a cause of the assignment or a result of it, so the
    figures are never adjusted for one. But a verdict that would not survive the adjustment is withheld.
    """
    roles = study.roles
    named = _names([*outputs, roles.treatment_col, roles.outcome_col, roles.id_col, roles.weight_col])
    taken, folded = (
        {*map(str.casefold, named), *_MODEL_OUTPUT},
        [name.casefold() for name in study.df.columns],
    )
    names = [
        field.name
        for field, name in zip(study.df.schema.fields, folded, strict=True)
        if isinstance(field.dataType, SCALAR_TYPES) and name not in taken and folded.count(name) == 1
    ]
    sample = study.sample(names[:_MOST_UNNAMED])
    if sample is None:
        return None
    possible_causes = {
        feature.name: values
        for feature, values in zip(sample.features, sample.values, strict=True)
        if not follows_treatment(values, sample.rows) and "propensity" not in feature.name.casefold()
    }
    if not possible_causes:
        return None
    names, n_arms = list(possible_causes), len(study.experiment.arms)
    balance = balance_table(names, list(possible_causes.values()), sample.rows, n_arms)
    if balance["balanced"].all():
        return None
    trial = replace(study, roles=replace(roles, feature_cols=names)).adjusted_for(balance)
    if trial.measure(targeting.columns, targeting.rules).beats_random():
        return None
    return (
        f"the arms differ in {listing(balance.index[~balance['balanced']], 5)}, and that could explain the "
        f"score's lead. {_NAME_THE_CAUSES} If the treatment caused those differences, set adjust to false."
    )


def _on_training_rows(study: Study, measures: Measures, score_col: ScoreColumns) -> bool:
    facts, survey = scores.model_facts(study.df, score_col), measures.counts.survey
    if facts.get("arms") != list(study.experiment.arms) or facts.get("training_rows") != survey.rows.tolist():
        return False
    if facts["outcome_col"].casefold() != study.roles.outcome_col.casefold():
        return len(set(facts["training_rows"])) > 1  # Equal arms may be so by design.
    means = zip(facts["training_outcomes"], survey.plain_means.tolist(), strict=True)
    return all(math.isclose(trained, found, rel_tol=1e-9, abs_tol=1e-300) for trained, found in means)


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
        warnings.warn(f"{TRAINING_ROWS} Hold some out with train_test_split.", stacklevel=3)
    if len(study.experiment.arms) > 2 and "score_offer" not in counted:
        notes.append("The score does not tell the treatments apart, so they are pooled against the control.")
    if doubt is None and measures.is_too_small():
        doubt = "there are fewer than ten treated rows, control rows or ids."
    return Evaluation(
        beats_random=doubt is None and measures.beats_random(),
        doubt=doubt,
        on_training_rows=on_training_rows,
        experiment=experiment,
        score=", ".join(_names([score_col])),
        rival=", ".join(_names([compare_col])) or None,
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
