"""Fitted trees as flat arrays, and routing binned rows through them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from spark_uplift.bins.blocks import CHUNK_ROWS
from spark_uplift.bins.layout import LEVEL_SET_BYTES, N_BINS, NODE, NOTHING_RIGHT
from spark_uplift.numerics.jit import inline, kernel

_VECTOR_STRIDE = 128
_MOST_NARROW_OUTPUTS = 5
_FEWEST_VECTOR_ROWS = 64  # Below this, setting up a loop for each node costs more than it saves.


class Router(NamedTuple):
    """Trees as the kernels take them."""

    nodes: np.ndarray
    start: np.ndarray
    level_sets: np.ndarray
    n_vector: np.ndarray  # How many of a tree's first nodes are routed node by node,
    steps_left: np.ndarray  # how many levels then remain to be walked row by row,
    depth: np.ndarray  # and how many there are in all.


class Path(NamedTuple):
    """Room to route one chunk. `node` receives each row's leaf, counted from its tree's root."""

    narrow: np.ndarray
    node: np.ndarray

    @classmethod
    def empty(cls) -> Self:
        return cls(np.empty(CHUNK_ROWS, np.uint8), np.empty(CHUNK_ROWS, np.uint32))


@inline
def _past_threshold(split: Any, value: np.uint8) -> np.uint8:
    return np.uint8(np.uint8(value - split.shift) > split.threshold)


@inline
def goes_right(split: Any, level_set: np.ndarray, value: np.uint8) -> np.uint8:
    listed = (level_set[value >> np.uint8(3)] >> (value & np.uint8(7))) & np.uint8(1)
    return _past_threshold(split, value) | listed


@inline
def _byte_split(nodes: np.ndarray, index: int, bins: np.ndarray, start: int) -> Any:
    node = nodes[index]
    column, left = bins[node.feature, start:], np.uint8(node.left)
    return column, np.uint8(index), node.shift, node.threshold, left, np.uint8(left + 1)


@inline
def _moved(split: Any, row: int, position: np.uint8) -> np.uint8:
    column, here, shift, threshold, left, right = split
    child = right if np.uint8(column[np.uint64(row)] - shift) > threshold else left
    return child if position == here else position


@inline
def _walk(router: Router, nodes: Any, steps: int, bins: Any, first: np.uint64, reached: np.ndarray) -> None:
    level_sets = router.level_sets
    for _ in range(steps):
        if len(level_sets) == 1:  # No split is categorical.
            for i in range(len(reached)):
                node = nodes[reached[i]]
                reached[i] = node.left + _past_threshold(node, bins[node.feature, first + np.uint64(i)])
        else:
            for i in range(len(reached)):
                node = nodes[reached[i]]
                value = bins[node.feature, first + np.uint64(i)]
                reached[i] = node.left + goes_right(node, level_sets[node.levels], value)


@kernel
def route(router: Router, tree: int, bins: np.ndarray, start: int, stop: int, path: Path) -> None:
    nodes = router.nodes[router.start[tree] : router.start[tree + 1]]
    # Running on into the next rows spares each node's loop a slow scalar tail.
    padded = min(stop + (start - stop) % _VECTOR_STRIDE, bins.shape[1])
    narrow, reached = path.narrow[: padded - start], path.node[: stop - start]
    for i in range(len(narrow)):
        narrow[i] = 0
    steps = router.depth[tree]
    if len(reached) >= _FEWEST_VECTOR_ROWS:
        steps = router.steps_left[tree]
        # Visiting every row for each node wastes comparisons, but they are on bytes, dozens at once.
        # Four nodes a loop keep the rows' positions in registers. Repeating the last one changes nothing.
        last = router.n_vector[tree] - 1
        for index in range(0, last + 1, 4):
            a = _byte_split(nodes, index, bins, start)
            b = _byte_split(nodes, min(index + 1, last), bins, start)
            c = _byte_split(nodes, min(index + 2, last), bins, start)
            d = _byte_split(nodes, min(index + 3, last), bins, start)
            for i in range(len(narrow)):
                narrow[i] = _moved(d, i, _moved(c, i, _moved(b, i, _moved(a, i, narrow[i]))))
    for i in range(len(reached)):
        reached[i] = narrow[i]
    _walk(router, nodes, steps, bins, np.uint64(start), reached)


@kernel
def _measure(router: Router, parent: np.ndarray, depth: np.ndarray, walked: np.ndarray) -> None:
    for tree in range(len(router.start) - 1):
        first = router.start[tree]
        vector = True
        for index in range(router.start[tree + 1] - first):
            node = router.nodes[first + index]
            if node.left != index:
                vector = vector and node.levels == 0 and node.left < N_BINS - 1
                router.n_vector[tree] = index + 1 if vector else router.n_vector[tree]
                for child in range(first + node.left, first + node.left + 2):
                    parent[child] = first + index
                    depth[child] = depth[first + index] + 1
                    walked[child] = walked[first + index] + (not vector)
                    router.depth[tree] = max(router.depth[tree], depth[child])
                    router.steps_left[tree] = max(router.steps_left[tree], walked[child])


@kernel
def _arrange(
    left: np.ndarray, roots: np.ndarray, order: np.ndarray, new_left: np.ndarray, start: np.ndarray
) -> None:
    end = 0
    for tree in range(len(roots)):
        first = position = end
        order[end] = roots[tree]
        end += 1
        while position < end:
            child = left[order[position]]
            new_left[position] = (position if child < 0 else end) - first
            if child >= 0:
                order[end], order[end + 1] = child, child + 1
                end += 2
            position += 1
        start[tree + 1] = end


@kernel
def _find_leaves(router: Router, bins: np.ndarray, path: Path, leaves: np.ndarray) -> None:
    for start in range(0, bins.shape[1], CHUNK_ROWS):
        stop = min(start + CHUNK_ROWS, bins.shape[1])
        for tree in range(len(leaves)):
            route(router, tree, bins, start, stop, path)
            out, first = leaves[tree, start:stop], router.start[tree]
            for i in range(len(out)):
                out[i] = first + path.node[i]


@dataclass(frozen=True, eq=False)
class Trees:
    """Tree t is nodes[start[t] : start[t + 1]], breadth first. `left` counts from the tree's root, and the
    right child follows the left. Level set 0 is empty: ordered splits and leaves point to it."""

    nodes: np.ndarray
    start: np.ndarray
    level_sets: np.ndarray

    def __len__(self) -> int:
        return len(self.start) - 1

    def __getstate__(self) -> dict[str, Any]:
        return {"nodes": self.nodes, "start": self.start, "level_sets": self.level_sets}

    @classmethod
    def arranged(
        cls, nodes: np.ndarray, left: np.ndarray, level_sets: np.ndarray, roots: np.ndarray
    ) -> tuple[Self, np.ndarray]:
        """The trees under `roots`, from nodes in any order, and where each of their nodes came from.

        `left` indexes `nodes`, and is -1 at a leaf.
        """
        order, new_left = np.empty((2, len(nodes)), np.int64)
        start = np.zeros(len(roots) + 1, np.int64)
        _arrange(left, roots, order, new_left, start)
        order = order[: start[-1]]
        kept = nodes[order]
        kept[left[order] < 0] = np.array((0, 0, 0, 0, NOTHING_RIGHT), NODE)
        kept["left"] = new_left[: len(order)]
        with_levels = np.flatnonzero(kept["levels"])
        used_sets = level_sets[np.append(0, kept["levels"][with_levels])]
        kept["levels"][with_levels] = np.arange(1, len(used_sets))
        return cls(kept, start, used_sets), order

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        nodes = np.concatenate([np.empty(0, NODE), *(part.nodes for part in parts)])
        with_levels = np.flatnonzero(nodes["levels"])
        nodes["levels"][with_levels] = np.arange(1, len(with_levels) + 1)
        sets = [np.zeros((1, LEVEL_SET_BYTES), np.uint8), *(part.level_sets[1:] for part in parts)]
        start = np.cumsum(np.concatenate([[0], *(np.diff(part.start) for part in parts)]))
        return cls(nodes, start, np.concatenate(sets))

    def part(self, first: int, stop: int) -> Self:
        """The trees from `first` to `stop`."""
        nodes = self.nodes[self.start[first] : self.start[stop]]
        sets = self.level_sets[np.append(0, nodes["levels"][nodes["levels"] > 0])]
        return self.join([type(self)(nodes, self.start[first : stop + 1], sets)])

    def pruned(self, collapse: np.ndarray) -> tuple[Self, np.ndarray]:
        """The trees with the marked nodes made leaves, as `arranged` returns them."""
        return self.arranged(self.nodes, np.where(collapse, -1, self.left), self.level_sets, self.start[:-1])

    @cached_property
    def _measured(self) -> tuple[Router, np.ndarray, np.ndarray]:
        router = Router(self.nodes, self.start, self.level_sets, *np.zeros((3, len(self)), np.int64))
        parent = np.arange(len(self.nodes), dtype=np.int32)
        depth, walked = np.zeros((2, len(self.nodes)), np.uint8)
        _measure(router, parent, depth, walked)
        return router, parent, depth

    @property
    def router(self) -> Router:
        return self._measured[0]

    @property
    def parent(self) -> np.ndarray:
        """Each node's parent in `nodes`. A root is its own."""
        return self._measured[1]

    @property
    def depth(self) -> np.ndarray:
        return self._measured[2]

    @cached_property
    def left(self) -> np.ndarray:
        """Each node's left child in `nodes`, or -1 at a leaf."""
        left = self.nodes["left"] + np.repeat(self.start[:-1], np.diff(self.start))
        return np.where(left == np.arange(len(left)), -1, left)

    @cached_property
    def is_leaf(self) -> np.ndarray:
        return self.left < 0

    @cached_property
    def leaf_number(self) -> np.ndarray:
        """At a leaf, how many leaves come before it in `nodes`."""
        return (np.cumsum(self.is_leaf) - self.is_leaf).astype(np.uint32)

    def by_depth(self) -> list[np.ndarray]:
        """The nodes at each depth, roots first."""
        order = np.argsort(self.depth, kind="stable")
        return np.split(order, np.cumsum(np.bincount(self.depth))[:-1])

    def summed_upward(self, sums: np.ndarray) -> np.ndarray:
        """Fill in each inner node of `sums[node, ...]` with the total of its children."""
        for level in reversed(self.by_depth()):
            inner = level[self.left[level] >= 0]
            sums[inner] = sums[self.left[inner]] + sums[self.left[inner] + 1]
        return sums

    def nearest_ancestor(self, good: np.ndarray) -> np.ndarray:
        """For each node, itself if it is good, else its nearest good ancestor, else its root."""
        nearest = np.arange(len(self.nodes))
        for level in self.by_depth()[1:]:
            lacking = level[~good[level]]
            nearest[lacking] = nearest[self.parent[lacking]]
        return nearest

    def right_bins(self, index: int) -> np.ndarray:
        """Whether a node sends each bin right."""
        node = self.nodes[index]
        listed = np.unpackbits(self.level_sets[node["levels"]], bitorder="little").astype(bool)
        return listed | (np.arange(N_BINS, dtype=np.uint8) - node["shift"] > node["threshold"])

    def leaves(self, bins: np.ndarray) -> np.ndarray:
        """The node that each row reaches, of shape [tree, row]."""
        leaves = np.empty((len(self), bins.shape[1]), np.uint32)
        _find_leaves(self.router, bins, Path.empty(), leaves)
        return leaves


def used_features(forests: Sequence[Trees]) -> np.ndarray:
    return np.unique(np.concatenate([trees.nodes["feature"][~trees.is_leaf] for trees in forests]))


@kernel
def _add_up(
    router: Router, leaf_number: Any, values: np.ndarray, used: Any, bins: Any, path: Path, totals: Any
) -> None:
    width = values.shape[1]
    for start in range(0, bins.shape[1], CHUNK_ROWS):
        stop = min(start + CHUNK_ROWS, bins.shape[1])
        out = totals[start:stop]
        for tree in used:
            route(router, tree, bins, start, stop, path)
            numbers = leaf_number[router.start[tree] :]
            if width > _MOST_NARROW_OUTPUTS:
                for i in range(len(out)):
                    leaf, row = values[numbers[path.node[i]]], out[i]
                    for output in range(width):
                        row[output] += leaf[output]
                continue
            # One output at a time: the loop over rows is long, and that over outputs too short to pay.
            for output in range(width):
                for i in range(len(out)):
                    out[i, output] += values[numbers[path.node[i]], output]


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Trees whose leaves hold vectors that add up."""

    trees: Trees
    values: np.ndarray  # float64 [leaf number, output]
    cover: np.ndarray  # float64 [leaf number]: the training rows that reached it, at least 1

    @classmethod
    def join(cls, parts: Sequence[Self], n_outputs: int) -> Self:
        values = np.concatenate([np.empty((0, n_outputs)), *(part.values for part in parts)])
        cover = np.concatenate([np.empty(0), *(part.cover for part in parts)])
        return cls(Trees.join([part.trees for part in parts]), values, cover)

    def scaled(self, factor: float) -> Self:
        return type(self)(self.trees, self.values * factor, self.cover)

    def add_to(self, totals: np.ndarray, bins: np.ndarray, used: np.ndarray | None = None) -> np.ndarray:
        """`used` lists the trees, if not all count."""
        used = np.arange(len(self.trees)) if used is None else used
        _add_up(self.trees.router, self.trees.leaf_number, self.values, used, bins, Path.empty(), totals)
        return totals

    def add_up(self, bins: np.ndarray) -> np.ndarray:
        """The sum over the trees, of shape [row, output]."""
        return self.add_to(np.zeros((bins.shape[1], self.values.shape[1])), bins)
