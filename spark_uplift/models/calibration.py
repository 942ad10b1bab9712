"""The last step of every model's formula: from its raw effects to those that held-out rows support."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from spark_uplift.models.formula import Term, clipped, sums
from spark_uplift.models.schema import Archive, ensemble_arrays, require
from spark_uplift.models.smooths import SmoothTerm, part_sums, read_smooths, smooth_arrays
from spark_uplift.trees.routing import Ensemble


@dataclass(frozen=True, eq=False)
class Calibration:
    """A treatment's effect is its offset, its slope times the raw effect and any additions, within limits."""

    offsets: np.ndarray
    slopes: np.ndarray
    limits: tuple[float, float]
    averages: np.ndarray | None = (
        None  # Each treatment's effect over all rows. None if only the limits are kept.
    )
    # Where a row had no chance of a treatment, nothing holds a model in check, so the effect is the average plus this.
    trends: Ensemble | None = None
    # By treatment: effects that were fitted apart from the raw ones, and the variance that those leave.
    additions: Ensemble | None = None
    smooths: tuple[SmoothTerm, ...] = ()
    variances: np.ndarray | None = None

    @classmethod
    def within(cls, limits: tuple[float, float], n_treatments: int) -> Self:
        """One that only keeps the limits."""
        return cls(np.zeros(n_treatments), np.ones(n_treatments), limits)

    def plus(self, additions: Ensemble, smooths: tuple[SmoothTerm, ...] = ()) -> Self:
        parts = [self.additions, additions] if self.additions else [additions]
        return replace(self, additions=Ensemble.join(parts, len(self.slopes)), smooths=self.smooths + smooths)

    def widened(self, variances: np.ndarray) -> Self:
        return replace(self, variances=variances if self.variances is None else self.variances + variances)

    def __call__(self, effects: Sequence[Term], tried: Sequence[Term]) -> list[Term]:
        span = self.limits[1] - self.limits[0]
        lines = zip(self.offsets.tolist(), self.slopes.tolist(), effects, strict=True)
        effects = [raw if (a, b) == (0, 1) else a + b * raw for a, b, raw in lines]
        if self.additions:
            added = part_sums("additions", self.additions, self.smooths)
            effects = [own + more for own, more in zip(effects, added, strict=True)]
        if tried and self.trends and self.averages is not None:
            parts = zip(effects, tried, self.averages.tolist(), sums(self.trends), strict=True)
            effects = [flag * own + (1 - flag) * (average + trend) for own, flag, average, trend in parts]
        return [clipped(effect, -span, span) for effect in effects]

    def arrays(self) -> dict[str, Any]:
        parts = {"offsets": self.offsets, "slopes": self.slopes, "limits": np.array(self.limits, float)}
        parts |= {} if self.averages is None else {"averages": self.averages}
        parts |= ensemble_arrays("trends", self.trends) if self.trends else {}
        parts |= ensemble_arrays("additions", self.additions) if self.additions else {}
        parts |= smooth_arrays(self.smooths) | (
            {} if self.variances is None else {"variances": self.variances}
        )
        return {f"calibration.{name}": values for name, values in parts.items()}

    @classmethod
    def read(cls, saved: Archive) -> Self:
        offsets, slopes = (
            saved.array(f"calibration.{name}", np.float64, saved.n_arms - 1) for name in ("offsets", "slopes")
        )
        lowest, highest = saved.array("calibration.limits", np.float64, 2).tolist()
        require(lowest <= highest, "calibration.limits")
        averages, variances = (
            saved.array(name, np.float64, len(slopes)) if saved.has(name) else None
            for name in ("calibration.averages", "calibration.variances")
        )
        require(variances is None or (variances >= 0).all(), "calibration.variances")
        trends, additions = (
            saved.ensemble(name, len(slopes)) if saved.has(f"{name}.values") else None
            for name in ("calibration.trends", "calibration.additions")
        )
        smooths = read_smooths(saved, {"additions": len(slopes)}, "calibration.")
        return cls(offsets, slopes, (lowest, highest), averages, trends, additions, smooths, variances)
