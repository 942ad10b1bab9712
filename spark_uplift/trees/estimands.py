"""What a tree estimates: which sums a row adds, and how a node's sums become effects and variances.

The grower sees only an estimand's Target and Rules, and the learners ask the estimand for all the rest. So a new
kind of treatment or outcome is a new subclass. Sums here are real, and their last axes are `[arm, channel]`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from spark_uplift.bins.intake import Intake
from spark_uplift.bins.layout import ROWS, SUM, WEIGHT
from spark_uplift.errors import InputError, listing
from spark_uplift.experiment.scan import Experiment
from spark_uplift.numerics.statistics import ratio
from spark_uplift.settings import CRITERIA
from spark_uplift.trees.criteria import (
    CAUSAL,
    CTS,
    FOR_BINARY_OUTCOMES,
    FREE_LEVELS,
    ArmCriterion,
    ClassicCriterion,
    ExpectedResponse,
    arm_flags,
    shrink_means,
)
from spark_uplift.trees.estimates import GroupedMeans, arm_means, over_control
from spark_uplift.trees.routing import Trees
from spark_uplift.trees.splits import Rules
from spark_uplift.trees.targets import COUNTED, RAW_SUM, OutcomeSums, Target

_COARSE_RANGE = 200  # In spreads, as is the next.
_WILD = 1000
_FEWEST_LEAVES = 8
_BORROWED_WEIGHT = 1e-6


class NodeEffects(NamedTuple):
    """Each node's own estimates. Where one is not supported, the tree takes an ancestor's."""

    control: np.ndarray  # [node]: the expected outcome without treatment
    control_supported: np.ndarray
    effects: np.ndarray  # [node, effect], as are the rest
    variances: np.ndarray
    freedom: np.ndarray
    supported: np.ndarray


class Estimand(ABC):
    @property
    def takes_baseline(self) -> bool:
        """Whether the adjustment should fit a baseline, for the target to take off the outcome."""
        return True

    def allowing(self, partial_arms: np.ndarray, rows: np.ndarray) -> Self:
        """For an experiment whose `partial_arms` ran in only some rows. Its arms have `rows` to choose splits with."""
        return self

    @abstractmethod
    def require(self, facts: Experiment, outcome_col: str) -> None:
        """Refuse an experiment that it cannot be estimated from."""

    @abstractmethod
    def target(self, intake: Intake, largest_weight: float | None, uses_baseline: bool) -> Target:
        """What a row adds. `largest_weight` is None if the rows have no weights."""

    @abstractmethod
    def rules(self, shares: np.ndarray, min_leaf: int) -> Rules:
        """How splits are chosen. `shares` are the arms' shares of the weight."""

    @abstractmethod
    def effects(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`[node, effect]`: the effects, and whether the sums define them."""

    @abstractmethod
    def influence(self, grouped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the sums of independent groups of rows, `[node, group, ...]`, what each group adds to the
        errors, `[node, group, effect]`, and whether there are enough groups to tell, `[node, effect]`."""

    @abstractmethod
    def node_effects(self, trees: Trees, grouped: np.ndarray, intake: Intake) -> NodeEffects:
        """What a single tree reports."""

    @abstractmethod
    def leaf_values(self, trees: Trees, sums: np.ndarray) -> np.ndarray:
        """`[leaf, value]`: what a forest adds up over its trees before it solves for the effects."""


def _with_control(flags: np.ndarray) -> np.ndarray:
    return flags[..., 1:] & flags[..., :1]


def _baseline_sums(sums: np.ndarray) -> np.ndarray:
    """Each node's weighted sum of the baseline, over all arms."""
    return (sums[..., RAW_SUM] - sums[..., SUM]).sum(axis=-1)


@dataclass(frozen=True)
class ArmMeans(Estimand):
    """Each treatment's mean outcome less the control's. Most fields are ArmCriterion's."""

    code: int = CAUSAL
    min_arm: int = 1
    variance_penalty: float = 0.0
    normalize: bool = True
    control_emphasis: float = 1.0
    coarse: bool = False  # Whether splits may be chosen from rounded outcomes, where little is lost.
    optional: tuple[int, ...] = ()

    @property
    def takes_baseline(self) -> bool:
        return self.code not in FOR_BINARY_OUTCOMES

    def allowing(self, partial_arms: np.ndarray, rows: np.ndarray) -> Self:
        """A leaf may lack such an arm, or a tiny one, which would hide what the others show."""
        tiny = (rows < _FEWEST_LEAVES * self.min_arm) & (10 * rows < rows[1:].max())
        optional = np.flatnonzero((partial_arms | tiny)[1:]) + 1
        return replace(self, optional=tuple(optional.tolist())) if self.code == CAUSAL else self

    def require(self, facts: Experiment, outcome_col: str) -> None:
        if self.code in FOR_BINARY_OUTCOMES and not facts.binary:
            others = [name for code, name in enumerate(CRITERIA) if code not in FOR_BINARY_OUTCOMES]
            raise InputError(
                f"criterion={CRITERIA[self.code]!r} needs an outcome of 0 and 1, but column {outcome_col!r} "
                f"runs from {facts.lowest:g} to {facts.highest:g}. Use one of {listing(others)}."
            )

    def target(self, intake: Intake, largest_weight: float | None, uses_baseline: bool) -> Target:
        facts, profile, wild = intake.facts, intake.profile, float(_WILD * intake.spread)
        if facts.binary and largest_weight is None and not uses_baseline:
            return COUNTED
        exact = OutcomeSums.bounded(
            facts.n_rows, largest_weight, intake.reach, intake.centre, uses_baseline, wild
        )
        # Without a variance penalty, squares serve only to penalise sorting many levels. And 16 bits hold the
        # outcome unless an outlier stretches its range.
        coarse = (
            self.coarse
            and largest_weight is None
            and intake.spread * _COARSE_RANGE > facts.highest - facts.lowest
            and not (profile.categorical & (profile.n_bins > FREE_LEVELS + 1)).any()
        )
        return exact.coarse(intake.reach) if coarse else exact

    def rules(self, shares: np.ndarray, min_leaf: int) -> Rules:
        options = self.variance_penalty, self.normalize, self.control_emphasis
        kind = ArmCriterion if self.code == CAUSAL else ClassicCriterion
        criterion = kind(self.code, self.min_arm, shares, *options, optional=arm_flags(self.optional))
        return Rules(min_leaf, 0.0, criterion)

    def effects(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return over_control(arm_means(sums)), _with_control(sums[..., WEIGHT] > 0)

    def influence(self, grouped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        fitted = GroupedMeans.of(grouped)
        return over_control(fitted.influence), _with_control(fitted.supported)

    def _means(self, trees: Trees, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`[node, arm]`: the estimates, and whether they come from the node's own rows."""
        return arm_means(sums), sums[..., WEIGHT] > 0

    def node_effects(self, trees: Trees, grouped: np.ndarray, intake: Intake) -> NodeEffects:
        sums, fitted = grouped.sum(axis=1), GroupedMeans.of(grouped)
        means, own = self._means(trees, sums)
        by_arm = (fitted.influence**2).sum(axis=1)
        variances = (over_control(fitted.influence) ** 2).sum(axis=1)
        if (
            intake.facts.binary
        ):  # An arm with one outcome throughout shows no spread, yet its rate is not known.
            rate = ratio(sums[..., RAW_SUM], sums[..., WEIGHT])
            unseen = (np.abs(rate - 0.5) > 0.5 - 1e-9) * 2 / (sums[..., ROWS] + 2) ** 2
            by_arm, variances = by_arm + unseen, variances + unseen[:, 1:] + unseen[:, :1]
        spread = ratio(by_arm**2, fitted.freedom)  # Welch and Satterthwaite's degrees of freedom.
        freedom = ratio((by_arm[:, 1:] + by_arm[:, :1]) ** 2, spread[:, 1:] + spread[:, :1])
        control = intake.centre + ratio(_baseline_sums(sums), sums[..., WEIGHT].sum(axis=1)) + means[:, 0]
        supported = fitted.supported & own
        return NodeEffects(
            control, supported[:, 0], over_control(means), variances, freedom, _with_control(supported)
        )

    def leaf_values(self, trees: Trees, sums: np.ndarray) -> np.ndarray:
        """Sums per row, in ForestModel's layout. A leaf that lacks an arm takes an ancestor's. If that arm is
        optional it takes only the effect, with a weight that counts where no other tree has the arm."""
        present, optional = sums[..., WEIGHT] > 0, arm_flags(self.optional)[: sums.shape[1]]
        in_tree = present[trees.nearest_ancestor(trees.depth == 0)]
        givers = trees.nearest_ancestor(((present == in_tree) | optional).all(axis=1))[trees.is_leaf]
        leaves, means = sums[givers], arm_means(sums)
        for arm in self.optional:
            lacking = np.flatnonzero(in_tree[givers, arm] & ~present[givers, arm])
            giver = trees.nearest_ancestor(present[:, arm])[givers[lacking]]
            leaves[lacking, arm, WEIGHT] = weight = _BORROWED_WEIGHT * leaves[lacking, 0, WEIGHT]
            borrowed = weight * (means[givers[lacking], 0] + means[giver, arm] - means[giver, 0])
            leaves[lacking, arm, SUM] = leaves[lacking, arm, RAW_SUM] = borrowed
        values = np.column_stack([leaves[..., WEIGHT], leaves[..., SUM], _baseline_sums(leaves)])
        return ratio(values, leaves[..., ROWS].sum(axis=1, keepdims=True))


@dataclass(frozen=True)
class ShrunkMeans(ArmMeans):
    """CTS's estimates: each arm's mean is shrunk towards its parent's, which a thin arm simply inherits."""

    code: int = CTS
    shrinkage: float = 0.0  # The parent's weight, in rows.

    def rules(self, shares: np.ndarray, min_leaf: int) -> Rules:
        criterion = ExpectedResponse(self.code, self.min_arm, shares, shrinkage=self.shrinkage)
        return Rules(min_leaf, -1e-300, criterion)  # It takes splits that gain nothing.

    def _means(self, trees: Trees, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means = arm_means(sums)
        for level in trees.by_depth()[1:]:
            means[level] = shrink_means(sums[level], means[trees.parent[level]], self.min_arm, self.shrinkage)
        return means, sums[..., ROWS] >= self.min_arm

    def leaf_values(self, trees: Trees, sums: np.ndarray) -> np.ndarray:
        """The paper averages the trees' estimates, so each arm gets equal weight."""
        weights = (sums[..., WEIGHT] > 0)[trees.nearest_ancestor(trees.depth == 0)] * 1.0
        weight = sums[..., WEIGHT].sum(axis=1)
        level = ratio(_baseline_sums(sums), weight)[trees.nearest_ancestor(weight > 0)] * weights.sum(axis=1)
        return np.column_stack([weights, weights * self._means(trees, sums)[0], level])[trees.is_leaf]
