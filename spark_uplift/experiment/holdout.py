"""A campaign with a holdout, read as an experiment."""

from dataclasses import replace
from typing import TypeVar

from spark_uplift.errors import InputError
from spark_uplift.settings import MAX_ARMS, Roles
from spark_uplift.tables.expressions import Plain
from spark_uplift.tables.table import NUMERIC_KINDS, Table

AnyRoles = TypeVar("AnyRoles", bound=Roles)
HELD_OUT, PROBABILITY, PLANNED = "held_out", "action_probability", "planned_action"


def with_holdout(table: Table, roles: AnyRoles) -> AnyRoles:
    """The roles for comparing each treated row only with held-out rows that were planned the same treatment.

    Chance chose between a row's planned action and the control, and gave it no other arm. So weights alone cannot
    make the arms alike, and a row that was planned no treatment has nothing to be compared with.
    """
    chance = (roles.propensity_col or "").casefold()
    is_campaign = chance == PROBABILITY or (not chance and roles.treatment_col.casefold() == "action")
    if not (is_campaign and table.has(HELD_OUT) and table.has(PROBABILITY)):
        return roles
    if not table.has(PLANNED):
        raise InputError(
            f"These rows are from allocate with a holdout, but lack its column {PLANNED!r}, which says whom each "
            "held-out row can be compared with. Keep that column."
        )
    others = [name for name in roles.adjust_cols or () if name.casefold() != PLANNED]
    return replace(roles, propensity_col=None, adjust_cols=[*others, PLANNED], randomized=True)


def refuse_earlier_arms(table: Table, treatment_col: str) -> None:
    """An audience may still hold an earlier experiment's arms, and nothing tells which the outcome followed."""
    if not (table.has(PLANNED) and table.has(HELD_OUT) and table.field(HELD_OUT).kind in NUMERIC_KINDS):
        return
    arms = table.totals(Plain(table.field(treatment_col).name), {HELD_OUT: table.number(HELD_OUT)}, MAX_ARMS)
    if sum(arm.totals[HELD_OUT].highest > 0 for arm in arms.values()) > 1:
        raise InputError(
            f"These rows are from allocate with a holdout, but also have other arms in {treatment_col!r}. Set "
            f"treatment_col to 'action' if the outcome followed this campaign, and else to {treatment_col!r}."
        )
