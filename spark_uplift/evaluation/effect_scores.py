"""Each row's doubly robust score, as a column."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np

from spark_uplift.adjustment.rows import Step
from spark_uplift.adjustment.scores import Balanced, Scores, given_weights
from spark_uplift.bins.intake import Intake
from spark_uplift.errors import InputError, refuse_taken
from spark_uplift.experiment.holdout import with_holdout
from spark_uplift.experiment.scan import scan
from spark_uplift.experiment.split import unit_hashes
from spark_uplift.settings import Roles, checked_setting
from spark_uplift.tables.frames import as_table, like
from spark_uplift.tables.table import Batch, NewColumn


def roles_among(arguments: Mapping[str, Any]) -> Roles:
    """From a function's arguments, of which None means the default."""
    return Roles(**{f.name: arguments[f.name] for f in fields(Roles) if arguments.get(f.name) is not None})


def _scores(intake: Intake, steps: Sequence[Step], scores: Scores, batch: Batch) -> list[np.ndarray]:
    block = intake.block(partial(given_weights, None), batch)
    block = block.take(order := np.argsort(block.bucket, kind="stable"))
    for step in steps:
        block = step(block)
    effects = np.empty((len(scores.factors) - 1, len(block)))
    effects[:, order] = scores(block)[0]
    return list(effects)


def effect_scores(
    df: Any,
    feature_cols: Sequence[str],
    treatment_col: str = Roles.treatment_col,
    outcome_col: str = Roles.outcome_col,
    control: Any = None,
    *,
    adjust_cols: Sequence[str] | None = None,
    categorical_cols: Sequence[str] | None = None,
    id_col: str | None = None,
    weight_col: str | None = None,
    propensity_col: str | None = None,
    randomized: bool = False,
    higher_is_better: bool = True,
    seed: int = 0,
) -> Any:
    """`df` with each row's cross-fitted doubly robust score, in `effect_score`.

    With several treatments, each has its column `effect_score_<arm>`. A score is noisy, but its mean over any
    rows that their features choose is the effect on them. So any regressor of it is a DR-learner.

    The arguments mean what they do for the estimators. A score is a change in the outcome, whichever way is
    better. On Spark the result is lazy: write it out before the source changes.
    """
    roles, seed = roles_among(locals()), checked_setting("seed", seed)
    if not roles.feature_cols:
        raise InputError("feature_cols is required: list the columns known before the treatment.")
    table = as_table(df, roles.column_roles)
    roles = with_holdout(table, roles)
    with table.progress("effect_scores") as progress:
        facts = scan(table, roles)
        names = (
            ["effect_score"] if len(facts.arms) == 2 else [f"effect_score_{arm}" for arm in facts.arms[1:]]
        )
        refuse_taken(table.names, names)
        # A row must find its fold again when the column is read, so each is given an id if it has none.
        table, units, copy = unit_hashes(table, roles.id_col, "effect_scores", seed)
        facts = replace(facts, reads={**facts.reads, "id": units})
        balanced = Balanced.of(table, facts, roles, progress, seed=seed)
        scores = Scores.of(balanced, balanced.rows.sample, roles, seed)
    for note in balanced.overlap_notes():
        warnings.warn(f"{note} The scores of those rows are predictions alone.", stacklevel=2)
    score = partial(_scores, replace(balanced.intake, grids={}), balanced.steps, scores)
    return like(df, table.with_columns(facts.reads, score, list(map(NewColumn, names))).drop(copy))
