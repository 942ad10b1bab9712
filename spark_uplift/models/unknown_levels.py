"""Counting the rows whose levels a model does not know."""

import operator
from functools import partial

import numpy as np

from spark_uplift.bins.features import Binner
from spark_uplift.bins.layout import OTHER_BIN
from spark_uplift.tables.expressions import Plain
from spark_uplift.tables.table import Batch, Table


def _count_unknown(binners: dict[str, Binner], batch: Batch) -> np.ndarray:
    """A level is unknown if no page has it, and an array's row if any element is."""
    others = [(one.bin([batch[read]]) == OTHER_BIN, one.n_own) for read, one in binners.items()]
    return np.array([(other[:n].any(axis=0) & other[n:].all(axis=0)).sum() for other, n in others])


def unknown_levels(table: Table, binner: Binner) -> dict[str, int]:
    """For each categorical column that has any: the rows whose level was unseen, or too rare to learn from.

    A null is missing, not unknown.
    """
    reads, binners = {}, {}
    for position, column in enumerate(binner.columns):
        if column.categorical and (found := table.field(column.name)).kind != "null":
            column.require_kind(found.kind)
            features = tuple(feature for feature in binner.features if feature.column == column.name)
            reads[f"c{position}"], binners[f"c{position}"] = Plain(found.name), Binner((column,), features)
    counts = table.reduce(reads, partial(_count_unknown, binners), operator.add) if reads else None
    names = [one.columns[0].name for one in binners.values()]
    return {} if counts is None else {name: n for name, n in zip(names, counts.tolist(), strict=True) if n}
