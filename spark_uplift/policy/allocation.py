"""Choosing an action for each row, for the most expected net value within a budget."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from spark_uplift.errors import InputError, listing, refuse_taken
from spark_uplift.experiment.arms import arm_name
from spark_uplift.numerics.sums import sums_by
from spark_uplift.policy.effects import (
    Effects,
    ScoreColumns,
    direction,
    map_keys,
    measure_roles,
    model_facts,
    model_output,
    prefix_of,
    uses_arm_uplift,
)
from spark_uplift.policy.knapsack import Budget, Cutoff, Options, choose_arms, find_cutoff, list_steps
from spark_uplift.policy.prices import Amount, AmountByArm, Prices, refuse_recorded_cost
from spark_uplift.settings import Roles, checked_number, checked_setting
from spark_uplift.tables.expressions import Expression, Hash, Plain, Position
from spark_uplift.tables.frames import as_table, like
from spark_uplift.tables.rules import Rule, enforce, explained, present, reads_of, require
from spark_uplift.tables.snapshot import Recipe
from spark_uplift.tables.table import Batch, NewColumn, Table

if TYPE_CHECKING:
    import pandas as pd

_STEP_BYTES = 28


def _find_arms(table: Table, score_col: ScoreColumns, cost: AmountByArm, control: Any) -> tuple[str, ...]:
    """The control's name, then the treatments', from whatever tells them."""
    known, prefix = model_facts(table, score_col).get("arms"), prefix_of(table, score_col)
    if (
        known is None
        and uses_arm_uplift(table, score_col)
        and (treatments := map_keys(table, f"{prefix}arm_uplift"))
    ):
        known = [
            next((arm for arm in map_keys(table, f"{prefix}arm_outcome") if arm not in treatments), None),
            *treatments,
        ]
    name = known and known[0] if control is None else arm_name(checked_setting("control", control))
    if known is None:
        by_arm = next((given for given in (score_col, cost) if isinstance(given, Mapping)), ["treatment"])
        known = [None, *(arm_name(arm) for arm in by_arm if arm_name(arm) != name)]
    treatments = list(known[1:])
    name = name or {"1": "0", "true": "false"}.get(",".join(treatments), "control")
    if name in treatments or not treatments:
        raise InputError(f"The control {name!r} must differ from the treatments ({listing(treatments)}).")
    if len(treatments) > 1 and isinstance(score_col, str) and not uses_arm_uplift(table, score_col):
        raise InputError(
            f"Column {score_col!r} is one score, but there are several treatments: {listing(treatments)}. "
            "Keep the column 'arm_uplift', or give score_col as a dict of columns by treatment."
        )
    return name, *treatments


@dataclass(frozen=True)
class _Choices:
    """What each row could get, from a batch of `reads_of(rules)` and, under a budget, `tie`."""

    arms: tuple[str, ...]
    effects: Effects
    prices: Prices
    rules: list[Rule]

    @classmethod
    def of(
        cls,
        table: Table,
        cost: AmountByArm,
        score_col: ScoreColumns,
        control: Any,
        higher_is_better: bool | None,
        *prices: Any,
    ) -> Self:
        arms, (value, conversion_cost) = _find_arms(table, score_col, cost, control), prices
        effects, priced = (
            Effects.of(table, score_col, arms[1:], direction(table, score_col, higher_is_better)),
            Prices.of(table, arms, value, cost, conversion_cost, prefix_of(table, score_col)),
        )
        return cls(arms, effects, priced, effects.rules + priced.rules)

    def options(self, batch: Batch) -> Options:
        require(self.rules, batch)
        costs = self.prices.costs(batch)
        nets = self.prices.value(batch) * self.effects(batch) - costs
        if self.effects.tried_reads:  # A treatment that gains nothing is never chosen.
            nets = nets * self.effects.tried(batch)
        return Options(nets, np.broadcast_to(costs, nets.shape), np.asarray(batch.get("tie", [])))

    def best(self, batch: Batch) -> list[np.ndarray]:
        nets = self.options(batch).nets
        return [(nets.argmax(axis=0) + 1) * (nets.max(axis=0) > 0)]

    def steps(self, budget: Budget, batch: Batch) -> Any:
        return list_steps(self.options(batch), budget)

    def within(self, budget: Budget, cutoff: Cutoff | None, batch: Batch) -> list[np.ndarray]:
        return [choose_arms(self.options(batch), budget, cutoff, np.asarray(batch.get("copy", np.inf)))]

    def is_marginal(self, budget: Budget, cutoff: Cutoff, batch: Batch) -> list[np.ndarray]:
        """Whether a row's arm hangs on its number among the rows that tie with it."""
        first, last = (choose_arms(self.options(batch), budget, cutoff, copy) for copy in (1, np.inf))
        return [first != last]

    def totals(self, batch: Batch) -> np.ndarray:
        (nets, costs, _), arm = self.options(batch), batch["action"].to_numpy()
        amounts = [np.take_along_axis(values, arm[None] - 1, 0)[0] * (arm > 0) for values in (costs, nets)]
        return sums_by(arm, len(self.arms), [np.ones(len(arm)), *amounts])


def _within_budget(table: Table, choices: _Choices, budget: Budget, tie: Expression, stable: Hash) -> Table:
    reads, cutoff = reads_of(choices.rules) | {"tie": tie}, None
    # The cutoff keeps to the budget only if every read gives the same rows.
    if n_rows := table.count(stable):
        recipe = Recipe(partial(choices.steps, budget), n_rows, n_rows * _STEP_BYTES)
        with table.progress("allocate") as progress, explained(table, choices.rules):
            cutoff = find_cutoff(table.snapshot(reads, recipe, progress), budget)
    marginal, copy = table.spare_name("marginal"), table.spare_name("copy")
    if (
        cutoff is not None and cutoff.copies
    ):  # The budget ends among copies of a row, or within a repeated id.
        table = table.with_columns(
            reads, partial(choices.is_marginal, budget, cutoff), [NewColumn(marginal, np.int32)]
        )
        table, reads = table.numbered(copy, Hash((0,)), Plain(marginal)), reads | {"copy": Plain(copy)}
    action = NewColumn("action", labels=choices.arms)
    return table.with_columns(reads, partial(choices.within, budget, cutoff), [action]).drop(marginal, copy)


def allocate(
    scored: Any,
    cost: AmountByArm,
    value: Amount = 1.0,
    budget: float | None = None,
    id_col: str | None = None,
    *,
    conversion_cost: AmountByArm | None = None,
    score_col: ScoreColumns = "uplift",
    control: Any = None,
    higher_is_better: bool | None = None,
) -> Any:
    """Add a column `action`: the arm to give each row, or the control's name for no treatment.

    A treatment's net gain is `value` times its predicted effect, less its cost. No row gets a treatment
    without a net gain, so part of the budget may stay unspent, nor one that `arm_tried` says it had no chance of.

    Args:
        scored: What a model's `transform` returned, or any table with predicted effects.
        cost: Of treating a row: a number, a column's name, or a dict of either by treatment.
        value: Of one unit of the outcome: a number or a column's name.
        budget: The most to spend in all. None is no limit.
        id_col: Breaks ties: the smallest integer first, other types in the order of a hash. Without
            it, a hash of the whole row does.
        conversion_cost: Like `cost`, but paid only for each unit of the outcome, as a discount is. The
            budget then limits the expected spend.
        score_col: The predicted effect, or a dict of columns by treatment.
        control: The name for no treatment, if the table does not tell it.

    On Spark the result is lazy: it applies the cutoff found now to `scored` when it is read. Write it out
    before the source changes.
    """
    table = as_table(scored, measure_roles(score_col, value, cost, conversion_cost))
    refuse_taken(table.names, ["action"])
    choices = _Choices.of(table, cost, score_col, control, higher_is_better, value, conversion_cost)
    treatment_col = model_facts(table, score_col).get("treatment_col", Roles.treatment_col)
    refuse_recorded_cost(table, treatment_col, choices.arms, cost, conversion_cost)
    if id_col is not None:
        enforce(table, [present(table, checked_setting("id_col", id_col))])
    if budget is None:
        enforce(table, choices.rules)
        action = NewColumn("action", labels=choices.arms)
        return like(scored, table.with_columns(reads_of(choices.rules), choices.best, [action]))
    # A model's scores follow from the rows, and are dear to repeat.
    from_model = bool(model_facts(table, score_col))
    if id_col is None:
        tie: Expression = table.row_hash(without=model_output(table) if from_model else ())
    else:
        tie = Plain(field.name) if (field := table.field(id_col)).kind == "integer" else table.id_hash(id_col)
    stable = Hash((tie,) if from_model else (tie, *reads_of(choices.rules).values()))
    return like(scored, _within_budget(table, choices, Budget(checked_number("budget", budget)), tie, stable))


def totals_by_action(
    audience: Any,
    cost: AmountByArm,
    value: Amount = 1.0,
    *,
    conversion_cost: AmountByArm | None = None,
    score_col: ScoreColumns = "uplift",
    control: Any = None,
    higher_is_better: bool | None = None,
) -> "pd.DataFrame":
    """The rows, expected spend and expected net gain of each action in what `allocate` returned."""
    import pandas as pd

    choices = _Choices.of(
        table := as_table(audience), cost, score_col, control, higher_is_better, value, conversion_cost
    )
    reads = reads_of(choices.rules) | {"action": Position("action", choices.arms)}
    sums = table.reduce(reads, choices.totals, operator.add)
    rows, spend, net_gain = np.zeros((3, len(choices.arms))) if sums is None else sums.T
    totals = pd.DataFrame(
        {"action": choices.arms, "rows": rows.astype(int), "spend": spend, "net_gain": net_gain}
    )
    return totals[rows > 0].reset_index(drop=True)
