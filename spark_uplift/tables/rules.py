"""What every row must satisfy, and the error that counts the rows that do not."""

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from spark_uplift.errors import SOURCE_CHANGED, InputError
from spark_uplift.tables.expressions import Expression, IsNull, Number
from spark_uplift.tables.table import Batch, Group, Table

FINITE = sys.float_info.max


@dataclass(frozen=True)
class Within:
    """Both ends are allowed, and null and NaN are not."""

    low: float
    high: float

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (values >= self.low) & (values <= self.high)


@dataclass(frozen=True)
class Rule:
    """The error reads "<fault> in 3 of 90 rows. <mend>"."""

    reads: tuple[Expression, ...]
    holds: Callable[..., np.ndarray]  # By row, from the values of the reads.
    fault: str
    mend: str


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def row_rule(table: Table, read: Number | IsNull, holds: Within, fault: str, condition: str) -> Rule:
    """A rule that leaving rows out would mend. `condition` is Spark SQL for the good rows, with {0} for the column."""
    condition = repr(condition.format(quoted(read.name)))
    how = (
        f"leave them out with df.filter({condition})"
        if table.remote
        else f"keep only those where {condition}"
    )
    return Rule((read,), holds, f"Column {read.name!r} is {fault}", f"Mend those rows, or {how}.")


def present(table: Table, name: str) -> Rule:
    return row_rule(table, IsNull(table.field(name).name), Within(0, 0), "null", "{0} IS NOT NULL")


def bounded(table: Table, name: str, largest: float, signed: bool = True) -> list[Rule]:
    """For a column of numbers."""
    read, fault = table.number(name), "null, NaN or infinite" if signed else "null, negative or not finite"
    condition = f"double({{0}}) BETWEEN {-largest if signed else 0} AND {largest}"
    return [
        row_rule(table, read, Within(-FINITE * signed, FINITE), fault, condition),
        row_rule(
            table, read, Within(-largest, largest), f"beyond the limit of {largest:g} in size", condition
        ),
    ]


def reads_of(rules: Sequence[Rule]) -> dict[str, Expression]:
    return {repr(read): read for rule in rules for read in rule.reads}


def values_in(batch: Batch, read: Expression) -> np.ndarray:
    """From a batch that holds `reads_of` some rules. A null is NaN."""
    return batch[repr(read)].to_numpy(zero_copy_only=False)


def _count_broken(rules: Sequence[Rule], batch: Batch) -> np.ndarray:
    """The rows that break each rule, and then all the rows."""
    holding = [rule.holds(*(values_in(batch, read) for read in rule.reads)) for rule in rules]
    n_rows = len(next(iter(batch.values())))
    return np.array([*(n_rows - np.count_nonzero(holds) for holds in holding), n_rows])


def require(rules: Sequence[Rule], batch: Batch) -> None:
    """For a task, which cannot count the whole table. Run it under `explained`."""
    if _count_broken(rules, batch)[:-1].any():
        raise InputError(SOURCE_CHANGED)


def _refuse_broken(table: Table, rules: Sequence[Rule]) -> None:
    counts = table.reduce(reads_of(rules), partial(_count_broken, rules), operator.add) if rules else None
    *broken, n_rows = [0] if counts is None else counts.tolist()
    for rule, count in zip(rules, broken, strict=False):
        if count:
            raise InputError(f"{rule.fault} in {count:,} of {n_rows:,} rows. {rule.mend}") from None


def _surely_holds(rule: Rule, group: Group) -> bool:
    if not isinstance(rule.holds, Within):
        return False
    totals = group.totals[repr(rule.reads[0])]
    return totals.n_values == group.n_rows and bool(rule.holds(np.array(totals[2:4])).all())


def enforce(table: Table, rules: Sequence[Rule], groups: Sequence[Group] | None = None) -> None:
    """Refuse a table that breaks a rule. `groups` are its totals of the rules' reads, if they are at hand.

    Totals are quick, and settle the rules on ranges. Rows are counted only if they leave doubt.
    """
    if groups is None and all(isinstance(rule.holds, Within) for rule in rules):
        groups = list(table.totals(None, reads_of(rules), 1).values())
    if groups is None or not all(_surely_holds(rule, group) for rule in rules for group in groups):
        _refuse_broken(table, rules)


@contextmanager
def explained(table: Table, rules: Sequence[Rule]) -> Iterator[None]:
    """If the work fails at `require`, say which rule was broken and how often."""
    try:
        yield
    except InputError as error:
        if str(error) == SOURCE_CHANGED:
            _refuse_broken(table, rules)
        raise
