"""A fitted uplift tree."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from spark_uplift.models.base import Model
from spark_uplift.models.formula import Column, Formula, possible_level, sums
from spark_uplift.models.net_gains import best_by_net_gain, given_prices, price_in
from spark_uplift.models.rules import node_rules
from spark_uplift.models.schema import Archive, require, trees_arrays
from spark_uplift.numerics.statistics import t_quantiles
from spark_uplift.report.tree_text import OutlineNode, tree_html, tree_text
from spark_uplift.settings import USUAL_LEVEL
from spark_uplift.trees.routing import Ensemble, Trees

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class NodeEstimates:
    """From the rows that estimate the leaves. A node without support for an arm has an ancestor's figures."""

    rows: np.ndarray  # [node, arm]
    control: np.ndarray  # [node]
    effects: np.ndarray  # [node, treatment], as are the standard errors and their degrees of freedom
    errors: np.ndarray
    freedom: np.ndarray
    calibrated: np.ndarray  # The effects that are predicted.

    def intervals(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Around the effects as they were measured, and wide enough to hold the calibrated ones."""
        margins = self.errors * t_quantiles(level, self.freedom)
        return np.minimum(self.effects - margins, self.calibrated), np.maximum(
            self.effects + margins, self.calibrated
        )


@dataclass(frozen=True, eq=False, repr=False)
class TreeModel(Model):
    kind = "tree"

    trees: Trees
    estimates: NodeEstimates

    @cached_property
    def _depth_first(self) -> np.ndarray:
        order, waiting = [], [0]
        while waiting:
            order.append(node := waiting.pop())
            if (left := self.trees.left[node]) >= 0:
                waiting += [left + 1, left]
        return np.array(order)

    @cached_property
    def segment_of(self) -> np.ndarray:
        """For each leaf among the nodes, its row of `segments()`."""
        segments = np.full(len(self.trees.nodes), -1, np.int32)
        leaves = self._depth_first[self.trees.is_leaf[self._depth_first]]
        segments[leaves] = np.arange(len(leaves))
        return segments

    def formula(self, interval: float | None = None) -> Formula:
        known, leaves, n_treatments = self.estimates, self.trees.is_leaf, len(self.arms) - 1
        ends = known.intervals(interval) if interval else ()
        values = np.column_stack([self.segment_of, known.control, known.calibrated, *ends])[leaves]
        leaf, control, *rest = sums(
            Ensemble(self.trees, values, np.maximum(known.rows[leaves].sum(axis=1), 1.0))
        )
        intervals = (lambda k, _: rest[n_treatments + k :: n_treatments]) if interval else None
        return self._finished(control, rest[:n_treatments], intervals, leaf=Column([leaf], integer=True))

    def _own_arrays(self) -> dict[str, Any]:
        return {
            **trees_arrays("trees", self.trees),
            "estimates.rows": self.estimates.rows,
            "estimates.control": self.estimates.control,
            "estimates.effects": self.estimates.effects,
            "estimates.errors": self.estimates.errors,
            "estimates.freedom": self.estimates.freedom,
        } | ({"estimates.calibrated": self.estimates.calibrated} if self.calibration else {})

    @classmethod
    def _read(cls, saved: Archive) -> Self:
        trees = saved.trees("trees")
        require(len(trees) == 1, "trees")
        n_nodes, n_arms = len(trees.nodes), saved.n_arms
        calibrated = "estimates.calibrated" if saved.has("calibration.limits") else "estimates.effects"
        estimates = NodeEstimates(
            rows=saved.array("estimates.rows", np.int64, n_nodes, n_arms),
            control=saved.array("estimates.control", np.float64, n_nodes),
            effects=saved.array("estimates.effects", np.float64, n_nodes, n_arms - 1),
            errors=saved.array("estimates.errors", np.float64, n_nodes, n_arms - 1),
            freedom=saved.array("estimates.freedom", np.float64, n_nodes, n_arms - 1),
            calibrated=saved.array(calibrated, np.float64, n_nodes, n_arms - 1),
        )
        return cls(saved.binner, saved.training, trees, estimates)

    def _level(self, interval: float | None) -> float:
        return self._asked_level(interval) or USUAL_LEVEL

    def outline(self, interval: float | None = None) -> list[OutlineNode]:
        """Every node, depth first."""
        trees, known, (lower, upper) = (
            self.trees,
            self.estimates,
            self.estimates.intervals(self._level(interval)),
        )
        controls = (
            possible_level(known.control, list(known.calibrated.T), self.limits)
            if self.limits
            else known.control
        )
        rules = node_rules(trees, self.features)
        return [
            OutlineNode(
                int(trees.depth[node]),
                *rules[node],
                rows=tuple(known.rows[node].tolist()),
                control=float(controls[node]),
                effect=tuple(known.calibrated[node].tolist()),
                lower=tuple(lower[node].tolist()),
                upper=tuple(upper[node].tolist()),
                leaf=int(self.segment_of[node]) if trees.is_leaf[node] else None,
            )
            for node in self._depth_first
        ]

    def segments(
        self,
        interval: float | None = None,
        *,
        value: Any = None,
        cost: Any = None,
        conversion_cost: Any = None,
    ) -> "pd.DataFrame":
        """One row for each leaf: its rule, its rows in each arm, and each treatment's effect and interval.

        `uplift`, `uplift_lower` and `uplift_upper` are those of the best treatment. With several
        treatments, each also has its own three columns. Given any price, `best_arm` is the best by net gain, and
        `best_net_gain` is added.
        """
        import pandas as pd

        segments, prices = [], given_prices(value=value, cost=cost, conversion_cost=conversion_cost)
        for node in self.outline(interval):
            if node.leaf is None:
                continue
            tried = np.array(node.rows[1:]) >= (self.tried is not None)
            benefits = np.array(node.effect) * (1 if self.higher_is_better else -1)
            best = int(np.argmax(np.where(tried | ~tried.any(), benefits, -np.inf)))
            row = {
                "leaf": node.leaf,
                "rule": node.rule,
                "rows": sum(node.rows),
                "control_outcome": node.control,
            }
            outcomes = node.control + np.array(node.effect)
            arm, gain = best_by_net_gain(
                self.arms, list(benefits), list(outcomes), list(tried), prices, price_in
            )
            row |= {"best_arm": self.arms[arm]} | ({"best_net_gain": float(gain)} if prices else {})
            named = [(f"_{arm}", k) for k, arm in enumerate(self.arms[1:]) if len(self.arms) > 2]
            for suffix, k in [("", best), *named]:
                names = (f"uplift{suffix}", f"uplift_lower{suffix}", f"uplift_upper{suffix}")
                row |= dict(zip(names, (node.effect[k], node.lower[k], node.upper[k]), strict=True))
            segments.append(
                row | {f"rows_{arm}": rows for arm, rows in zip(self.arms, node.rows, strict=True)}
            )
        return pd.DataFrame(segments)

    def plot(self, interval: float | None = None) -> Any:
        """The tree as a matplotlib Figure."""
        from spark_uplift.report.tree_plot import plot_tree

        return plot_tree(
            self.outline(interval),
            self.arms,
            self.higher_is_better,
            self.training.settings["outcome_col"],
            self.training.binary,
        )

    def _remarks(self) -> list[str]:
        settings, level = self.training.settings, f"{100 * self._level(None):g}%"
        if self.estimates.rows[0].sum() == sum(self.training.rows) and len(self.trees.nodes) == 1:
            method = f"Effects and {level} intervals come from all the rows."
        elif settings["honest"]:
            method = f"Effects and {level} intervals come from the half of the rows that did not choose the splits."
        else:
            method = (
                f"Effects and {level} intervals come from the rows that chose the splits, so they overstate."
            )
        flat = ["No split held up: the effect was not found to vary."] if len(self.trees.nodes) == 1 else []
        return [method, *flat, *self.notes]

    def __repr__(self) -> str:
        return "\n".join([self._headline(), "", tree_text(self.outline(), self.arms), "", *self._remarks()])

    def _repr_html_(self) -> str:
        return tree_html(self._headline(), self.outline(), self.arms, self._remarks())
