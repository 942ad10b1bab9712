"""One level's best splits, from one sweep over rows that stay where they are.

A task holds a partition of blocks. For a group of trees whose histograms fit the CPU's cache, it visits each
chunk of rows once: it routes the chunk through each tree that drew the chunk's bag, and adds the rows to
the histograms of the nodes that they reach. It keeps nothing between levels.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from spark_uplift.bins.blocks import CHUNK_ROWS, Block
from spark_uplift.bins.cuts import NO_DOMINANT_BIN, BinProfile
from spark_uplift.bins.layout import N_BINS
from spark_uplift.numerics.jit import inline, kernel
from spark_uplift.numerics.lanes import add_row
from spark_uplift.numerics.threads import stop_if_abandoned
from spark_uplift.tables.snapshot import batched
from spark_uplift.trees.cells import borrowed_cells, zero_cells
from spark_uplift.trees.growth import Frontier, Growth, Plan, positions
from spark_uplift.trees.partials import drain, merge
from spark_uplift.trees.routing import Path, Trees, route
from spark_uplift.trees.source import Source
from spark_uplift.trees.splits import Rules, Search, scan_swept
from spark_uplift.trees.targets import PACKED_ROWS, Target, fill_cells

_JOB_BYTES = 8 << 20  # Trees share a visit to the rows while their histograms fit this,
_SMALL_CELLS_PER_CELL = 4  # or this many times more if the cells are counts or packed.
_SWEEP_BYTES = 64 << 20  # One tree's level is swept in parts above this.
_PIECE_BYTES = 1 << 20
_MERGE_BYTES = 192 << 20  # All partitions' partial sums of one piece meet in one task.
_PASS_PIECES = 50_000
_TILE_ROWS = 512
_FEWEST_FEATURES = 4  # A sweep routes the rows anew, which fewer features would not repay.

# One tree's neighbouring nodes and some of their features. The histograms start at cell `base`, and are
# followed by one more node's, which takes the rows that reach none of them.
SWEEP = np.dtype(
    [(name, "i8") for name in ("tree", "first_node", "n_nodes", "draw", "first_slot", "n_slots", "base")]
    + [("bags", "u8")]
)


class _Room(NamedTuple):
    path: Path
    place: np.ndarray  # Where each row of a chunk has its cells, less their slots and bins.
    targets: np.ndarray  # A few rows' cells for one feature.
    n_arms: int
    per_outcome: int  # With counts, how far the cells of outcome 1 lie past those of 0. Otherwise 0.
    cells: np.ndarray
    histograms: np.ndarray
    width: tuple[float, ...]  # As long as a cell.


@inline
def _place_rows(sweep: Any, arm: np.ndarray, outcome: np.ndarray, room: _Room) -> None:
    first, beyond, node = np.uint32(sweep.first_node), np.uint32(sweep.n_nodes), room.path.node
    stride, per_outcome = np.uint32(sweep.n_slots * room.n_arms * N_BINS), np.uint32(room.per_outcome)
    for i in range(len(arm)):
        own = np.uint32(np.uint32(arm[i]) * np.uint32(N_BINS) + np.uint32(outcome[i]) * per_outcome)
        room.place[i] = min(np.uint32(node[i] - first), beyond) * stride + own


@inline
def _add_column(histogram: np.ndarray, column: np.ndarray, room: _Room) -> None:
    """Cells are found many at once, which leaves the least work for the loop that must go row by row."""
    targets, counts = room.targets, histogram.reshape(-1)
    for first in range(0, len(column), len(targets)):
        values, place, cells = column[first : first + len(targets)], room.place[first:], room.cells[first:]
        for i in range(len(values)):
            targets[i] = place[i] + values[i]
        if room.per_outcome:
            for i in range(len(values)):
                counts[targets[i]] += 1
        else:
            for i in range(len(values)):
                add_row(histogram, targets[i], cells, i, room.width)


@kernel
def _sweep_block(sweeps: Any, draws: Any, router: Any, dominant: Any, block: Any, room: _Room) -> None:
    bins, arm, outcome, chunks, minorities, values = block
    for chunk in range(len(chunks.bag)):
        start, stop = chunks.start[chunk], chunks.start[chunk + 1]
        filled = room.per_outcome > 0
        for sweep in sweeps:
            if not (sweep.bags >> chunks.bag[chunk]) & np.uint64(1):
                continue
            if not filled:
                fill_cells(values, start, stop, room.cells)
                filled = True
            route(router, sweep.tree, bins, start, stop, room.path)
            _place_rows(sweep, arm[start:stop], outcome[start:stop], room)
            for slot in range(sweep.n_slots):
                feature = draws[sweep.draw, sweep.first_slot + slot]
                column = bins[feature, start:stop]
                histogram = room.histograms[sweep.base + slot * room.n_arms * N_BINS :]
                if dominant[feature] == NO_DOMINANT_BIN:
                    _add_column(histogram, column, room)
                listed = minorities.start[feature, chunk:]
                for position in range(np.uint64(listed[0]), np.uint64(listed[1])):
                    row = minorities.offset[position]
                    add_row(histogram, room.place[row] + column[row], room.cells, row, room.width)


class _Piece(NamedTuple):
    """Neighbouring nodes of one sweep, whose partial sums travel and merge together."""

    cells: slice
    features: np.ndarray
    nodes: slice  # In the frontier.
    at: np.ndarray  # Each of those nodes' place among the piece's histograms.


@dataclass(frozen=True)
class _Level:
    """What all of a level's jobs share."""

    trees: Trees
    draws: np.ndarray
    sums: np.ndarray
    priors: np.ndarray
    rules: Rules
    profile: BinProfile
    target: Target


@dataclass(frozen=True)
class _SweepJob:
    level: _Level
    sweeps: np.ndarray
    pieces: list[_Piece]
    n_cells: int
    most_cells: int

    @property
    def most_bytes(self) -> int:
        target = self.level.target
        return self.most_cells * (3 if target.counts else 5 if target.packs else 5 * len(target.units))

    def _sweep(self, blocks: Sequence[Block], histograms: np.ndarray, cells: np.ndarray) -> None:
        level, dominant = self.level, self.level.profile.dominant
        counts, units = level.target.counts, level.target.units
        lists = np.empty(CHUNK_ROWS, np.uint32), np.empty(_TILE_ROWS, np.uint32)
        width = units if cells.ndim > 1 else units[:1]
        room = _Room(
            Path.empty(), *lists, level.sums.shape[1], counts * self.n_cells, cells, histograms, width
        )
        for block in blocks:
            stop_if_abandoned()
            labels, values = (block.arm, block.outcome if counts else block.arm), level.target.read(block)
            rows = block.bins, *labels, block.chunks, block.minorities(dominant), values
            _sweep_block(self.sweeps, level.draws, level.trees.router, dominant, rows, room)

    def _drained(self, blocks: Sequence[Block], histograms: np.ndarray, cells: np.ndarray) -> list[bytes]:
        self._sweep(blocks, histograms, cells)
        counts = self.level.target.counts
        tables = histograms.reshape(1 + counts, self.n_cells, -1)
        partials = [
            drain(tables[:, piece.cells] if counts else histograms[piece.cells]) for piece in self.pieces
        ]
        # Draining zeroed the pieces. Between them lie the cells of rows that no open node wanted.
        starts = [piece.cells.start for piece in self.pieces[1:]] + [self.n_cells]
        for piece, following in zip(self.pieces, starts, strict=True):
            tables[:, piece.cells.stop : following] = 0
        return partials

    def partials(self, partition: Sequence[Block]) -> list[bytes]:
        """Uses the smallest cells that the target allows, since deep levels wait on the CPU's cache."""
        with borrowed_cells(self.n_cells, self.level.target) as full:
            packed = full.reshape(-1)[: self.n_cells]
            if self.level.target.counts:
                return self._drained(partition, packed.view(np.uint32), np.ones(CHUNK_ROWS, np.uint32))
            if not self.level.target.packs:
                return self._drained(partition, full, zero_cells(CHUNK_ROWS, self.level.target))
            cells = np.empty(CHUNK_ROWS, np.int64)
            swept = [
                self._drained(blocks, packed, cells) for blocks in batched(partition, np.inf, PACKED_ROWS)
            ]
        return [b"".join(messages[piece] for messages in swept) for piece in range(len(self.pieces))]

    def _scan(self, piece: _Piece, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        level, (_, features, nodes, at) = self.level, piece
        search = Search.begin(level.sums[nodes], level.priors[nodes], level.target.units)
        histograms = cells.reshape(-1, len(features), level.sums.shape[1], N_BINS, len(search.units))
        scan_swept(level.rules, search, histograms, at, features, level.profile)
        return search.best, search.left_sums

    def finish(self, piece: int, partials: Iterable[bytes]) -> tuple[np.ndarray, np.ndarray]:
        own = self.pieces[piece]
        with borrowed_cells(own.cells.stop - own.cells.start, self.level.target) as merged:
            found = self._scan(own, merge(partials, merged))
            merged.fill(0)
        return found

    def select(self, block: Block) -> Block:
        return block

    def run(self, blocks: list[Block]) -> list[tuple[np.ndarray, np.ndarray]]:
        """With every row at hand, full cells are scanned where they were summed."""
        with borrowed_cells(self.n_cells, self.level.target) as cells:
            self._sweep(blocks, cells, zero_cells(CHUNK_ROWS, self.level.target))
            found = [self._scan(piece, cells[piece.cells]) for piece in self.pieces]
            cells.fill(0)
        return found


def _spans(local: np.ndarray, first: int, stop: int, width: int) -> Iterator[slice]:
    """Cut the ascending `local[first:stop]` into runs that each span at most `width`."""
    while first < stop:
        end = first + int(np.searchsorted(local[first:stop], local[first] + width))
        yield slice(first, end)
        first = end


def _plan_jobs(
    level: _Level, plan: Plan, frontier: Frontier, local: Any, draw: Any, source: Source
) -> list[_SweepJob]:
    """Cut a level into sweeps and pieces that keep to the memory budgets, and group the sweeps."""
    slot_cells, cell_bytes, n_rows = level.sums.shape[1] * N_BINS, level.target.cell_bytes, frontier.n_rows
    piece_cells = max(min(_PIECE_BYTES, _MERGE_BYTES // source.n_partitions) // cell_bytes, slot_cells)
    most_slots = min(plan.features_per_node, piece_cells // slot_cells)
    most_nodes = max(_SWEEP_BYTES // cell_bytes // (slot_cells * min(most_slots, _FEWEST_FEATURES)), 1)
    trees, firsts = np.unique(frontier.tree, return_index=True)
    small_cells = level.target.packs or level.target.counts
    job_cells = _JOB_BYTES // cell_bytes * (_SMALL_CELLS_PER_CELL if small_cells else 1)
    most_sweeps = np.inf if source.remote else -(-len(trees) // source.n_workers)

    jobs: list[_SweepJob] = []
    sweeps: list[tuple[int, ...]] = []
    pieces: list[_Piece] = []
    base = most_cells = 0
    for tree, first, stop in zip(trees, firsts, [*firsts[1:], len(frontier)], strict=True):
        for span in _spans(local, first, stop, most_nodes):
            origin = local[span.start]
            n_nodes = local[span.stop - 1] - origin + 1
            width = min(most_slots, max(job_cells // (slot_cells * n_nodes), _FEWEST_FEATURES))
            for slot in range(0, plan.features_per_node, width):
                features = level.draws[draw[first], slot : slot + width]
                node_cells = len(features) * slot_cells
                if sweeps and (base + n_nodes * node_cells > job_cells or len(sweeps) >= most_sweeps):
                    jobs.append(_SweepJob(level, np.array(sweeps, SWEEP), pieces, base, most_cells))
                    sweeps, pieces, base, most_cells = [], [], 0, 0
                sweeps.append(
                    (tree, origin, n_nodes, draw[first], slot, len(features), base, plan.bags[tree])
                )
                for nodes in _spans(local, span.start, span.stop, piece_cells // node_cells):
                    at = local[nodes] - local[nodes.start]
                    start = base + (local[nodes.start] - origin) * node_cells
                    pieces.append(
                        _Piece(slice(start, start + (at[-1] + 1) * node_cells), features, nodes, at)
                    )
                occupied = level.profile.n_bins[features] * level.sums.shape[1]
                most_cells += int(np.minimum(n_rows[span, None] // source.n_partitions + 1, occupied).sum())
                base += (n_nodes + 1) * node_cells
    return [*jobs, _SweepJob(level, np.array(sweeps, SWEEP), pieces, base, most_cells)]


def _aggregate_in_passes(source: Source, jobs: list[_SweepJob], step: str) -> Iterator[tuple[_SweepJob, Any]]:
    """Almost always one pass. More bound what the driver sends and gets back for a huge level."""
    target = source.census.target
    if not (source.remote or target.counts or target.packs) and len(jobs) >= source.n_workers:
        yield from zip(jobs, source.gather(jobs, step), strict=True)
        return
    passes = np.cumsum([len(job.pieces) for job in jobs]) // _PASS_PIECES
    for number in np.unique(passes):
        some = [jobs[i] for i in np.flatnonzero(passes == number)]
        yield from zip(some, source.aggregate(some, step), strict=True)


def sweep_level(
    source: Source, plan: Plan, growth: Growth, frontier: Frontier
) -> tuple[np.ndarray, np.ndarray]:
    """A Splitter for a frontier at one depth, in the order in which its nodes were made."""
    trees, numbers = growth.trees()
    local = positions(numbers, frontier) - trees.start[frontier.tree]
    draws, draw = plan.draw_features(frontier.tree, frontier.depth)
    level = _Level(
        trees, draws, frontier.sums, frontier.priors, plan.rules, source.profile, source.census.target
    )
    jobs = _plan_jobs(level, plan, frontier, local, draw, source)

    search = Search.begin(frontier.sums, frontier.priors, level.target.units)
    step = f"splitting {len(frontier):,} nodes at depth {frontier.depth[0]}"
    for job, finished in _aggregate_in_passes(source, jobs, step):
        # A node's pieces come in the order of their features, so ties fall as they would in one scan.
        for piece, (best, left_sums) in zip(job.pieces, finished, strict=True):
            better = best["gain"] > search.best["gain"][piece.nodes]
            search.best[piece.nodes][better] = best[better]
            search.left_sums[piece.nodes][better] = left_sums[better]
    return search.best, search.left_sums
