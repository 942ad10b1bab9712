"""A fitted boosting model."""

from dataclasses import dataclass

import numpy as np

from spark_uplift.models.base import Estimates, Model
from spark_uplift.numerics.links import LINKS
from spark_uplift.trees.estimates import over_control
from spark_uplift.trees.routing import Ensemble, Trees


@dataclass(frozen=True, eq=False, repr=False)
class BoostingModel(Model):
    """An arm's outcome is m + absolute[arm] + slope(m) * relative[arm] + share * (mean(apart[arm]) - m).

    The baseline m is the link's mean of the `baseline` score, and the slope is that mean's derivative:
    m(1 - m) for the logit, m for the logarithm. So `relative` is an effect on the link's scale, and
    `apart` is a model of each arm alone.
    """

    kind = "boosting"

    link: str
    baseline: Ensemble  # One output.
    absolute: Ensemble  # These three have an output for each arm, and may have no trees.
    relative: Ensemble
    apart: Ensemble
    apart_share: float

    @property
    def effect_trees(self) -> list[Trees]:
        scaled = [self.relative.trees, self.baseline.trees] if len(self.relative.trees) else []
        return [self.absolute.trees, self.apart.trees, *scaled]

    @property
    def all_trees(self) -> list[Trees]:
        return [ensemble.trees for ensemble in (self.baseline, self.absolute, self.relative, self.apart)]

    def estimate(self, bins: np.ndarray, interval: float | None = None) -> Estimates:
        link = LINKS[self.link]
        baseline, departures = link.mean(self.baseline.add_up(bins)[:, 0]), self.absolute.add_up(bins)
        if len(self.relative.trees):
            departures += link.slope(baseline)[:, None] * self.relative.add_up(bins)
        if self.apart_share:
            departures += self.apart_share * (link.mean(self.apart.add_up(bins)) - baseline[:, None])
        return Estimates(baseline + departures[:, 0], over_control(departures))
