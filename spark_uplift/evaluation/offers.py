"""How a score would rank the rows, what it would offer each, and what that pays."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from spark_uplift.errors import InputError, listing
from spark_uplift.experiment.scan import Experiment
from spark_uplift.numerics.rank_keys import rank_keys
from spark_uplift.policy.effects import Effects, among_tried
from spark_uplift.policy.prices import Prices
from spark_uplift.tables.expressions import Position
from spark_uplift.tables.rules import Rule, Within, values_in
from spark_uplift.tables.table import NUMERIC_KINDS, Batch, Table

_FREE = 1e-100  # Stands for a cost of zero, so that free treatments come first, in order of their gain.


def true_effects(table: Table, experiment: Experiment, score: Effects) -> Effects | None:
    """Simulated data has them. A score that pools several treatments has no one truth."""
    names = [f"true_uplift_{arm}" for arm in experiment.arms[1:]]
    names = ["true_uplift"] if len(names) == 1 and table.has("true_uplift") else names
    return (
        Effects.of_columns(table, names)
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


def _picked(values: np.ndarray, which: np.ndarray) -> np.ndarray:
    """From [treatment, row] or [treatment, 1]."""
    return np.take_along_axis(np.broadcast_to(values, (len(values), len(which))), which[None], 0)[0]


def _offer(name: str, options: np.ndarray) -> dict[str, np.ndarray]:
    return {f"{name}_offer": options.argmax(axis=0).astype(np.int8) + np.int8(1)} if len(options) > 1 else {}


@dataclass(frozen=True)
class Offers:
    """Gives a batch's further values, named as counts.py wants them."""

    experiment: Experiment
    score: Effects
    truth: Effects | None = None
    rival: Effects | None = None
    prices: Prices | None = None
    action: Rule | None = None  # Actions to judge, in place of treating wherever a gain is predicted.

    @property
    def rules(self) -> list[Rule]:
        parts = filter(None, (self.score, self.truth, self.rival, self.prices))
        return [rule for part in parts for rule in part.rules] + ([self.action] if self.action else [])  # type: ignore[attr-defined]

    def _priced(
        self, prices: Prices, batch: Batch, effects: np.ndarray, tried: np.ndarray
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Each treatment's net gain, and the values that profit needs."""
        arm, outcome = np.asarray(batch["arm"]), np.asarray(batch["outcome"])
        value, costs = prices.value(batch), prices.costs(batch)
        if len(effects) < len(costs):  # One score for all treatments: they are mixed as in the experiment.
            costs = np.average(costs, axis=0, weights=self.experiment.rows[1:])[None]
        nets = (value * effects - costs) * tried
        spend = _picked(costs, (ranked := among_tried(nets, tried)).argmax(axis=0))
        return nets, {
            "value": value[0] + np.zeros(len(arm)),
            "money": value[0] * outcome - _picked(prices.costs(batch, outcome), arm - 1) * (arm > 0),
            "spend": spend,
            "yield": rank_keys(ranked.max(axis=0) / np.maximum(spend, _FREE)),
            **_offer("yield", ranked),
        }

    def __call__(self, batch: Batch) -> dict[str, np.ndarray]:
        effects, tried = self.score(batch), self.score.tried(batch)
        gains, ranked = effects * tried, among_tried(effects, tried)
        found = {"score": rank_keys(ranked.max(axis=0))} | _offer("score", ranked)
        if self.truth:
            found["truth"] = _picked(self.truth(batch), ranked.argmax(axis=0))
        if self.rival:
            rival = among_tried(self.rival(batch), self.rival.tried(batch))
            found |= {"rival": rank_keys(rival.max(axis=0))} | _offer("rival", rival)
        if self.prices:
            gains, priced = self._priced(self.prices, batch, effects, tried)
            found |= priced
        found |= {"policy": (gains.max(axis=0) <= 0).astype(np.int8)} | _offer(
            "policy", among_tried(gains, tried)
        )
        if self.action:
            action = values_in(batch, self.action.reads[0]).astype(np.int8)
            found["policy"] = (action == 0).astype(np.int8)
            if len(self.experiment.arms) > 2:
                found["policy_offer"] = np.where(action > 0, action, found.get("policy_offer", action))
        return found
