"""What an adjustment did, in words: which rows an average is about, and how far it moved."""

from collections.abc import Iterator

import numpy as np

from spark_uplift.adjustment.stage import Adjustment
from spark_uplift.errors import InputError, listing
from spark_uplift.settings import Roles

TOO_SMALL = "There were too few units to adjust with, so the arms were compared as they are."
_MOST_ARMS = 3


def too_small_for(roles: Roles) -> InputError:
    return InputError(
        f"There are too few rows or ids to adjust for {listing(roles.adjust_cols or ())}. Bring at least 100 rows of "
        "a dozen ids, or leave adjust_cols out."
    )


def moved(adjustment: Adjustment, plain: np.ndarray, adjusted: np.ndarray) -> str | None:
    """The plain effect beside the adjusted one, for the treatment in which they differ most."""
    roles, arms = adjustment.roles, adjustment.intake.facts.arms
    if roles.propensity_col:
        return None
    features = [name for name in adjustment.causes if name not in adjustment.intake.facts.adjusting]
    most = int(np.argmax(np.abs(plain - adjusted)))
    figures = (
        f"the average effect{f' of {arms[most + 1]!r}' * (len(arms) > 2)} is {adjusted[most]:+,.3g}, where the plain "
        f"difference between the arms is {plain[most]:+,.3g}"
    )
    if features:
        return (
            f"Confounding was found: the arm can be predicted from {listing(adjustment.causes, 5)}. Adjusted for that, "
            f"{figures}. The adjusted one holds if nothing else drove both the arm and the outcome. But a column that "
            "was recorded after the treatment looks the same, and must be taken out of feature_cols."
        )
    return f"Adjusted for {listing(roles.adjust_cols, 5)}, {figures}." if roles.adjust_cols else None


def left_out(adjustment: Adjustment, shares: np.ndarray, n_rows: int | None = None) -> Iterator[str]:
    """`shares` of the rows, by treatment, had no overlap. They are exact if the number of rows is given."""
    arms = adjustment.intake.facts.arms
    names = listing(adjustment.causes or adjustment.roles.adjust_cols or (), 5)
    lacking = [arm for arm in np.argsort(-shares, kind="stable") if shares[arm]]
    for arm in lacking[:_MOST_ARMS]:
        rows = (
            f"{round(shares[arm] * n_rows):,} rows ({shares[arm]:.1%})"
            if n_rows
            else f"{shares[arm]:.1%} of the rows"
        )
        yield (
            f"Overlap is poor: judging by {names}, {rows} had next to no chance either of {arms[arm + 1]!r} or of "
            "the control. Its average effect is over the other rows."
        )
    if len(lacking) > _MOST_ARMS:
        yield f"Fewer rows lack overlap for {len(lacking) - _MOST_ARMS} other treatments."
