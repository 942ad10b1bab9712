"""Outcomes so far out that a handful of rows would decide every average."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.numerics.sums import sums_by

_STEPS_PER_OCTAVE, _N_STEPS = 4, 200
_SHARED_BY = 6  # At the cap, a row adds this fraction's inverse to the sum of squares.
_FEWEST_ROWS_EACH = 20  # Rows away from the centre, for each that may be capped.


def tail_sums(centre: float, reach: float, n_arms: int, block: Block) -> np.ndarray:
    """[step, arm, (rows, their signs, their distances with sign)]. Step s is 2^(-s/4) of `reach` from the
    centre, or a little less, and the last one holds the rows at the centre."""
    distances = block.outcome - centre
    with np.errstate(divide="ignore"):
        steps = (-_STEPS_PER_OCTAVE * np.log2(np.abs(distances) / reach)).clip(0, _N_STEPS)
    terms = [np.ones(len(block)), np.sign(distances), distances]
    return sums_by(steps.astype(np.uint8), _N_STEPS + 1, terms, block.arm, n_arms)


@dataclass(frozen=True)
class Outliers:
    """The cap is Huber's, set where no row has more than a sixth of the capped sum of squares.

    It rises with the root of the number of rows, so a long tail keeps nearly all of its mean.
    """

    limits: tuple[float, float]
    n_rows: int
    shifts: np.ndarray  # [treatment]: what the parts beyond the limits add to each plain effect.
    errors: np.ndarray  # [treatment]: the standard errors of the plain effects without those parts.

    @classmethod
    def find(cls, sums: np.ndarray, centre: float, reach: float) -> Self | None:
        rows, caps = sums[:-1, :, 0].sum(axis=1), reach * 2 ** (-np.arange(_N_STEPS) / _STEPS_PER_OCTAVE)
        beyond, squares = np.cumsum(rows) - rows, np.cumsum((rows * caps**2)[::-1])[::-1]
        shared_by = beyond + squares / caps**2
        step = int(np.argmax(shared_by >= min(_SHARED_BY, rows.sum() / _FEWEST_ROWS_EACH)))
        if not beyond[step]:
            return None
        cap, by_arm, outside = float(caps[step]), sums[..., 0].sum(axis=0), sums[:step].sum(axis=0)
        excess = (outside[:, 2] - cap * outside[:, 1]) / by_arm
        errors = cap * np.sqrt(shared_by[step] / by_arm.sum() * (1 / by_arm[1:] + 1 / by_arm[0]))
        return cls((centre - cap, centre + cap), int(beyond[step]), excess[1:] - excess[0], errors)

    def __call__(self, block: Block) -> Block:
        return block.with_values(outcome=block.outcome.clip(*self.limits))

    def sentence(self, column: str, extremes: tuple[float, float], arms: Sequence[str]) -> str | None:
        """What these rows do to an average effect, if it is more than chance does."""
        most = int(np.argmax(np.abs(self.shifts) / self.errors))
        if abs(self.shifts[most]) < 2 * self.errors[most]:
            return None
        side = int(extremes[1] - self.limits[1] > self.limits[0] - extremes[0])
        who = "1 row has" if self.n_rows == 1 else f"{self.n_rows:,} rows have"
        return (
            f"{who} an extreme {column!r}, as far out as {extremes[side]:,.7g}. The part beyond "
            f"{float(f'{self.limits[side]:.3g}'):,.7g} moves the average effect of {arms[most + 1]!r} by "
            f"{self.shifts[most]:+,.3g}."
        )
