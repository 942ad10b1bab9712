"""Choosing among estimators on the same folds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from spark_uplift.errors import InputError
from spark_uplift.evaluation.cross_prediction import Folds, settings_of
from spark_uplift.evaluation.evaluate import evaluate
from spark_uplift.evaluation.results import Evaluation, plain
from spark_uplift.experiment.scan import scan
from spark_uplift.policy.effects import ScoreColumns, measure_roles
from spark_uplift.policy.prices import Amount, AmountByArm, Prices, refuse_recorded_cost
from spark_uplift.settings import USUAL_LEVEL, checked_setting
from spark_uplift.tables.expressions import Position
from spark_uplift.tables.frames import as_table
from spark_uplift.tables.rules import enforce
from spark_uplift.tables.table import Batch, NewColumn, Table

_MOST_ESTIMATORS = 20
_SHARED = ("treatment_col", "outcome_col", "id_col", "weight_col", "propensity_col", "higher_is_better")
_CERTAIN = 1e30  # An effect that outweighs any price.
_METRICS = {
    "qini": "the Qini area of its ranking",
    "profit": "the profit on these rows of following it, over treating nobody",
    "gain": "the outcome gained per row by following it, over treating nobody",
}


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """`table` has a row for each estimator, best first: its `value` of the `metric`, its `difference` from the
    best, each with an interval, and a `finding`."""

    table: pd.DataFrame
    metric: str
    level: float
    doubt: str | None  # Why no difference can be trusted.

    @property
    def best(self) -> Any:
        """The name of the estimator with the highest value, whether or not its lead is clear."""
        return self.table.index.tolist()[0]

    @property
    def verdict(self) -> str:
        if self.doubt:
            return f"{self.best!r} did best, but the comparison cannot be trusted: {self.doubt}"
        close = self.table.index[self.table["finding"] == "unclear"].tolist()
        if not close:
            return f"{self.best!r} is clearly the best."
        return (
            f"{self.best!r} did best, but chance could explain its lead over {', '.join(map(repr, close))}."
        )

    def _caption(self) -> str:
        return (
            f"Each value is {_METRICS[self.metric]}, out of fold. The {100 * self.level:g}% intervals of the "
            "differences are paired, and hold for all pairs at once."
        )

    def to_dict(self) -> dict[str, Any]:
        return {"best": self.best, "verdict": self.verdict} | {k: plain(v) for k, v in vars(self).items()}

    def __repr__(self) -> str:
        return "\n\n".join(
            [self.verdict, self.table.to_string(float_format="{:,.4g}".format), self._caption()]
        )

    def _repr_html_(self) -> str:
        return f"<p><b>{escape(self.verdict)}</b></p>{self.table.to_html()}<p>{self._caption()}</p>"


def _shared_roles(settings: Mapping[Any, Any]) -> dict[str, Any]:
    """One experiment, and so one adjustment, judges them all."""
    (first, ours), *others = settings.items()
    for name, theirs in others:
        for role in (*_SHARED, "control"):
            if getattr(ours, role) != getattr(theirs, role):
                raise InputError(
                    f"{first!r} and {name!r} differ in {role} ({getattr(ours, role)!r} and {getattr(theirs, role)!r}). "
                    "Give every estimator the same."
                )
    roles = {role: getattr(ours, role) for role in (*_SHARED, "control")}
    for role in ("feature_cols", "adjust_cols", "categorical_cols"):
        names = {name.casefold(): name for own in settings.values() for name in getattr(own, role) or ()}
        roles[role] = list(names.values())
    return roles


def _as_effects(n_arms: int, sign: int, batch: Batch) -> list[np.ndarray]:
    return [sign * _CERTAIN * (2 * (np.asarray(batch["action"]) == arm) - 1) for arm in range(1, n_arms)]


def _with_score(table: Table, folds: Folds, estimator: Any, prefix: str) -> tuple[Table, ScoreColumns]:
    models = [model.with_prefix(prefix) for model in folds.fitted(estimator)]
    table, arms = folds.scored(table, models), models[0].arms
    if table.has(f"{prefix}uplift"):
        return table, f"{prefix}uplift"
    # Rules give actions. These effects lead to the same ones at any prices.
    names = {arm: f"{prefix}effect{k}" for k, arm in enumerate(arms[1:])}
    effects = partial(_as_effects, len(arms), 1 if models[0].higher_is_better else -1)
    reads = {"action": Position(f"{prefix}action", arms)}
    return table.with_columns(reads, effects, list(map(NewColumn, names.values()))), names


def _own(result: Evaluation, metric: str) -> Sequence[float]:
    """The value and its interval. The folds' models train on each other's rows, which can double its variance."""
    if metric != "qini":  # A policy's interval already allows for that.
        return result.policies.loc["model", [metric, f"{metric}_lower", f"{metric}_upper"]].tolist()
    return result.qini, *(result.qini + 2**0.5 * (end - result.qini) for end in result.qini_interval)


def compare(
    estimators: Mapping[Any, Any],
    df: Any,
    folds: int = 5,
    value: Amount | None = None,
    cost: AmountByArm | None = None,
    *,
    interval: float = USUAL_LEVEL,
    seed: int = 0,
) -> Comparison:
    """Score every row out of fold with each of a dict of estimators by name, and say which is best.

    With `value` or `cost` they are ranked by the profit of following each. Without, by Qini; or, if one is a
    `PolicyTree`, which ranks no rows, by the outcome gained. They must agree on all roles but their features.
    """
    if not isinstance(estimators, Mapping) or not 1 <= len(estimators) <= _MOST_ESTIMATORS:
        raise InputError(
            f"estimators must be a dict of up to {_MOST_ESTIMATORS} by name, such as {{'forest': UpliftForest(...)}}."
        )
    settings, level = (
        {name: settings_of(own) for name, own in estimators.items()},
        checked_setting("interval", interval),
    )
    roles, priced, first = (
        _shared_roles(settings),
        (value, cost) != (None, None),
        next(iter(settings.values())),
    )
    columns = measure_roles(value, cost)
    for own in settings.values():
        columns |= own.column_roles
    table = as_table(df, columns)
    if priced:  # Refused now, and not after all the fits.
        arms = scan(table, first).arms
        if rules := Prices.of(table, arms, 1 if value is None else value, cost or 0, None).rules:
            enforce(table, rules)
        refuse_recorded_cost(table, first.treatment_col, arms, cost)
    dealt, scores = Folds(table, table.spare_name("fold"), folds, first.id_col, seed), {}
    table = dealt.only(columns)
    for position, (name, estimator) in enumerate(estimators.items()):
        table, scores[name] = _with_score(table, dealt, estimator, f"spark_uplift{position}_")
    metric = (
        "profit" if priced else "qini" if all(isinstance(own, str) for own in scores.values()) else "gain"
    )

    with table.held() as scored:
        judge = partial(evaluate, scored, value=value, cost=cost, fold_col=dealt.name, **roles)
        results = {name: judge(score_col=score, interval=level) for name, score in scores.items()}
        rows = {name: _own(result, metric) for name, result in results.items()}
        # Rounded, so that among equals the first wins in either engine.
        best, *others = sorted(rows, key=lambda name: -float(f"{rows[name][0]:.9g}"))
        doubt = next((result.doubt for result in results.values() if result.doubt), None)
        # The best was picked after the fact, so any pair might have been the one in a row.
        strict = min(1 - (1 - level) / max(len(rows) * len(others) / 2, 1), 0.9999)
        found = [(*rows[best], 0.0, 0.0, 0.0, "best")]
        for name in others:
            paired: Any = judge(score_col=scores[name], compare_col=scores[best], interval=strict).comparison
            difference, lower, upper = paired.loc[metric, ["difference", "lower", "upper"]] + 0.0
            found.append(
                (*rows[name], difference, lower, upper, "worse" if upper < 0 and not doubt else "unclear")
            )
    names = ["value", "lower", "upper", "difference", "difference_lower", "difference_upper", "finding"]
    index = pd.Index([best, *others], name="estimator", tupleize_cols=False)
    return Comparison(pd.DataFrame(found, index, names), metric, level, doubt)
