"""The budgets and the caps on rows that an allocation keeps to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from spark_uplift.errors import InputError, listing, suggestion
from spark_uplift.experiment.arms import arm_name
from spark_uplift.policy.effects import position_among
from spark_uplift.policy.knapsack import Budgets, Options
from spark_uplift.settings import checked_number, checked_value
from spark_uplift.tables.rules import Rule, Within, values_in
from spark_uplift.tables.table import Batch, Table

MAX_BUDGETS = 1_000
_MOST_PAIRS = (
    2_000  # Of a budget or a cap and a treatment, where both bind a row. The program grows with them.
)


def _budgets(table: Table, budget: Any, by: str | None) -> tuple[list[float], list[Rule]]:
    if isinstance(budget, Mapping) != (by is not None) or budget == {}:
        raise InputError(
            "by names a column, and budget then has an amount for each of its values, such as by='market' and "
            "budget={'uk': 500, 'de': 300}. Give both, or one number as the budget."
        )
    if by is None:
        return [] if budget is None else [checked_number("budget", budget)], []
    names = [arm_name(checked_value("Each key of budget", key, object, (), None)) for key in budget]
    if len(names) > MAX_BUDGETS:
        raise InputError(f"budget has more than the limit of {MAX_BUDGETS:,} amounts. Allocate in parts.")
    if (read := position_among(table, checked_value("by", by, str, (), None), names)) is None or len(
        set(read.values)
    ) < len(names):
        raise InputError(
            f"The keys of budget, {listing(names)}, are not distinct values of column {by!r}, which holds "
            f"{table.field(by).type_name}. It must hold text, numbers or booleans."
        )
    mend = (
        f"budget names {listing(names)}. Give every value an amount, which may be 0, and fill in any nulls."
    )
    rule = Rule((read,), Within(0, len(names)), f"Column {by!r} has a value without a budget", mend)
    return [checked_number("budget", amount) for amount in budget.values()], [rule]


def _caps(max_rows: Any, treatments: Sequence[str]) -> tuple[list[float], np.ndarray]:
    if isinstance(max_rows, Mapping):
        for name in (names := list(map(arm_name, max_rows))):
            if name not in treatments:
                raise InputError(
                    f"max_rows names {name!r}, which is not a treatment. {suggestion(name, treatments)}"
                )
        caps, capped = list(max_rows.values()), np.eye(len(treatments))[list(map(treatments.index, names))]
    else:
        caps = [] if max_rows is None else [max_rows]
        capped = np.ones((len(caps), len(treatments)))
    for cap in caps:
        if not checked_number("max_rows", cap).is_integer():
            raise InputError(f"max_rows must be a whole number of rows, not {cap!r}.")
    return list(map(float, caps)), capped


@dataclass(frozen=True, eq=False)
class Limits:
    budgets: Budgets
    caps: np.ndarray
    capped: np.ndarray  # [cap, treatment]: 1 where the treatment counts against the cap.
    rules: list[Rule]  # With several budgets, one whose read is the position of each row's.
    flat_cost: (
        float | None
    )  # Stands for every cost: 1 where the one budget is of rows, and 0 where there is none.

    @classmethod
    def of(
        cls, table: Table, treatments: Sequence[str], budget: Any, by: str | None, max_rows: Any
    ) -> Self | None:
        (amounts, rules), (caps, capped) = _budgets(table, budget, by), _caps(max_rows, treatments)
        if not (amounts or caps):
            return None
        if not amounts and capped.all():
            return cls(Budgets.of([min(caps)]), np.empty(0), capped[:0], [], 1.0)
        if caps and (len(amounts) + len(caps)) * len(treatments) > _MOST_PAIRS:
            raise InputError(
                f"With max_rows, the number of limits times the number of treatments may be at most {_MOST_PAIRS:,}. "
                "Give fewer limits, or allocate in parts."
            )
        return cls(Budgets.of(amounts or [0.0]), np.array(caps), capped, rules, None if amounts else 0.0)

    @property
    def totals(self) -> np.ndarray:
        """The budgets in their units, and then the caps."""
        return np.append(self.budgets.units, self.caps)

    def options(self, nets: np.ndarray, costs: np.ndarray, batch: Batch) -> Options:
        groups = values_in(batch, self.rules[0].reads[0]) if self.rules else np.zeros(nets.shape[1])
        groups, costs = (
            groups.astype(np.uint16),
            costs if self.flat_cost is None else np.array([[self.flat_cost]]),
        )
        return Options(nets, self.budgets.price(costs, groups), np.asarray(batch["tie"]), groups)
