"""What an outcome is worth, and what each treatment costs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from spark_uplift.errors import InputError
from spark_uplift.experiment.arms import arm_name
from spark_uplift.models.net_gains import amounts_of
from spark_uplift.policy.effects import LARGEST, entry_rules, is_map, measure_roles
from spark_uplift.settings import MAX_ARMS
from spark_uplift.tables.expressions import Expression, Plain
from spark_uplift.tables.rules import Rule, bounded, values_in
from spark_uplift.tables.table import SCALAR_KINDS, Batch, Table

Amount = float | str  # A number, or the name of a column.
AmountByArm = Amount | Mapping[Any, Amount]
Amounts = list[float | Expression]  # One for each treatment.

_CHANCE = 1e-6
_FEWEST_CONTROLS = 10


def refuse_recorded_cost(
    table: Table, treatment_col: str, arms: Sequence[str], *costs: AmountByArm | None
) -> None:
    """A price is known before the arm is drawn. A column that follows the arm records what was spent instead."""
    reads = {name: table.number(name) for name in measure_roles(*costs)}
    if not reads or not table.has(treatment_col) or table.field(treatment_col).kind not in SCALAR_KINDS:
        return
    arm_of = {0: "false", 1: "true"}.get if table.field(treatment_col).kind == "boolean" else arm_name
    found = table.totals(Plain(table.field(treatment_col).name), reads, MAX_ARMS)
    groups = {arm_of(value): group for value, group in found.items() if value is not None}
    treated = [groups[arm] for arm in arms[1:] if arm in groups]
    for name in reads if arms[0] in groups and treated else ():
        control, others = groups[arms[0]].totals[name], [group.totals[name] for group in treated]
        # At least this share of some arm's rows cost something.
        paying = max((own.total / own.highest / own.n_values for own in others if own.highest > 0), default=0)
        is_free = control.highest == 0 and max(1 - paying, 0.5) ** control.n_values < _CHANCE
        is_fixed = all(own.lowest == own.highest for own in [control, *others])
        if is_free or (
            is_fixed
            and control.n_values >= _FEWEST_CONTROLS
            and control.highest < max(own.highest for own in others)
        ):
            means = {arm: groups[arm].totals[name] for arm in arms[1:] if arm in groups}
            example = {
                arm: float(f"{own.total / max(own.n_values, 1) - control.highest:.3g}")
                for arm, own in means.items()
            }
            raise InputError(
                f"Column {name!r} is {control.highest:g} in every control row, so it records what each row's own arm "
                "cost. A price says what treating the row would cost, whichever arm it got. Give each treatment's "
                f"price, such as its average here: {example}."
            )


def _rows_of(amounts: Amounts, batch: Batch) -> np.ndarray:
    """[amount, row], or [amount, 1] if none varies."""
    values = [[amount] if isinstance(amount, float) else values_in(batch, amount) for amount in amounts]
    return np.stack(np.broadcast_arrays(*values))


@dataclass(frozen=True)
class Prices:
    """Its methods give arrays that broadcast to [treatment, row]."""

    worth: Amounts  # Of one unit of the outcome.
    upfront: Amounts
    on_conversion: Amounts  # Paid for each unit of the outcome. This and the next may be empty.
    outcomes: Amounts  # As predicted under each treatment.
    rules: list[Rule]

    @classmethod
    def of(
        cls,
        table: Table,
        arms: Sequence[str],
        value: Amount,
        cost: AmountByArm,
        conversion_cost: AmountByArm | None,
        prefix: str = "",
    ) -> Self:
        rules: list[Rule] = []

        def read(name: str) -> Expression:
            rules.extend(bounded(table, name, LARGEST, signed=False))
            return table.number(name)

        worth, upfront = amounts_of("value", value, arms, read)[:1], amounts_of("cost", cost, arms, read)
        if conversion_cost is None:
            return cls(worth, upfront, [], [], rules)
        if not is_map(table, f"{prefix}arm_outcome"):
            raise InputError(
                "conversion_cost needs each arm's predicted outcome, in the map column 'arm_outcome' that "
                "transform adds. Keep that column, or put the expected cost in a column and pass it as cost."
            )
        discounts, outcomes = (
            amounts_of("conversion_cost", conversion_cost, arms, read),
            entry_rules(table, f"{prefix}arm_outcome", arms[1:]),
        )
        return cls(worth, upfront, discounts, [rule.reads[0] for rule in outcomes], rules + outcomes)

    def value(self, batch: Batch) -> np.ndarray:
        return _rows_of(self.worth, batch)

    def costs(self, batch: Batch, outcome: np.ndarray | None = None) -> np.ndarray:
        """With this outcome, or else with the one that each treatment is predicted to have."""
        upfront = _rows_of(self.upfront, batch)
        if not self.on_conversion:
            return upfront
        outcome = np.maximum(_rows_of(self.outcomes, batch), 0) if outcome is None else outcome
        return upfront + _rows_of(self.on_conversion, batch) * outcome
