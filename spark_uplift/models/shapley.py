"""Exact path-dependent TreeSHAP, for many rows at a time.

A leaf's path asks about some features. For each, let o be 1 if the row would follow all the path's splits
on it, and z the share of training rows that do. The leaf gives feature i

    value * (o_i - z_i) * integral from 0 to 1 of the product over j != i of (z_j + (o_j - z_j) t) dt.

The integrand is a polynomial, so a few Gauss-Legendre points give it exactly. One walk of a tree carries
the products down and the leaves' sums up, as in Yu, Bifet, Read and Xu's Linear TreeSHAP. Every row takes
the same walk, so the innermost loops run over rows and are vectorised.
"""

from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from spark_uplift.bins.layout import N_BINS
from spark_uplift.numerics.jit import inline, kernel
from spark_uplift.trees.routing import Ensemble, Router, goes_right

_LANES = 128  # Rows in one walk. More would push the stack out of the CPU's nearest cache.


class _Stack(NamedTuple):
    """The path from the root to the current node, by depth."""

    node: np.ndarray
    feature: np.ndarray  # That of the split above the node.
    earlier: np.ndarray  # The depth where the path last asked about that feature; 0 if it has not.
    share: np.ndarray  # z
    follows: np.ndarray  # o [depth, lane]
    product: np.ndarray  # [depth, point, lane]
    below: np.ndarray  # [depth, point, lane]: the sum of value * product over the leaves visited
    value: np.ndarray  # [lane]: the current leaf's

    @classmethod
    def empty(cls, depth: int, n_points: int) -> Self:
        product, below = np.ones((2, depth + 1, n_points, _LANES))
        node, feature, earlier = np.zeros((3, depth + 1), np.int64)
        follows = np.ones((depth + 1, _LANES))
        return cls(node, feature, earlier, np.ones(depth + 1), follows, product, below, np.empty(_LANES))


@cache
def _quadrature(most_points: int) -> np.ndarray:
    """Points and weights on [0, 1], of shape [how many, 2, point]."""
    rules = np.zeros((most_points + 1, 2, most_points))
    for n in range(1, most_points + 1):
        points, weights = np.polynomial.legendre.leggauss(n)
        rules[n, :, :n] = (points + 1) / 2, weights / 2
    return rules


@kernel
def _count_path_features(nodes: Any, parent: np.ndarray, counts: np.ndarray) -> None:
    """How many different features the path to each node asks about."""
    for node in range(len(nodes)):
        above = ancestor = parent[node]
        if above != node:
            new = True
            while new and parent[ancestor] != ancestor:
                ancestor = parent[ancestor]
                new = nodes[ancestor].feature != nodes[above].feature
            counts[node] = counts[above] + new


@inline
def _enter(router: Any, split: Any, right: bool, share: float, bins: Any, stack: Any, depth: int) -> None:
    earlier = depth - 1
    while earlier and stack.feature[earlier] != split.feature:
        earlier -= 1
    stack.feature[depth], stack.earlier[depth] = split.feature, earlier
    stack.share[depth] = stack.share[earlier] * share
    column, before, follows = bins[split.feature], stack.follows[earlier], stack.follows[depth]
    if split.levels:
        level_set = router.level_sets[split.levels]
        for i in range(len(column)):
            follows[i] = before[i] * (goes_right(split, level_set, column[i]) == right)
    else:
        shift, threshold = split.shift, split.threshold
        for i in range(len(column)):
            follows[i] = before[i] * ((np.uint8(column[i] - shift) > threshold) == right)


@inline
def _factors(stack: Any, depth: int, t: float) -> tuple[float, float, float]:
    """What a split multiplies the product by, for a row that follows it, leaves here, or left earlier."""
    z, old = stack.share[depth], stack.share[stack.earlier[depth]]
    inverse = 1 / (old + (1 - old) * t)
    return (z + (1 - z) * t) * inverse, z * (1 - t) * inverse, z / old


@inline
def _credits(stack: Any, depth: int, t: float, weight: float) -> tuple[float, float]:
    """The feature's part in the leaves below, less what its earlier split will claim for them."""
    z, old = stack.share[depth], stack.share[stack.earlier[depth]]
    claimed = (1 - old) / (old + (1 - old) * t)
    return weight * ((1 - z) / (z + (1 - z) * t) - claimed), weight * (-1 / (1 - t) - claimed)


@inline
def _descend(stack: Any, depth: int, rule: Any, n_points: int) -> None:
    follows, before = stack.follows[depth], stack.follows[stack.earlier[depth]]
    for q in range(n_points):
        on, off, gone = _factors(stack, depth, rule[0, q])
        above, product, below = stack.product[depth - 1, q], stack.product[depth, q], stack.below[depth, q]
        for i in range(len(follows)):
            astray = off if before[i] > 0 else gone
            product[i] = above[i] * (on if follows[i] > 0 else astray)
            below[i] = 0.0


@inline
def _ascend(stack: Any, depth: int, rule: Any, n_points: int, out: np.ndarray) -> None:
    follows, before = stack.follows[depth], stack.follows[stack.earlier[depth]]
    for q in range(n_points):
        on, off = _credits(stack, depth, rule[0, q], rule[1, q])
        below, above = stack.below[depth, q], stack.below[depth - 1, q]
        for i in range(len(follows)):
            total, astray = below[i], before[i] * off
            out[i] += total * (on if follows[i] > 0 else astray)
            above[i] += total


@inline
def _visit_leaf(stack: Any, depth: int, rule: Any, n_points: int, out: np.ndarray) -> None:
    """`_descend` and `_ascend` in one loop, since half of all nodes are leaves."""
    follows, before, value = stack.follows[depth], stack.follows[stack.earlier[depth]], stack.value
    for q in range(n_points):
        on, off, gone = _factors(stack, depth, rule[0, q])
        credit_on, credit_off = _credits(stack, depth, rule[0, q], rule[1, q])
        product, above = stack.product[depth - 1, q], stack.below[depth - 1, q]
        for i in range(len(follows)):
            factor, credit = off if before[i] > 0 else gone, before[i] * credit_off
            total = value[i] * product[i] * (on if follows[i] > 0 else factor)
            out[i] += total * (credit_on if follows[i] > 0 else credit)
            above[i] += total


class _Walk(NamedTuple):
    router: Router
    trees: np.ndarray  # Those that need walking,
    n_points: np.ndarray  # and for every tree, how many points its integrals need.
    rules: np.ndarray
    cover: np.ndarray  # [node]
    leaf_number: np.ndarray


@kernel
def _walk(walk: _Walk, values: Any, mix: Any, bins: Any, stack: _Stack, out: np.ndarray) -> None:
    router = walk.router
    for tree in walk.trees:
        first, n_points = router.start[tree], walk.n_points[tree]
        nodes, cover, rule = router.nodes[first:], walk.cover[first:], walk.rules[n_points]
        depth, node = 1, np.int64(nodes[0].left)
        while depth:
            parent = stack.node[depth - 1]
            split, stack.node[depth] = nodes[parent], node
            _enter(router, split, node != split.left, cover[node] / cover[parent], bins, stack, depth)
            if nodes[node].left != node:
                _descend(stack, depth, rule, n_points)
                depth, node = depth + 1, np.int64(nodes[node].left)
                continue
            leaf, value = values[walk.leaf_number[first + node]], stack.value
            for i in range(len(value)):
                value[i] = 0.0
            for output in range(len(leaf)):
                amount, weights = leaf[output], mix[output]
                for i in range(len(value)):
                    value[i] += amount * weights[i]
            _visit_leaf(stack, depth, rule, n_points, out[split.feature])
            # Climb out of every subtree that is finished, and go on to the next right child.
            while depth and stack.node[depth] != nodes[stack.node[depth - 1]].left:
                depth -= 1
                if depth:
                    _ascend(stack, depth, rule, n_points, out[stack.feature[depth]])
            node = stack.node[depth] + 1


def _in_lanes(rows: np.ndarray) -> np.ndarray:
    padded = np.zeros((len(rows), _LANES), rows.dtype)
    padded[:, : rows.shape[1]] = rows
    return padded


class TreeShap:
    """The Shapley values of an ensemble's outputs."""

    def __init__(self, ensemble: Ensemble) -> None:
        trees, roots = ensemble.trees, ensemble.trees.start[:-1]
        cover = np.zeros(len(trees.nodes))
        cover[trees.is_leaf] = ensemble.cover
        cover = trees.summed_upward(cover)
        tree_of_leaf = np.repeat(np.arange(len(trees)), np.diff(trees.start))[trees.is_leaf]
        self._shares = ensemble.cover / cover[roots][tree_of_leaf]
        self._values = ensemble.values

        counts = np.zeros(len(trees.nodes), np.int64)
        _count_path_features(trees.nodes, trees.parent, counts)
        most = np.maximum.reduceat(counts, roots) if len(trees) else counts
        n_points = (most + 1) // 2
        rules = _quadrature(int(n_points.max(initial=1)))
        self._walk = _Walk(trees.router, np.flatnonzero(most > 1), n_points, rules, cover, trees.leaf_number)

        # A tree on one feature gives it all of its departure from its mean, so a table does for the walk.
        self._curves: dict[int, np.ndarray] = {}  # By feature: [bin, output]
        for tree in np.flatnonzero(most == 1).tolist():
            alone, feature = trees.part(tree, tree + 1), int(trees.nodes["feature"][roots[tree]])
            leaves = slice(*np.searchsorted(tree_of_leaf, [tree, tree + 1]))
            every_bin = np.tile(np.arange(N_BINS, dtype=np.uint8), (feature + 1, 1))
            values = ensemble.values[leaves]
            curve = values[alone.leaf_number[alone.leaves(every_bin)[0]]] - self._shares[leaves] @ values
            self._curves[feature] = self._curves.get(feature, 0) + curve

    @property
    def expected(self) -> np.ndarray:
        """Each output's mean over the training rows."""
        return self._shares @ self._values

    def add_to(self, out: np.ndarray, bins: np.ndarray, outputs: np.ndarray, mix: np.ndarray) -> None:
        """Add to `out[feature, row]` the Shapley values of some combinations of the outputs.

        `outputs[output, k]` defines the combinations, and `mix[k, row]` weighs them in each row. Shapley
        values are linear, so this takes one walk however many there are.
        """
        for feature, curve in self._curves.items():
            out[feature] += ((curve @ outputs).T[:, bins[feature]] * mix).sum(axis=0)
        if not len(self._walk.trees):
            return
        values = np.ascontiguousarray(self._values @ outputs)
        stack = _Stack.empty(int(self._walk.router.depth.max()), self._walk.rules.shape[2])
        for start in range(0, bins.shape[1], _LANES):
            rows, found = slice(start, start + _LANES), np.zeros((len(bins), _LANES))
            _walk(self._walk, values, _in_lanes(mix[:, rows]), _in_lanes(bins[:, rows]), stack, found)
            out[:, rows] += found[:, : bins.shape[1] - start]
