"""Finishing small nodes where their rows are gathered, so that no histogram leaves the CPU's cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from spark_uplift.bins.blocks import CHUNK_ROWS, Block
from spark_uplift.bins.cuts import BinProfile
from spark_uplift.bins.layout import N_BINS, ROWS
from spark_uplift.errors import SOURCE_CHANGED, InputError
from spark_uplift.numerics.jit import inline, kernel
from spark_uplift.numerics.lanes import add_row
from spark_uplift.settings import MAX_NODES
from spark_uplift.trees.cells import borrowed_cells, zero_cells
from spark_uplift.trees.growth import Frontier, Growth, Plan, positions
from spark_uplift.trees.routing import Path, Trees, goes_right, route
from spark_uplift.trees.source import Source
from spark_uplift.trees.splits import Rules, Search, list_occupied, scan_feature
from spark_uplift.trees.targets import Target, fill_cells

_JOB_BYTES = 256 << 20  # Of blocks sent to one task.
_BATCH_BYTES = 128 << 20  # Of rows laid out for growing at once.
_SMALL_BATCH_ROWS = 200_000  # Several small trees share each step of the Python loop.
_FEATURES_AT_ONCE = 8  # Their additions overlap in the CPU, and their histograms fit its cache.
_FEW_ROWS = 100  # Below this, finding the occupied bins from the rows beats looking at every bin.


def most_gathered_rows(source: Source) -> int:
    """The largest node that can be finished in one task."""
    return _BATCH_BYTES // (len(source.profile.n_bins) + source.census.target.cell_bytes + 9)


class _Rows(NamedTuple):
    """Node by node, `order` lists each node's rows."""

    bins: np.ndarray  # [row, feature]
    arm: np.ndarray
    cells: np.ndarray
    order: np.ndarray
    spare: np.ndarray
    units: tuple[float, ...]


@kernel
def _locate(
    router: Any, tree: int, bags: Any, bins: Any, chunks: Any, wanted: Any, path: Path, found: Any
) -> Any:
    """List (row, wanted[node]) for the rows in `bags` that reach a node of `tree` with wanted[node] >= 0."""
    n = np.uint64(0)
    for chunk in range(len(chunks.bag)):
        if (bags >> chunks.bag[chunk]) & np.uint64(1):
            start, stop = chunks.start[chunk], chunks.start[chunk + 1]
            route(router, tree, bins, start, stop, path)
            for i in range(stop - start):
                found[0, n], found[1, n] = start + i, wanted[path.node[i]]
                n += np.uint64(found[1, n] >= 0)
    return n


@kernel
def _lay_out(found: Any, bins: Any, arm: Any, values: Any, cursor: Any, end: Any, rows: Any) -> bool:
    """Copy each found row to its node's next free place. False if a node has more rows than it had."""
    cells = rows.cells[len(rows.arm) :]
    for first in range(0, len(arm), CHUNK_ROWS):
        lo, hi = np.searchsorted(found[0], first), np.searchsorted(found[0], first + CHUNK_ROWS)
        if lo < hi:
            fill_cells(values, first, min(first + CHUNK_ROWS, len(arm)), cells)
        for i in range(lo, hi):
            row, node = found[0, i], found[1, i]
            place = cursor[node]
            if place == end[node]:
                return False
            cursor[node] += 1
            rows.arm[place] = arm[row]
            add_row(rows.cells, place, cells, row - first, rows.units)
            source, target = bins[row], rows.bins[place]
            for feature in range(len(source)):
                target[feature] = source[feature]
    return True


@intrinsic
def _trailing_zeros(typing_context: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return word(word), generate


@inline
def _list_from_rows(
    rows: _Rows, members: np.ndarray, feature: int, words: np.ndarray, occupied: np.ndarray
) -> int:
    for row in members:
        value = rows.bins[row, feature]
        words[value >> np.uint8(6)] |= np.uint64(1) << np.uint64(value & np.uint8(63))
    count = 0
    for position in range(len(words)):
        word, words[position] = words[position], 0
        while word:
            occupied[count] = 64 * position + np.int64(_trailing_zeros(word))
            word &= word - np.uint64(1)
            count += 1
    return count


@inline
def _partition(rows: _Rows, members: np.ndarray, split: Any) -> None:
    n_left = n_right = np.uint64(0)
    for i in range(len(members)):
        row = members[i]
        right = np.uint64(goes_right(split, split.right_levels, rows.bins[row, split.feature]))
        members[n_left] = rows.spare[n_right] = row
        n_left, n_right = n_left + np.uint64(1) - right, n_right + right
    for j in range(n_right):
        members[n_left + j] = rows.spare[j]


@kernel
def _split_nodes(
    rules: Rules,
    search: Search,
    rows: _Rows,
    first: Any,
    stop: Any,
    draws: Any,
    draw: Any,
    profile: Any,
    room: Any,
) -> None:
    """Find each node's best split, and put its left child's rows before its right child's."""
    histograms, words = room
    stride = np.uint64(histograms.shape[1] * N_BINS)
    for index in range(len(first)):
        members = rows.order[first[index] : stop[index]]
        for group in range(0, draws.shape[1], _FEATURES_AT_ONCE):
            features = draws[draw[index], group : group + _FEATURES_AT_ONCE]
            for row in members:
                values, place = rows.bins[row], np.uint64(rows.arm[row]) * np.uint64(N_BINS)
                for slot in range(len(features)):
                    add_row(histograms, place + values[features[slot]], rows.cells, row, rows.units)
                    place += stride
            for slot in range(len(features)):
                histogram, feature = histograms[slot], np.int64(features[slot])
                if len(members) < min(_FEW_ROWS, profile.n_bins[feature]):
                    n_occupied = _list_from_rows(rows, members, feature, words, search.occupied)
                else:
                    n_occupied = list_occupied(histogram, profile.n_bins[feature], search.occupied)
                scan_feature(rules, search, index, histogram, n_occupied, feature, profile)
                for arm in range(len(histogram)):
                    for value in search.occupied[:n_occupied]:
                        for channel in range(len(rows.units)):
                            histogram[arm, value, channel] = 0
        if search.best[index].gain > -np.inf:
            _partition(rows, members, search.best[index])


@dataclass(frozen=True)
class _GatherJob:
    trees: Trees
    frontier: Frontier  # Sorted by tree.
    local: np.ndarray  # Each node's position in its tree.
    plan: Plan
    profile: BinProfile
    target: Target
    batch_rows: int
    takes_all: bool

    def _located(self, nodes: slice, blocks: list[Block]) -> Iterator[tuple[Block, np.ndarray]]:
        """For each tree and block, the rows that reach these nodes over the node that each reaches."""
        trees, local, path = self.frontier.tree[nodes], self.local[nodes], Path.empty()
        for tree in np.unique(trees):
            wanted = np.full(self.trees.start[tree + 1] - self.trees.start[tree], -1, np.int32)
            wanted[local[trees == tree]] = np.flatnonzero(trees == tree)
            for block in blocks:
                found = np.empty((2, len(block) + 1), np.int32)
                n = _locate(
                    self.trees.router,
                    tree,
                    self.plan.bags[tree],
                    block.bins,
                    block.chunks,
                    wanted,
                    path,
                    found,
                )
                yield block, found[:, :n].copy()

    def select(self, block: Block) -> Block:
        if self.takes_all:
            return block
        wanted = np.zeros(len(block), bool)
        for _, found in self._located(slice(None), [block]):
            wanted[found[0]] = True
        return block.take(np.flatnonzero(wanted))

    def _lay_out(self, nodes: slice, blocks: list[Block]) -> tuple[_Rows, np.ndarray]:
        """The nodes' rows, and where each node's rows start."""
        end = np.cumsum(self.frontier[nodes].n_rows)
        start, n = np.append(0, end[:-1]), int(end[-1])
        bins, order = np.empty((n, self.plan.n_features), np.uint8), np.arange(n, dtype=np.uint32)
        cells = zero_cells(n + CHUNK_ROWS, self.target)
        rows = _Rows(bins, np.empty(n, np.uint8), cells, order, np.empty_like(order), self.target.units)
        cursor = start.copy()
        fitted = all(
            _lay_out(found, block.bins_by_row, block.arm, self.target.read(block), cursor, end, rows)
            for block, found in self._located(nodes, blocks)
        )
        if not fitted or (cursor != end).any():
            raise InputError(SOURCE_CHANGED)
        return rows, start

    def _finish(self, nodes: slice, blocks: list[Block]) -> tuple[np.ndarray, Growth]:
        roots = self.frontier[nodes]
        rows, start = self._lay_out(nodes, blocks)
        n_arms = roots.sums.shape[1]

        def split(frontier: Frontier) -> tuple[np.ndarray, np.ndarray]:
            nonlocal start
            search, first = (
                Search.begin(frontier.sums, frontier.priors, self.target.units),
                start[frontier.node],
            )
            draws = self.plan.draw_features(frontier.tree, frontier.depth)
            with borrowed_cells(_FEATURES_AT_ONCE * n_arms * N_BINS, self.target) as cells:
                room = cells.reshape(_FEATURES_AT_ONCE, n_arms, N_BINS, -1), np.zeros(N_BINS // 64, np.uint64)
                _split_nodes(
                    self.plan.rules, search, rows, first, first + frontier.n_rows, *draws, self.profile, room
                )
            children = np.stack([first, first + search.left_sums[..., ROWS].sum(axis=1)], axis=1)
            start = np.append(start, children[search.best["gain"] > -np.inf])
            return search.best, search.left_sums

        growth, frontier = Growth(roots.sums), replace(roots, node=np.arange(len(roots)))
        while len(frontier):
            frontier = growth.advance(frontier, split, self.plan, self.target)
        return roots.node, growth

    def run(self, blocks: list[Block]) -> list[tuple[np.ndarray, Growth]]:
        return [self._finish(nodes, blocks) for nodes in _runs(self.frontier.n_rows, self.batch_rows)]


def _runs(sizes: np.ndarray, most: float) -> Iterator[slice]:
    """Runs of neighbours whose sizes add up to at most `most`, or that stand alone."""
    totals, first = np.cumsum(sizes), 0
    while first < len(sizes):
        stop = max(int(np.searchsorted(totals, totals[first] - sizes[first] + most, "right")), first + 1)
        yield slice(first, stop)
        first = stop


def finish_gathered(source: Source, plan: Plan, growth: Growth, frontier: Frontier) -> None:
    """Grow everything below the frontier, in jobs that each fit one task's memory."""
    frontier, census = frontier[np.argsort(frontier.tree, kind="stable")], source.census
    trees, numbers = growth.trees()
    local = positions(numbers, frontier) - trees.start[frontier.tree]
    # Many trees want the same rows. If all rows fit a task, it gets each once and grows many trees.
    takes_all = not source.remote or census.n_bytes <= _JOB_BYTES
    n_jobs = source.n_workers * (1 if source.remote or source.n_workers == 1 else 16)
    most_job_rows = np.inf if takes_all else _JOB_BYTES * census.n_rows / census.n_bytes
    batch_rows = min(most_gathered_rows(source), max(_SMALL_BATCH_ROWS, census.n_rows))
    # In rounds, so that the limit on nodes is met before they fill the memory. Almost always there is one.
    for part in _runs(frontier.most_nodes(plan), MAX_NODES):
        roots, places = frontier[part], local[part]
        job_rows = min(roots.n_rows.sum() / n_jobs + roots.n_rows.max(), most_job_rows)
        jobs = [
            _GatherJob(
                trees, roots[nodes], places[nodes], plan, source.profile, census.target, batch_rows, takes_all
            )
            for nodes in _runs(roots.n_rows, job_rows)
        ]
        for batches in source.gather(jobs, f"finishing {len(roots):,} subtrees"):
            for onto, branches in batches:
                growth.graft(onto, branches)
