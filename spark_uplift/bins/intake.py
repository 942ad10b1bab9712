"""Checked columns in, labelled blocks out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from spark_uplift.bins.bags import CopyNumberer, labelled_by_content, labelled_by_id
from spark_uplift.bins.blocks import Block, repacked
from spark_uplift.bins.cuts import BinProfile, learn_bins, profile_bins
from spark_uplift.bins.features import Binner, InputColumn
from spark_uplift.errors import SOURCE_CHANGED, InputError
from spark_uplift.numerics.hashes import hash_of
from spark_uplift.settings import ForestSettings, Settings
from spark_uplift.trees.cells import COUNTED, Target
from spark_uplift.trees.criteria import FREE_LEVELS

_RAW_BYTES = 3 << 20
_SLACK = 1.5  # How far a source may outgrow its scan before the fixed-point sums could overflow.
_FEW_VALUES = 10
_COARSE_RANGE = 200  # In spreads, as is the next.
_WILD = 1000
_PROBE_ROWS = 20_000

Columns = dict[str, Any]  # Arrow or numpy arrays.


@dataclass(frozen=True)
class Facts:
    """What a scan of the experiment's columns found."""

    arms: tuple[str, ...]
    rows: tuple[int, ...]
    mean_outcomes: tuple[float, ...]
    binary: bool
    lowest: float
    highest: float
    largest_weight: float | None = None
    least_propensity: float | None = None
    # Whether the given propensities of the arms present add up to one. If so and there are two arms,
    # a row's propensity also gives the other arm's.
    propensities_complete: bool = False

    @property
    def n_rows(self) -> int:
        return sum(self.rows)

    @property
    def shares(self) -> np.ndarray:
        return np.array(self.rows) / self.n_rows


def grouped_batches(
    batches: Iterable[pa.RecordBatch], least_bytes: int = _RAW_BYTES
) -> Iterator[list[pa.RecordBatch]]:
    """Raw rows are held only until there are enough to work on efficiently."""
    held: list[pa.RecordBatch] = []
    n_bytes = 0
    for batch in batches:
        if len(batch):
            held.append(batch)
            n_bytes += batch.get_total_buffer_size()
        if n_bytes >= least_bytes:
            yield held
            held, n_bytes = [], 0
    if held:
        yield held


@dataclass(frozen=True)
class Intake:
    """Reads tables whose first columns are the features, followed by `arm` (an index), `outcome`, and any
    of `weight`, `propensity` and `id` (a hash)."""

    facts: Facts
    binner: Binner
    profile: BinProfile
    centre: float
    spread: float  # A usual distance from the centre, among the outcomes that differ from it.
    seed: int
    has_id: bool
    coarse: bool  # Whether splits may be chosen from coarse sums.
    numbers_copies: bool  # Whether the blocks must still pass through a CopyNumberer.

    @classmethod
    def learn(
        cls, facts: Facts, columns: list[InputColumn], sample: pa.Table, settings: Settings, repetitive: bool
    ) -> tuple[Self, np.ndarray]:
        """Also returns the bins of some typical rows. The sample may have a column `copies`.

        `repetitive` says that many rows repeat others exactly, id and all.
        """
        if not len(sample):
            raise InputError(SOURCE_CHANGED)
        copies = (
            sample["copies"].to_numpy() if "copies" in sample.column_names else np.ones(len(sample), np.int64)
        )
        arrays = sample.columns[: len(columns)]
        binner = learn_bins(columns, arrays, copies, settings.max_bins)
        bins = binner.bin(arrays)
        # The median keeps the spread's digits whatever the mean is, and no outlier moves it.
        outcomes = np.sort(sample["outcome"].to_numpy())
        centre = 0.0 if facts.binary else float(outcomes[len(outcomes) // 2])
        has_id, profile = settings.id_col is not None, profile_bins(binner, bins, copies)
        distances = np.abs(outcomes[outcomes != centre] - centre)
        spread = (
            float(np.quantile(distances, 0.75))
            if len(distances) > _FEW_VALUES
            else facts.highest - facts.lowest
        )
        # A causal forest needs squares only to penalise sorting many levels, and 16 bits hold the outcome
        # unless an outlier stretches its range.
        coarse = isinstance(settings, ForestSettings) and settings.criterion == "causal"
        coarse &= bool(spread * _COARSE_RANGE > facts.highest - facts.lowest)
        coarse &= not (profile.categorical & (profile.n_bins > FREE_LEVELS + 1)).any()
        intake = cls(
            facts,
            binner,
            profile,
            centre,
            spread,
            settings.seed,
            has_id,
            coarse,
            repetitive or not has_id,
        )
        return intake, _typical_rows(bins, copies)

    @property
    def _uses_overlap_weights(self) -> bool:
        return len(self.facts.arms) == 2 and self.facts.propensities_complete

    @property
    def largest_weight(self) -> float | None:
        facts = self.facts
        if facts.least_propensity is None:
            return facts.largest_weight
        factor = (
            1 / facts.shares.min()
            if self._uses_overlap_weights
            else facts.shares.max() / facts.least_propensity
        )
        return (facts.largest_weight or 1.0) * factor

    @property
    def reach(self) -> float:
        """A bound on an outcome's distance from the centre, or from any baseline."""
        return 1.0 if self.facts.binary else self.facts.highest - self.facts.lowest

    def target_for(self, largest_weight: float | None, uses_baseline: bool) -> Target:
        if self.facts.binary and largest_weight is None and not uses_baseline:
            return COUNTED
        n_rows, wild = self.facts.n_rows, float(_WILD * self.spread)
        target = Target.bounded(n_rows, largest_weight, self.reach, self.centre, uses_baseline, wild)
        return target.coarse(self.reach) if self.coarse and largest_weight is None else target

    @property
    def target(self) -> Target:
        return self.target_for(self.largest_weight, uses_baseline=False)

    def _weights(self, table: Columns, arm: np.ndarray) -> np.ndarray | None:
        weight = np.array(table["weight"]) if "weight" in table else None
        if "propensity" not in table:
            return weight
        # Either way, the weighted rows look like an experiment that gave each arm its overall share.
        propensity, share = np.asarray(table["propensity"]), self.facts.shares[arm]
        balancing = (1 - propensity) / (1 - share) if self._uses_overlap_weights else share / propensity
        return balancing if weight is None else weight * balancing

    def _require_as_scanned(self, arm: np.ndarray, outcome: np.ndarray, weight: np.ndarray | None) -> None:
        if self.facts.binary:
            valid = ((outcome == 0) | (outcome == 1)).all()
        else:
            valid = np.abs(outcome - self.centre).max() <= _SLACK * self.reach
        if weight is not None:
            valid &= weight.min() >= 0 and weight.max() <= _SLACK * (self.largest_weight or 0)
        if not valid or arm.min() < 0:
            raise InputError(SOURCE_CHANGED)

    def require_rows(self, n_rows: int) -> None:
        if not self.facts.n_rows / _SLACK <= n_rows <= self.facts.n_rows * _SLACK:
            raise InputError(SOURCE_CHANGED)

    def block(self, table: Columns) -> Block:
        arm, outcome = np.asarray(table["arm"]), np.asarray(table["outcome"])
        weight = self._weights(table, arm)
        self._require_as_scanned(arm, outcome, weight)
        bins = self.binner.bin(list(table.values())[: len(self.binner.columns)])
        outcome = outcome.astype(np.uint8 if self.facts.binary else np.float64)
        labels = np.zeros(len(arm), np.uint8), np.zeros(len(arm), np.uint16)
        block = Block(bins, arm.astype(np.uint8), outcome, *labels, weight=weight)
        return (
            labelled_by_id(block, np.asarray(table["id"]), self.seed)
            if self.has_id
            else labelled_by_content(block)
        )

    def blocks(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Block]:
        tables = map(pa.Table.from_batches, grouped_batches(batches))
        return (self.block(dict(zip(table.column_names, table.columns, strict=True))) for table in tables)

    def finished(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Labelled and packed. `blocks` must hold every copy of each of its rows."""
        if self.numbers_copies:
            blocks = map(CopyNumberer(self.seed, keep_buckets=self.has_id).label, blocks)
        return repacked(blocks, self.profile.dominant)


def _typical_rows(bins: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Rows drawn in proportion to their copies, in a random order that the sample's order does not affect."""
    zeros = np.zeros(bins.shape[1], np.uint8)
    order = np.argsort(Block(bins, zeros, zeros, zeros, zeros).content_hashes())
    ends = np.cumsum(copies[order])
    draws = hash_of(np.arange(_PROBE_ROWS)) % np.uint64(ends[-1])
    return np.ascontiguousarray(bins[:, order[np.searchsorted(ends, draws.astype(np.int64), "right")]])
