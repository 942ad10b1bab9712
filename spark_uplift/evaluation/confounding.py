"""When to withhold the verdict: assignment is visibly not random, and that was not corrected."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_uplift.bins.features import InputColumn
from spark_uplift.errors import InputError, listing
from spark_uplift.evaluation.balance import CLEAR, balance_table, follows_treatment
from spark_uplift.evaluation.measures import Measures
from spark_uplift.evaluation.offers import Targeting
from spark_uplift.evaluation.scores import MODEL_OUTPUT, ScoreColumns, column_names, model_facts
from spark_uplift.evaluation.study import Study
from spark_uplift.spark.inputs import training_columns

_SCALARS = (T.NumericType, T.BooleanType, T.StringType, T.DateType, T.TimestampType, T.TimestampNTZType)
_MOST_UNNAMED = 200
_MOST_CHARACTERS = 100  # Of an unnamed column's values, which may be whole documents.
_TOLERABLE_GAP = 0.03  # Between the arms' shares of a part of the ranking, after adjustment.
_NAME_THE_CAUSES = "Give feature_cols (the columns known before the treatment) or propensity_col."


def find_doubt(
    study: Study,
    targeting: Targeting,
    measures: Measures,
    balance: pd.DataFrame | None,
    outputs: Sequence[ScoreColumns | None],
) -> str | None:
    """The reason, if there is one. `outputs` are the score's columns, and then any others from models."""
    roles, score_is_balanced = study.roles, measures.score_balance() >= CLEAR
    if roles.propensity_col:
        if score_is_balanced and (balance is None or balance["balanced"].all()):
            return None
        return (
            f"the arms are not alike even when weighted by {roles.propensity_col!r}. It must be the "
            "probability of the arm that the row received."
        )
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
    if not roles.feature_cols and measures.beats_random():
        return _doubt_from_unnamed(study, targeting, outputs)
    return None


def _features_explain(study: Study, score_col: ScoreColumns) -> bool:
    """False if the model is known to use a feature that was not adjusted for."""
    used = model_facts(study.df, score_col).get("feature_cols", ())
    return set(map(str.casefold, used)) <= set(map(str.casefold, study.roles.feature_cols))


def _unnamed_columns(study: Study, outputs: Sequence[ScoreColumns | None]) -> list[str]:
    roles, folded = study.roles, [name.casefold() for name in study.df.columns]
    named = column_names([*outputs, roles.treatment_col, roles.outcome_col, roles.id_col, roles.weight_col])
    taken = {*map(str.casefold, named), *MODEL_OUTPUT}
    return [
        field.name
        for field, name in zip(study.df.schema.fields, folded, strict=True)
        # The propensity of the arm received gives the arm away, without being a cause of it.
        if isinstance(field.dataType, _SCALARS) and name not in taken and "propensity" not in name
        if folded.count(name) == 1
    ]


def _doubt_from_unnamed(
    study: Study, targeting: Targeting, outputs: Sequence[ScoreColumns | None]
) -> str | None:
    """Look for confounding in columns whose role is unknown.

    A column that differs between the arms may be a cause of the assignment or a result of it, so the
    figures are never adjusted for one. But a verdict that would not survive the adjustment is withheld.
    """
    inputs = {
        InputColumn(name, kind, kind == "string"): (
            F.substring(values, 1, _MOST_CHARACTERS) if kind == "string" else values
        )
        for name, values, kind in training_columns(study.df, _unnamed_columns(study, outputs)[:_MOST_UNNAMED])
    }
    sample = replace(study, inputs=inputs).sample()
    if sample is None:
        return None
    causes = {
        feature: bins for feature, bins in sample.bins.items() if not follows_treatment(bins, sample.rows)
    }
    balance = balance_table(causes, sample.rows, len(study.experiment.arms))
    if balance["balanced"].all():
        return None
    try:
        roles = replace(study.roles, feature_cols=[feature.name for feature in causes], categorical_cols=())
        trial = replace(study, roles=roles).adjusted_for(balance)
        if trial.measure(targeting.columns, targeting.rules).beats_random():
            return None
    except InputError:  # The columns determine the arm, so nothing can be ruled out.
        pass
    return (
        f"the arms differ in {listing(balance.index[~balance['balanced']], 5)}, and that could explain the "
        f"score's lead. {_NAME_THE_CAUSES} If the treatment caused those differences, set adjust to false."
    )
