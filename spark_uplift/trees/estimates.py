"""Means and their uncertainty, from sums over independent groups of rows."""

from typing import NamedTuple, Self

import numpy as np

from spark_uplift.bins.layout import SUM, WEIGHT
from spark_uplift.numerics.statistics import ratio


def arm_means(sums: np.ndarray) -> np.ndarray:
    return ratio(sums[..., SUM], sums[..., WEIGHT])


def over_control(values: np.ndarray) -> np.ndarray:
    """Each treatment's value less the control's, along the last axis."""
    return values[..., 1:] - values[..., :1]


class GroupedMeans(NamedTuple):
    """The arms' weighted means in each node, with what each group of rows adds to their errors.

    The sum of squares of any contrast of `influence` over the groups is that contrast's variance.
    It needs no model of the noise, and holds with weights and with several rows to a unit.
    """

    means: np.ndarray  # [node, arm]
    influence: np.ndarray  # [node, group, arm]
    freedom: np.ndarray  # [node, arm]: the effective number of groups, less one

    @classmethod
    def of(cls, sums: np.ndarray) -> Self:
        """From `sums[node, group, arm, channel]`."""
        totals = sums.sum(axis=1, keepdims=True)
        means, shares = arm_means(totals), ratio(sums[..., WEIGHT], totals[..., WEIGHT])
        concentration = (shares**2).sum(axis=1, keepdims=True)
        influence = ratio(sums[..., SUM] - means * sums[..., WEIGHT], totals[..., WEIGHT])
        # Deviations from the fitted mean are too small by this factor, as in dividing by n - 1.
        influence = ratio(influence, np.sqrt(np.maximum(1 - concentration, 0)))
        return cls(means[:, 0], influence, ratio(1 - concentration, concentration)[:, 0])

    @property
    def supported(self) -> np.ndarray:
        """Whether a node has an arm in enough groups to show its spread."""
        return self.freedom > 0.1
