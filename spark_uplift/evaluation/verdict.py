"""When to withhold the verdict: assignment is visibly not random, and that was not corrected."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spark_uplift.errors import InputError, listing
from spark_uplift.evaluation.balance import CLEAR, follows_treatment
from spark_uplift.evaluation.measures import Measures
from spark_uplift.evaluation.offers import Offers
from spark_uplift.evaluation.policies import Policies
from spark_uplift.evaluation.study import Study
from spark_uplift.experiment.holdout import HELD_OUT, PLANNED, PROBABILITY
from spark_uplift.policy.effects import ScoreColumns, column_names, model_facts, model_output, uses_arm_uplift
from spark_uplift.tables.expressions import Plain
from spark_uplift.tables.table import SCALAR_KINDS

_MOST_UNNAMED = 200
_ALLOCATED = ("action", "net_gain", PLANNED, HELD_OUT, PROBABILITY)
_MOST_CHARACTERS = 100  # Of an unnamed column's values, which may be whole documents.
_TOLERABLE_GAP = 0.03  # Between the arms' shares of a part of the ranking, after adjustment.
_NAME_THE_CAUSES = "Give feature_cols (the columns known before the treatment) or propensity_col."


def find_doubt(
    study: Study,
    offers: Offers,
    measures: Measures,
    outputs: Sequence[ScoreColumns | None],
) -> str | None:
    """The reason, if there is one. `outputs` are the score's columns, and then any others from models."""
    roles, score_is_balanced = study.roles, measures.score_balance() >= CLEAR
    if roles.propensity_col:
        if score_is_balanced and (study.balance is None or study.balance["balanced"].all()):
            return None
        return (
            f"the arms are not alike even when weighted by {roles.propensity_col!r}. It must be the "
            "probability of the arm that the row received."
        )
    if lost := [
        name
        for name in model_facts(study.table, outputs[0] or "").get("adjust_cols", ())
        if not (study.table.has(name) or study.from_holdout)
    ]:
        return f"the model was adjusted for {listing(lost)}, which these rows lack. Keep that in the table."
    if study.adjustment:
        # With enough rows, any estimated propensity is measurably off. The baseline makes up for a little.
        slight = np.abs(measures.score_gap.value).max() <= _TOLERABLE_GAP
        if score_is_balanced or (slight and _features_explain(study, outputs[0] or "")):
            return None
        return (
            "the score predicts the arm even after adjusting for the features. Add the missing causes of "
            "assignment to feature_cols, or leave out the rows that could never get one of the arms."
        )
    if not score_is_balanced:
        return f"the score predicts the arm, so assignment was not random. {_NAME_THE_CAUSES}"
    if not roles.feature_cols and (claims := _claims(measures)):
        return _doubt_from_unnamed(study, offers, outputs, claims)
    return None


def _claims(measures: Measures) -> set[str]:
    """What would be said with confidence."""
    return {Policies(measures).advice.recommendation, *["beats_random"] * measures.beats_random()} - {
        "undecided"
    }


def _features_explain(study: Study, score_col: ScoreColumns) -> bool:
    """False if the model is known to use a feature that was not adjusted for."""
    used = model_facts(study.table, score_col).get("feature_cols", ())
    return set(map(str.casefold, used)) <= set(map(str.casefold, study.roles.feature_cols or ()))


def _unnamed_columns(study: Study, outputs: Sequence[ScoreColumns | None]) -> list[str]:
    roles, folded = study.roles, [name.casefold() for name in study.table.names]
    named = column_names([*outputs, roles.treatment_col, roles.outcome_col, roles.id_col, roles.weight_col])
    taken = {*map(str.casefold, named), *model_output(study.table), *_ALLOCATED}
    return [
        exact
        for exact, name in zip(study.table.names, folded, strict=True)
        # The propensity of the arm received gives the arm away, without being a cause of it.
        if name not in taken and "propensity" not in name and folded.count(name) == 1
        if study.table.field(exact).kind in SCALAR_KINDS
    ]


def _with_features(study: Study, names: list[str]) -> Study:
    trial = Study(
        study.table,
        replace(study.roles, feature_cols=names, adjust_cols=None, categorical_cols=None, randomized=False),
        study.level,
        study.progress,
    )
    for position, column in enumerate(trial.experiment.columns):
        if column.kind == "string":
            trial.experiment.reads[f"c{position}"] = Plain(column.name, _MOST_CHARACTERS)
    return trial


def _uneven_unnamed(study: Study, outputs: Sequence[ScoreColumns | None]) -> tuple[Study, list[str]]:
    """A study of the columns whose role is unknown, and those in which the arms differ."""
    if not (unnamed := _unnamed_columns(study, outputs)[:_MOST_UNNAMED]):
        return study, []
    sample, _, bins = (trial := _with_features(study, unnamed)).sampled
    causes = [name for name, own in zip(unnamed, bins, strict=True) if not follows_treatment(own, sample)]
    balance = (trial := trial if causes == unnamed else _with_features(study, causes)).balance
    return trial, [] if balance is None else balance.index[~balance["balanced"]].tolist()


def lost_facts_note(study: Study, outputs: Sequence[ScoreColumns | None]) -> str | None:
    """For a model's scores that do not say what it was adjusted for, as after a merge or in a CSV file."""
    score_col, roles = outputs[0] or "", study.roles
    if model_facts(study.table, score_col) or not uses_arm_uplift(study.table, score_col):
        return None
    uneven = [] if roles.adjust_cols or roles.propensity_col else _uneven_unnamed(study, outputs)[1]
    if uneven := [name for name in uneven if name not in (roles.feature_cols or ())]:
        return (
            f"The arms differ in {listing(uneven, 5)}, and these scores do not say what their model corrected for. "
            "If that was known before the treatment, the figures are biased: give it in adjust_cols."
        )
    return None


def _doubt_from_unnamed(
    study: Study, offers: Offers, outputs: Sequence[ScoreColumns | None], claims: set[str]
) -> str | None:
    """Look for confounding in columns whose role is unknown.

    A column that differs between the arms may be a cause of the assignment or a result of it, so the
    figures are never adjusted for one. But a verdict that would not survive the adjustment is withheld.
    """
    trial, uneven = _uneven_unnamed(study, outputs)
    if not uneven:
        return None
    try:
        if claims <= _claims(trial.measure(offers)):
            return None
    except InputError:  # The columns determine the arm, so nothing can be ruled out.
        pass
    return (
        f"the arms differ in {listing(uneven, 5)}, and that could explain the "
        f"result. {_NAME_THE_CAUSES} If the treatment caused those differences, set adjust to false."
    )
