"""Trees while they grow: the plan, the open nodes, and the record of splits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from spark_uplift.bins.layout import LEVEL_SET_BYTES, NODE, ROWS, SPLIT
from spark_uplift.errors import InputError
from spark_uplift.numerics.hashes import hash_of
from spark_uplift.numerics.threads import stop_if_abandoned
from spark_uplift.settings import MAX_NODES
from spark_uplift.trees.routing import Trees
from spark_uplift.trees.splits import Rules
from spark_uplift.trees.targets import Target


@dataclass(frozen=True)
class Plan:
    rules: Rules
    max_depth: int
    bags: np.ndarray  # For each tree, the mask of the rows that choose its splits.
    n_features: int
    features_per_node: int
    seed: int

    def draw_features(self, tree: np.ndarray, depth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A table of ascending feature lists, and each node's row in it.

        The nodes at one depth of a tree share a draw, so that a sweep reads few columns. A row meets
        one node at each depth, so the draws along its path are as independent as draws by node.
        """
        features = np.arange(self.n_features, dtype=np.uint16)
        if self.features_per_node == self.n_features:
            return features[None], np.zeros(len(tree), np.int64)
        levels, row = np.unique(tree * (self.max_depth + 1) + depth, return_inverse=True)
        order = hash_of(self.seed, levels[:, None], features).argsort(axis=1)
        return np.sort(order[:, : self.features_per_node], axis=1).astype(np.uint16), row


@dataclass(frozen=True)
class Frontier:
    """Nodes that wait for a split."""

    node: np.ndarray  # Its number in the Growth.
    tree: np.ndarray
    depth: np.ndarray
    sums: np.ndarray  # int64 [node, arm, channel]
    priors: np.ndarray  # [node, any]: what the criterion hands down.

    def __len__(self) -> int:
        return len(self.node)

    def __getitem__(self, which: np.ndarray | slice) -> Self:
        return type(self)(
            self.node[which], self.tree[which], self.depth[which], self.sums[which], self.priors[which]
        )

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, spec.name) for part in parts]) for spec in fields(cls)))

    @classmethod
    def of_roots(cls, sums: np.ndarray, plan: Plan, target: Target) -> Self:
        priors = plan.rules.criterion.priors(sums, target, None)
        return cls(np.arange(len(sums)), np.arange(len(sums)), np.zeros(len(sums), np.int64), sums, priors)

    @property
    def n_rows(self) -> np.ndarray:
        return self.sums[..., ROWS].sum(axis=1)

    def splittable(self, plan: Plan, target: Target) -> Self:
        room = (self.depth < plan.max_depth) & (self.n_rows >= 2 * plan.rules.min_leaf)
        return self[room & plan.rules.criterion.splittable(self.sums, target)]

    def most_nodes(self, plan: Plan) -> np.ndarray:
        """A bound on the size of each node's subtree."""
        return 2 * np.minimum(2.0 ** (plan.max_depth - self.depth), self.n_rows // plan.rules.min_leaf + 1)


# From a frontier to each node's best SPLIT and its left child's sums.
Splitter = Callable[[Frontier], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Grown:
    trees: Trees
    sums: np.ndarray  # int64 [node, arm, channel], over the rows that chose the splits
    gains: np.ndarray  # [node]; 0 at a leaf


def too_many_nodes(finding: str) -> InputError:
    return InputError(
        f"The model {finding} the limit of {MAX_NODES:,} nodes. Raise min_samples_leaf, or lower max_depth "
        "or num_trees."
    )


class Growth:
    """The roots are nodes 0 to n - 1, and split s makes nodes n + 2s and n + 2s + 1."""

    def __init__(self, root_sums: np.ndarray) -> None:
        self.n_roots = self.n_nodes = len(root_sums)
        self._sums = [root_sums]
        self._parents = [np.empty(0, np.int64)]
        self._splits = [np.empty(0, SPLIT)]

    def _append(self, parents: np.ndarray, splits: np.ndarray, child_sums: np.ndarray) -> None:
        self._parents.append(parents)
        self._splits.append(splits)
        self._sums.append(child_sums)
        self.n_nodes += len(child_sums)
        if self.n_nodes > MAX_NODES:
            raise too_many_nodes("has passed")

    def advance(self, frontier: Frontier, splitter: Splitter, plan: Plan, target: Target) -> Frontier:
        """Split one level, and return the children that may split in turn."""
        stop_if_abandoned()
        splits, left = splitter(frontier)
        chosen = np.flatnonzero(splits["gain"] > -np.inf)
        children = frontier[np.repeat(chosen, 2)]
        children.sums[0::2] = left[chosen]
        children.sums[1::2] -= left[chosen]
        children.node[:] = self.n_nodes + np.arange(len(children))
        children.depth[:] += 1
        children.priors[:] = plan.rules.criterion.priors(children.sums, target, children.priors)
        self._append(frontier.node[chosen], splits[chosen], children.sums)
        return children.splittable(plan, target)

    def graft(self, onto: np.ndarray, branches: Self) -> None:
        """Add what another Growth grew from the nodes `onto`, which were its roots."""
        numbers = np.concatenate([onto, self.n_nodes + np.arange(branches.n_nodes - branches.n_roots)])
        for parents, splits, sums in zip(
            branches._parents[1:], branches._splits[1:], branches._sums[1:], strict=True
        ):
            self._append(numbers[parents], splits, sums)

    def trees(self) -> tuple[Trees, np.ndarray]:
        """The trees so far, and each of their nodes' number here."""
        parents, splits = np.concatenate(self._parents), np.concatenate(self._splits)
        nodes, left = np.zeros(self.n_nodes, NODE), np.full(self.n_nodes, -1)
        left[parents] = np.arange(self.n_roots, self.n_nodes, 2)
        for name in ("feature", "shift", "threshold"):
            nodes[name][parents] = splits[name]
        categorical = np.flatnonzero(splits["right_levels"].any(axis=1))
        nodes["levels"][parents[categorical]] = np.arange(1, len(categorical) + 1)
        level_sets = np.concatenate(
            [np.zeros((1, LEVEL_SET_BYTES), np.uint8), splits["right_levels"][categorical]]
        )
        return Trees.arranged(nodes, left, level_sets, np.arange(self.n_roots))

    def finished(self) -> Grown:
        trees, numbers = self.trees()
        gains = np.zeros(self.n_nodes)
        gains[np.concatenate(self._parents)] = np.concatenate([splits["gain"] for splits in self._splits])
        return Grown(trees, np.concatenate(self._sums)[numbers], gains[numbers])


def positions(numbers: np.ndarray, frontier: Frontier) -> np.ndarray:
    """Where the frontier's nodes are in the trees that `Growth.trees` returned with `numbers`."""
    inverse = np.empty_like(numbers)
    inverse[numbers] = np.arange(len(numbers))
    return inverse[frontier.node]
