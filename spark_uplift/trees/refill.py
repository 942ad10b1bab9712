"""Sending other rows down finished trees: the step that makes leaves honest, and that validates them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from spark_uplift.bins.blocks import CHUNK_ROWS, Block
from spark_uplift.bins.layout import N_BUCKETS
from spark_uplift.numerics.jit import kernel
from spark_uplift.numerics.lanes import add_row
from spark_uplift.numerics.threads import stop_if_abandoned
from spark_uplift.trees.cells import zero_cells
from spark_uplift.trees.partials import drain, merge
from spark_uplift.trees.routing import Path, Trees, route
from spark_uplift.trees.source import Source
from spark_uplift.trees.targets import Target, fill_cells

_JOB_BYTES = 4 << 20
_ONE_GROUP = np.zeros(N_BUCKETS, np.uint8)


@kernel
def _refill_block(router: Any, bags: Any, block: Any, chunks: Any, groups: Any, room: Any) -> None:
    bins, arm, bucket, values = block
    path, cells, place, sums, units = room
    n_arms, stride = sums.shape[2], np.uint64(sums.shape[1] * sums.shape[2])
    for chunk in range(len(chunks.bag)):
        start, stop = chunks.start[chunk], chunks.start[chunk + 1]
        fill_cells(values, start, stop, cells)
        for i in range(stop - start):
            row = np.uint64(start + i)
            place[i] = groups[bucket[row]] * n_arms + arm[row]
        for tree in range(len(bags)):
            if (bags[tree] >> chunks.bag[chunk]) & np.uint64(1):
                route(router, tree, bins, start, stop, path)
                tree_sums = sums[router.start[tree] :]
                for i in range(stop - start):
                    add_row(tree_sums, path.node[i] * stride + place[i], cells, i, units)


@dataclass(frozen=True)
class _RefillJob:
    trees: Trees
    bags: np.ndarray
    groups: np.ndarray
    shape: tuple[int, int, int]  # node, group, arm
    target: Target

    @property
    def most_bytes(self) -> int:
        return 5 * len(self.target.units) * (int(np.prod(self.shape)) // 2 + 1)  # Only the leaves are filled.

    def partials(self, partition: Sequence[Block]) -> list[bytes]:
        target, place = self.target, np.empty(CHUNK_ROWS, np.uint32)
        cells = zero_cells(int(np.prod(self.shape)), target)
        room = (
            Path.empty(),
            zero_cells(CHUNK_ROWS, target),
            place,
            cells.reshape(*self.shape, -1),
            target.units,
        )
        for block in partition:
            stop_if_abandoned()
            arrays = block.bins, block.arm, block.bucket, target.read(block)
            _refill_block(self.trees.router, self.bags, arrays, block.chunks, self.groups, room)
        return [drain(cells)]

    def finish(self, piece: int, partials: Iterable[bytes]) -> bytes:
        return drain(merge(partials, zero_cells(int(np.prod(self.shape)), self.target)))


def refill(
    source: Source, trees: Trees, bags: np.ndarray, step: str, groups: np.ndarray = _ONE_GROUP
) -> np.ndarray:
    """Real sums `[node, group, arm, channel]` of the rows in each tree's `bags`, as `Target.for_leaves` has them.

    `groups` gives each bucket's group.
    """
    target, n_arms, n_groups = source.census.target.for_leaves(), source.census.n_arms, int(groups.max()) + 1
    most_nodes = min(
        _JOB_BYTES // (n_groups * n_arms * target.cell_bytes),
        len(trees.nodes) // (1 if source.remote else source.n_workers),
    )
    firsts = np.unique(trees.start[:-1] // max(most_nodes, 1), return_index=True)[1]
    jobs = []
    for members in np.split(np.arange(len(trees)), firsts[1:]):
        part = trees.part(members[0], members[-1] + 1)
        jobs.append(_RefillJob(part, bags[members], groups, (len(part.nodes), n_groups, n_arms), target))

    sums = np.zeros((len(trees.nodes), n_groups, n_arms, len(target.units)), np.int64)
    for first, finished in zip(firsts, source.aggregate(jobs, step), strict=True):
        merge(finished, sums[trees.start[first] :].reshape(-1, len(target.units)))
    return target.real(trees.summed_upward(sums))
