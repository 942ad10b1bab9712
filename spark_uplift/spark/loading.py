"""From a user's frame to a source of binned rows.

The input is read three times: a narrow scan of the experiment's columns, a sample that sets the bins (up to
three tries, if most rows are copies), and the pass that bins every row. All that a model learns comes from
the snapshot that the last one makes.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_uplift.bins.blocks import Block, batched, repacked
from spark_uplift.bins.features import InputColumn
from spark_uplift.bins.intake import Facts, Intake, grouped_batches
from spark_uplift.errors import InputError
from spark_uplift.learners.common import require_fitting_outcome
from spark_uplift.numerics.threads import N_CORES
from spark_uplift.settings import MAX_FEATURES, BoostingSettings, Settings
from spark_uplift.spark.columns import id_hash
from spark_uplift.spark.experiment import Experiment, scan_experiment
from spark_uplift.spark.inputs import training_columns
from spark_uplift.spark.sampling import sample_rows
from spark_uplift.spark.session import FitSession
from spark_uplift.spark.squeezing import Squeezer
from spark_uplift.tables.spark.cluster import BlockMaker, ClusterSource
from spark_uplift.tables.spark.messages import (
    SCHEMA,
    Batches,
    collected,
    from_batches,
    shuffled,
    spread_keys,
    to_batches,
)
from spark_uplift.trees.source import LocalSource, Source

_AUTO_DRIVER_BYTES = 32 << 20
_AUTO_LAPTOP_BYTES = 128 << 20
_MOST_DRIVER_BYTES = 768 << 20  # Spark's default cap on what a job may return is 1 GB.
_PARTITION_BYTES = 190 << 20
_MOST_PARTITIONS = 8192  # Each must get a fair share of the lots.
_PARTITION_ROWS = 8_000_000  # Also bounds the table that numbers a partition's copies.
_SMALLEST_PARTITION_BYTES = 4 << 20
_DEALT_BYTES = 32 << 20
_BYTES_BESIDE_FEATURES = 12


class Scanned(NamedTuple):
    """A checked frame, before any long work."""

    experiment: Experiment
    facts: Facts
    columns: list[InputColumn]
    plain: dict[str, Column]  # Named and ordered as Intake expects them.

    @property
    def n_features(self) -> int:
        return sum(column.width for column in self.columns)


def _array_width(name: str, position: int, experiment: Experiment) -> int:
    widths = {arm[f"{end}_{position}"] for arm in experiment.by_arm for end in ("shortest", "longest")} - {
        None
    }
    if len(widths) != 1 or widths == {0}:
        found = f"from {min(widths)} to {max(widths)}" if widths else "no"
        raise InputError(
            f"Column {name!r} has {found} values in a row. Give every row the same number, at least 1."
        )
    return widths.pop()


def scan(df: DataFrame, settings: Settings) -> Scanned:
    features = training_columns(df, settings.feature_cols[: MAX_FEATURES + 1])
    extra: dict[str, Column] = {}
    for position, (_, values, kind) in enumerate(features):
        if kind == "array":
            size = F.when(values.isNotNull(), F.size(values))
            extra |= {f"shortest_{position}": F.min(size), f"longest_{position}": F.max(size)}
    roles = {role: getattr(settings, role) for role in ("weight_col", "propensity_col", "id_col")}
    experiment = scan_experiment(
        df, settings.treatment_col, settings.outcome_col, settings.control, extra=extra, **roles
    )

    categorical, columns = {name.casefold() for name in settings.categorical_cols or ()}, []
    for position, (name, _, kind) in enumerate(features):
        width = _array_width(name, position, experiment) if kind == "array" else 1
        columns.append(InputColumn(name, kind, kind == "string" or name.casefold() in categorical, width))
    named = {f"c{position}": values for position, (_, values, _) in enumerate(features)}
    named |= {"arm": experiment.arm, "outcome": experiment.outcome}
    optional = {"weight": experiment.weight, "propensity": experiment.propensity}
    named |= {name: values for name, values in optional.items() if values is not None}
    if settings.id_col:
        named["id"] = id_hash(df, settings.id_col)
    scanned = Scanned(experiment, experiment.facts, columns, named)
    if scanned.n_features > MAX_FEATURES:
        raise InputError(
            f"feature_cols makes more than the limit of {MAX_FEATURES:,} features. Choose fewer."
        )
    require_fitting_outcome(settings, scanned.facts)
    return scanned


def _binned(intake: Intake, squeezer: Squeezer, batches: Batches) -> Iterator[Block]:
    """A thread bins one lot of rows while the JVM is writing the next."""

    def bin_rows(group: list[pa.RecordBatch]) -> Block:
        return intake.block(squeezer.restore(group))

    with ThreadPoolExecutor(1) as thread:
        begun = (thread.submit(bin_rows, group) for group in grouped_batches(batches))
        for previous, _ in pairwise(chain(begun, [None])):
            yield previous.result()  # type: ignore[union-attr]


def _deal(binned: BlockMaker, keys: list[int], batches: Batches) -> Batches:
    """Bin the rows and deal them among the keys by their lots, so that all copies of a row go to one."""

    def hands() -> Iterator[tuple[int, Block]]:
        # Many hands need many rows at once, or their messages would be tiny.
        for batch in batched(binned(batches), min(len(keys) << 19, _DEALT_BYTES)):
            block = Block.join(batch)
            hand = block.shard_key % np.uint16(len(keys))
            by_hand = np.split(np.argsort(hand, kind="stable"), np.cumsum(np.bincount(hand))[:-1])
            yield from (
                (key, block.take(rows)) for key, rows in zip(keys, by_hand, strict=False) if len(rows)
            )

    return to_batches(hands())


def _finish_dealt(finish: Callable[[Iterable[Block]], Iterator[Block]], batches: Batches) -> Iterator[Block]:
    return finish(block for _, block in from_batches(batches))


def _dealt(
    session: FitSession, rows: DataFrame, binned: BlockMaker, intake: Intake, n_bytes: int, repetitive: bool
) -> tuple[DataFrame, BlockMaker]:
    """One shuffle of the binned rows brings copies together, evens out the partitions for every later
    pass, and leaves files from which Spark can restore a lost block without reading the input again."""
    # Each task of each pass pays a fixed cost and sends histograms of its own, so partitions should be
    # as few as fill the cores.
    cores = min(session.n_cores, max(n_bytes // _SMALLEST_PARTITION_BYTES, 2))
    needed = max(n_bytes // _PARTITION_BYTES, intake.facts.n_rows // _PARTITION_ROWS) + 1
    n_partitions = min(-(-needed // cores) * cores, _MOST_PARTITIONS)

    def deal(frame: DataFrame, make: BlockMaker) -> DataFrame:
        return shuffled(
            frame.mapInArrow(partial(_deal, make, spread_keys(n_partitions)), SCHEMA), n_partitions
        )

    dealt, finish = (
        deal(rows.coalesce(4 * max(n_partitions, session.n_cores)), binned),
        partial(_finish_dealt, intake.finished),
    )
    if not repetitive:
        return dealt, finish
    # A few distinct rows fill a few partitions. Once numbered, their copies spread evenly.
    return deal(dealt, finish), partial(_finish_dealt, partial(repacked, dominant=intake.profile.dominant))


def load(
    session: FitSession, df: DataFrame, scanned: Scanned, settings: Settings
) -> tuple[Source, Intake, np.ndarray]:
    """The source, its intake, and the bins of some typical rows."""
    facts, rows = scanned.facts, df.select(*scanned.plain.values()).toDF(*scanned.plain)
    n_bytes = facts.n_rows * (scanned.n_features + _BYTES_BESIDE_FEATURES)
    if settings.execution == "driver" and n_bytes > _MOST_DRIVER_BYTES:
        raise InputError(
            f"The binned rows need {n_bytes >> 20:,} MB, too many for execution='driver'. Use 'cluster'."
        )

    session.report("learning the bins")
    sample = sample_rows(rows, facts.n_rows, scanned.n_features)
    intake, typical = Intake.learn(facts, scanned.columns, sample.table, settings, sample.repetitive)
    session.report("binning the rows")
    source: Source
    # Where the executors have no more cores than the driver, passes through Spark only add time.
    most_bytes = (
        _AUTO_LAPTOP_BYTES if session.knows_cores and session.n_cores <= N_CORES else _AUTO_DRIVER_BYTES
    )
    on_cluster = settings.execution == "cluster" or (settings.execution == "auto" and n_bytes > most_bytes)
    if on_cluster or not sample.whole:
        squeezer, rows = Squeezer.of(rows, intake, None if sample.whole else sample.table)
        binned = partial(_binned, intake, squeezer)
    if on_cluster:
        keeps_shard_keys = settings.adjust or isinstance(settings, BoostingSettings)
        dealt, make = _dealt(session, rows, binned, intake, n_bytes, sample.repetitive)
        source = ClusterSource(
            session, dealt, make, intake.profile, intake.target, len(facts.arms), keeps_shard_keys
        )
        intake.require_rows(source.census.n_rows)
    else:
        if sample.whole:
            blocks = list(intake.blocks(sample.table.to_batches()))
        else:
            blocks = collected(rows.coalesce(4 * session.n_cores), binned)
        intake.require_rows(sum(map(len, blocks)))
        packed = list(intake.finished(blocks))
        source = LocalSource(packed, intake.profile, intake.target, len(facts.arms), report=session.report)
    return source, intake, typical
