"""From a scanned experiment to a snapshot of binned, labelled blocks.

The table is read three times: the scan, a sample that sets the bins (up to three tries, if most rows are
copies), and the pass that bins every row. All that follows comes from the snapshot that the last one makes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from spark_uplift.bins.bags import labelled_by_content, labelled_by_id, with_copies_numbered
from spark_uplift.bins.blocks import Block, repacked
from spark_uplift.bins.cuts import BinProfile, learn_bins, profile_bins
from spark_uplift.bins.features import Binner, Feature, InputColumn, feature_values
from spark_uplift.bins.grids import bins_by_code, choose_grids
from spark_uplift.bins.id_correlations import IdCorrelations
from spark_uplift.bins.layout import OTHER_BIN
from spark_uplift.errors import SOURCE_CHANGED, InputError
from spark_uplift.experiment.sample import Sample
from spark_uplift.experiment.scan import Experiment
from spark_uplift.numerics.hashes import hash_of
from spark_uplift.tables.arrow.values import filled
from spark_uplift.tables.arrow.xxhash import fold
from spark_uplift.tables.expressions import Expression, Flag, Grid, Plain
from spark_uplift.tables.progress import Progress
from spark_uplift.tables.snapshot import LocalSnapshot, Recipe, Snapshot
from spark_uplift.tables.table import Batch, Table

_SLACK = 1.5  # How far a source may outgrow its scan before the fixed-point sums could overflow.
_FEW_VALUES = 10
_MOST_POOLED = 0.005
_PROBE_ROWS = 20_000
_BYTES_BESIDE_FEATURES = 12

Extras = Callable[[Batch], dict[str, np.ndarray]]  # Further values for each row.


def _levelled(facts: Experiment, binner: Binner, bins: np.ndarray, copies: np.ndarray) -> tuple[int, ...]:
    """adjust_cols, and the features that have more levels than bins."""
    pooled = {
        feature.column
        for feature, own in zip(binner.features, bins, strict=True)
        if feature.categorical
        and feature.kind != "array"
        and copies @ (own == OTHER_BIN) > _MOST_POOLED * copies.sum()
    }
    given = len(facts.columns) - facts.n_adjusting
    return tuple(i for i, column in enumerate(facts.columns) if i >= given or column.name in pooled)


def _level_hashes(column: InputColumn, array: pa.Array) -> np.ndarray:
    (values,) = feature_values([column], [array])
    if pa.types.is_dictionary(values.type):
        return filled(pa.array(_level_hashes(column, values.dictionary)).take(values.indices), 0)
    return fold(np.zeros(len(values), np.uint64), values, skip_nan=True)


@dataclass(frozen=True)
class Intake:
    """Turns batches of an experiment's reads into blocks. It travels to the executors."""

    facts: Experiment
    binner: Binner
    profile: BinProfile
    centre: float
    spread: float  # A usual distance from the centre, among the outcomes that differ from it.
    seed: int
    correlations: IdCorrelations
    levelled: tuple[int, ...] = ()  # The columns whose every level counts. Each has its hash in `extra`.
    repetitive: bool = False  # Whether many rows repeat others exactly, id and all.
    grids: dict[int, tuple[Grid, Feature]] = field(default_factory=dict)

    @classmethod
    def learn(
        cls, facts: Experiment, sample: Sample, max_bins: int, seed: int, adjusts: bool = False
    ) -> tuple[Self, np.ndarray]:
        """Also returns the sample's bins. `adjusts` says whether the arms will be balanced within levels."""
        arrays = sample.rows.columns[: len(facts.columns)]
        binner = learn_bins(
            [InputColumn(*column) for column in facts.columns], arrays, sample.copies, max_bins
        )
        bins = binner.bin(arrays)
        # The median keeps the spread's digits whatever the mean is, and no outlier moves it.
        outcomes = np.sort(sample.rows["outcome"].to_numpy())
        centre = 0.0 if facts.binary else float(outcomes[len(outcomes) // 2])
        distances = np.abs(outcomes[outcomes != centre] - centre)
        spread = (
            np.quantile(distances, 0.75) if len(distances) > _FEW_VALUES else facts.highest - facts.lowest
        )
        levelled = _levelled(facts, binner, bins, sample.copies) if adjusts else ()
        grids = {} if sample.whole else choose_grids(binner, sample.rows, len(facts.arms))
        grids = {position: grid for position, grid in grids.items() if position not in levelled}
        correlations = IdCorrelations.of(sample, bins, facts.n_rows)
        profile = profile_bins(binner, bins, sample.copies)
        profile = profile.with_inflation(correlations.inflation(correlations.arm, correlations.outcome))
        more = correlations, levelled, sample.repetitive, grids
        return cls(facts, binner, profile, centre, float(spread), seed, *more), bins

    def features_alone(self) -> Self:
        """For rows that are already in blocks, once the bins of adjust_cols have been dropped."""
        kept = slice(-self.facts.n_adjusting or None)
        return replace(
            self,
            facts=replace(self.facts, columns=self.facts.columns[kept], n_adjusting=0),
            binner=Binner(self.binner.columns[kept], self.binner.features[kept]),
            profile=BinProfile(*(values[kept] for values in self.profile)),
        )

    def within(self, limits: tuple[float, float]) -> Self:
        """For rows whose outcomes have been capped."""
        return replace(self, facts=replace(self.facts, lowest=limits[0], highest=limits[1]))

    @classmethod
    def without_features(cls, facts: Experiment) -> Self:
        reads = dict(list(facts.reads.items())[len(facts.columns) :])
        profile = BinProfile(*np.empty((4, 0), np.int64))
        facts, unknown = (
            replace(facts, columns=(), reads=reads, n_adjusting=0),
            IdCorrelations(0, 0, 0, np.empty(0)),
        )
        return cls(facts, Binner((), ()), profile, facts.lowest, 0.0, 0, unknown)

    @property
    def has_id(self) -> bool:
        return "id" in self.facts.reads

    @property
    def _uses_overlap_weights(self) -> bool:
        return len(self.facts.arms) == 2 and self.facts.propensities_complete

    @property
    def largest_weight(self) -> float | None:
        facts, shares = self.facts, self.facts.shares
        if facts.least_propensity is None:
            return facts.largest_weight
        factor = 1 / shares.min() if self._uses_overlap_weights else shares.max() / facts.least_propensity
        return (facts.largest_weight or 1.0) * factor

    @property
    def reach(self) -> float:
        """A bound on an outcome's distance from the centre, or from any baseline."""
        return 1.0 if self.facts.binary else self.facts.highest - self.facts.lowest

    @cached_property
    def _lookups(self) -> dict[int, np.ndarray]:
        return {position: bins_by_code(*pair) for position, pair in self.grids.items()}

    def _weights(self, values: dict[str, np.ndarray]) -> np.ndarray | None:
        weight = np.array(values["weight"]) if "weight" in values else None
        if self.facts.least_propensity is None:
            return weight
        # Either way, the weighted rows look like an experiment that gave each arm its overall share.
        propensity, share = values["propensity"], self.facts.shares[values["arm"]]
        balancing = (1 - propensity) / (1 - share) if self._uses_overlap_weights else share / propensity
        return balancing if weight is None else weight * balancing

    def _require_as_scanned(self, values: dict[str, np.ndarray], weight: np.ndarray | None) -> None:
        if self.facts.binary:
            valid = ((values["outcome"] == 0) | (values["outcome"] == 1)).all()
        else:
            valid = np.abs(values["outcome"] - self.centre).max() <= _SLACK * self.reach
        if weight is not None:
            valid &= weight.min() >= 0 and weight.max() <= _SLACK * (self.largest_weight or 0)
        if "propensity" in values:
            valid &= values["propensity"].min() > 0 and values["propensity"].max() < 1
        if not valid or values["arm"].min() < 0:
            raise InputError(SOURCE_CHANGED)

    def block(self, extras: Extras | None, batch: Mapping[str, Any]) -> Block:
        names, n_columns = list(self.facts.reads), len(self.binner.columns)
        values = {name: np.asarray(batch[name]) for name in names[n_columns:]}
        self._require_as_scanned(values, weight := self._weights(values))
        arrays = [batch[name] for name in names[:n_columns]]
        levels = {f"level{i}": _level_hashes(self.binner.columns[i], arrays[i]) for i in self.levelled}
        for position, lookup in self._lookups.items():
            arrays[position] = lookup.take(np.asarray(arrays[position]))
        block = Block.unlabelled(
            values["arm"],
            values["outcome"].astype(np.uint8 if self.facts.binary else np.float64),
            bins=self.binner.bin(arrays) if arrays else None,
            weight=weight,
            extra=levels | (extras(dict(batch)) if extras else {}),
        )
        return labelled_by_id(block, values["id"], self.seed) if self.has_id else labelled_by_content(block)

    def load(
        self,
        table: Table,
        progress: Progress,
        sample: Sample | None = None,
        more: Mapping[str, Expression] | None = None,
        extras: Extras | None = None,
        **options: Any,
    ) -> Snapshot:
        """`extras` may use `more` reads. `options` are the Recipe's. A whole `sample` spares reading again."""
        facts, make = self.facts, partial(self.block, extras)
        row_bytes = facts.n_features + _BYTES_BESIDE_FEATURES + 8 * (len(more or ()) + len(self.levelled))
        if facts.columns:  # Without features there are no samples to draw, and no order to keep.
            numbered = partial(with_copies_numbered, seed=self.seed, keep_buckets=self.has_id)
            options["number"] = numbered if self.repetitive or not self.has_id else None
            options["pack"] = partial(repacked, dominant=self.profile.dominant)
        recipe = Recipe(make, facts.n_rows, facts.n_rows * row_bytes, repetitive=self.repetitive, **options)
        progress.report("reading the rows")
        if sample and sample.whole and not more and not (table.remote and recipe.execution == "cluster"):
            batch = {name: sample.rows[name].combine_chunks() for name in facts.reads}
            snapshot: Snapshot = LocalSnapshot.of([make(batch)], recipe, progress.report)
        else:
            reads = {
                k: replace(v, encoded=True) if isinstance(v, Plain) else v for k, v in facts.reads.items()
            }
            reads |= {f"c{position}": grid for position, (grid, _) in self.grids.items()}
            reads |= {"outcome": Flag(reads["outcome"])} if facts.binary else {}
            snapshot = table.snapshot({**reads, **(more or {})}, recipe, progress)
        if not facts.n_rows / _SLACK <= snapshot.n_rows <= facts.n_rows * _SLACK:
            raise InputError(SOURCE_CHANGED)
        return snapshot


def typical_rows(bins: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Rows drawn in proportion to their copies, in a random order that the sample's order does not affect."""
    zeros = np.zeros(bins.shape[1], np.uint8)
    order = np.argsort(Block.unlabelled(zeros, zeros, bins=bins).content_hashes())
    ends = np.cumsum(copies[order])
    draws = hash_of(np.arange(_PROBE_ROWS)) % np.uint64(ends[-1])
    return np.ascontiguousarray(bins[:, order[np.searchsorted(ends, draws.astype(np.int64), "right")]])
