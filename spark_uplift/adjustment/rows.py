"""An experiment's rows while they are adjusted, and what each step leaves on them.

A step is a function from block to block. It may change `weight`, `baseline` and `outcome`, and lower a row's
overlap with a treatment, which is kept in `extra`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.cuts import BinProfile
from spark_uplift.bins.features import Feature
from spark_uplift.bins.layout import N_SHARD_KEYS
from spark_uplift.booster.losses import weights_of
from spark_uplift.booster.members import fold_of_bags
from spark_uplift.booster.stages import Layout
from spark_uplift.booster.terms import Terms
from spark_uplift.numerics.blas import one_blas_thread
from spark_uplift.numerics.statistics import ratio
from spark_uplift.numerics.threads import N_CORES
from spark_uplift.tables.snapshot import Snapshot
from spark_uplift.trees.routing import Ensemble

T = TypeVar("T")
Step = Callable[[Block], Block]
Fitter = Callable[[Block, Layout, Sequence[int]], list[Terms]]  # A model that leaves out each listed fold.

# A row's overlap with a treatment: it had no chance of it; it had, but no like rows got both that and the
# control; or like rows got both.
UNTRIED, UNMATCHED, COMPARED = np.arange(3, dtype=np.uint8)

_SHARD_BYTES = 640 << 20
_MOST_SHARDS = 4  # Every row is scored by the models of every shard.
_FOLDS_APART_ROWS = 200_000  # From here a fold's own held-out rows tell when to stop, so it can be a job.


def overlap_of(block: Block, n_arms: int) -> np.ndarray:
    """[treatment, row]"""
    if "overlap1" not in block.extra:
        return np.full((n_arms - 1, len(block)), COMPARED)
    return np.stack([block.extra[f"overlap{arm}"] for arm in range(1, n_arms)])


def comparable_arms(overlap: np.ndarray) -> np.ndarray:
    """[arm, row]: the treatments that are compared, and the control if any is."""
    compared = overlap == COMPARED
    return np.vstack([compared.any(axis=0), compared])


def balancing_factors(
    odds: np.ndarray, before: np.ndarray, after: np.ndarray, shares: np.ndarray, leans: bool
) -> np.ndarray:
    """Weights `[arm, case]` under which the arms in `after` have their `shares`.

    `odds` is how far each arm is over-represented, and `before` the part of the case in which it was
    comparable until now. If the weights `lean`, they are overlap weights, which favour the cases in which all
    arms were likely and so give the least variance. If not, they are inverse propensities.
    """
    shares = shares[:, None]
    inverse = ratio(after, odds)
    if leans:
        return inverse * ratio((after / shares).sum(axis=0), (inverse / shares).sum(axis=0))
    return inverse * ratio((before * shares * odds).sum(axis=0), (before * shares).sum(axis=0))


def reweighted(block: Block, factors: np.ndarray, overlap: np.ndarray) -> Block:
    """`overlap` can only lower what earlier steps found."""
    overlap = np.minimum(overlap, overlap_of(block, len(overlap) + 1))
    kept = comparable_arms(overlap)[block.arm, np.arange(len(block))]
    extra = block.extra | {f"overlap{arm}": own for arm, own in enumerate(overlap, 1)}
    return block.with_values(weight=weights_of(block) * factors * kept, extra=extra)


def cross_fitted(models: Sequence[Terms | Ensemble], block: Block) -> np.ndarray:
    """Scores [row, output] of a packed block, each by the model that left out the row's fold."""
    ends = np.searchsorted(fold_of_bags(len(models)).take(block.bag), np.arange(len(models) + 1))
    runs = zip(models, pairwise(ends), strict=True)
    return np.vstack([model.add_up(np.ascontiguousarray(block.bins[:, slice(*run)])) for model, run in runs])


def _after(steps: Sequence[Step], function: Callable[[Block], T], block: Block) -> T:
    for step in steps:
        block = step(block)
    return function(block)


def _unchanged(block: Block) -> Block:
    return block


class _FitJob(NamedTuple):
    fitter: Fitter
    prepare: Step
    keys: tuple[int, int]
    folds: Sequence[int]
    features: Sequence[Feature]
    profile: BinProfile
    n_workers: int

    def select(self, block: Block) -> Block:
        return self.prepare(block.in_shard_keys(*self.keys))

    @one_blas_thread()
    def run(self, blocks: list[Block]) -> list[Terms]:
        rows = Block.join(blocks)
        blocks.clear()
        rows = rows.in_canonical_order()
        return self.fitter(rows, Layout.of(rows, self.features, self.profile, self.n_workers), self.folds)


@dataclass(frozen=True)
class Rows:
    """A snapshot, the steps that are still to be written into it, and a sample that has had them all."""

    snapshot: Snapshot
    sample: Block  # In canonical order.
    steps: tuple[Step, ...] = ()

    @classmethod
    def of(cls, snapshot: Snapshot, n_sampled: int) -> Self:
        select = partial(Block.in_shard_keys, first=0, stop=-(-N_SHARD_KEYS * n_sampled // snapshot.n_rows))
        return cls(snapshot, snapshot.collect(select, "sampling rows to adjust with").in_canonical_order())

    def then(self, step: Step) -> Self:
        return replace(self, sample=step(self.sample), steps=(*self.steps, step))

    def reduce(self, summarise: Callable[[Block], T], merge: Callable[[T, T], T], purpose: str) -> T:
        return self.snapshot.reduce(partial(_after, self.steps, summarise), merge, purpose)

    def written(self, last: Step = _unchanged, **options: Any) -> Snapshot:
        """The snapshot with the steps applied, and then `last`. `options` are those of `Snapshot.rewritten`."""
        return self.snapshot.rewritten(partial(_after, self.steps, last), "adjusting the rows", **options)

    def settled(self) -> Self:
        """So that later passes do not repeat the steps."""
        return type(self)(self.written(), self.sample) if self.steps else self

    def fit(self, fitter: Fitter, prepare: Step, n_folds: int, layout: Layout, purpose: str) -> list[Terms]:
        """Fit where the rows are, on as many as a few tasks hold, and average. The rows must be settled."""
        n_rows = self.snapshot.n_rows
        n_shards = -(-n_rows * (4 * len(layout.features) + 120) // _SHARD_BYTES)
        n_shards = min(n_shards, N_SHARD_KEYS)
        ends = [N_SHARD_KEYS * shard // n_shards for shard in range(min(n_shards, _MOST_SHARDS) + 1)]
        folds = [[fold] for fold in range(n_folds)] if n_rows > _FOLDS_APART_ROWS else [list(range(n_folds))]
        n_workers = 1 if self.snapshot.remote or len(folds) > 1 else N_CORES
        jobs = [
            _FitJob(fitter, prepare, keys, own, layout.features, layout.profile, n_workers)
            for keys in pairwise(ends)
            for own in folds
        ]
        models = [model for found in self.snapshot.gather(jobs, purpose) for model in found]
        return [Terms.mean(models[fold::n_folds]) for fold in range(n_folds)]
