"""Rows that can be passed over many times, as blocks of named arrays, wherever they live."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

Block = dict[str, np.ndarray]
Summary = dict[Any, Any]


def merge(first: Summary, second: Summary) -> Summary:
    """Join the summaries of two sets of rows. Entries add up, except `lowest` and `highest`."""

    def join(name: Any) -> Any:
        if isinstance(first[name], dict):
            return merge(first[name], second[name])
        return {"lowest": np.minimum, "highest": np.maximum}.get(name, np.add)(first[name], second[name])

    return {name: join(name) for name in first}


class Rows(Protocol):
    @property
    def n_rows(self) -> int: ...

    def summarise(self, summary_of: Callable[[Block], Summary]) -> Summary:
        """One pass: the merged summaries of all the blocks."""


@dataclass(frozen=True)
class LocalRows:
    """Rows in the driver's memory, as one block."""

    block: Block
    n_rows: int

    def summarise(self, summary_of: Callable[[Block], Summary]) -> Summary:
        return summary_of(self.block)
