"""The last step of every model's formula: from its raw effects to those that held-out rows support."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from spark_uplift.models.formula import Term, clipped
from spark_uplift.models.schema import Archive, require


@dataclass(frozen=True, eq=False)
class Calibration:
    """A treatment's effect is its offset plus its slope times the raw effect, and fits within the outcome's limits."""

    offsets: np.ndarray
    slopes: np.ndarray
    limits: tuple[float, float]

    @classmethod
    def within(cls, limits: tuple[float, float], n_treatments: int) -> Self:
        """One that only keeps the limits."""
        return cls(np.zeros(n_treatments), np.ones(n_treatments), limits)

    def __call__(self, effects: Sequence[Term]) -> list[Term]:
        span = self.limits[1] - self.limits[0]
        lines = zip(self.offsets.tolist(), self.slopes.tolist(), effects, strict=True)
        return [clipped(raw if (a, b) == (0, 1) else a + b * raw, -span, span) for a, b, raw in lines]

    def arrays(self) -> dict[str, Any]:
        parts = {"offsets": self.offsets, "slopes": self.slopes, "limits": np.array(self.limits, float)}
        return {f"calibration.{name}": values for name, values in parts.items()}

    @classmethod
    def read(cls, saved: Archive) -> Self:
        offsets, slopes = (
            saved.array(f"calibration.{name}", np.float64, saved.n_arms - 1) for name in ("offsets", "slopes")
        )
        lowest, highest = saved.array("calibration.limits", np.float64, 2).tolist()
        require(lowest <= highest, "calibration.limits")
        return cls(offsets, slopes, (lowest, highest))
