"""A fitted policy tree: a few rules, each with an action."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from spark_uplift.bins.layout import MISSING_BIN
from spark_uplift.errors import InputError
from spark_uplift.models.base import Model
from spark_uplift.models.formula import Column, Formula, argmax, clipped, sums
from spark_uplift.models.rules import node_rules
from spark_uplift.models.schema import Archive, require, trees_arrays
from spark_uplift.numerics.statistics import t_quantiles
from spark_uplift.report.tree_text import OutlineNode
from spark_uplift.settings import USUAL_LEVEL
from spark_uplift.trees.routing import Ensemble, Trees

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class RuleEstimates:
    """By node. The fields' names are those of saved files."""

    actions: np.ndarray  # The root's is the best blanket policy.
    shares: np.ndarray  # Of all the weight. What follows is from the rows that did not choose the rules.
    rows: np.ndarray
    means: np.ndarray  # [node, each treatment's net gain and then each one's effect], like their errors.
    errors: np.ndarray
    freedom: np.ndarray
    totals: np.ndarray  # [(over treating nobody, over the blanket policy), (net gain per row, its error)]


def _interval(mean: Any, error: Any, freedom: Any) -> tuple[Any, Any]:
    margin = np.where(freedom > 0, error * t_quantiles(USUAL_LEVEL, freedom), np.nan)
    return mean - margin, mean + margin


@dataclass(frozen=True, eq=False, repr=False)
class PolicyModel(Model):
    kind = "policy"
    estimator = "PolicyTree"

    trees: Trees
    estimates: RuleEstimates

    def formula(self, interval: float | None = None) -> Formula:
        known, leaves = self.estimates, self.trees.is_leaf
        values = np.column_stack([known.actions, known.means[:, len(self.arms) - 1 :]])[leaves]
        action, *effects = sums(Ensemble(self.trees, values, np.maximum(known.rows[leaves], 1.0)))
        columns = {"action": Column([action], labels=self.arms)}
        if not self.higher_is_better:
            columns["lower_is_better"] = Column([clipped(action, 1, 1)], integer=True)
        return Formula(effects, argmax(*effects), columns)

    def _own_arrays(self) -> dict[str, Any]:
        own = {f"estimates.{spec.name}": getattr(self.estimates, spec.name) for spec in fields(RuleEstimates)}
        return trees_arrays("trees", self.trees) | own

    @classmethod
    def _read(cls, saved: Archive) -> Self:
        trees = saved.trees("trees")
        n_nodes, n_means = len(trees.nodes), 2 * (saved.n_arms - 1)
        estimates = RuleEstimates(
            actions=saved.array("estimates.actions", np.int64, n_nodes),
            shares=saved.array("estimates.shares", np.float64, n_nodes),
            rows=saved.array("estimates.rows", np.int64, n_nodes),
            means=saved.array("estimates.means", np.float64, n_nodes, n_means),
            errors=saved.array("estimates.errors", np.float64, n_nodes, n_means),
            freedom=saved.array("estimates.freedom", np.float64, n_nodes),
            totals=saved.array("estimates.totals", np.float64, 2, 2),
        )
        require(len(trees) == 1, "trees")
        require(np.isin(estimates.actions, range(saved.n_arms)).all(), "estimates.actions")
        return cls(saved.binner, saved.training, trees, estimates)

    def _checked_level(self, level: float) -> NoReturn:
        raise InputError("A policy tree gives each row an action, which has no interval. See its rules.")

    def explain(self, df: Any) -> NoReturn:
        raise InputError(
            "A policy tree gives no uplift to explain. Its rules() say why each row gets its action."
        )

    def _total(self, position: int) -> tuple[float, tuple[float, float]]:
        mean, error = self.estimates.totals[position].tolist()
        lower, upper = _interval(mean, error, self.estimates.freedom[0])
        return mean, (float(lower), float(upper))

    @property
    def net_gain(self) -> float:
        """Per row, over treating nobody."""
        return self._total(0)[0]

    @property
    def net_gain_interval(self) -> tuple[float, float]:
        return self._total(0)[1]

    @property
    def best_blanket(self) -> str:
        """The one arm that earned most on the rows that chose the rules."""
        return self.arms[self.estimates.actions[0]]

    @property
    def gain_over_blanket(self) -> float:
        """Per row."""
        return self._total(1)[0]

    @property
    def gain_interval(self) -> tuple[float, float]:
        return self._total(1)[1]

    @cached_property
    def _paths(self) -> dict[int, dict[int, np.ndarray]]:
        """By node, depth first: for each feature above it, the bins that lead to it."""
        paths, waiting = {}, [(0, dict[int, np.ndarray]())]
        while waiting:
            node, path = waiting.pop()
            paths[node] = path
            if (left := int(self.trees.left[node])) >= 0:
                feature, right = int(self.trees.nodes["feature"][node]), self.trees.right_bins(node)
                for child, side in ((left + 1, right), (left, ~right)):
                    waiting.append((child, path | {feature: side & path.get(feature, side)}))
        return paths

    @property
    def _leaves(self) -> list[int]:
        return [node for node in self._paths if self.trees.is_leaf[node]]

    def _figures(self) -> np.ndarray:
        """[(mean, lower, upper), node, (net gain, effect), arm], which are 0 for the control."""
        known = self.estimates
        means = np.where(known.rows[:, None] > 0, known.means, np.nan)
        figures = np.stack([means, *_interval(means, known.errors, known.freedom[:, None])])
        return np.insert(figures.reshape(3, len(means), 2, -1), 0, 0, axis=3)

    def rules(self) -> "pd.DataFrame":
        """A row for each rule: its action, its share of the rows, and the action's net gain per row and its uplift.

        Each treatment's net gain follows, whether or not it is the action. Figures and 95% intervals come
        from the `rows` that did not choose the rules.
        """
        import pandas as pd

        known, leaves, figures = self.estimates, self._leaves, self._figures()
        worded, actions = node_rules(self.trees, self.features), known.actions[leaves]
        table = {
            "rule": [worded[leaf][1] for leaf in leaves],
            "action": [self.arms[action] for action in actions],
            "share": known.shares[leaves],
            "rows": known.rows[leaves],
        }
        named = [("net_gain", "", 0, actions), ("uplift", "", 1, actions)]
        named += [("net_gain", f"_{arm}", 0, np.array(k)) for k, arm in enumerate(self.arms) if k]
        for name, suffix, kind, arm in named:
            for end, values in zip(("", "_lower", "_upper"), figures, strict=True):
                table[name + end + suffix] = values[leaves, kind, arm]
        return pd.DataFrame(table)

    def plot(self) -> Any:
        """The rules as a matplotlib Figure, with each treatment's net gain and the action beside each."""
        from spark_uplift.report.tree_plot import plot_tree

        known, leaves, worded = self.estimates, self._leaves, node_rules(self.trees, self.features)
        gains, lower, upper = np.nan_to_num(self._figures()[:, :, 0, 1:]).tolist()
        # Dealt evenly to the arms: the picture shows only their total, and leaves out an arm with none.
        rows = np.outer(known.shares * sum(self.training.rows), np.linspace(0, 1, len(self.arms) + 1))
        outline = [
            OutlineNode(
                depth=int(self.trees.depth[node]),
                condition=worded[node][0],
                rule=worded[node][1],
                rows=tuple(np.diff(rows[node].round().astype(int)).tolist()),
                control=0.0,
                effect=gains[node],
                lower=lower[node],
                upper=upper[node],
                leaf=leaves.index(node) if node in leaves else None,
            )
            for node in self._paths
        ]
        return plot_tree(outline, self.arms, actions=[self.arms[arm] for arm in known.actions[leaves]])

    def to_sql(self, table: str | None = None, dialect: str = "spark", *given: Any, **prices: Any) -> str:
        """A SELECT that adds `action` to `table`, or without one the CASE expression alone."""
        from spark_uplift.models.sql.cases import condition
        from spark_uplift.models.sql.dialects import INPUT, find_dialect

        if any(value is not None for value in (*given, *prices.values())):
            raise InputError(
                "A policy tree's rules hold the prices that it was fitted with. Fit it again to change them."
            )
        sql, branches = find_dialect(dialect), []

        def test(feature: int, allowed: np.ndarray) -> str:
            own = self.features[feature]
            if own.kind == "integer" and all(abs(cut) < 2**53 for cut in own.cuts):
                own = replace(own, kind="number")  # As exact, and it needs no CASE of its own.
            text = condition(sql, own, value := sql.value(own).replace(f"{INPUT}.", ""), allowed)
            return f"({text} OR {value} IS NULL)" if allowed[MISSING_BIN] else text

        *leaves, last = sorted(self._leaves, key=lambda leaf: self.estimates.actions[leaf] == 0)
        for leaf in filter(lambda leaf: self.estimates.actions[leaf] != self.estimates.actions[last], leaves):
            tests = "\n   AND ".join(test(*step) for step in self._paths[leaf].items())
            branches.append(f"  WHEN {tests}\n  THEN {sql.text(self.arms[self.estimates.actions[leaf]])}\n")
        text = sql.text(self.arms[self.estimates.actions[last]])
        text = f"CASE\n{''.join(branches)}  ELSE {text}\nEND" if branches else text
        if table is None:
            return text
        mark = "" if self.higher_is_better else f", 1 AS {self.prefix}lower_is_better"
        return f"SELECT *, {text} AS {self.prefix}action{mark}\nFROM {sql.table(table)}"

    def summary(self) -> dict[str, Any]:
        names = ("net_gain", "net_gain_interval", "best_blanket", "gain_over_blanket", "gain_interval")
        rules = self.rules().astype(object)
        found = {"rules": rules.where(rules.notna(), None).to_dict("records")}
        return super().summary() | {name: getattr(self, name) for name in names} | found

    def _parts(self) -> tuple[str, "pd.DataFrame", list[str]]:
        """A headline, the table of rules, and remarks."""

        def figure(mean: float, lower: float, upper: float) -> str:
            return f"{mean:+,.3g} [{lower:+,.3g}, {upper:+,.3g}]"

        rules, aim = self.rules(), "raise" if self.higher_is_better else "lower"
        table = rules[["rule", "action"]].assign(share=rules["share"].map("{:.1%}".format))
        for arm in self.arms[1:]:
            ends = (rules[f"net_gain{end}_{arm}"] for end in ("", "_lower", "_upper"))
            table[f"net gain of {arm}"] = list(map(figure, *ends))
        remarks = [
            f"Net gain per row over treating nobody: {figure(self.net_gain, *self.net_gain_interval)}."
        ]
        if len(rules) == 1:
            remarks.append(f"No rule held up against giving everyone {self.best_blanket!r}.")
        elif self.estimates.actions[0]:
            gain = figure(self.gain_over_blanket, *self.gain_interval)
            remarks.append(f"Over giving everyone {self.best_blanket!r}: {gain}.")
        remarks.append(
            f"Figures and 95% intervals come from {self.estimates.rows[0]:,} rows that did not choose the rules."
        )
        outcome, n_rows = self.training.settings["outcome_col"], sum(self.training.rows)
        return (
            f"Policy tree: whom to treat to {aim} {outcome!r}, from {n_rows:,} rows",
            table,
            [*remarks, *self.notes],
        )

    def __repr__(self) -> str:
        headline, table, remarks = self._parts()
        cells = [list(table), *table.to_numpy().tolist()]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join([*map(str.ljust, row[:2], widths), *map(str.rjust, row[2:], widths[2:])])
            for row in cells
        ]
        return "\n".join([headline, "", *lines, "", *remarks])

    def _repr_html_(self) -> str:
        headline, table, remarks = self._parts()
        return (
            f"<p><b>{escape(headline)}</b></p>{table.to_html(index=False)}<p>{escape(' '.join(remarks))}</p>"
        )
