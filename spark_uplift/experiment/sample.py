"""A bounded sample of an experiment that depends on its rows alone, not on their order or their engine."""

import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spark_uplift.errors import SOURCE_CHANGED, InputError
from spark_uplift.experiment.scan import Experiment
from spark_uplift.tables.expressions import Drawn, Hash, Plain
from spark_uplift.tables.progress import Progress
from spark_uplift.tables.table import Table

_ROWS = 100_000
_FEWEST_ROWS = 4_000
_VALUES = 6_000_000


class Sample(NamedTuple):
    rows: pa.Table  # With the experiment's reads.
    copies: np.ndarray  # The whole number of rows that each stands for.
    clumps: (
        np.ndarray
    )  # How many of the rows that it stands for, or is drawn with, are not independent of it.
    whole: bool = False  # Whether it is every row.
    whole_ids: bool = True  # Whether it stands for every row of each id that it has.
    repetitive: bool = False  # Whether many rows repeat others exactly.


def _sample(rows: pa.Table, copies: np.ndarray, clumps: np.ndarray, **kind: bool) -> Sample:
    if not len(rows) or rows["arm"].to_numpy().min() < 0:
        raise InputError(SOURCE_CHANGED)
    if "id" in rows.column_names:
        _, unit = np.unique(rows["id"], return_inverse=True)
        clumps = np.bincount(unit, copies)[unit]
    return Sample(rows, copies, clumps, **kind)


def _size(experiment: Experiment) -> int:
    size = max(min(_ROWS, _VALUES // experiment.n_features), _FEWEST_ROWS)
    return experiment.n_rows if experiment.n_rows <= 1.5 * size else size


def rereadable(table: Table, experiment: Experiment, progress: Progress) -> Table:
    """The table from which to draw the sample, and then to read every row."""
    if _size(experiment) == experiment.n_rows:
        return table
    reads = experiment.reads
    reads = reads if "id" in reads else reads | {"hash": Hash(tuple(reads.values()))}
    return table.for_rereading(reads, experiment.n_rows, progress)


def draw_sample(table: Table, experiment: Experiment) -> Sample:
    reads, size = experiment.reads, _size(experiment)
    if size == experiment.n_rows:
        ones = np.ones(len(rows := table.collect(reads)), np.int64)
        return _sample(rows, ones, ones, whole=True)
    # Identical rows share a hash, so they are all drawn or all missed. If such clumps matter, the
    # sample's size or its number of hashes gives them away.
    share = size / experiment.n_rows
    for hashes in [*([Hash((reads["id"],))] if "id" in reads else []), Hash(tuple(reads.values()))]:
        rows = table.filter(Drawn(hashes, share)).collect(reads | {"hash": hashes}, 2 * size)
        if abs(len(rows) - size) < 6 * math.sqrt(size):
            _, clump, sizes = np.unique(rows["hash"], return_inverse=True, return_counts=True)
            if len(sizes) > size / 10:
                return _sample(
                    rows, np.ones(len(rows), np.int64), sizes[clump], whole_ids=len(hashes.parts) == 1
                )
    # Then count each distinct row's copies, and draw it in proportion to them.
    plain = {name: Plain(name) for name in reads}
    drawn = table.distinct(reads).filter(Drawn(Hash(tuple(plain.values())), share, Plain("copies")))
    rows = drawn.collect(plain | {"copies": Plain("copies")})
    found = rows["copies"].to_numpy() if len(rows) else np.arange(0)
    copies = np.maximum(found, round(1 / share))
    return _sample(rows, copies, np.where(found * share < 1, copies, 1), repetitive=True)
