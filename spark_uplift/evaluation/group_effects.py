"""Each treatment's average effect within groups that the user names."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from spark_uplift.adjustment.rows import COMPARED, overlap_of
from spark_uplift.adjustment.scores import Balanced
from spark_uplift.bins.blocks import Block
from spark_uplift.booster.losses import weights_of
from spark_uplift.errors import InputError
from spark_uplift.evaluation.delta_method import Confidence, Figure, figures, of_cells, tally
from spark_uplift.evaluation.effect_scores import roles_among
from spark_uplift.evaluation.measures import FEWEST_EVENTS, FEWEST_FOR_VERDICT, FEWEST_UNITS
from spark_uplift.experiment.groups import Groups
from spark_uplift.experiment.holdout import with_holdout
from spark_uplift.experiment.scan import ID_GROUPS, Experiment, scan
from spark_uplift.numerics.statistics import ratio
from spark_uplift.numerics.sums import sums_by
from spark_uplift.settings import USUAL_LEVEL, Roles, checked_setting, checked_value
from spark_uplift.tables.frames import as_table
from spark_uplift.tables.snapshot import Summary, merge_summaries
from spark_uplift.tables.table import Batch, Table

_MOST_EFFECTS = 2_000  # Groups times treatments.
_ROUNDING = 1e-12  # Of the outcome's range.
_COLUMNS = (
    *("treatment", "rows", "treated_rows", "control_rows", "control_outcome"),
    *("effect", "effect_lower", "effect_upper", "lift", "lift_lower", "lift_upper", "finding"),
)


def _extras(groups: Groups, batch: Batch) -> dict[str, np.ndarray]:
    ids = {"group": (np.asarray(batch["id"]) % ID_GROUPS).astype(np.int16)} if "id" in batch else {}
    return ids | {"by": groups.index(batch["by"]).astype(np.int16)}


def _summarise(n_groups: int, n_arms: int, centre: float, block: Block) -> Summary:
    """By cell: a group, a treatment, and its side, which is 0 for the control's rows that it is compared with."""
    sides = (block.arm == np.arange(1, n_arms)[:, None]) | (block.arm == 0)
    treatment, row = np.nonzero(sides & (overlap_of(block, n_arms) == COMPARED))
    cell = (block.extra["by"][row] * np.int64(n_arms - 1) + treatment) * 2 + (block.arm[row] > 0)
    outcome, weight, residual = block.outcome[row], weights_of(block)[row], block.residuals(centre)[row]
    n_cells, ids = 2 * n_groups * (n_arms - 1), block.extra.get("group")
    terms = weight * np.stack([outcome - centre - residual, np.ones(len(row)), residual])
    counted = [np.ones(len(row)), (outcome != 0) * 1.0, weight**2, weight * residual**2]
    return {
        "tally": tally(cell, n_cells, terms, None if ids is None else ids[row]),
        "counts": sums_by(cell, n_cells, counted),
    }


def _statistics(centre: float, sums: np.ndarray) -> dict[str, np.ndarray]:
    """`sums` is [..., side, (baseline, weight, residual)]."""
    baseline, weight, residual = np.moveaxis(sums, -1, 0)
    control, treated = np.moveaxis(residual / weight, -1, 0)
    return {"effect": treated - control, "control": centre + control + baseline.sum(-1) / weight.sum(-1)}


def _lift(effect: Figure, control: Figure, squared_margin: float) -> tuple[float, float, float]:
    """The effect over the size of the control's mean, with Fieller's interval. That leaves out zero just when
    the effect's does, and has no ends if the control's mean may be zero."""
    if "by_group" in effect.tally:
        covariance = effect.group_influence() @ control.group_influence()
    else:
        covariance = np.einsum("ci,cij,cj", effect.gradient, effect.tally["products"], control.gradient)
    top, bottom = float(effect.value), abs(float(control.value))
    critical = ratio(squared_margin, effect.variance())
    a = bottom**2 - critical * control.variance()
    b = top * bottom - critical * covariance * np.sign(control.value)
    if not a > 0:
        return float(ratio(top, bottom, np.nan)), -np.inf, np.inf
    root = math.sqrt(max(b * b - a * (top**2 - squared_margin), 0))
    return top / bottom, (b - root) / a, (b + root) / a


def _estimate(
    own: Summary, counts: np.ndarray, facts: Experiment, centre: float, confidence: Confidence, n_tests: int
) -> dict[str, Any]:
    """From the two cells of one treatment in one group."""
    (rows, events, squared_weights, squares), (_, weights, residuals) = counts.T, own["sums"].T
    found: dict[str, Any] = {"control_rows": int(rows[0]), "treated_rows": int(rows[1]), "sign": 0}
    if not weights.all():
        return found
    effect, control = figures(partial(_statistics, centre), own).values()
    found |= {"effect": float(effect.value), "control_outcome": float(control.value)}
    found["lift"] = float(ratio(effect.value, abs(control.value), np.nan))
    effective = weights**2 / squared_weights
    if min(*rows, *effect.units()) < 1.5:  # One row or id shows no spread.
        return found
    events = events * effective / rows
    rarer = np.minimum(events, effective - events) if facts.binary else events
    effect = replace(
        effect, unseen=facts.binary * (np.maximum(FEWEST_EVENTS - rarer, 0) / effective**2).sum()
    )
    confidence = replace(confidence, n_units=int(rows.sum() if "products" in own else ID_GROUPS))
    margin = float(confidence.margin(effect, variance=(variance := effect.variance())))
    found |= {"effect_lower": effect.value - margin, "effect_upper": effect.value + margin}
    found |= dict(zip(("lift", "lift_lower", "lift_upper"), _lift(effect, control, margin**2), strict=True))
    # A small side of a skewed outcome often looks both low and precise. With no effect the sides would share
    # one variance, so a finding must also hold by that.
    pooled = squares.sum() / weights.sum() - (residuals.sum() / weights.sum()) ** 2
    needed = confidence.margin(effect, n_tests, np.maximum(variance, pooled * (1 / effective).sum()))
    enough = rarer.sum() / effective.sum() * effective.min() >= FEWEST_FOR_VERDICT
    clear = abs(effect.value) > needed + _ROUNDING * (facts.highest - facts.lowest)
    found["sign"] = int(np.sign(effect.value)) * bool(
        clear and enough and effect.units().min() >= FEWEST_UNITS
    )
    return found | {"variance": float(variance) * confidence.inflation}


def estimate_groups(
    table: Table, by: Sequence[str], roles: Roles, adjust: bool, level: float
) -> tuple[pd.DataFrame, pd.DataFrame, Experiment]:
    """For each group and treatment: the values of `by`; and the figures, with the effect's `variance` and the
    `sign` of a finding."""
    roles = with_holdout(table, roles)
    if adjust and roles.feature_cols and not roles.randomized:
        # Propensities that ignore the groups would unbalance the features within them.
        named = [*roles.feature_cols, *(roles.adjust_cols or ()), roles.id_col, roles.propensity_col]
        known = {name.casefold() for name in named if name}
        more = {name.casefold(): name for name in by if name.casefold() not in known}
        roles = replace(roles, feature_cols=[*roles.feature_cols, *more.values()])
    with table.progress("group_effects") as progress:
        facts = scan(table, roles)
        n_treatments = len(facts.arms) - 1
        groups = Groups.of(table, by, "by", _MOST_EFFECTS // n_treatments)
        more_reads, extras = {"by": groups.key}, partial(_extras, groups)
        balanced = Balanced.of(table, facts, roles, progress, adjust, more=more_reads, extras=extras)
        summarise = partial(_summarise, len(groups), len(facts.arms), centre := balanced.intake.centre)
        rows = balanced.stage.rows if balanced.stage else balanced.loaded
        found = rows.reduce(summarise, merge_summaries, "counting the rows")
    for note in balanced.overlap_notes():
        warnings.warn(note, stacklevel=3)
    n_effects, confidence = len(groups) * n_treatments, Confidence(level, 0, balanced.inflation)
    counts = found["counts"].reshape(n_effects, 2, -1)
    n_tests = max(int(np.sum(counts[..., 0].min(axis=1) >= FEWEST_FOR_VERDICT)), 1)
    estimates = []
    for i in range(n_effects):
        own = of_cells(found["tally"], itemgetter(slice(2 * i, 2 * i + 2)))
        about = {"treatment": facts.arms[1 + i % n_treatments], "rows": groups.sizes[i // n_treatments]}
        estimates.append(about | _estimate(own, counts[i], facts, centre, confidence, n_tests))
    of_effect = np.arange(n_effects) // n_treatments
    keys = {
        name: values.take(of_effect).to_pandas(integer_object_nulls=True)
        for name, values in groups.values.items()
    }
    return pd.DataFrame(keys), pd.DataFrame(estimates, columns=[*_COLUMNS[:-1], "variance", "sign"]), facts


def group_effects(
    df: Any,
    by: str | Sequence[str] | None,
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
    other_outcome_cols: Sequence[str] | None = None,
    randomized: bool = False,
    higher_is_better: bool = True,
    adjust: bool = True,
    interval: float = USUAL_LEVEL,
) -> pd.DataFrame:
    """Each treatment's average effect in each group of rows that share their values of `by`.

    A row of the result has the `by` columns, `treatment`, the group's `rows`, and the `effect` and the relative
    `lift` with their intervals. Its `finding` is "helped", "harmed" or "unclear", and allows for the number of
    groups and treatments. With `by=None` the table is one group.

    `feature_cols` narrow the intervals, and correct for assignment that is not random. `other_outcome_cols` add
    rows for guardrails, whose finding is "raised" or "lowered", and a column `outcome`. The other arguments
    mean what they do for `check_experiment`.
    """
    roles, level = roles_among(locals()), checked_setting("interval", interval)
    by = checked_value("by", [] if by is None else [by] if isinstance(by, str) else by, list, (), None)
    others = (
        []
        if other_outcome_cols is None
        else checked_value("other_outcome_cols", other_outcome_cols, list, (), None)
    )
    for name in by:
        if name.casefold() in map(str.casefold, (roles.treatment_col, roles.outcome_col, *others)):
            raise InputError(f"{name!r} is the treatment or an outcome, so it cannot be in by.")
        if name in (*_COLUMNS, *["outcome"] * bool(others)):
            raise InputError(f"The result has a column {name!r} of its own. Rename that column of by.")
    table = as_table(df, dict.fromkeys(by, "label") | dict.fromkeys(others, "measure") | roles.column_roles)
    parts, adjust = [], checked_setting("adjust", adjust)
    for position, outcome in enumerate([roles.outcome_col, *others]):
        keys, found, _ = estimate_groups(table, by, replace(roles, outcome_col=outcome), adjust, level)
        words = ["helped", "harmed"][:: 1 if roles.higher_is_better else -1]
        found["finding"] = np.array(["unclear", *(["raised", "lowered"] if position else words)])[
            found["sign"]
        ]
        part = pd.concat([keys, found[list(_COLUMNS)]], axis=1)
        part = part.sort_values(list(keys), kind="stable") if by else part
        if others:
            part.insert(len(keys.columns), "outcome", outcome)
        parts.append(part)
    return pd.concat(parts, ignore_index=True)
