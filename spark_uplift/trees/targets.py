"""What a row adds to its cell, in fixed point. Integer sums do not depend on order, so neither does any model."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.layout import ROWS, SQUARES, SUM, WEIGHT
from spark_uplift.numerics.jit import method

_UNWEIGHTED = np.empty(0)
_NO_BASELINE = np.empty(0, np.float32)
_TOTAL_BITS = 60  # Leaves room for a source that has grown a little since it was scanned.
_ROW_BITS = 44  # More would only lengthen the messages.

# A packed cell is one int64: the sum of unweighted outcomes, above the number of rows. It makes a
# histogram a quarter of the size, so that deep levels stay in the CPU's cache.
COUNT_BITS = 24
PACKED_ROWS = 1 << 23  # With the block that passes it, as many rows as a packed cell can take.
_COARSE_BITS = 15

RAW_SUM = SQUARES  # For the leaves, the last channel holds w times the outcome with no baseline taken off.


def unit_for(largest: float, n_rows: int) -> float:
    """The power of two that is one step of a channel whose rows are at most `largest`."""
    bits = min(_ROW_BITS, _TOTAL_BITS - n_rows.bit_length())
    return math.ldexp(1.0, max(math.frexp(largest)[1] - bits, -1000))


class Values(Protocol):
    """A block's rows as the kernels read them: a named tuple, whose method they compile."""

    def fill(self, start: int, stop: int, cells: np.ndarray) -> None:
        """Write `cells[row - start, channel]` in steps of each channel's unit."""


fill_cells = method("fill")


class Target(ABC):
    """The sums that a row adds to the cell of its arm. ROWS and WEIGHT come first, then any others."""

    units: tuple[float, ...]  # One step of each channel.

    @abstractmethod
    def read(self, block: Block) -> Values: ...

    @property
    def cell_bytes(self) -> int:
        return 8 * len(self.units)

    @property
    def counts(self) -> bool:
        """Whether a level can be swept by counting rows of outcome 0 and 1."""
        return False

    @property
    def packs(self) -> bool:
        """Whether it can be swept in packed cells, which `fill` then writes to an array of one dimension."""
        return False

    def real(self, sums: np.ndarray) -> np.ndarray:
        return sums * np.array(self.units)

    def for_leaves(self) -> Self:
        """The sums that estimate the leaves, where they differ from those that choose the splits."""
        return self

    def as_leaf_sums(self, sums: np.ndarray) -> np.ndarray | None:
        """The real sums that `for_leaves` would find on the same rows, if these tell."""
        return self.real(sums)


class _Outcomes(NamedTuple):
    """A weight or baseline that is absent is empty."""

    weight: np.ndarray
    baseline: np.ndarray
    centre: float
    largest_square: float
    keeps_raw: bool
    steps: tuple[float, ...]  # How many steps make 1 in each channel.
    outcome: np.ndarray  # Last, because its type varies: see `kernel`.

    def fill(self, start: int, stop: int, cells: np.ndarray) -> None:
        outcomes, weights = self.outcome[start:stop], self.weight[start:stop]
        baselines, centre = self.baseline[start:stop], self.centre
        weighted, centred = len(weights) > 0, len(baselines) > 0
        _, per_weight, per_sum, per_square = self.steps
        flat, width = cells.reshape(-1), len(self.steps)
        for i in range(len(outcomes)):
            y = (outcomes[i] - centre) - (baselines[i] if centred else 0.0)
            if cells.ndim == 1:
                flat[i] = (np.int64(np.rint(y * per_sum)) << COUNT_BITS) + 1
            else:
                w = weights[i] if weighted else 1.0
                flat[width * i + ROWS] = 1
                flat[width * i + WEIGHT] = np.int64(np.rint(w * per_weight))
                flat[width * i + SUM] = np.int64(np.rint(w * y * per_sum))
                flat[width * i + SQUARES] = np.int64(
                    np.rint(w * min(y * y, self.largest_square) * per_square)
                )
        for i in range(len(outcomes) if self.keeps_raw else 0):
            raw = (weights[i] if weighted else 1.0) * (outcomes[i] - centre)
            flat[width * i + RAW_SUM] = np.int64(np.rint(raw * per_sum))


@dataclass(frozen=True)
class OutcomeSums(Target):
    """1, w, w·y and w·y², with y a row's outcome less `centre` and any baseline."""

    units: tuple[float, ...]
    centre: float = 0.0
    uses_baseline: bool = False
    largest_square: float = math.inf  # One wild outcome must not round all the other squares to zero.
    exact_unit: float | None = None  # Set if the sums are coarse: the unit that they would have had.
    keeps_raw: bool = False  # Whether RAW_SUM replaces the squares.

    @classmethod
    def bounded(
        cls,
        n_rows: int,
        weight: float | None,
        reach: float,
        centre: float,
        uses_baseline: bool,
        wild: float = math.inf,
    ) -> Self:
        """For weights up to `weight` (None if there are none) and |y| up to `reach`. In the squares alone,
        a larger |y| than `wild` counts as that."""
        sums = (weight or 1) * reach, (weight or 1) * min(reach, wild) ** 2
        return cls(cls.from_largest(n_rows, weight, *sums).units, centre, uses_baseline, wild**2)

    @classmethod
    def from_largest(cls, n_rows: int, w: float | None, wy: float, wyy: float) -> Self:
        return cls(
            (1.0, 1.0 if w is None else unit_for(w, n_rows), unit_for(wy, n_rows), unit_for(wyy, n_rows))
        )

    def coarse(self, reach: float) -> Self:
        """Unweighted sums of 16-bit outcomes, with no squares: enough to choose splits, and packable."""
        unit = math.ldexp(1.0, math.frexp(reach)[1] - _COARSE_BITS)
        return replace(self, units=(1.0, 1.0, unit, 0.0), exact_unit=self.units[SUM])

    @property
    def counts(self) -> bool:
        return self == COUNTED

    @property
    def packs(self) -> bool:
        return self.exact_unit is not None

    def read(self, block: Block) -> Values:
        weight = _UNWEIGHTED if block.weight is None else block.weight
        baseline = block.baseline if self.uses_baseline and block.baseline is not None else _NO_BASELINE
        steps = tuple(1 / unit if unit else 0.0 for unit in self.units)
        return _Outcomes(
            weight, baseline, float(self.centre), self.largest_square, self.keeps_raw, steps, block.outcome
        )

    def for_leaves(self) -> Self:
        unit = self.exact_unit or self.units[SUM]
        return type(self)(
            (1.0, self.units[WEIGHT], unit, unit), self.centre, self.uses_baseline, keeps_raw=True
        )

    def as_leaf_sums(self, sums: np.ndarray) -> np.ndarray | None:
        return None if self.uses_baseline or self.packs else self.real(sums)[..., [ROWS, WEIGHT, SUM, SUM]]


COUNTED = OutcomeSums((1.0, 1.0, 1.0, 1.0))  # An unweighted binary outcome is exact in whole numbers.
