"""How large an experiment must be."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from numbers import Real
from statistics import NormalDist
from typing import Any

import numpy as np

from spark_uplift.errors import InputError, listing
from spark_uplift.evaluation.effect_scores import roles_among
from spark_uplift.evaluation.group_effects import estimate_groups
from spark_uplift.evaluation.measures import FEWEST_FOR_VERDICT
from spark_uplift.experiment.scan import scan
from spark_uplift.experiment.split import flagged, unit_hashes
from spark_uplift.settings import MAX_ARMS, USUAL_LEVEL, Roles, checked_setting, checked_value
from spark_uplift.tables.frames import as_table
from spark_uplift.tables.table import Batch, NewColumn

_FEWEST_PAST_ROWS = 100
_MOST_ROWS = 10**15


@dataclass(frozen=True, repr=False)
class Plan:
    rows: int  # For each treatment.
    control_rows: int
    total_rows: int
    effect: float  # The least that these rows show with this power.
    lift: float | None  # The same, over the baseline.
    baseline: float
    std: float  # Of an untreated row's outcome, after any noise is removed and rows of an id are allowed for.
    noise_removed: float  # The share of the variance that the features predict.
    treatments: int
    power: float
    interval: float

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        arms = "the treatment" if self.treatments == 1 else f"each of {self.treatments} treatments"
        lift = "" if self.lift is None else f" (a lift of {self.lift:+.1%})"
        text = (
            f"{self.rows:,} rows for {arms} and {self.control_rows:,} for the control, {self.total_rows:,} in all, "
            f"have a chance of {100 * self.power:g}% to show an effect of {self.effect:+,.3g}{lift} on a baseline "
            f"of {self.baseline:,.4g}, at the {100 * self.interval:g}% level."
        )
        if self.noise_removed:
            text += f" That counts on the features, which remove {self.noise_removed:.0%} of the variance."
        return text


@dataclass(frozen=True)
class _Outcome:
    """Without treatment."""

    mean: float
    variance: float  # Of one row, as the analysis will meet it.
    binary: bool
    removed: float = 0.0

    def variance_at(self, effect: float) -> float:
        rate = self.mean + effect
        return self.variance * (rate * (1 - rate) / (self.mean * (1 - self.mean)) if self.binary else 1)


def _is_control(batch: Batch) -> list[np.ndarray]:
    return [np.asarray(batch["arm"]) == 0]


def _coin(batch: Batch) -> list[np.ndarray]:
    return [np.asarray(batch["unit"]) & 1]


def _measured(past: Any, roles: Roles, has_arms: bool) -> _Outcome:
    """By a test with no effect on the untreated rows, whose error holds all that ids and features do."""
    table = as_table(past, roles.column_roles)
    if has_arms or table.has(roles.treatment_col):
        reads, flag = {"arm": scan(table, roles).reads["arm"]}, table.spare_name("untreated")
        table = table.with_columns(reads, _is_control, [NewColumn(flag, np.int32)]).filter(flagged(flag))
    table, units, _ = unit_hashes(table, roles.id_col, "plan_test", 0)
    side = table.spare_name("side")
    table = table.with_columns({"unit": units}, _coin, [NewColumn(side, np.int32)])
    if (n_rows := table.count()) < _FEWEST_PAST_ROWS:
        raise InputError(f"The past table has {n_rows:,} untreated rows. Bring at least {_FEWEST_PAST_ROWS}.")
    roles, variances = replace(roles, treatment_col=side, control=0), []
    for features in [None, roles.feature_cols][: 1 + bool(roles.feature_cols)]:
        own = roles if features else replace(roles, feature_cols=[], categorical_cols=None)
        _, found, facts = estimate_groups(table, [], own, True, USUAL_LEVEL)
        variances.append(found.at[0, "variance"] / sum(1 / rows for rows in facts.rows))
    if facts.lowest == facts.highest or not variances[-1] > 0:
        raise InputError(
            f"Column {roles.outcome_col!r} does not vary among enough untreated rows or ids to show its noise. "
            "Bring more, or give baseline as a number."
        )
    mean = float(np.average(facts.mean_outcomes, weights=facts.rows))
    return _Outcome(mean, min(variances), facts.binary, 1 - min(variances) / variances[0])


def _finite(name: str, value: Any) -> float:
    return float(checked_value(name, value, float, (), (-1e30, 1e30)))


def _stated(baseline: Any, std: float | None) -> _Outcome:
    mean = _finite("baseline", baseline)
    if std is None and not 0 < mean < 1:
        raise InputError(
            f"baseline={mean:g} is not a rate between 0 and 1. For an amount, give its standard deviation as std."
        )
    if std is not None and not _finite("std", std) > 0:
        raise InputError(f"std must be above 0, not {std!r}.")
    return _Outcome(mean, mean * (1 - mean) if std is None else float(std) ** 2, std is None)


@dataclass(frozen=True)
class _Design:
    outcome: _Outcome
    controls: float  # The control's rows for each row of a treatment.
    critical: float  # Normal deviates: of the level,
    powered: float  # and of the power.

    def rows(self, effect: float) -> float:
        """Of a treatment. A finding must hold both by each arm's own variance and by their pooled one."""
        outcome, controls = self.outcome, self.controls
        own = outcome.variance_at(effect) + outcome.variance / controls
        pooled = outcome.variance_at(mixed := effect / (1 + controls)) * (1 + 1 / controls)
        rows = ((self.critical * math.sqrt(max(own, pooled)) + self.powered * math.sqrt(own)) / effect) ** 2
        rows += self.critical**2 / 2 / (1 + controls)  # For Student's t (Guenther).
        rarer = min(outcome.mean + mixed, 1 - outcome.mean - mixed) if outcome.binary else 1
        return max(rows, FEWEST_FOR_VERDICT / rarer / min(controls, 1))

    def effect(self, rows: int, sign: int) -> float:
        from scipy.optimize import brentq

        outcome = self.outcome
        largest = (
            (1 - outcome.mean if sign > 0 else outcome.mean)
            if outcome.binary
            else 1e3 * outcome.variance**0.5
        )
        # Not a plain bisection: a rate that falls to nearly 0 leaves too few events for a finding.
        sizes = sign * largest * np.geomspace(1e-15, 1, 600)
        enough = next((i for i, size in enumerate(sizes) if self.rows(size) <= rows), None)
        if not enough:
            raise InputError(f"{rows:,} rows for each arm are too few to show any effect. Raise rows.")
        return brentq(
            lambda size: self.rows(size) - rows, *sizes[enough - 1 : enough + 1], xtol=1e-18 * largest
        )


def plan_test(
    baseline: Any,
    effect: float | None = None,
    *,
    lift: float | None = None,
    rows: int | None = None,
    std: float | None = None,
    treatments: int = 1,
    control_share: float | None = None,
    power: float = 0.8,
    interval: float = USUAL_LEVEL,
    higher_is_better: bool = True,
    outcome_col: str | None = None,
    feature_cols: Sequence[str] | None = None,
    categorical_cols: Sequence[str] | None = None,
    id_col: str | None = None,
    treatment_col: str | None = None,
    control: Any = None,
) -> Plan:
    """The rows that each arm needs to show an effect, or the least effect that given rows can show.

    Args:
        baseline: The outcome's rate or mean without treatment, or a table of past rows to measure it on.
        effect, lift, rows: Give one: the change to show; the same as a share of the baseline; or the rows of
            each treatment.
        std: The standard deviation of an amount. Without it, a number as `baseline` is a rate.
        treatments: How many are compared with the control. The level is corrected for their number.
        control_share: Of all the rows. Unset, every arm has the same size.
        power: The chance of a finding, for a treatment that has the effect.
        interval: The level of the two-sided test.
        higher_is_better: False makes the least effect a fall.
        outcome_col, feature_cols, categorical_cols, id_col: Of the past table. The plan counts on the noise that
            the features remove, as `group_effects` does when it is given them, and on ids being randomized.
        treatment_col, control: If the past table is an experiment, only its control's rows are used.
    """
    roles, level = roles_among(locals()), checked_setting("interval", interval)
    if sum(given is not None for given in (effect, lift, rows)) != 1:
        raise InputError("Give one of effect, lift and rows.")
    treatments = checked_value("treatments", treatments, int, (), (1, MAX_ARMS - 1))
    power = checked_value("power", power, float, (), (0.5, 0.9999))
    share = 1 / (treatments + 1) if control_share is None else control_share
    share = checked_value("control_share", share, float, (), (0.0001, 0.9999))
    columns = {
        "outcome_col": outcome_col,
        "feature_cols": feature_cols,
        "id_col": id_col,
        "treatment_col": treatment_col,
    }
    if not isinstance(baseline, Real):
        if std is not None:
            raise InputError("std is measured on the past table. Leave it out.")
        outcome = _measured(baseline, roles, treatment_col is not None)
    elif named := [name for name, given in columns.items() if given is not None]:
        raise InputError(
            f"{listing(named)} would describe a past table, but baseline is a number. Change one."
        )
    else:
        outcome = _stated(baseline, std)

    deviate = NormalDist().inv_cdf
    controls = share * treatments / (1 - share)
    design = _Design(outcome, controls, -deviate((1 - level) / 2 / treatments), deviate(power))
    if rows is None:
        effect = _finite("effect", effect) if lift is None else _finite("lift", lift) * abs(outcome.mean)
        if outcome.binary and not 0 <= outcome.mean + effect <= 1:
            raise InputError(
                f"An effect of {effect:g} takes the rate {outcome.mean:g} outside 0 to 1. For a relative change, "
                "give lift."
            )
        if effect**2 * _MOST_ROWS < outcome.variance:
            raise InputError(
                f"No experiment can show an effect of {effect:g}. Give the least that would matter."
            )
        rows = math.ceil(design.rows(effect))
    else:
        rows = checked_value("rows", rows, int, (), (1, _MOST_ROWS))
        effect = design.effect(rows, 1 if roles.higher_is_better else -1)
    control_rows = math.ceil(round(rows * controls, 6))
    return Plan(
        *(rows, control_rows, control_rows + treatments * rows),
        *(effect, effect / abs(outcome.mean) if outcome.mean else None),
        *(outcome.mean, math.sqrt(outcome.variance), outcome.removed, treatments, power, level),
    )
