"""A campaign with a holdout, read as an experiment."""

from dataclasses import replace
from typing import TypeVar

from spark_uplift.errors import InputError
from spark_uplift.settings import Roles
from spark_uplift.tables.table import Table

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
