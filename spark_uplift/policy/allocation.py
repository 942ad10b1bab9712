"""Choosing an action for each row, for the most expected net value within a budget."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from spark_uplift.errors import InputError, listing, refuse_taken
from spark_uplift.experiment.arms import arm_name
from spark_uplift.experiment.holdout import HELD_OUT, PLANNED, PROBABILITY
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
from spark_uplift.policy.knapsack import Cutoffs, Options, find_cutoffs, list_steps
from spark_uplift.policy.limits import Limits
from spark_uplift.policy.prices import Amount, AmountByArm, Prices, refuse_recorded_cost
from spark_uplift.settings import Roles, checked_number, checked_setting, checked_value
from spark_uplift.tables.expressions import Drawn, Hash, Plain, Stored
from spark_uplift.tables.frames import as_table, like
from spark_uplift.tables.rules import Rule, enforce, explained, present, reads_of, require
from spark_uplift.tables.snapshot import Recipe
from spark_uplift.tables.table import Batch, NewColumn, Reads, Table

_STEP_BYTES = 30
_SALT = "holdout"  # Keeps the holdout independent of a split or a fit on the same ids.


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
    """What each row could get. Its methods take a batch of `reads_of(rules)` and, under limits, `tie`."""

    arms: tuple[str, ...]
    effects: Effects
    prices: Prices
    limits: Limits | None = None

    @classmethod
    def of(
        cls,
        table: Table,
        cost: AmountByArm,
        value: Amount,
        conversion_cost: AmountByArm | None,
        score_col: ScoreColumns,
        control: Any,
        higher_is_better: bool | None,
    ) -> Self:
        arms = _find_arms(table, score_col, cost, control)
        effects = Effects.of(table, score_col, arms[1:], direction(table, score_col, higher_is_better))
        prices = Prices.of(table, arms, value, cost, conversion_cost, prefix_of(table, score_col))
        treatment_col = model_facts(table, score_col).get("treatment_col", Roles.treatment_col)
        refuse_recorded_cost(table, treatment_col, arms, cost, conversion_cost)
        return cls(arms, effects, prices)

    @property
    def rules(self) -> list[Rule]:
        return list(
            dict.fromkeys(
                [*self.effects.rules, *self.prices.rules, *(self.limits.rules if self.limits else ())]
            )
        )

    def _nets_and_costs(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        require(self.rules, batch)
        costs = self.prices.costs(batch)
        nets = self.prices.value(batch) * self.effects(batch) - costs
        # A treatment that gains nothing is never chosen.
        return nets * self.effects.tried(batch) if self.effects.tried_reads else nets, costs

    def options(self, batch: Batch) -> Options:
        return self.limits.options(*self._nets_and_costs(batch), batch)  # type: ignore[union-attr]

    def listed(self, as_block: Callable[[Options], Any], batch: Batch) -> Any:
        return as_block(self.options(batch))

    def is_marginal(self, cutoffs: Cutoffs, batch: Batch) -> list[np.ndarray]:
        """Whether a row's arm hangs on its number among the rows that tie with it."""
        return [cutoffs.choose(options := self.options(batch), 1) != cutoffs.choose(options)]

    def columns(self, rule: Any, holdout: float | None, spends: bool, batch: Batch) -> list[np.ndarray]:
        """Each row's action and its net gain, then if asked its spend, and then a holdout's three columns."""
        nets, costs = self._nets_and_costs(batch)
        if self.limits is None:
            planned = (nets.argmax(axis=0) + 1) * (nets.max(axis=0) > 0)
        else:
            copy = [np.asarray(batch["copy"])] if "copy" in batch else []
            planned = rule.choose(self.limits.options(nets, costs, batch), *copy)
        action, drawn = planned, []
        if holdout is not None:
            held = batch["held"].to_numpy(zero_copy_only=False) > 0
            chance = np.where(planned == 0, 1.0, np.where(held, holdout, 1 - holdout))
            action, drawn = planned * ~held, [held, chance, planned]
        own = (np.take_along_axis(values, action[None] - 1, 0)[0] for values in (nets, costs)[: 1 + spends])
        return [action, *(np.where(action > 0, values, 0.0) for values in own), *drawn]


def _find_rule(table: Table, choices: _Choices, limits: Limits, reads: Reads, n_rows: int) -> Any:
    """What chooses the arms of `Options` so that these rows keep to the limits."""
    find: Callable[[Any], Any]
    if len(limits.caps):
        from spark_uplift.policy.program import list_rows, solve  # scipy's solver is slow to import.

        as_block, find, row_bytes = list_rows, partial(solve, limits=limits), _STEP_BYTES * len(choices.arms)
    else:
        as_block, find, row_bytes = list_steps, partial(find_cutoffs, budgets=limits.budgets), _STEP_BYTES
    recipe = Recipe(partial(choices.listed, as_block), n_rows, n_rows * row_bytes)
    with table.progress("allocate") as progress, explained(table, choices.rules):
        return find(table.snapshot(reads, recipe, progress) if n_rows else None)


def allocate(
    scored: Any,
    cost: AmountByArm,
    value: Amount = 1.0,
    budget: float | Mapping[Any, float] | None = None,
    id_col: str | None = None,
    *,
    conversion_cost: AmountByArm | None = None,
    by: str | None = None,
    max_rows: int | Mapping[Any, int] | None = None,
    holdout: float | None = None,
    seed: int = 0,
    spend_col: str | None = None,
    score_col: ScoreColumns = "uplift",
    control: Any = None,
    higher_is_better: bool | None = None,
) -> Any:
    """Add the columns `action`, the arm to give each row or the control's name, and `net_gain`.

    A treatment's net gain is `value` times its predicted effect, less its cost. No row gets a treatment
    without a net gain, so part of the budget may stay unspent, nor one that `arm_tried` says it had no chance of.

    Args:
        scored: What a model's `transform` returned, or any table with predicted effects.
        cost: Of treating a row: a number, a column's name, or a dict of either by treatment.
        value: Of one unit of the outcome, or of avoiding one where lower is better: a number or a column's name.
        budget: The most to spend in all, or a dict by the values of `by`. None is no limit.
        id_col: Breaks ties: the smallest integer first, other types in the order of a hash. Without
            it, a hash of the whole row does. An id's rows are held out together.
        conversion_cost: Like `cost`, but paid only for each unit of the outcome, as a discount is. The
            budget then limits the expected spend.
        by: A column, such as the market, with a budget for each of its values.
        max_rows: The most rows to treat in all, or a dict by treatment.
        holdout: This share of all rows gets the control whatever its score, and spends nothing. Adds `held_out`,
            `action_probability` and `planned_action`, with which the campaign can be evaluated and trained on.
        seed: With the ids, it fixes who is held out.
        spend_col: Also add each row's expected spend, under this name.
        score_col: The predicted effect, or a dict of columns by treatment.
        control: The name for no treatment, if the table does not tell it.
        higher_is_better: False if a negative effect is good. A model's scores tell this themselves.

    On Spark the result is lazy: it applies the cutoff found now to `scored` when it is read. Write it out
    before the source changes.
    """
    labels = {name: "label" for name in (id_col, by) if isinstance(name, str)}
    table = as_table(scored, labels | measure_roles(score_col, value, cost, conversion_cost))
    choices = _Choices.of(table, cost, value, conversion_cost, score_col, control, higher_is_better)
    choices = replace(choices, limits=(limits := Limits.of(table, choices.arms[1:], budget, by, max_rows)))
    added = [NewColumn("action", labels=choices.arms), NewColumn("net_gain")]
    added += [] if spend_col is None else [NewColumn(checked_value("spend_col", spend_col, str, (), None))]
    if holdout is not None:
        if not (holdout := checked_number("holdout", holdout)) < 1:
            raise InputError(f"holdout must be a share below 1, such as 0.1, not {holdout!r}.")
        added += [
            NewColumn(HELD_OUT, np.bool_),
            NewColumn(PROBABILITY),
            NewColumn(PLANNED, labels=choices.arms),
        ]
    refuse_taken(table.names, [column.name for column in added])
    if id_col is not None:
        enforce(table, [present(table, checked_setting("id_col", id_col))])
    if limits is None or holdout:  # Otherwise the search reads every row, and checks it.
        enforce(table, choices.rules)

    reads, rule = reads_of(choices.rules), None
    copy, marginal = table.spare_name("copy"), table.spare_name("marginal")
    if limits or holdout is not None:
        # A model's scores follow from the rows, and are dear to repeat.
        outputs = model_output(table) if model_facts(table, score_col) else set()
        unit = table.row_hash(outputs) if id_col is None else table.id_hash(id_col)
        # The limits and the holdout's share hold only if every read gives the same rows.
        n_rows = table.count(unit if outputs else Hash((unit, *reads.values())))
        if id_col is None and (holdout or (limits and len(limits.caps))):  # Copies of a row are drawn apart.
            table, unit = table.numbered(copy, unit), Hash((unit, Stored(copy)))
        held = Drawn(Hash((_SALT, checked_setting("seed", seed), unit)), holdout or 0.0)
    if limits:
        is_ordered = id_col and table.field(id_col).kind == "integer"
        reads["tie"] = Plain(table.field(id_col).name) if id_col and is_ordered else unit
        rule = _find_rule(table.filter(held, False) if holdout else table, choices, limits, reads, n_rows)
        if (
            isinstance(rule, Cutoffs) and rule.copies.any()
        ):  # A budget ends among copies of a row, or within an id.
            table = table.with_columns(
                reads, partial(choices.is_marginal, rule), [NewColumn(marginal, np.int32)]
            )
            budget_of = Hash(tuple(reads_of(limits.rules).values()) or (0,))
            table, reads["copy"] = table.numbered(copy, budget_of, Plain(marginal)), Plain(copy)
    reads = reads if holdout is None else reads | {"held": held}
    columns = partial(choices.columns, rule, holdout, spend_col is not None)
    return like(scored, table.with_columns(reads, columns, added).drop(marginal, copy))
