"""Naming the arms of an experiment and finding its control."""

import unicodedata
from collections.abc import Iterable
from typing import Any

from spark_uplift.errors import InputError, listing
from spark_uplift.settings import MAX_ARMS


def arm_name(value: Any) -> str:
    """An arm as text: True is "true", and 1 and 1.0 are "1"."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value)) if float(value).is_integer() else str(value)


def _tidy(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def order_arms(found: Iterable[Any], control: Any, column: str) -> list[Any]:
    """The distinct values of the treatment column: the control first, then the treatments in order."""
    values = sorted(found)
    names = [arm_name(value) for value in values]
    if not names:
        raise InputError("The input has no rows. Check its path and filters.")
    if len(names) > MAX_ARMS:
        raise InputError(
            f"Column {column!r} has more than {MAX_ARMS} values ({listing(names[:6])}, ...), so it is not a "
            "set of arms. Set treatment_col to the column that names each row's arm, or group its values."
        )
    if len(names) == 1:
        raise InputError(
            f"Column {column!r} has only the arm {names[0]!r}. Include control and treated rows."
        )
    tidy = [_tidy(name) for name in names]
    if "" in tidy:
        raise InputError(f"Column {column!r} is blank in some rows. Name their arm, or filter them out.")
    twins = [name for name, key in zip(names, tidy, strict=True) if tidy.count(key) > 1]
    if twins:
        raise InputError(
            f"Column {column!r} has arms that differ only in letter case or spaces, or in how a letter is "
            f"encoded: {listing(twins)}. Spell each arm one way, for example with lower(trim(...))."
        )
    if control is None and tidy not in (["0", "1"], ["false", "true"]):
        raise InputError(f"Set control to one of the arms in column {column!r}: {listing(names)}.")
    wanted = tidy[0] if control is None else _tidy(arm_name(control))
    if wanted not in tidy:
        raise InputError(f"control={control!r} is not among the arms in column {column!r}: {listing(names)}.")
    values.insert(0, values.pop(tidy.index(wanted)))
    return values
