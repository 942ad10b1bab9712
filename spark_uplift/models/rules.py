"""Which rows reach each node of a tree, in the columns' own words."""

from collections.abc import Sequence

import numpy as np

from spark_uplift.bins.features import Feature
from spark_uplift.report.tree_text import describe_bins
from spark_uplift.trees.routing import Trees


def node_rules(trees: Trees, features: Sequence[Feature]) -> list[tuple[str, str]]:
    """By node: the condition that sets it apart from its sibling, and the rule from its root.

    A feature that the path splits on several times has one condition, which sums them up.
    """
    rules = [("all rows", "all rows")] * len(trees.nodes)
    # By node and then by each feature that its ancestors split on: the bins that reach it, and their words.
    reaching: dict[int, dict[int, tuple[np.ndarray, str]]] = {}
    for node in np.flatnonzero(~trees.is_leaf).tolist():
        path, feature, right = (
            reaching.pop(node, {}),
            int(trees.nodes["feature"][node]),
            trees.right_bins(node),
        )
        for child, side in enumerate((~right, right), int(trees.left[node])):
            allowed = side & path[feature][0] if feature in path else side
            condition = describe_bins(features[feature], allowed)
            reaching[child] = path | {feature: (allowed, condition)}
            rules[child] = condition, " and ".join(words for _, words in reaching[child].values())
    return rules
