"""A source whose blocks stay cached on the executors. Every job is one `mapInArrow` pass over them.

Tasks keep no state, so a retry or a lost executor changes nothing. A lost block is made again from the
input; each pass adds up the blocks' fingerprints to prove that it saw the rows that the first one saw.
"""

import itertools
import operator
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from spark_uplift.bins.blocks import Block, batched
from spark_uplift.bins.cuts import BinProfile
from spark_uplift.errors import SOURCE_CHANGED, InputError
from spark_uplift.numerics.threads import N_CORES, in_parallel
from spark_uplift.tables.spark.messages import (
    SCHEMA,
    Batches,
    collected,
    from_batches,
    shuffled,
    spread_keys,
    to_batches,
)
from spark_uplift.trees.cells import COUNTED, Target, sum_bags
from spark_uplift.trees.source import Census, RowJob, Source, SumJob

if TYPE_CHECKING:
    from spark_uplift.spark.session import FitSession

_HELD_BYTES = 160 << 20
_DRIVER_MERGE_BYTES = 192 << 20  # Merging on the driver saves a stage, and this bounds what reaches it.
_TASK_MERGE_BYTES = 128 << 20
_BLOCK, _TALLY = range(2)  # A cached partition is its blocks and then its tally.
_FINGERPRINT = -1  # The job number under which the fingerprints travel.

# From a partition's batches to its packed blocks.
BlockMaker = Callable[[Batches], Iterable[Block]]
Finished = dict[tuple[int, int], Any]  # By job and piece.


class _Partition:
    """A partition's blocks, and their fingerprint once they have been read."""

    def __init__(self, batches: Batches) -> None:
        self._batches, self.fingerprint = batches, 0

    def __iter__(self) -> Iterator[Block]:
        for key, message in from_batches(self._batches):
            if key == _BLOCK:
                yield message
            else:
                self.fingerprint += message.fingerprint


class _Tally(NamedTuple):
    """What some partitions hold."""

    bag_sums: Any = 0
    n_bytes: int = 0
    n_partitions: int = 0
    fingerprint: int = 0


def _tallied(
    blocks: Iterable[Block], target: Target, n_arms: int, keeps_shard_keys: bool
) -> Iterator[tuple[int, Block | _Tally]]:
    sums, n_bytes, fingerprint = 0, 0, 0
    for block in blocks:
        sums = sum_bags(block, target, n_arms) + sums
        n_bytes, fingerprint = n_bytes + block.nbytes, fingerprint + block.fingerprint()
        # Lots are random, so they would be a quarter of the compressed bytes.
        yield _BLOCK, block if keeps_shard_keys else replace(block, shard_key=np.zeros_like(block.shard_key))
    yield _TALLY, _Tally(sums, n_bytes, -(-n_bytes // _HELD_BYTES), fingerprint)


def _write_blocks(
    make: BlockMaker, tally: Callable[..., Any], unique: str, size: int, batches: Batches
) -> Batches:
    # `unique` makes the plan differ from any other fit's, so that two fits never share a cache entry.
    return to_batches(tally(make(batches)), size)


def _add_tallies(batches: Batches) -> list[_Tally]:
    return [_total(tally for _, tally in from_batches(batches))]


def _total(tallies: Iterable[_Tally]) -> _Tally:
    return reduce(lambda total, tally: _Tally(*map(operator.add, total, tally)), tallies, _Tally())


def _partials(jobs: Sequence[SumJob], batches: Batches) -> Iterator[tuple[int, list[bytes]]]:
    partition = _Partition(batches)
    for slab in batched(partition, _HELD_BYTES):
        for number, job in enumerate(jobs):
            yield number, job.partials(slab)
    yield _FINGERPRINT, [str(partition.fingerprint).encode()]


def _finish(jobs: Sequence[SumJob], number: int, piece: int, partials: Iterable[bytes]) -> Any:
    return sum(map(int, partials)) if number == _FINGERPRINT else jobs[number].finish(piece, partials)


def _partials_by_piece(jobs: Sequence[SumJob], batches: Batches) -> Batches:
    for number, partials in _partials(jobs, batches):
        keys = np.full(len(partials), number, np.int32), np.arange(len(partials), dtype=np.int32)
        yield pa.RecordBatch.from_arrays([*keys, pa.array(partials, pa.binary())], ["job", "piece", "data"])


def _finish_pieces(
    jobs: Sequence[SumJob], n_workers: int, partials: Iterable[tuple[int, int, Any]]
) -> Finished:
    by_piece: dict[tuple[int, int], list[bytes]] = {}
    for number, piece, data in partials:
        by_piece.setdefault((number, piece), []).append(data)
    finished = in_parallel(
        lambda key: _finish(jobs, key[0], key[1], by_piece[key]), list(by_piece), n_workers
    )
    return dict(zip(by_piece, finished, strict=True))


def _finish_partition(jobs: Sequence[SumJob], batches: Batches) -> list[Finished]:
    rows = (zip(*(column.to_pylist() for column in batch.columns), strict=True) for batch in batches)
    return [_finish_pieces(jobs, 1, itertools.chain.from_iterable(rows))]


def _merge_on_executors(frame: DataFrame, jobs: Sequence[SumJob], n_tasks: int) -> Finished:
    partials = frame.mapInArrow(partial(_partials_by_piece, jobs), "job int, piece int, data binary")
    parts = collected(partials.repartition(n_tasks, "job", "piece"), partial(_finish_partition, jobs))
    return {key: result for part in parts for key, result in part.items()}


def _merge_on_driver(frame: DataFrame, jobs: Sequence[SumJob]) -> Finished:
    by_job = collected(frame, partial(_partials, jobs))
    return _finish_pieces(
        jobs, N_CORES, ((n, *piece) for n, partials in by_job for piece in enumerate(partials))
    )


def _select_for_jobs(jobs: dict[int, RowJob], batches: Batches) -> Batches:
    def messages() -> Iterator[tuple[int, Any]]:
        partition = _Partition(batches)
        for block in partition:
            yield from ((key, job.select(block)) for key, job in jobs.items())
        yield next(iter(jobs)), partition.fingerprint

    return to_batches(messages())


def _run_jobs(jobs: dict[int, RowJob], batches: Batches) -> Iterator[tuple[int, int, Any]]:
    for key, messages in itertools.groupby(from_batches(batches), lambda message: message[0]):
        blocks, fingerprint = [], 0
        for _, message in messages:
            if isinstance(message, int):
                fingerprint += message
            elif len(message):
                blocks.append(message)
        yield key, fingerprint, jobs[key].run(blocks)


def _select(select: Callable[[Block], Block], batches: Batches) -> Iterator[Block | int]:
    partition = _Partition(batches)
    yield from map(select, partition)
    yield partition.fingerprint


def _rewrite(rewrite: Callable[[Block], Block], batches: Batches) -> Iterator[Block]:
    return map(rewrite, _Partition(batches))


class ClusterSource(Source):
    remote = True

    def __init__(
        self,
        session: "FitSession",
        rows: DataFrame,
        make: BlockMaker,
        profile: BinProfile,
        target: Target,
        n_arms: int,
        keeps_shard_keys: bool,
    ) -> None:
        """Makes blocks from each partition of `rows`, caches them, and counts them."""
        self._session, self.profile = session, profile
        write = partial(
            _write_blocks,
            make,
            partial(_tallied, target=target, n_arms=n_arms, keeps_shard_keys=keeps_shard_keys),
            uuid.uuid4().hex,
        )
        self._cached = session.cache(lambda size: rows.mapInArrow(partial(write, size), SCHEMA))
        # This fills the cache. On a large cluster one task adds up the tallies, so that the driver gets one.
        tallies = self.frame.filter(f"key = {_TALLY}")
        tally = _total(collected(tallies if session.n_cores <= 32 else shuffled(tallies, 1), _add_tallies))
        if not tally.n_partitions:
            raise InputError(SOURCE_CHANGED)
        self.census, self._fingerprint = Census(target, tally.bag_sums, tally.n_bytes), tally.fingerprint
        self.n_partitions = tally.n_partitions
        self.n_workers = (
            session.n_cores if session.knows_cores else max(min(self.n_partitions, session.n_cores), 2)
        )

    @property
    def frame(self) -> DataFrame:
        return self._cached.frame

    def release(self) -> None:
        self._cached.release()

    def _require_same_rows(self, fingerprint: int) -> None:
        if fingerprint != self._fingerprint:
            raise InputError(SOURCE_CHANGED)

    def aggregate(self, jobs: Sequence[SumJob], step: str) -> list[list[Any]]:
        self._session.report(step)
        cell_bytes = 3 if self.census.target == COUNTED else 5 if self.census.target.packs else 20
        most_bytes = self.n_partitions * sum(job.most_cells * cell_bytes + 1000 for job in jobs)
        if most_bytes <= _DRIVER_MERGE_BYTES:
            finished = _merge_on_driver(self.frame, jobs)
        else:
            n_tasks = self.n_workers * -(-most_bytes // (_TASK_MERGE_BYTES * self.n_workers))
            finished = _merge_on_executors(self.frame, jobs, n_tasks)
        self._require_same_rows(finished.pop((_FINGERPRINT, 0)))
        by_job: list[list[Any]] = [[] for _ in jobs]
        for number, piece in sorted(finished):
            by_job[number].append(finished[number, piece])
        return by_job

    def gather(self, jobs: Sequence[RowJob], step: str) -> list[Any]:
        self._session.report(step)
        by_key = dict(zip(spread_keys(len(jobs)), jobs, strict=True))
        selected = self.frame.mapInArrow(partial(_select_for_jobs, by_key), SCHEMA)
        finished = collected(shuffled(selected, len(jobs)), partial(_run_jobs, by_key))
        self._require_same_rows(sum(fingerprint for _, fingerprint, _ in finished))
        results = {key: result for key, _, result in finished}
        return [results[key] for key in by_key]

    def collect(self, select: Callable[[Block], Block], step: str) -> Block:
        self._session.report(step)
        messages = collected(self.frame, partial(_select, select))
        self._require_same_rows(sum(message for message in messages if isinstance(message, int)))
        return Block.join([message for message in messages if isinstance(message, Block)])

    def rewritten(
        self, rewrite: Callable[[Block], Block], target: Target, keeps_shard_keys: bool, step: str
    ) -> Self:
        self._session.report(step)
        make, n_arms = partial(_rewrite, rewrite), self.census.n_arms
        source = type(self)(self._session, self.frame, make, self.profile, target, n_arms, keeps_shard_keys)
        self.release()
        return source
