"""How a score would rank the rows, what it would offer each, and what that pays."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from spark_uplift.errors import InputError, listing
from spark_uplift.evaluation.terms import ANY
from spark_uplift.experiment.scan import Experiment
from spark_uplift.numerics.rank_keys import LAST_KEY, rank_keys
from spark_uplift.policy.effects import Effects, among_tried
from spark_uplift.policy.knapsack import hull_steps
from spark_uplift.policy.prices import Prices
from spark_uplift.tables.expressions import Plain, Position
from spark_uplift.tables.rules import Rule, Within, values_in
from spark_uplift.tables.table import NUMERIC_KINDS, Batch, Table

_MOST_FOLDS = 100


def true_effects(table: Table, experiment: Experiment, score: Effects) -> Effects | None:
    """Simulated data has them. A score that pools several treatments has no one truth."""
    names = [f"true_uplift_{arm}" for arm in experiment.arms[1:]]
    names = ["true_uplift"] if len(names) == 1 and table.has("true_uplift") else names
    return (
        replace(Effects.of_columns(table, names), sign=score.sign)
        if len(names) == len(score.reads) and all(map(table.has, names))
        else None
    )


def _as_plain(arm: str, kind: str) -> str | float | None:
    """The value that names an arm in a column of this kind, if there is one."""
    with suppress(ValueError):
        return {"string": str, "integer": int, "boolean": ["false", "true"].index}.get(kind, float)(arm)  # type: ignore[operator]
    return None


def action_rule(table: Table, arms: tuple[str, ...], action_col: str) -> Rule:
    field = table.field(action_col)
    if field.kind not in (*NUMERIC_KINDS, "string") or None in (
        values := [_as_plain(arm, field.kind) for arm in arms]
    ):
        raise InputError(
            f"Column {action_col!r} does not name an arm: it holds {field.type_name}, not {listing(arms)}."
        )
    mend = f"Each row needs one of {listing(arms)}; give allocate the control's name."
    read = Position(field.name, tuple(values))
    return Rule((read,), Within(0, len(arms)), f"Column {action_col!r} does not name an arm", mend)


def fold_rule(table: Table, fold_col: str) -> Rule:
    name = table.field(fold_col).name
    folds = sorted(table.totals(Plain(name), {}, _MOST_FOLDS + 2).keys() - {None})
    if len(folds) > _MOST_FOLDS:
        raise InputError(
            f"Column {fold_col!r} has more than {_MOST_FOLDS} values, so it cannot be the fold_col."
        )
    read = Position(name, tuple(fold * 1 for fold in folds))  # Booleans become integers.
    return Rule((read,), Within(0, len(folds)), f"Column {fold_col!r} is null", "Give each row its fold.")


def _picked(values: np.ndarray, which: np.ndarray) -> np.ndarray:
    """From [treatment, row] or [treatment, 1]."""
    values = np.broadcast_to(values, (len(values), len(which)))
    return values[0] if len(values) == 1 else np.take_along_axis(values, which[None], 0)[0]


def _best(values: np.ndarray, tried: np.ndarray) -> np.ndarray:
    """The position of each row's greatest value among the treatments that it had a chance of."""
    if len(values) == 1:
        return np.zeros(values.shape[1], np.uint8)
    return among_tried(values, tried).argmax(axis=0).astype(np.uint8)


@dataclass(frozen=True)
class Offers:
    """Gives a batch's further values, named as counts.py wants them."""

    experiment: Experiment
    score: Effects | None  # Without one, the rows that `action` treats come first.
    truth: Effects | None = None
    rival: Effects | None = None
    prices: Prices | None = None
    action: Rule | None = None  # Actions to judge, in place of treating wherever a gain is predicted.
    fold: Rule | None = None
    sign: int = 1  # -1 where a lower outcome is better.
    # Whether each row could get only its action or the control, so that no other offer or budget can be judged.
    from_holdout: bool = False

    @property
    def rules(self) -> list[Rule]:
        parts = filter(None, (self.score, self.truth, self.rival, self.prices))
        own = list(filter(None, (self.action, self.fold)))
        return [rule for part in parts for rule in part.rules] + own  # type: ignore[attr-defined]

    def _arms(self, positions: np.ndarray, options: np.ndarray) -> np.ndarray:
        """From positions among the `options`, of which there is one if a score pools the treatments."""
        return positions.astype(np.uint8) + np.uint8(
            ANY if len(options) < len(self.experiment.arms) - 1 else 1
        )

    def _costs(self, prices: Prices, batch: Batch, benefits: np.ndarray) -> np.ndarray:
        costs = prices.costs(batch)
        if len(benefits) < len(costs):  # One score for all treatments: they are mixed as in the experiment.
            costs = np.average(costs, axis=0, weights=self.experiment.rows[1:])[None]
        return np.broadcast_to(costs, benefits.shape)

    def _nets(self, batch: Batch, benefits: np.ndarray) -> np.ndarray:
        prices = self.prices
        return prices.value(batch) * benefits - self._costs(prices, batch, benefits) if prices else benefits

    def _ranking(self, name: str, benefits: np.ndarray, best: np.ndarray) -> dict[str, np.ndarray]:
        offer = {f"{name}_offer": self._arms(best, benefits)} if len(benefits) > 1 else {}
        return {name: rank_keys(_picked(benefits, best))} | offer

    def _action(self, nets: np.ndarray, tried: np.ndarray) -> np.ndarray:
        best = _best(nets, tried)
        return self._arms(best, nets) * ((_picked(nets, best) > 0) & _picked(tried, best))

    def _money(self, prices: Prices, batch: Batch) -> dict[str, np.ndarray]:
        arm, outcome = np.asarray(batch["arm"]).astype(np.intp), np.asarray(batch["outcome"])
        value = self.sign * prices.value(batch)[0] + np.zeros(len(arm))
        return {
            "value": value,
            "money": value * outcome - _picked(prices.costs(batch, outcome), arm - 1) * (arm > 0),
        }

    def _steps(self, nets: np.ndarray, costs: np.ndarray) -> dict[str, np.ndarray]:
        found, n_rows = {"dearest": costs.max(axis=0)}, nets.shape[1]
        for number, step in enumerate(hull_steps(nets, costs), 1):
            key, offer, spend = (
                np.full(n_rows, LAST_KEY, np.uint64),
                np.zeros(n_rows, np.uint8),
                np.zeros(n_rows),
            )
            key[step.rows], offer[step.rows], spend[step.rows] = (
                step.key,
                self._arms(step.arm - 1, nets),
                step.price,
            )
            found |= {f"step{number}": key, f"step{number}_offer": offer, f"step{number}_spend": spend}
        return found

    def __call__(self, batch: Batch) -> dict[str, np.ndarray]:
        given = {"action": self.action, "fold": self.fold}
        found = {
            name: values_in(batch, rule.reads[0]).astype(np.uint8) for name, rule in given.items() if rule
        }
        if self.score:
            benefits, tried = self.score(batch), self.score.tried(batch)
        else:
            treatments = np.arange(1, len(self.experiment.arms))[:, None]
            benefits, tried = (found["action"] == treatments) * 1.0, treatments > 0
        best = _best(benefits, tried)
        nets = self._nets(batch, benefits) if self.score else benefits
        if not self.action:
            found["action"] = self._action(nets, tried)
        if self.prices or self.action:
            action, nearest = found["action"], _best(nets, tried)
            which = np.where(action > 0, action - 1, nearest) if len(nets) > 1 else nearest
            found["offer"] = np.where(action > 0, action, self._arms(nearest, nets))
            found["benefit"], best = _picked(benefits, which), which if self.from_holdout else best
        found |= self._ranking("score", benefits, best)
        if self.prices:
            found |= self._money(self.prices, batch) | {"net": _picked(nets, which)}
        if self.prices and self.score and not self.from_holdout:
            found |= self._steps(nets * tried, self._costs(self.prices, batch, benefits))
        if self.truth:
            found["truth"] = _picked(self.truth(batch), best)
        if self.rival:
            benefits, tried = self.rival(batch), self.rival.tried(batch)
            found |= self._ranking("rival", benefits, _best(benefits, tried))
            found["rival_action"] = self._action(self._nets(batch, benefits), tried)
        return found
