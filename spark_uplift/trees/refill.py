"""Sending other rows down finished trees: the step that makes leaves honest, and that validates them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from spark_uplift.bins.blocks import CHUNK_ROWS, Block
from spark_uplift.bins.layout import CELL_BYTES, N_BUCKETS, N_CHANNELS, SQUARES, SUM, WEIGHT
from spark_uplift.numerics.jit import kernel
from spark_uplift.trees.cells import Target, add_cell, fill_cells, zero_cells
from spark_uplift.trees.partials import drain, merge
from spark_uplift.trees.routing import Path, Trees, route
from spark_uplift.trees.source import Source

# In a refill the last channel holds w times the outcome itself, with no baseline taken off.
RAW_SUM = SQUARES

_JOB_CELLS = (4 << 20) // CELL_BYTES
_ONE_GROUP = np.zeros(N_BUCKETS, np.uint8)


@kernel
def _refill_block(router: Any, bags: Any, block: Any, chunks: Any, groups: Any, room: Any) -> None:
    bins, arm, bucket, values = block
    path, cells, place, sums = room
    n_arms, stride = sums.shape[2], np.uint64(sums.shape[1] * sums.shape[2])
    for chunk in range(len(chunks.bag)):
        start, stop = chunks.start[chunk], chunks.start[chunk + 1]
        fill_cells(values, start, stop, cells)
        for i in range(stop - start):
            row = np.uint64(start + i)
            weight = values.weight[row] if len(values.weight) else 1.0
            raw = weight * (values.outcome[row] - values.centre)
            cells[i, RAW_SUM] = np.int64(np.rint(raw * values.steps[SUM]))
            place[i] = groups[bucket[row]] * n_arms + arm[row]
        for tree in range(len(bags)):
            if (bags[tree] >> chunks.bag[chunk]) & np.uint64(1):
                route(router, tree, bins, start, stop, path)
                tree_sums = sums[router.start[tree] :]
                for i in range(stop - start):
                    add_cell(tree_sums, path.node[i] * stride + place[i], cells, i)


@dataclass(frozen=True)
class _RefillJob:
    trees: Trees
    bags: np.ndarray
    groups: np.ndarray
    shape: tuple[int, int, int]  # node, group, arm
    target: Target

    @property
    def most_bytes(self) -> int:
        return 20 * (int(np.prod(self.shape)) // 2 + 1)  # Only the leaves are filled.

    def partials(self, partition: Sequence[Block]) -> list[bytes]:
        cells, target = zero_cells(int(np.prod(self.shape))), self.target
        room = (
            Path.empty(),
            zero_cells(CHUNK_ROWS),
            np.empty(CHUNK_ROWS, np.uint32),
            cells.reshape(*self.shape, -1),
        )
        for block in partition:
            arrays = block.bins, block.arm, block.bucket, target.read(block)
            _refill_block(self.trees.router, self.bags, arrays, block.chunks, self.groups, room)
        return [drain(cells)]

    def finish(self, piece: int, partials: Iterable[bytes]) -> bytes:
        return drain(merge(partials, zero_cells(int(np.prod(self.shape)))))


def refill(
    source: Source, trees: Trees, bags: np.ndarray, step: str, groups: np.ndarray = _ONE_GROUP
) -> np.ndarray:
    """Real sums `[node, group, arm, channel]` of the rows in each tree's `bags`, less any baseline.

    `groups` gives each bucket's group.
    """
    growing, n_arms, n_groups = source.census.target, source.census.n_arms, int(groups.max()) + 1
    unit = growing.exact_unit or growing.units[SUM]
    units = (1.0, growing.units[WEIGHT], unit, unit)
    target = Target(units, growing.centre, growing.uses_baseline)
    most_nodes = min(
        _JOB_CELLS // (n_groups * n_arms), len(trees.nodes) // (1 if source.remote else source.n_workers)
    )
    firsts = np.unique(trees.start[:-1] // max(most_nodes, 1), return_index=True)[1]
    jobs = []
    for members in np.split(np.arange(len(trees)), firsts[1:]):
        part = trees.part(members[0], members[-1] + 1)
        jobs.append(_RefillJob(part, bags[members], groups, (len(part.nodes), n_groups, n_arms), target))

    sums = np.zeros((len(trees.nodes), n_groups, n_arms, N_CHANNELS), np.int64)
    for first, finished in zip(firsts, source.aggregate(jobs, step), strict=True):
        merge(finished, sums[trees.start[first] :].reshape(-1, N_CHANNELS))
    return target.real(trees.summed_upward(sums))
