"""Checks on plain arguments that several functions share."""

import math
from numbers import Real
from typing import Any

from spark_uplift.errors import InputError


def checked_number(name: str, value: Any) -> float:
    """A finite number that is not negative."""
    if isinstance(value, bool) or not hasattr(value, "__float__") or isinstance(value, str):
        raise InputError(f"{name} must be a number, not {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be finite and not negative, not {value!r}.")
    return float(value)


def checked_level(interval: Any) -> float:
    if not isinstance(interval, Real) or not 0.5 <= float(interval) < 1:
        raise InputError(f"interval must be a level from 0.5 to below 1, such as 0.95, not {interval!r}.")
    return float(interval)
