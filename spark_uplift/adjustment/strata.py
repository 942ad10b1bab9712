"""Fixed effects for a column with any number of levels: the arms are balanced exactly within each level.

Every row counts towards its own level's sums. Cross-fitted or shrunken ones leave a bias where levels are small.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_uplift.adjustment.propensities import FEWEST_MISSED
from spark_uplift.adjustment.rows import (
    COMPARED,
    UNMATCHED,
    UNTRIED,
    Rows,
    balancing_factors,
    comparable_arms,
    overlap_of,
    reweighted,
)
from spark_uplift.bins.blocks import Block
from spark_uplift.booster.losses import weights_of
from spark_uplift.booster.members import fold_of_bags
from spark_uplift.errors import InputError
from spark_uplift.numerics.hashes import hash_of
from spark_uplift.numerics.statistics import ratio
from spark_uplift.numerics.sums import addable, sums_by

CROSSED = "levels"  # In `extra`: the hash of several columns' levels together.

_N_FOLDS = 8
_CONFOUNDING_DEVIATE = 3.3
_MOST_ABSORBED = 0.5  # A level with several arms has at least two units.
_SURVEYED_VALUES = 4_000_000
_MOST_CELLS = 20_000_000  # Levels times arms.


class Bounds(NamedTuple):
    """What keeps sums over all rows exact, and so the same in any order."""

    n_rows: int
    weight: float
    centre: float
    reach: float  # Of an outcome from the centre and its baseline.

    def terms(self, block: Block) -> list[np.ndarray]:
        """Each row's weight and weighted residual."""
        residuals = block.residuals(self.centre)
        weights = weights_of(block)
        return [
            addable(weights, self.weight, self.n_rows),
            addable(weights * residuals, self.weight * self.reach, self.n_rows),
        ]


class LevelSums(NamedTuple):
    keys: np.ndarray  # Hashes of the levels, ascending.
    sums: np.ndarray  # [level, ...]
    largest_weight: float

    @classmethod
    def of(cls, keys: np.ndarray, block: Block, add: Callable[[np.ndarray, int], np.ndarray]) -> Self:
        """`add` sums the block's rows by their level's number."""
        levels = pc.dictionary_encode(pa.array(keys))
        order = np.argsort(distinct := levels.dictionary.to_numpy())
        sums = add(levels.indices.to_numpy(), len(distinct))
        return cls(distinct[order], sums[order], float(weights_of(block).max()))

    def plus(self, other: Self, most: int | None) -> Self:
        """Of the `most` levels with the lowest keys, which are a random sample of whole levels."""
        keys = np.union1d(self.keys, other.keys)[:most]
        sums = np.zeros((len(keys), *self.sums.shape[1:]))
        for part in (self, other):
            kept = np.searchsorted(part.keys, keys[-1], "right")
            sums[np.searchsorted(keys, part.keys[:kept])] += part.sums[:kept]
        return type(self)(keys, sums, max(self.largest_weight, other.largest_weight))


def _positions(keys: np.ndarray, among: np.ndarray) -> np.ndarray:
    return pc.index_in(pa.array(keys), pa.array(among)).to_numpy()


def with_crossed_levels(keys: list[str], block: Block) -> Block:
    return block.with_values(extra=block.extra | {CROSSED: hash_of(*(block.extra[key] for key in keys))})


def _by_fold(key: str, bounds: Bounds, n_arms: int, most: int, block: Block) -> LevelSums:
    if len(block) > most and len(distinct := np.unique(block.extra[key])) > most:
        block = block.take(np.flatnonzero(block.extra[key] < distinct[most]))
    cell = fold_of_bags(_N_FOLDS).take(block.bag) * n_arms + block.arm
    return LevelSums.of(
        block.extra[key],
        block,
        partial(sums_by, terms=bounds.terms(block), group=cell, n_groups=_N_FOLDS * n_arms),
    )


class LevelEvidence(NamedTuple):
    """These come from pairs of rows in different folds, and so count ids rather than rows."""

    leverage: float  # One over the units in a level: the share of the information that fixed effects use up.
    absorbed: float  # The same among the levels that have several arms, which are the ones that count.
    lone: float  # The share of the levels that lie in a single fold, as those with one unit do.
    evidence: float  # A normal deviate: whether a level's arms go with its other rows' arms or outcomes.

    @property
    def confounds(self) -> bool:
        return self.evidence > _CONFOUNDING_DEVIATE

    @classmethod
    def of(cls, rows: Rows, key: str, bounds: Bounds, n_arms: int) -> Self:
        most = _SURVEYED_VALUES // (2 * _N_FOLDS * n_arms)
        found = rows.reduce(
            partial(_by_fold, key, bounds, n_arms, most),
            partial(LevelSums.plus, most=most),
            "surveying the levels",
        )
        sums = found.sums[:most].reshape(-1, _N_FOLDS, n_arms, 2)
        weights, sizes = sums[..., 0].sum(axis=2), sums[..., 0].sum(axis=(1, 2))
        squares = ratio((weights**2).sum(axis=1), sizes)

        def leverage(levels: np.ndarray) -> float:
            concentration = ratio(squares[levels].sum(), sizes[levels].sum())
            return max(float(_N_FOLDS * concentration - 1) / (_N_FOLDS - 1), 0.0)

        by_arm, totals = sums.sum(axis=(0, 1)).T
        excess = sums[..., 0] - weights[..., None] * by_arm / by_arm.sum()
        residuals = (sums[..., 1] - sums[..., 0] * ratio(totals, by_arm)).sum(axis=2, keepdims=True)

        def across_folds(other: np.ndarray) -> np.ndarray:
            return ratio((excess * (other.sum(axis=1, keepdims=True) - other)).sum(axis=1), sizes[:, None])

        products = np.column_stack([across_folds(excess).sum(axis=1), across_folds(residuals)])
        # Blocking makes the first negative, and is no confounding. The others allow for their number.
        of_arms, *of_outcomes = ratio(products.sum(axis=0), np.sqrt((products**2).sum(axis=0)))
        evidence = max(of_arms, np.sqrt(max(np.square(of_outcomes).max() - 2 * np.log(n_arms - 1), 0)))
        lone = float(np.mean(np.count_nonzero(weights[sizes > 0], axis=1) == 1))
        mixed = np.count_nonzero(sums[..., 0].sum(axis=1), axis=1) > 1
        return cls(leverage(sizes > 0), min(leverage(mixed), _MOST_ABSORBED), lone, float(evidence))


def _by_arm(key: str, bounds: Bounds, n_arms: int, block: Block) -> LevelSums:
    """[level, arm, (weight, residual, rows, weight of the control's rows that the arm is compared with)]"""
    terms, compared = bounds.terms(block), comparable_arms(overlap_of(block, n_arms)) & (block.arm == 0)

    def add(level: np.ndarray, n_levels: int) -> np.ndarray:
        own = sums_by(level, n_levels, [*terms, np.ones(len(block))], block.arm, n_arms)
        return np.dstack([own, sums_by(level, n_levels, compared * terms[0])])

    return LevelSums.of(block.extra[key], block, add)


def _within_limit(column: str, first: LevelSums, second: LevelSums) -> LevelSums:
    most = _MOST_CELLS // first.sums.shape[1]
    if len((both := first.plus(second, most + 1)).keys) > most:
        raise InputError(
            f"Column {column!r} has more than the limit of {most:,} levels to adjust for. Group them."
        )
    return both


@dataclass(frozen=True)
class Strata:
    """The step that balances the arms within each level, and takes the level's mean residual off."""

    key: str
    keys: np.ndarray
    factors: np.ndarray  # [arm, level]
    overlap: np.ndarray  # [treatment, level]
    means: np.ndarray  # [level]
    largest_weight: float  # After the step.

    @classmethod
    def of(cls, rows: Rows, key: str, column: str, bounds: Bounds, shares: np.ndarray, leans: bool) -> Self:
        found = rows.reduce(
            partial(_by_arm, key, bounds, len(shares)), partial(_within_limit, column), "balancing the levels"
        )
        weights, residuals, counts, matched = found.sums.T  # [arm, level]
        odds = ratio(weights / shares[:, None], matched / shares[0])
        missed = (counts == 0) & (shares[:, None] * counts.sum(axis=0) >= FEWEST_MISSED)
        # A level whose rows have no weight says nothing of overlap.
        overlap = np.where((odds > 0) | ~weights.any(axis=0), COMPARED, np.where(missed, UNTRIED, UNMATCHED))[
            1:
        ]
        before = np.where(weights[0] > 0, ratio(matched, weights[0]), 0)
        factors = balancing_factors(odds, before, comparable_arms(overlap) & (odds > 0), shares, leans)
        totals, sizes = (factors * residuals).sum(axis=0), (factors * weights).sum(axis=0)
        means = ratio(totals - sizes * ratio(totals.sum(), sizes.sum()), sizes)
        return cls(key, found.keys, factors, overlap, means, found.largest_weight * factors.max())

    def __call__(self, block: Block) -> Block:
        level = _positions(block.extra[self.key], self.keys)
        if block.baseline is not None:
            block = block.with_values(baseline=(block.baseline + self.means[level]).astype(np.float32))
        return reweighted(block, self.factors[block.arm, level], self.overlap[:, level])


def _patterns(block: Block, n_arms: int) -> np.ndarray:
    return hash_of(*np.packbits(overlap_of(block, n_arms) == COMPARED, axis=0))


def _controls_by_pattern(bounds: Bounds, n_arms: int, block: Block) -> LevelSums:
    terms = [term * (block.arm == 0) for term in bounds.terms(block)]
    return LevelSums.of(_patterns(block, n_arms), block, partial(sums_by, terms=terms))


@dataclass(frozen=True)
class CommonControl:
    """The step that gives the control one mean residual, whichever treatments its rows could have had.

    A node's sums pool the control's rows, and after this a treatment that ran in only some of them is still
    measured against those.
    """

    n_arms: int
    keys: np.ndarray
    means: np.ndarray

    @classmethod
    def of(cls, rows: Rows, bounds: Bounds, n_arms: int) -> Self:
        found = rows.reduce(
            partial(_controls_by_pattern, bounds, n_arms),
            partial(LevelSums.plus, most=None),
            "matching the control",
        )
        weights, totals = found.sums.T
        return cls(n_arms, found.keys, ratio(totals - weights * totals.sum() / weights.sum(), weights))

    def __call__(self, block: Block) -> Block:
        means = self.means[_positions(_patterns(block, self.n_arms), self.keys)]
        return block.with_values(baseline=(block.baseline + means).astype(np.float32))
