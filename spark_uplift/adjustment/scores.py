"""Doubly robust scores: for each row, a noisy value whose mean at its features is a treatment's effect.

An arm's score is its expected outcome, plus the row's residual over its propensity if the row got that arm
(augmented inverse propensity weighting). The stage gives the propensities and a baseline for all the arms.
Each arm's departure from that baseline is cross-fitted here.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from spark_uplift.adjustment import notes
from spark_uplift.adjustment.baselines import fit_baseline, quick_boost
from spark_uplift.adjustment.rows import COMPARED, Rows, Step, cross_fitted, overlap_of
from spark_uplift.adjustment.stage import TAME_SPREADS, Adjustment, blinded
from spark_uplift.bins.blocks import Block
from spark_uplift.bins.intake import Extras, Intake
from spark_uplift.booster.curves import constant_ensemble
from spark_uplift.booster.losses import weights_of
from spark_uplift.booster.members import fold_of_bags
from spark_uplift.booster.outcomes import OutcomeScale
from spark_uplift.booster.stages import Layout
from spark_uplift.experiment.sample import draw_sample
from spark_uplift.experiment.scan import Experiment
from spark_uplift.numerics.blas import one_blas_thread
from spark_uplift.numerics.statistics import ratio
from spark_uplift.numerics.threads import N_CORES
from spark_uplift.settings import Roles, Settings, require_adjusting
from spark_uplift.tables.expressions import Expression
from spark_uplift.tables.progress import Progress
from spark_uplift.tables.snapshot import Snapshot
from spark_uplift.tables.table import Batch, Table
from spark_uplift.trees.estimands import ArmMeans
from spark_uplift.trees.routing import Ensemble
from spark_uplift.trees.source import Source, bag_tally

_FEWEST_ARM_ROWS = 100
_SAMPLE_ROWS = 300_000


def population(block: Block) -> np.ndarray:
    """The rows' weights as the user gave them."""
    return block.extra["population"] if "population" in block.extra else np.ones(len(block))


def given_weights(more: Extras | None, batch: Batch) -> dict[str, np.ndarray]:
    """The extras that `population` reads, and any `more`."""
    own = {"population": np.array(batch["weight"])} if "weight" in batch else {}
    return own | (more(batch) if more else {})


@dataclass(frozen=True)
class _Recorded(Rows):
    """Keeps the steps that are already in the snapshot, so that a row can take them all again."""

    earlier: tuple[Step, ...] = ()

    def settled(self) -> Self:
        return replace(super().settled(), earlier=(*self.earlier, *self.steps))


@dataclass(frozen=True)
class Balanced:
    """An experiment's rows with inverse propensity weights and, given features, a baseline."""

    intake: Intake
    loaded: Snapshot  # Not to be used if there is a stage.
    shares: np.ndarray
    stage: Adjustment | None

    @classmethod
    @one_blas_thread()
    def of(
        cls,
        table: Table,
        facts: Experiment,
        roles: Roles,
        progress: Progress,
        adjust: bool = True,
        max_bins: int = Settings.max_bins,
        seed: int = Settings.seed,
        more: Mapping[str, Expression] | None = None,
        extras: Extras | None = None,
        **options: Any,
    ) -> Self:
        """`more`, `extras` and `options` are those of `Intake.load`."""
        require_adjusting(roles, adjust)
        facts = replace(facts, propensities_complete=False)  # Or the intake would give overlap weights.
        options |= {"more": more, "extras": partial(given_weights, extras)}
        if not facts.columns:
            intake = Intake.without_features(facts)
            return cls(intake, intake.load(table, progress, **options), facts.shares, None)
        sample = draw_sample(table, facts)
        intake, _ = Intake.learn(facts, sample, max_bins, seed, adjust and not roles.propensity_col)
        target = ArmMeans().target(intake, intake.largest_weight, False)
        loaded = intake.load(table, progress, sample, tally=bag_tally(target, len(facts.arms)), **options)
        source = Source(loaded, intake.profile, target)
        if stage := Adjustment.begin(source, intake, roles, leans=False) if adjust else None:
            stage.rows = _Recorded(stage.rows.snapshot, stage.rows.sample)
            stage.balance(seed)
            stage.remove_baseline(seed)
            stage.finish()
        elif facts.n_adjusting:
            raise notes.too_small_for(roles)
        return cls(intake, loaded, source.census.shares, stage)

    @property
    def rows(self) -> Rows:
        """Without a stage, its sample is drawn now, which needs features."""
        return self.stage.rows if self.stage else Rows.of(self.loaded, _SAMPLE_ROWS)

    @property
    def steps(self) -> tuple[Step, ...]:
        """All that lead from a block as it was loaded."""
        rows: Any = self.stage and self.stage.rows
        return (*rows.earlier, *rows.steps) if rows else ()

    @property
    def inflation(self) -> float:
        """Of a variance, for what fixed effects have fitted."""
        return 1 / (1 - self.stage.absorbed) if self.stage else 1.0

    def overlap_notes(self) -> Iterator[str]:
        return notes.left_out(self.stage, 1 - self.stage.compared.mean(axis=1)) if self.stage else iter(())


def _departures(balanced: Balanced, sample: Block, seed: int) -> Iterator[list[Ensemble]]:
    """By arm and fold: a model of the arm's residuals."""
    intake, stage = balanced.intake, balanced.stage
    rows = blinded(stage.small_strata if stage else [], sample)
    rows = rows.with_values(outcome=sample.residuals(intake.centre), baseline=None)
    layout, reach = Layout.of(rows, intake.binner.features, intake.profile, N_CORES), intake.spread
    for arm in range(len(balanced.shares)):
        own = rows.take(np.flatnonzero((rows.arm == arm) & (weights_of(rows) > 0)))
        n_folds = stage.n_folds if stage else 1
        if not stage or len(own) < _FEWEST_ARM_ROWS or len(set(fold_of_bags(n_folds)[own.bag])) < n_folds:
            # One level for all such arms, since an arm's own mean would tell the other rows of its rows' luck.
            yield [constant_ensemble(np.array([np.average(rows.outcome, weights=rows.weight)]))]
            continue
        scale = OutcomeScale.of(own, (-TAME_SPREADS * reach, TAME_SPREADS * reach), binary=False)
        boost = partial(quick_boost, thorough=False)
        fitted = fit_baseline(
            scale._replace(link="identity"), boost, n_folds, seed, own, layout, range(n_folds)
        )
        yield [terms.ensemble(layout.features, layout.counts) for terms in fitted]


@dataclass(frozen=True)
class Scores:
    """Its methods take packed blocks that have had the stage's steps."""

    departures: list[list[Ensemble]]
    factors: np.ndarray  # By arm: from a row's balancing weight to its inverse propensity.
    centre: float

    @classmethod
    @one_blas_thread()
    def of(cls, balanced: Balanced, sample: Block, roles: Roles, seed: int) -> Self:
        # Given propensities are all too small by one factor if an arm was filtered out.
        scale = population(sample).sum() / weights_of(sample).sum() if roles.propensity_col else 1.0
        return cls(list(_departures(balanced, sample, seed)), scale / balanced.shares, balanced.intake.centre)

    def __call__(self, block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """[treatment, row]: the scores of the effect, and of the outcome under the treatment; and whether the
        row had a chance of both that and the control. If not, its scores are the models' predictions alone."""
        expected = np.stack([cross_fitted(models, block)[:, 0] for models in self.departures])
        residuals = block.residuals(self.centre)
        inverse = ratio(weights_of(block), population(block)) * self.factors[block.arm]
        surprise = inverse * (residuals - expected[block.arm, np.arange(len(block))])
        compared = overlap_of(block, len(expected)) == COMPARED
        treated = expected[1:] + surprise * (compared & (block.arm == np.arange(1, len(expected))[:, None]))
        control = expected[0] + surprise * (compared & (block.arm == 0))
        return treated - control, treated + (block.outcome - residuals), compared
