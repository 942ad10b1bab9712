"""A snapshot whose blocks stay cached on the executors. Every job is one `mapInArrow` pass over them.

Tasks keep no state, so a retry or a lost executor changes nothing. A lost block is made again from the
input; each pass adds up the blocks' fingerprints to prove that it saw the rows that the first one saw.
"""

import itertools
import operator
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_uplift.errors import SOURCE_CHANGED, InputError
from spark_uplift.numerics.threads import N_CORES, in_parallel
from spark_uplift.tables.progress import Progress
from spark_uplift.tables.snapshot import (
    Recipe,
    RowJob,
    Rows,
    Snapshot,
    Stream,
    SumJob,
    T,
    batched,
    dealt,
    joined,
    no_tally,
)
from spark_uplift.tables.spark.cache import cache
from spark_uplift.tables.spark.messages import (
    SCHEMA,
    Batches,
    collected,
    contents,
    from_batches,
    plain_errors,
    reduced,
    shuffled,
    spread_keys,
    to_batches,
)

_ASSUMED_CORES = 32
_HELD_BYTES = 160 << 20  # Of blocks, by one task at once.
_WHOLE_BYTES = 256 << 20  # A snapshot of which each task may have a copy.
_PARTITION_BYTES, _SMALLEST_PARTITION_BYTES = 190 << 20, 4 << 20
_PARTITION_ROWS = 8_000_000  # Also bounds the hash table that numbers a partition's copies.
_MOST_PARTITIONS = 8192  # Each must get a fair share of the shard keys.
_SUMMARY_TASK_ROWS = 2_000_000  # A summary is so cheap that fewer rows do not repay starting a task.
_DRIVER_MERGE_BYTES = 192 << 20  # Merging on the driver saves a stage, and this bounds what reaches it.
_TASK_MERGE_BYTES = 128 << 20
_BLOCK, _TALLY = range(2)  # A cached partition is its blocks and then its tally.
_FINGERPRINT = -1  # The job number under which the fingerprints travel.

BlockMaker = Callable[[Batches], Iterable[Rows]]  # From a partition's batches to its blocks.
Finished = dict[tuple[int, int], Any]  # By job and piece.


class Cores(NamedTuple):
    n: int
    known: bool  # Spark Connect and shared compute have no SparkContext, and do not say.

    @classmethod
    def of(cls, spark: SparkSession) -> Self:
        try:
            return cls(spark.sparkContext.defaultParallelism, True)
        except Exception:  # Each platform refuses with an exception of its own.
            return cls(_ASSUMED_CORES, False)


class _Partition:
    """A partition's blocks, and their fingerprint once they have been read."""

    def __init__(self, batches: Batches) -> None:
        self._batches, self.fingerprint = batches, 0

    def __iter__(self) -> Iterator[Rows]:
        for key, message in from_batches(self._batches):
            if key == _BLOCK:
                yield message
            else:
                self.fingerprint += message.fingerprint


class _Tally(NamedTuple):
    """What some partitions hold."""

    sums: Any = 0
    n_rows: int = 0
    n_bytes: int = 0
    fingerprint: int = 0
    n_partitions: int = 0

    def plus(self, other: Iterable[Any]) -> "_Tally":
        return _Tally(*map(operator.add, self, other))


def _write_blocks(
    make: BlockMaker,
    tally: Callable[[Any], Any],
    keeps_shard_keys: bool,
    unique: str,
    size: int,
    batches: Batches,
) -> Batches:
    # `unique` makes the plan differ from any other fit's, so that two fits never share a cache entry.
    def messages() -> Iterator[tuple[int, Any]]:
        total = _Tally()
        for block in make(batches):
            total = total.plus((tally(block), len(block), block.nbytes, block.fingerprint(), 0))
            yield _BLOCK, block if keeps_shard_keys else block.without_shard_keys()
        yield _TALLY, total._replace(n_partitions=-(-total.n_bytes // _HELD_BYTES))

    return to_batches(messages(), size)


def _deal(make: BlockMaker, keys: list[int], batches: Batches) -> Batches:
    return to_batches((keys[number], block) for number, block in dealt(make(batches), len(keys)))


def _joined(make: BlockMaker, batches: Batches) -> Iterator[Rows]:
    return joined(make(batches))


def _through(stages: Sequence[Stream | None], batches: Batches) -> Iterable[Rows]:
    blocks: Iterable[Rows] = contents(batches)
    for stage in filter(None, stages):
        blocks = stage(blocks)
    return blocks


def _partials(jobs: Sequence[SumJob], batches: Batches) -> Iterator[tuple[int, list[bytes]]]:
    partition = _Partition(batches)
    for held in batched(partition, _HELD_BYTES):
        for number, job in enumerate(jobs):
            yield number, job.partials(held)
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
        yield next(iter(jobs)), _Tally(fingerprint=partition.fingerprint)

    return to_batches(messages())


def _run_jobs(jobs: dict[int, RowJob], batches: Batches) -> Iterator[tuple[int, int, Any]]:
    for key, messages in itertools.groupby(from_batches(batches), lambda message: message[0]):
        blocks, fingerprint = [], 0
        for _, message in messages:
            if isinstance(message, _Tally):
                fingerprint += message.fingerprint
            elif len(message):
                blocks.append(message)
        yield key, fingerprint, jobs[key].run(blocks)


def _summaries(summarise: Callable[[Any], Any], batches: Batches) -> Iterator[tuple[int, list[Any]]]:
    """Each is a fingerprint, and a list of one summary or of none."""
    partition = _Partition(batches)
    yield from ((0, [summarise(block)]) for block in partition)
    yield partition.fingerprint, []


def _merge_summaries(merge: Callable[[Any, Any], Any], first: Any, second: Any) -> tuple[int, list[Any]]:
    both = first[1] + second[1]
    return first[0] + second[0], [merge(*both)] if len(both) == 2 else both


def _rewrite(rewrite: Callable[[Any], Any], batches: Batches) -> Iterator[Rows]:
    return map(rewrite, _Partition(batches))


class ClusterSnapshot(Snapshot):
    remote = True

    def __init__(
        self,
        rows: DataFrame,
        make: BlockMaker,
        tally: Callable[[Any], Any],
        keeps_shard_keys: bool,
        progress: Progress,
    ) -> None:
        """Makes blocks from each partition of `rows`, caches them, and counts them."""
        self._progress, cores = progress, Cores.of(rows.sparkSession)
        write = partial(_write_blocks, make, tally, keeps_shard_keys, uuid.uuid4().hex)
        with plain_errors():
            self._cached = cache(
                rows.sparkSession, lambda size: rows.mapInArrow(partial(write, size), SCHEMA)
            )
        progress.callback(self._cached.release)
        # This fills the cache.
        total = reduced(self.frame.filter(f"key = {_TALLY}"), contents, _Tally.plus, 4 * cores.n)
        if total is None:
            raise InputError(SOURCE_CHANGED)
        self.tally, self.n_rows, self.n_bytes, self._fingerprint, self.n_partitions = total
        self.n_workers = cores.n if cores.known else max(min(self.n_partitions, cores.n), 2)
        self.fits_a_task = self.n_bytes <= _WHOLE_BYTES

    @classmethod
    def of(cls, rows: DataFrame, make: BlockMaker, recipe: Recipe, progress: Progress) -> Self:
        """One shuffle of the blocks brings copies together, evens out the partitions for every later pass,
        and leaves files from which Spark can restore a lost block without reading the input again."""
        n_cores = Cores.of(rows.sparkSession).n
        # Each task of each pass pays a fixed cost and sends histograms of its own, so partitions should be
        # as few as fill the cores.
        busy = min(n_cores, max(recipe.n_bytes // _SMALLEST_PARTITION_BYTES, 2))
        needed = max(recipe.n_bytes // _PARTITION_BYTES, recipe.n_rows // _PARTITION_ROWS) + 1
        n_partitions = min(-(-needed // busy) * busy, _MOST_PARTITIONS)
        rows = rows.coalesce(4 * max(n_partitions, n_cores))
        # A few distinct rows fill a few partitions. Once numbered, their copies spread evenly.
        rounds = [[recipe.number], [recipe.pack]] if recipe.repetitive else [[recipe.number, recipe.pack]]
        for stages in rounds if recipe.pack else []:
            keys = spread_keys(rows.sparkSession, n_partitions)
            rows = shuffled(rows.mapInArrow(partial(_deal, make, keys), SCHEMA), n_partitions)
            make = partial(_through, stages)
        make = make if recipe.pack else partial(_joined, make)
        return cls(rows, make, recipe.tally, recipe.keeps_shard_keys, progress)

    @property
    def frame(self) -> DataFrame:
        return self._cached.frame

    def _require_same_rows(self, *fingerprints: int) -> None:
        if set(fingerprints) != {self._fingerprint}:
            raise InputError(SOURCE_CHANGED)

    def aggregate(self, jobs: Sequence[SumJob], step: str) -> list[list[Any]]:
        self._progress.report(step)
        most_bytes = self.n_partitions * sum(job.most_bytes + 1000 for job in jobs)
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
        self._progress.report(step)
        by_key = dict(zip(spread_keys(self.frame.sparkSession, len(jobs)), jobs, strict=True))
        if whole := all(getattr(job, "takes_all", False) for job in jobs):  # The JVM can copy those alone.
            keys = f"explode(array({', '.join(map(str, by_key))})) AS key"
            selected = self.frame.withColumn("position", F.monotonically_increasing_id())
            selected = selected.selectExpr(keys, "position", "last", "data")
        else:
            selected = self.frame.mapInArrow(partial(_select_for_jobs, by_key), SCHEMA)
        gathered = shuffled(selected, len(jobs)) if len(jobs) > 1 else selected.coalesce(1)
        finished = collected(gathered, partial(_run_jobs, by_key))
        fingerprints = [fingerprint for _, fingerprint, _ in finished]
        self._require_same_rows(*(fingerprints if whole else [sum(fingerprints)]))
        results = {key: result for key, _, result in finished}
        return [results[key] for key in by_key]

    def reduce(self, summarise: Callable[[Any], T], merge: Callable[[T, T], T], step: str) -> T:
        self._progress.report(step)
        n_tasks = max(self.n_workers, self.n_rows // _SUMMARY_TASK_ROWS)
        fingerprint, summary = reduced(
            self.frame, partial(_summaries, summarise), partial(_merge_summaries, merge), n_tasks
        )
        self._require_same_rows(fingerprint)
        return summary[0]

    def rewritten(
        self,
        rewrite: Callable[[Any], Any],
        step: str,
        tally: Callable[[Any], Any] = no_tally,
        keeps_shard_keys: bool = True,
    ) -> Self:
        self._progress.report(step)
        snapshot = type(self)(self.frame, partial(_rewrite, rewrite), tally, keeps_shard_keys, self._progress)
        self._require_same_rows(snapshot._fingerprint)
        self._cached.release()
        return snapshot
