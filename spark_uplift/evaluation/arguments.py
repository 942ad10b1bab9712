"""Checks on plain arguments that several functions share."""

import math
from decimal import Decimal
from numbers import Real
from typing import Any

from spark_uplift.errors import InputError
from spark_uplift.settings import checked_setting


def checked_roles(**given: Any) -> dict[str, Any]:
    """Those that are not None, as plain values of the kinds that the estimators take."""
    return {name: checked_setting(name, value) for name, value in given.items() if value is not None}


def checked_number(name: str, value: Any) -> float:
    """A finite number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        raise InputError(f"{name} must be a number, not {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be finite and not negative, not {value!r}.")
    return float(value)


def whole_percent(k: Any) -> int:
    if not 0 < checked_number("k", k) <= 1 or abs(100 * k - round(100 * k)) > 1e-9:
        raise InputError(f"k must be a fraction in whole percents, such as 0.3, not {k!r}.")
    return round(100 * k)
