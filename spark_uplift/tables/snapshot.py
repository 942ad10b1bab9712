"""Rows read once into compact blocks, so that later passes are cheap and all see the same rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from spark_uplift.numerics.threads import N_CORES, in_parallel

T = TypeVar("T")
Summary = dict[Any, Any]
PARTITION_ROWS = 4_000_000  # Bounds the hash table that numbers a partition's copies.
_JOINED_BYTES, _JOINED_ROWS = 32 << 20, 1 << 19


class Rows(Protocol):
    """What a snapshot needs of a block. `bins.blocks.Block` is the one kind."""

    @property
    def shard_key(self) -> np.ndarray:
        """uint16 hashes. Copies of a row share theirs until they are numbered."""

    @property
    def nbytes(self) -> int: ...

    def __len__(self) -> int: ...

    def fingerprint(self) -> int: ...

    def take(self, rows: np.ndarray) -> Self: ...

    def without_shard_keys(self) -> Self: ...

    @classmethod
    def join(cls, blocks: Sequence[Self]) -> Self: ...


Stream = Callable[[Iterable[Any]], Iterable[Any]]  # From blocks to blocks.


def no_tally(block: Any) -> int:
    return 0


@dataclass(frozen=True)
class Recipe:
    """How batches become the blocks of a snapshot."""

    make: Callable[[dict[str, Any]], Any]  # From a batch to a block.
    n_rows: int  # About how many there will be,
    n_bytes: int  # and their size in blocks.
    number: Stream | None = None  # Must be given all the copies of a row at once.
    pack: Stream | None = None  # Comes last. If it is set, the rows are first spread evenly over a cluster.
    repetitive: bool = False  # Whether a few distinct rows make up most of the table.
    tally: Callable[[Any], Any] = no_tally  # Added up over the blocks as they are made.
    keeps_shard_keys: bool = True  # They are random, and so a quarter of a cached block's compressed bytes.
    execution: str = "auto"  # Where the blocks of a Spark table live.


class SumJob(Protocol):
    """Sums over all rows, in pieces that are merged and finished apart."""

    @property
    def most_bytes(self) -> int:
        """A bound on one partition's partial sums."""

    def partials(self, partition: Sequence[Any]) -> list[bytes]:
        """Each piece's sums over as many blocks as a task holds at once."""

    def finish(self, piece: int, partials: Iterable[bytes]) -> Any: ...


class RowJob(Protocol):
    """Work that needs some rows together in one place. A true `takes_all` says that it selects every row."""

    def select(self, block: Any) -> Any: ...

    def run(self, blocks: list[Any]) -> Any: ...


def merge_summaries(first: Summary, second: Summary) -> Summary:
    """Join the summaries of two sets of rows. Entries add up, except `lowest` and `highest`."""

    def join(name: Any) -> Any:
        if isinstance(first[name], dict):
            return merge_summaries(first[name], second[name])
        return {"lowest": np.minimum, "highest": np.maximum}.get(name, np.add)(first[name], second[name])

    return {name: join(name) for name in first}


class Snapshot(ABC):
    """In each pass, `step` says what the pass is for."""

    remote: bool  # Whether a job's input or output crosses a network.
    fits_a_task = False  # Whether the rows are remote, and few enough to send to every task whole.
    n_workers: int
    n_partitions: int
    n_rows: int
    n_bytes: int
    tally: Any

    @abstractmethod
    def aggregate(self, jobs: Sequence[SumJob], step: str) -> list[list[Any]]:
        """Each job's finished pieces."""

    @abstractmethod
    def gather(self, jobs: Sequence[RowJob], step: str) -> list[Any]: ...

    @abstractmethod
    def reduce(self, summarise: Callable[[Any], T], merge: Callable[[T, T], T], step: str) -> T:
        """The blocks' summaries, merged in any order."""

    @abstractmethod
    def rewritten(
        self,
        rewrite: Callable[[Any], Any],
        step: str,
        tally: Callable[[Any], Any] = no_tally,
        keeps_shard_keys: bool = True,
    ) -> Self:
        """The same rows with new values. This snapshot must not be used afterwards."""

    def summarise(self, summary_of: Callable[[Any], Summary], step: str) -> Summary:
        return self.reduce(summary_of, merge_summaries, step)

    def collect(self, select: Callable[[Any], Any], step: str) -> Any:
        """The selected rows as one block in this process, in no particular order."""
        blocks = self.reduce(lambda block: [select(block)], list.__add__, step)
        return blocks[0].join(blocks)


def batched(blocks: Iterable[T], max_bytes: float, max_rows: float = np.inf) -> Iterator[list[T]]:
    """Consecutive blocks, in lists that end once they reach either limit."""
    batch: list[Any] = []
    n_bytes = n_rows = 0
    for block in blocks:
        batch.append(block)
        n_bytes, n_rows = n_bytes + batch[-1].nbytes, n_rows + len(batch[-1])
        if n_bytes >= max_bytes or n_rows >= max_rows:
            yield batch
            batch.clear()  # The caller's loop variable would keep these alive while the next ones load.
            n_bytes = n_rows = 0
    if n_rows:
        yield batch


def joined(blocks: Iterable[Any]) -> Iterator[Any]:
    """The same rows in blocks large enough to repay a pass's fixed costs."""
    return (batch[0].join(batch) for batch in batched(blocks, _JOINED_BYTES, _JOINED_ROWS))


def dealt(blocks: Iterable[Rows], n_partitions: int) -> Iterator[tuple[int, Rows]]:
    """The rows by partition, which their shard keys choose, so that all the copies of a row go to one."""
    # Many partitions need many rows at once, or their blocks would be tiny.
    for batch in batched(blocks, min(n_partitions << 19, _JOINED_BYTES)):
        block = batch[0].join(batch)
        partition = block.shard_key % np.uint16(n_partitions)
        ends = np.cumsum(np.bincount(partition))
        for number, rows in enumerate(np.split(np.argsort(partition, kind="stable"), ends[:-1])):
            if len(rows):
                yield number, block.take(rows)


def _unreported(step: str, done: int, total: int) -> None:
    pass


class LocalSnapshot(Snapshot):
    """Blocks in this process."""

    remote = False
    n_partitions = 1

    def __init__(
        self,
        blocks: list[Any],
        tally: Callable[[Any], Any] = no_tally,
        n_workers: int = N_CORES,
        report: Callable[[str, int, int], None] = _unreported,
    ) -> None:
        self.blocks, self.n_workers, self._report = blocks, n_workers, report
        self.n_rows, self.n_bytes = sum(map(len, blocks)), sum(block.nbytes for block in blocks)
        self.tally = sum(in_parallel(tally, blocks, n_workers))

    @classmethod
    def of(cls, blocks: Iterable[Rows], recipe: Recipe, report: Callable[[str, int, int], None]) -> Self:
        """From the blocks as `recipe.make` left them."""
        pack = recipe.pack or joined
        partitions: Iterable[list[Rows]]
        if recipe.number:
            n_partitions = recipe.n_rows // PARTITION_ROWS + min(recipe.n_rows // 500_000 + 1, N_CORES)
            partitions = [[] for _ in range(n_partitions)]
            for number, block in dealt(blocks, n_partitions) if n_partitions > 1 else enumerate(blocks):
                partitions[number % n_partitions].append(block)
        else:  # Packed as they come, since the memory of many small blocks is not given back to the system.
            partitions = (batch[::-1] for batch in batched(blocks, _JOINED_BYTES, _JOINED_ROWS))

        def finish(partition: list[Rows]) -> list[Rows]:
            # Popped, so that the rows are not held twice.
            stream = (partition.pop() for _ in range(len(partition)))
            return list(pack(recipe.number(stream) if recipe.number else stream))

        finished = [block for partition in in_parallel(finish, partitions) for block in partition]
        return cls(finished, recipe.tally, report=report)

    def _map(self, function: Callable[[Any], Any], items: Sequence[Any], step: str) -> Iterator[Any]:
        self._report(step, 0, 1)
        for done, result in enumerate(in_parallel(function, items, self.n_workers), 1):
            self._report(step, done, len(items))
            yield result

    def aggregate(self, jobs: Sequence[SumJob], step: str) -> list[list[Any]]:
        # With fewer jobs than workers, those share out the blocks too.
        n_parts = min(self.n_workers // max(len(jobs), 1), len(self.blocks)) or 1
        parts = [self.blocks[first::n_parts] for first in range(n_parts)]

        def run(job: SumJob) -> list[Any]:
            pieces = list(enumerate(zip(*in_parallel(job.partials, parts, n_parts), strict=True)))
            return list(in_parallel(lambda piece: job.finish(*piece), pieces, n_parts))

        return list(self._map(run, jobs, step))

    def gather(self, jobs: Sequence[RowJob], step: str) -> list[Any]:
        return list(self._map(lambda job: job.run([job.select(block) for block in self.blocks]), jobs, step))

    def reduce(self, summarise: Callable[[Any], T], merge: Callable[[T, T], T], step: str) -> T:
        return reduce(merge, self._map(summarise, self.blocks, step))

    def rewritten(
        self,
        rewrite: Callable[[Any], Any],
        step: str,
        tally: Callable[[Any], Any] = no_tally,
        keeps_shard_keys: bool = True,
    ) -> Self:
        return type(self)(list(self._map(rewrite, self.blocks, step)), tally, self.n_workers, self._report)
