"""The one way to pass over a user's rows. Everything above `tables` is written against `Table`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa

from spark_uplift.errors import CARRIED, InputError
from spark_uplift.tables.expressions import Drawn, Expression, Hash, IsNull, Number, Plain, Stored
from spark_uplift.tables.progress import Progress
from spark_uplift.tables.snapshot import Recipe, Snapshot

T = TypeVar("T")
Reads = Mapping[str, Expression]  # By the name that each has in a batch.
Batch = dict[str, pa.Array]  # Some rows' values of each read. A batch is never empty.

FACTS = "spark_uplift"  # The key of `NewColumn.facts` in a column's metadata.
NUMERIC_KINDS = ("number", "integer", "boolean")
SCALAR_KINDS = (*NUMERIC_KINDS, "date", "timestamp", "string")


class Field(NamedTuple):
    """A column. Its kind is one of SCALAR_KINDS, or array (of numbers), map (or struct), null or other."""

    name: str
    kind: str
    type_name: str  # As its engine spells it, for messages.
    facts: dict[str, Any]  # What `NewColumn.facts` recorded, if it has survived.


@dataclass(frozen=True)
class NewColumn:
    """A column that a function of batches adds. The function gives a numpy array for it."""

    name: str
    dtype: type = np.float64  # Or np.int32.
    labels: tuple[str, ...] = ()  # If set, the array holds positions among these, and the column is text.
    keys: tuple[str, ...] = ()  # If set, the array is [row, key], and the column is a map.
    facts: dict[str, Any] = field(default_factory=dict)  # JSON that travels with the column.


class Totals(NamedTuple):
    """Of the values that are neither null nor NaN. With none, the extremes are infinite."""

    n_values: int
    n_flags: int  # Those that are 0 or 1.
    lowest: float
    highest: float
    total: float

    @classmethod
    def of(cls, n_values: float, n_flags: float, lowest: float, highest: float, total: float) -> Self:
        return cls(int(n_values), int(n_flags), lowest, highest, total)

    def plus(self, other: Self) -> Self:
        extremes = min(self.lowest, other.lowest), max(self.highest, other.highest)
        counts = self.n_values + other.n_values, self.n_flags + other.n_flags
        return type(self)(*counts, *extremes, self.total + other.total)


class Group(NamedTuple):
    n_rows: int
    totals: dict[str, Totals]


class Table(ABC):
    """Rows that may be read many times. A method that returns a table is lazy, and keeps the engine.

    A function passed to a table may run in threads or on executors, so it must be pure and picklable.
    """

    remote: bool  # Whether the rows live in Spark.

    @property
    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def field(self, name: str) -> Field:
        """The one column that `name` means, whatever its letter case."""

    def has(self, name: str) -> bool:
        return name.casefold() in {column.casefold() for column in self.names}

    def number(self, name: str) -> Number:
        found = self.field(name)
        if found.kind not in (*NUMERIC_KINDS, "null"):
            raise InputError(
                f"Column {name!r} holds {found.type_name}, but must hold numbers or booleans. Cast it first."
            )
        return Number(found.name)

    def id_hash(self, name: str) -> Hash:
        """The same for every width of integer."""
        if (found := self.field(name)).type_name.count("map<"):
            raise InputError(f"Column {name!r} holds maps, which cannot be an id. Use a number or a string.")
        return Hash((Plain(found.name) if found.kind == "integer" else Stored(found.name),))

    def row_hash(self, without: Collection[str] = ()) -> Hash:
        """Of every column whose casefolded name is not in `without`."""
        own = (name for name in self.names if not name.startswith(CARRIED))
        names = [self.field(name).name for name in own if name.casefold() not in without]
        # Where the nulls are counts too, or (null, 1) would equal (1, null).
        return Hash(tuple(part for name in names for part in (Stored(name), IsNull(name))) or (0,))

    @abstractmethod
    def map_keys(self, name: str) -> list[str]:
        """The sorted keys of the first value of a column that `Entry` reads."""

    @abstractmethod
    def count(self, stable: Hash | None = None) -> int:
        """The number of rows. Refuses a source of which two reads may give different `stable` hashes."""

    @abstractmethod
    def totals(self, by: Plain | None, reads: Reads, most: int) -> dict[Any, Group]:
        """Totals of numbers for each value of `by`, where null and NaN are None. It may stop at `most` groups."""

    @abstractmethod
    def reduce(self, reads: Reads, summarise: Callable[[Batch], T], merge: Callable[[T, T], T]) -> T | None:
        """One pass: the batches' summaries, merged in any order. None if there are no rows."""

    @abstractmethod
    def collect(self, reads: Reads, most: int | None = None) -> pa.Table:
        """All the rows, or any `most` of them, in this process."""

    @abstractmethod
    def snapshot(self, reads: Reads, recipe: Recipe, progress: Progress) -> Snapshot:
        """Read the rows once into blocks, which are kept for further passes until `progress` is left."""

    @abstractmethod
    def progress(self, name: str) -> Progress:
        """The context of one long piece of work on this table."""

    @abstractmethod
    def with_columns(
        self, reads: Reads, function: Callable[[Batch], Sequence[np.ndarray]], added: Sequence[NewColumn]
    ) -> Self:
        """Every row and column, and then `added`, whose names must be free."""

    @abstractmethod
    def numbered(self, name: str, key: Hash, only: Plain | None = None) -> Self:
        """With an int32 column that counts from 1 among the rows that share a key. It is 0 where `only` is 0."""

    @abstractmethod
    def distinct(self, reads: Reads) -> Self:
        """Each distinct row of the reads once, under their names, with its number of `copies`."""

    @abstractmethod
    def filter(self, drawn: Drawn, keep: bool = True) -> Self:
        """The rows that are drawn, or else those that are not."""

    @abstractmethod
    def select(self, names: Sequence[str] | Mapping[str, str]) -> Self:
        """The columns with these exact names. A mapping goes from each new name to the present one."""

    @abstractmethod
    def drop(self, *names: str) -> Self: ...

    @abstractmethod
    def held(self) -> AbstractContextManager[Self]:
        """The same rows, worked out once however often they are read within the context."""

    def for_rereading(self, reads: Reads, n_rows: int, progress: Progress) -> Self:
        """A table for two passes before `progress` is left. It can read only these, and what is made of them."""
        return self

    @abstractmethod
    def to_native(self) -> Any:
        """The rows as the kind of frame that the user gave. A local one is in the input's order."""

    def spare_name(self, name: str) -> str:
        """A name for a working column that the table does not use."""
        while self.has(name):
            name += "_"
        return name
