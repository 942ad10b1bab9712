"""Trees as nested CASE expressions on the features' own values. Every engine takes this form."""

from collections.abc import Sequence

import numpy as np

from spark_uplift.bins.features import Feature
from spark_uplift.bins.layout import MISSING_BIN, OTHER_BIN
from spark_uplift.models.sql.dialects import Dialect
from spark_uplift.trees.routing import Ensemble


def value_name(feature: int) -> str:
    return f"_uplift_x{feature}"


def condition(dialect: Dialect, feature: Feature, x: str, chosen: np.ndarray) -> str:
    """True where x is in a chosen bin. It is never true for a missing x."""
    cuts, chosen = feature.keys, chosen[1 : feature.n_bins]
    if chosen.all() or not chosen.any():
        return f"{x} IS NOT NULL" if chosen.any() else "FALSE"
    if feature.categorical:
        with_others = chosen[OTHER_BIN - 1]
        levels = ", ".join(dialect.literal(cuts[i]) for i in np.flatnonzero(chosen[1:] != with_others))
        return f"{x} {'NOT IN' if with_others else 'IN'} ({levels})"
    runs = []
    for first, stop in np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2):
        above = [f"{x} > {dialect.literal(cuts[first - 1])}"] if first else []
        below = [f"{x} <= {dialect.literal(cuts[stop - 1])}"] if stop < len(chosen) else []
        runs.append(" AND ".join(above + below))
    return " OR ".join(runs)


def _total(terms: Sequence[str]) -> str:
    """Added in halves, because engines limit an expression's depth."""
    if len(terms) == 1:
        return terms[0]
    return f"({_total(terms[: len(terms) // 2])}\n    + {_total(terms[len(terms) // 2 :])})"


def case_sums(dialect: Dialect, features: Sequence[Feature], ensemble: Ensemble) -> list[str]:
    """An expression for each of the ensemble's outputs."""
    trees = ensemble.trees
    splits = {}
    for node in np.flatnonzero(~trees.is_leaf).tolist():
        feature, right, left = trees.nodes["feature"][node], trees.right_bins(node), int(trees.left[node])
        # A comparison with NULL is not true, so the side that takes missing values is the ELSE.
        chosen, then, otherwise = (~right, left, left + 1) if right[MISSING_BIN] else (right, left + 1, left)
        splits[node] = condition(dialect, features[feature], value_name(feature), chosen), then, otherwise

    def expression(node: int, values: np.ndarray) -> str:
        branches = ""
        while node in splits:
            condition, then, node = splits[node]
            branches += f"WHEN {condition} THEN {expression(then, values)} "
        value = dialect.number(values[trees.leaf_number[node]])
        return f"CASE {branches}ELSE {value} END" if branches else value

    return [
        _total([expression(root, values) for root in trees.start[:-1].tolist()] or [dialect.number(0)])
        for values in ensemble.values.T
    ]
