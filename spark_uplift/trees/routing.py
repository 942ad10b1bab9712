"""Fitted trees as flat arrays, and routing binned rows through them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from spark_uplift.bins.blocks import CHUNK_ROWS
from spark_uplift.bins.layout import LEVEL_SET_BYTES, N_BINS, NODE, NOTHING_RIGHT
from spark_uplift.numerics.jit import inline, kernel
from spark_uplift.numerics.lanes import LANES, TABLE, add_row, load, look_up, store, zeros

_FOUR = (0, 0, 0, 0)
_BITS = np.tile(1 << np.arange(8), TABLE // 8).astype(np.uint8)
# The nodes at one depth of a tree, and how many distinct features and categorical splits they have.
_LEVEL = np.dtype([(name, "u1") for name in ("first", "n_nodes", "n_features", "n_categorical")])
# The rows of `Router.tables`: how far on a node's left child is; 255 less its threshold; and twice its feature's
# place among its level's, plus its shift. At a leaf all are 0.
_STEP, _ROOM, _SLOT = range(3)


class Router(NamedTuple):
    """Trees as the kernels take them. The levels whose nodes a byte can number are laid out for `_descend`."""

    nodes: np.ndarray
    start: np.ndarray
    level_sets: np.ndarray
    depth: np.ndarray  # [tree]
    n_levels: np.ndarray  # [tree]: how many are laid out.
    levels: np.ndarray  # _LEVEL [start[tree] + depth]
    tables: np.ndarray  # uint8 [3, node]
    features: np.ndarray  # From a level's first node on: its distinct features,
    categorical: np.ndarray  # and the places of its categorical splits.


class Path(NamedTuple):
    """Room to route one chunk. `node` receives each row's leaf, counted from its tree's root."""

    narrow: np.ndarray  # Two bytes for each row, whose sum is its node.
    node: np.ndarray

    @classmethod
    def empty(cls) -> Self:
        return cls(np.empty((2, CHUNK_ROWS), np.uint8), np.empty(CHUNK_ROWS, np.uint32))


@inline
def _past_threshold(split: Any, value: np.uint8) -> np.uint8:
    return np.uint8(np.uint8(value - split.shift) > split.threshold)


@inline
def goes_right(split: Any, level_set: np.ndarray, value: np.uint8) -> np.uint8:
    listed = (level_set[value >> np.uint8(3)] >> (value & np.uint8(7))) & np.uint8(1)
    return _past_threshold(split, value) | listed


@inline
def _descend(router: Router, root: int, level: Any, bins: np.ndarray, row: int, node: Any) -> Any:
    """Take LANES rows down one level, with no branch on any of them. Returns two parts of their next nodes."""
    first, place, width = np.uint64(root + level.first), node - level.first, router.tables.shape[1]
    step = room = slot = value = low = high = zeros()
    for part in range((level.n_nodes + TABLE - 1) // TABLE):
        own, at = place >> 4 == part, root + level.first + part * TABLE
        step |= look_up(router.tables, _STEP * width + at, place) & own
        room |= look_up(router.tables, _ROOM * width + at, place) & own
        slot |= look_up(router.tables, _SLOT * width + at, place) & own
    for i in range(np.uint64(level.n_features)):
        value |= load(bins, router.features[first + i] * bins.shape[1] + row) & (slot >> 1 == i)
    # No branch on whether there are any: LLVM would take apart a comparison that crossed one, lane by lane.
    for i in range(np.uint64(level.n_categorical)):
        split = router.categorical[first + i]
        own, at = place == split, router.nodes[first + split].levels * LEVEL_SET_BYTES
        low |= look_up(router.level_sets, at, value >> 3) & own
        high |= look_up(router.level_sets, at + TABLE, value >> 3) & own
    listed = (low ^ (low ^ high) & (value > 127)) & look_up(_BITS, 0, value)
    right = (value - (slot & 1) > room ^ 255) | (listed > 0)
    return node + (right & 1), step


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


@inline
def route(router: Router, tree: int, bins: np.ndarray, start: int, stop: int, path: Path) -> None:
    """`bins` must be contiguous. The top of the tree takes many rows at once, and the rest is walked row by row."""
    root, reached = router.start[tree], path.node[: stop - start]
    n_levels = router.n_levels[tree] if len(reached) >= LANES else 0
    for first in range(0, len(reached), LANES):
        at = max(min(first, len(reached) - LANES), 0)  # The last rows overlap those before.
        node = step = zeros()
        for depth in range(n_levels):
            node, step = _descend(router, root, router.levels[root + depth], bins, start + at, node + step)
        store(path.narrow, at, node)
        store(path.narrow, CHUNK_ROWS + at, step)
    for i in range(len(reached)):
        reached[i] = path.narrow[0, i] + path.narrow[1, i]
    _walk(router, router.nodes[root:], router.depth[tree] - n_levels, bins, np.uint64(start), reached)


@inline
def _lay_out(router: Router, root: int, first: int, stop: int, level: Any) -> None:
    level.first, level.n_nodes, at = first, stop - first, root + first
    for index in range(first, stop):
        node, slot = router.nodes[root + index], 0
        if node.left != index:
            router.features[at + level.n_features] = node.feature
            while router.features[at + slot] != node.feature:
                slot += 1
            level.n_features += slot == level.n_features
            router.categorical[at + level.n_categorical] = index - first
            level.n_categorical += node.levels > 0
            router.tables[_STEP, root + index] = node.left - index
            router.tables[_ROOM, root + index] = NOTHING_RIGHT - node.threshold
            router.tables[_SLOT, root + index] = 2 * slot + node.shift


@kernel
def _measure(router: Router, parent: np.ndarray, depth: np.ndarray) -> None:
    for tree in range(len(router.depth)):
        root, first, stop = router.start[tree], np.int64(0), np.int64(1)
        while root + stop < router.start[tree + 1]:
            # A row in an earlier leaf has a place that wraps round, and it must fall beyond the level's tables.
            fits = first + (stop - first + TABLE - 1) // TABLE * TABLE < N_BINS
            if fits and router.n_levels[tree] == router.depth[tree]:
                _lay_out(router, root, first, stop, router.levels[root + router.depth[tree]])
                router.n_levels[tree] += 1
            router.depth[tree] += 1
            end = stop
            for index in range(first, stop):
                if router.nodes[root + index].left != index:
                    parent[root + end] = parent[root + end + 1] = root + index
                    depth[root + end] = depth[root + end + 1] = router.depth[tree]
                    end += 2
            first, stop = stop, end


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
        n = len(self.nodes)
        layout = np.zeros(n, _LEVEL), np.zeros((3, n + TABLE), np.uint8), *np.zeros((2, n), np.uint16)
        router = Router(self.nodes, self.start, self.level_sets, *np.zeros((2, len(self)), np.int64), *layout)
        parent, depth = np.arange(n, dtype=np.int32), np.zeros(n, np.uint8)
        _measure(router, parent, depth)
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
        _find_leaves(self.router, np.ascontiguousarray(bins), Path.empty(), leaves)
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
            numbers, leaves = leaf_number[router.start[tree] :], path.node
            for i in range(len(out)):
                leaves[i] = numbers[leaves[i]]
            # The loop over rows is long, and that over outputs too short to be the inner one.
            for output in range(0, width - 3, 4):
                for i in range(len(out)):
                    add_row(out[0], i * width + output, values[0], leaves[i] * width + output, _FOUR)
            for output in range(width - width % 4, width):
                for i in range(len(out)):
                    out[i, np.uint64(output)] += values[leaves[i], np.uint64(output)]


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
        values, sums = (np.ascontiguousarray(array, np.float64) for array in (self.values, totals))
        bins = np.ascontiguousarray(bins)
        _add_up(self.trees.router, self.trees.leaf_number, values, used, bins, Path.empty(), sums)
        if sums is not totals:
            totals[:] = sums
        return totals

    def add_up(self, bins: np.ndarray) -> np.ndarray:
        """The sum over the trees, of shape [row, output]."""
        return self.add_to(np.zeros((bins.shape[1], self.values.shape[1])), bins)
