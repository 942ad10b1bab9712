"""Advice by net gain, for the places that only a model's formula reaches: SQL and a tree's segments."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from spark_uplift.errors import InputError, listing, suggestion
from spark_uplift.experiment.arms import arm_name
from spark_uplift.models.formula import argmax, greatest
from spark_uplift.settings import checked_number


def by_treatment(name: str, given: Mapping[Any, Any], treatments: Sequence[str]) -> list[Any]:
    named = {arm_name(arm): value for arm, value in given.items()}
    for arm in named.keys() - set(treatments):
        raise InputError(f"{name} names {arm!r}, which is not a treatment. {suggestion(arm, treatments)}")
    if missing := [arm for arm in treatments if arm not in named]:
        raise InputError(f"{name} lacks {listing(missing)}. Give an entry for every treatment.")
    return [named[arm] for arm in treatments]


def amounts_of(name: str, given: Any, arms: Sequence[str], column: Callable[[str], Any]) -> list[Any]:
    """One for each treatment: a number, or what `column` makes of a name. `value` is the same for all."""
    amounts = [given] * (len(arms) - 1)
    if isinstance(given, Mapping) and name != "value":
        priced = {arm: amount for arm, amount in given.items() if (arm_name(arm), amount) != (arms[0], 0)}
        amounts = by_treatment(name, priced, arms[1:])
    return [column(amount) if isinstance(amount, str) else checked_number(name, amount) for amount in amounts]


def given_prices(**prices: Any) -> dict[str, Any]:
    return {name: price for name, price in prices.items() if price is not None}


def price_in(name: str, column: str) -> NoReturn:
    """The function of a Term that stands for a column of prices, which only SQL can read."""
    raise InputError(
        f"{name} must be a number here, not the column {column!r}. For a price by row, use allocate."
    )


def best_by_net_gain(
    arms: Sequence[str],
    benefits: Sequence[Any],
    outcomes: Sequence[Any],
    tried: Sequence[Any],
    prices: Mapping[str, Any],
    column: Callable[[str, str], Any],
) -> tuple[Any, Any]:
    """The position of the best arm, and its net gain, as `allocate` finds them without a budget.

    The sequences hold a term or an array for each treatment, and `tried` may be empty. `column` takes the names of
    a price and of its column.
    """
    value, cost, discount = (
        amounts_of(name, prices.get(name, default), arms, partial(column, name))
        for name, default in (("value", 1), ("cost", 0), ("conversion_cost", 0))
    )
    if "conversion_cost" in prices:
        cost = [
            own + rate * greatest(outcome, 0)
            for own, rate, outcome in zip(cost, discount, outcomes, strict=True)
        ]
    nets = [worth * benefit - own for worth, benefit, own in zip(value, benefits, cost, strict=True)]
    nets = [net * flag for net, flag in zip(nets, tried, strict=True)] if len(tried) else nets
    return argmax(0, *nets), greatest(0, *nets)
