"""Where the binned rows live. Growing hands a source jobs, and never learns who runs them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.cuts import BinProfile
from spark_uplift.bins.layout import ROWS, bag_members
from spark_uplift.numerics.threads import N_CORES, in_parallel
from spark_uplift.trees.cells import Target, sum_bags


class SumJob(Protocol):
    """Sums over all rows, in pieces that are merged and finished apart."""

    @property
    def most_cells(self) -> int:
        """A bound on the occupied cells in one partition's partial sums."""

    def partials(self, partition: Sequence[Block]) -> list[bytes]:
        """Each piece's sums over a partition: as many blocks as a task holds at once."""

    def finish(self, piece: int, partials: Iterable[bytes]) -> Any: ...


class RowJob(Protocol):
    """Work that needs some rows together in one place."""

    def select(self, block: Block) -> Block: ...

    def run(self, blocks: list[Block]) -> Any: ...


@dataclass(frozen=True)
class Census:
    target: Target
    bag_sums: np.ndarray  # int64 [bag, arm, channel]
    n_bytes: int

    @property
    def n_arms(self) -> int:
        return self.bag_sums.shape[1]

    @property
    def n_rows(self) -> int:
        return int(self.bag_sums[..., ROWS].sum())

    def sums_in(self, masks: np.ndarray) -> np.ndarray:
        """The sums over each set of bags."""
        return np.tensordot(bag_members(masks).astype(np.int64), self.bag_sums, axes=1)


class Source(ABC):
    profile: BinProfile
    census: Census
    remote: bool  # Whether a job's input or output crosses a network.
    n_workers: int
    n_partitions: int

    @abstractmethod
    def aggregate(self, jobs: Sequence[SumJob], step: str) -> list[list[Any]]:
        """Each job's finished pieces. `step` says what this is for."""

    @abstractmethod
    def gather(self, jobs: Sequence[RowJob], step: str) -> list[Any]: ...

    @abstractmethod
    def collect(self, select: Callable[[Block], Block], step: str) -> Block:
        """The selected rows, on the driver and in no particular order."""

    @abstractmethod
    def rewritten(
        self, rewrite: Callable[[Block], Block], target: Target, keeps_shard_keys: bool, step: str
    ) -> Self:
        """The same rows with new values. This source must not be used afterwards.

        Unless `keeps_shard_keys`, their shard keys may be forgotten.
        """


def _ignore(step: str, done: int, total: int) -> None:
    pass


class LocalSource(Source):
    """Packed blocks in this process."""

    remote = False
    n_partitions = 1

    def __init__(
        self,
        blocks: list[Block],
        profile: BinProfile,
        target: Target,
        n_arms: int,
        n_workers: int = N_CORES,
        report: Callable[[str, int, int], None] = _ignore,
    ) -> None:
        self.blocks, self.profile, self.n_workers, self._report = blocks, profile, n_workers, report
        bag_sums = np.sum([sum_bags(block, target, n_arms) for block in blocks], axis=0)
        self.census = Census(target, bag_sums, sum(block.nbytes for block in blocks))

    def _map(self, function: Callable[[Any], Any], items: Sequence[Any], step: str) -> list[Any]:
        results = []
        self._report(step, 0, 1)
        for result in in_parallel(function, items, self.n_workers):
            results.append(result)
            self._report(step, len(results), len(items))
        return results

    def aggregate(self, jobs: Sequence[SumJob], step: str) -> list[list[Any]]:
        def run(job: SumJob) -> list[Any]:
            return [job.finish(piece, [partial]) for piece, partial in enumerate(job.partials(self.blocks))]

        return self._map(run, jobs, step)

    def gather(self, jobs: Sequence[RowJob], step: str) -> list[Any]:
        return self._map(lambda job: job.run([job.select(block) for block in self.blocks]), jobs, step)

    def collect(self, select: Callable[[Block], Block], step: str) -> Block:
        return Block.join(self._map(select, self.blocks, step))

    def rewritten(
        self, rewrite: Callable[[Block], Block], target: Target, keeps_shard_keys: bool, step: str
    ) -> Self:
        blocks = self._map(rewrite, self.blocks, step)
        return type(self)(blocks, self.profile, target, self.census.n_arms, self.n_workers, self._report)
