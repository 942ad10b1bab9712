"""What a table can be asked to read. Both engines give the same values for the same rows.

There are only as many expressions as pay for being worked out inside Spark's JVM, before rows cross to
Python. All other arithmetic is numpy on batches. A `name` is a column's exact name: see `Table.field`.
"""

from dataclasses import dataclass
from typing import Any

TICKETS = 1 << 40


@dataclass(frozen=True)
class Plain:
    """A column as float64, int64, text or lists of float64, by its kind.

    Booleans are 0 and 1. Dates are days, and timestamps microseconds, since 1970 in UTC.
    """

    name: str
    most_characters: int | None = None  # For text.
    encoded: bool = False  # Whether text may come dictionary-encoded, which is quicker where it is stored so.


@dataclass(frozen=True)
class Number:
    """A column of numbers or booleans, as float64."""

    name: str


@dataclass(frozen=True)
class Entry:
    """One key's number in a map, a struct or a JSON object in text. Null where the key is absent."""

    name: str
    key: str


@dataclass(frozen=True)
class Length:
    """The number of values in an array."""

    name: str


@dataclass(frozen=True)
class IsNull:
    """Whether a column of any type is null."""

    name: str


@dataclass(frozen=True)
class Position:
    """Where a column's plain value stands among `values`, or -1."""

    name: str
    values: tuple[Any, ...]


@dataclass(frozen=True)
class Grid:
    """A number rounded up to a step of a grid, as a small integer that is never null.

    Code 0 is a null or NaN, code 1 is anything up to step `first`, and `top` is anything above step `last`.
    """

    of: Plain
    first: int
    last: int
    scale: float | None = None  # Steps to the unit. Integers have none.

    # A number equal to a step must not round past it. This outweighs a product's error up to 10**7 steps.
    NUDGE = 1e-8

    @property
    def top(self) -> int:
        return self.last - self.first + 2


@dataclass(frozen=True)
class Flag:
    """A number that is 0 or 1, as that integer. Anything else is 2."""

    of: "Expression"


@dataclass(frozen=True)
class Stored:
    """A column in its own type. Spark can only hash it."""

    name: str


@dataclass(frozen=True)
class Hash:
    """Spark's `xxhash64` of expressions and constants, as int64.

    A null is skipped, and so is a NaN that is not `Stored`.
    """

    parts: tuple["Expression | str | int", ...]


@dataclass(frozen=True)
class Drawn:
    """True for a random `share` of the hashes, or for `share` times a column of counts."""

    hashes: Hash
    share: float
    times: Plain | None = None


Expression = Plain | Number | Entry | Length | IsNull | Position | Grid | Flag | Stored | Hash | Drawn
