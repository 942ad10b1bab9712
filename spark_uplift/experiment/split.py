"""Random splits that depend on the rows alone, not on their order, partitions or engine."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from spark_uplift.errors import SOURCE_CHANGED, InputError
from spark_uplift.experiment.groups import Groups
from spark_uplift.numerics.hashes import hash_of
from spark_uplift.settings import checked_number, checked_setting, checked_value
from spark_uplift.tables.expressions import Drawn, Hash, Plain, Stored
from spark_uplift.tables.frames import as_table, like
from spark_uplift.tables.rules import enforce, present
from spark_uplift.tables.table import Batch, NewColumn, Table

_SALT = "train_test_split"  # Keeps the split independent of the hashes that a fit takes of the same ids.
_MOST_STRATA = 10_000
_WINDOW = 5  # Over the root of a stratum's size. Its cutoff strays further less than once in 10**21 times.


def unit_hashes(table: Table, id_col: str | None, salt: str, seed: int) -> tuple[Table, Hash, str]:
    """A hash for each id, or else for each row. The table that has it may have gained the column that is named."""
    copy = table.spare_name("copy")
    if id_col is not None:
        enforce(table, [present(table, id_col)])
        return table, Hash((salt, seed, table.id_hash(id_col))), copy
    # By content alone, all copies would fall on one side. With few discrete features that sorts whole
    # combinations of features, arm and outcome, and biases both sides.
    content = table.row_hash()
    table.count(content)  # A column such as current_timestamp() would put rows on both sides.
    return table.numbered(copy, content), Hash((salt, seed, content, Stored(copy))), copy


def flagged(name: str) -> Drawn:
    """For `Table.filter`: the rows in which a column of counts is not 0."""
    return Drawn(Hash((0,)), 1.0, Plain(name))


def _places(hashes: pa.Array) -> np.ndarray:
    """Uniform from 0 to 1."""
    return hashes.to_numpy().view(np.uint64) / 2.0**64


def _near_cutoffs(strata: Groups, share: float, batch: Batch) -> list[tuple[np.ndarray, ...]]:
    """The strata and places of the units near their cutoffs, and how many of each stratum lie below those."""
    stratum, places = strata.index(batch["stratum"]), _places(batch["unit"])
    distances = (places - share) * np.sqrt(strata.sizes)[stratum]
    near = np.abs(distances) <= _WINDOW
    return [(stratum[near], places[near], np.bincount(stratum[distances < -_WINDOW], minlength=len(strata)))]


def _below_cutoffs(strata: Groups, cutoffs: np.ndarray, batch: Batch) -> list[np.ndarray]:
    return [_places(batch["unit"]) < cutoffs[strata.index(batch["stratum"])]]


def _with_stratified(
    table: Table, name: str, units: Hash, has_id: bool, columns: Sequence[str], share: float, seed: int
) -> Table:
    """With a flag on the units whose hashes are the lowest `share` of their stratum's."""
    strata = Groups.of(table, columns, "stratify_cols", _MOST_STRATA)
    reads: dict[str, Any] = {"stratum": strata.key, "unit": units}
    by_unit, unit_reads = table, reads
    if has_id:
        by_unit, unit_reads = table.distinct(reads), {name: Plain(name) for name in reads}
        if straddling := by_unit.count() - table.distinct({"unit": units}).count():
            raise InputError(
                f"The rows of an id differ in stratify_cols ({straddling:,} times), but must stay together. "
                "Stratify by columns that each id has one value of."
            )
        strata = strata.resized(by_unit, "stratum")
    parts = by_unit.reduce(unit_reads, partial(_near_cutoffs, strata, share), list.__add__)
    if parts is None:
        raise InputError(SOURCE_CHANGED)
    stratum, places = (np.concatenate([part[i] for part in parts]) for i in range(2))
    order = np.lexsort((places, stratum))
    # Rounded at random, or no stratum of one unit would ever be held out.
    wanted = (share * strata.sizes + hash_of(seed, strata.keys) / 2.0**64).astype(np.int64)
    first_kept = np.searchsorted(stratum[order], np.arange(len(strata))) + wanted - sum(p[2] for p in parts)
    cutoffs = np.where(wanted < strata.sizes, places[order].take(first_kept, mode="clip"), np.inf)
    return table.with_columns(reads, partial(_below_cutoffs, strata, cutoffs), [NewColumn(name, np.int32)])


def train_test_split(
    df: Any,
    test_fraction: float = 0.3,
    id_col: str | None = None,
    seed: int = 0,
    *,
    stratify_cols: Sequence[str] | None = None,
) -> tuple[Any, Any]:
    """Split `df` at random into (train, test). Every row is in exactly one of the two.

    Rows that share an `id_col` stay together, and an id keeps its side when the table grows. Without an id,
    copies of a row are split independently; on Spark, each read of either frame then shuffles the rows once.

    With `stratify_cols`, such as the treatment and the outcome, each combination of their values gives
    `test_fraction` of its rows or ids to within one. An id may then change sides when the table grows.
    """
    if not 0 < checked_number("test_fraction", test_fraction) < 1:
        raise InputError(f"test_fraction must lie between 0 and 1, such as 0.3, not {test_fraction!r}.")
    seed = checked_setting("seed", seed)
    columns = [] if stratify_cols is None else checked_value("stratify_cols", stratify_cols, list, (), None)
    table = as_table(df, {} if id_col is None else {checked_setting("id_col", id_col): "label"})
    table, units, copy = unit_hashes(table, id_col, _SALT, seed)
    held_out, flag = Drawn(units, test_fraction), table.spare_name("held_out")
    if columns:
        table = _with_stratified(table, flag, units, bool(id_col), columns, float(test_fraction), seed)
        held_out = flagged(flag)
    train, test = (table.filter(held_out, keep).drop(copy, flag) for keep in (False, True))
    return like(df, train), like(df, test)
