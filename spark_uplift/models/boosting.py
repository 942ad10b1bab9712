"""A fitted boosting model."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import numpy as np

from spark_uplift.errors import InputError
from spark_uplift.models.base import Model
from spark_uplift.models.formula import Formula, Term, clipped, sums
from spark_uplift.models.schema import Archive, ensemble_arrays, require
from spark_uplift.models.smooths import SmoothTerm, part_sums, read_smooths, smooth_arrays
from spark_uplift.numerics.links import LINKS
from spark_uplift.trees.routing import Ensemble


@dataclass(frozen=True, eq=False, repr=False)
class BoostingModel(Model):
    """An arm's outcome is (1 - share) m + absolute[arm] + slope(m) relative[arm] + share mean(t_learner[arm]).

    The baseline m is the link's mean of the `baseline` score, and the slope is that mean's derivative:
    m(1 - m) for the logit, m for the logarithm. So `relative` is an effect on the link's scale, and
    `t_learner` is a model of each arm alone.
    """

    kind = "boosting"

    link: str
    baseline: Ensemble  # One output.
    absolute: Ensemble  # These three have an output for each arm, and may have no trees.
    relative: Ensemble
    t_learner: Ensemble
    t_learner_share: float
    smooths: tuple[SmoothTerm, ...] = ()
    variances: Ensemble | None = None  # Of each treatment's effect. None only in format version 1.

    def formula(self, interval: float | None = None) -> Formula:
        link: Any = LINKS[self.link]  # Its functions take terms as they do arrays.
        share = self.t_learner_share

        def mean(score: Term) -> Term:
            """Far from the training rows, a score can imply more than any outcome."""
            return (
                clipped(link.mean(score), *self.calibration.limits) if self.calibration else link.mean(score)
            )

        baseline = mean(part_sums("baseline", self.baseline, self.smooths)[0])
        parts = part_sums("absolute", self.absolute, self.smooths)
        if len(self.relative.trees):
            slope = link.slope(baseline)
            parts = [
                part + slope * own
                for part, own in zip(parts, part_sums("relative", self.relative, self.smooths), strict=True)
            ]
        if share:
            baseline, scores = (1 - share) * baseline, part_sums("apart", self.t_learner, self.smooths)
            parts = [part + share * mean(own) for part, own in zip(parts, scores, strict=True)]
        control, *treated = parts
        ends = self._interval(interval) if interval else None
        return self._finished(baseline + control, [part - control for part in treated], ends)

    def _interval(self, level: float) -> Callable[[int, Term], tuple[Term, Term]]:
        if self.variances is None:
            raise InputError("This boosting model was saved without intervals. Fit it again to get them.")
        added = self.calibration.variances if self.calibration else None
        own, more = sums(self.variances), np.zeros(len(self.arms)) if added is None else added
        margins = [
            NormalDist().inv_cdf((1 + level) / 2) * np.sqrt(one + rest)
            for one, rest in zip(own, more.tolist(), strict=False)
        ]
        return lambda treatment, effect: (effect - margins[treatment], effect + margins[treatment])

    def _own_arrays(self) -> dict[str, Any]:
        return {
            "link": self.link,
            **ensemble_arrays("baseline", self.baseline),
            **ensemble_arrays("absolute", self.absolute),
            **ensemble_arrays("relative", self.relative),
            **ensemble_arrays("apart", self.t_learner),
            **smooth_arrays(self.smooths),
            **(ensemble_arrays("variances", self.variances) if self.variances else {}),
            "apart_share": float(self.t_learner_share),
        }

    @classmethod
    def _read(cls, saved: Archive) -> Self:
        link, share = saved.array("link", str).item(), saved.array("apart_share", np.float64).item()
        require(link in LINKS, "link")
        require(0 <= share <= 1, "apart_share")
        variances = saved.ensemble("variances", saved.n_arms - 1) if saved.has("variances.values") else None
        require(variances is None or (variances.values >= 0).all(), "variances")
        return cls(
            saved.binner,
            saved.training,
            link,
            baseline=saved.ensemble("baseline", 1),
            absolute=saved.ensemble("absolute", saved.n_arms),
            relative=saved.ensemble("relative", saved.n_arms),
            t_learner=saved.ensemble("apart", saved.n_arms),
            t_learner_share=share,
            variances=variances,
            smooths=read_smooths(
                saved, {"baseline": 1} | dict.fromkeys(("absolute", "relative", "apart"), saved.n_arms)
            ),
        )
