"""A fitted boosting model."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from spark_uplift.models.base import Model
from spark_uplift.models.formula import Formula, Term, clipped, sums
from spark_uplift.models.schema import Archive, ensemble_arrays, require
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

    def formula(self, interval: float | None = None) -> Formula:
        link: Any = LINKS[self.link]  # Its functions take terms as they do arrays.
        share = self.t_learner_share

        def mean(score: Term) -> Term:
            """Far from the training rows, a score can imply more than any outcome."""
            return (
                clipped(link.mean(score), *self.calibration.limits) if self.calibration else link.mean(score)
            )

        baseline = mean(sums(self.baseline)[0])
        parts = sums(self.absolute)
        if len(self.relative.trees):
            slope = link.slope(baseline)
            parts = [part + slope * own for part, own in zip(parts, sums(self.relative), strict=True)]
        if share:
            baseline, scores = (1 - share) * baseline, sums(self.t_learner)
            parts = [part + share * mean(own) for part, own in zip(parts, scores, strict=True)]
        control, *treated = parts
        return self._finished(baseline + control, [part - control for part in treated])

    def _own_arrays(self) -> dict[str, Any]:
        return {
            "link": self.link,
            **ensemble_arrays("baseline", self.baseline),
            **ensemble_arrays("absolute", self.absolute),
            **ensemble_arrays("relative", self.relative),
            **ensemble_arrays("apart", self.t_learner),
            "apart_share": float(self.t_learner_share),
        }

    @classmethod
    def _read(cls, saved: Archive) -> Self:
        link, share = saved.array("link", str).item(), saved.array("apart_share", np.float64).item()
        require(link in LINKS, "link")
        require(0 <= share <= 1, "apart_share")
        return cls(
            saved.binner,
            saved.training,
            link,
            baseline=saved.ensemble("baseline", 1),
            absolute=saved.ensemble("absolute", saved.n_arms),
            relative=saved.ensemble("relative", saved.n_arms),
            t_learner=saved.ensemble("apart", saved.n_arms),
            t_learner_share=share,
        )
