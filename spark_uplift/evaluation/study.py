"""The steps that `check_experiment` and `evaluate` share: scan, check the balance, load, adjust and count."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from spark_uplift.adjustment import notes
from spark_uplift.adjustment.rows import comparable_arms, overlap_of
from spark_uplift.adjustment.stage import Adjustment
from spark_uplift.bins.blocks import Block
from spark_uplift.bins.intake import Intake
from spark_uplift.booster.losses import weights_of
from spark_uplift.errors import SOURCE_CHANGED, InputError
from spark_uplift.evaluation.balance import CLEAR, balance_table
from spark_uplift.evaluation.counts import count
from spark_uplift.evaluation.measures import Measures
from spark_uplift.evaluation.offers import Offers
from spark_uplift.evaluation.segments import Segments, find_segments
from spark_uplift.experiment.holdout import PLANNED, with_holdout
from spark_uplift.experiment.sample import Sample, draw_sample
from spark_uplift.experiment.scan import ID_GROUPS, scan
from spark_uplift.numerics.blas import one_blas_thread
from spark_uplift.numerics.statistics import ratio
from spark_uplift.settings import Roles, Settings, require_adjusting
from spark_uplift.tables.progress import Progress
from spark_uplift.tables.rules import explained, reads_of, require
from spark_uplift.tables.snapshot import Snapshot
from spark_uplift.tables.table import Batch, Table
from spark_uplift.trees.estimands import ArmMeans
from spark_uplift.trees.source import Source, bag_tally


def given_roles(**roles: Any) -> dict[str, Any]:
    return {name: value for name, value in roles.items() if value is not None}


def _extras(offers: Offers | None, batch: Batch) -> dict[str, np.ndarray]:
    extras = {"propensity": np.array(batch["propensity"])} if "propensity" in batch else {}
    if "id" in batch:
        extras["group"] = (np.asarray(batch["id"]) % ID_GROUPS).astype(np.int16)
    if offers:
        require(offers.rules, batch)
    return extras | (offers(batch) if offers else {})


def _with_population(block: Block) -> Block:
    return block.with_values(extra=block.extra | {"population": weights_of(block)})


def _for_counting(shares: np.ndarray, centre: float, block: Block) -> Block:
    """From the adjustment's weights and baselines to the values that counts.py takes."""
    extra = {name: values for name, values in block.extra.items() if not name.startswith("level")}
    weight = extra["population"] * comparable_arms(overlap_of(block, len(shares)))[0]
    extra["propensity"] = ratio(weight * shares[block.arm], weights_of(block), np.inf)
    extra["expected"] = centre + np.asarray(block.baseline, np.float64)
    return block.with_values(weight=weight, baseline=None, extra=extra)


class Study:
    """Its snapshot lasts as long as `progress`."""

    def __init__(
        self, table: Table, roles: Roles, level: float, progress: Progress, adjust: bool = True
    ) -> None:
        roles = with_holdout(table, roles)
        self.from_holdout = PLANNED in (roles.adjust_cols or ())
        require_adjusting(roles, adjust)
        self.table, self.roles, self.level, self.progress = table, roles, level, progress
        self._adjusts = adjust and not roles.propensity_col
        progress.report("checking the experiment")
        # Given propensities are kept apart from the weights here, so the intake must not fold them in.
        self.experiment = replace(scan(table, roles), least_propensity=None)
        self.adjustment: Adjustment | None = None  # Set if the figures are adjusted.
        self.segments: Segments | None = None

    @cached_property
    def sampled(self) -> tuple[Sample, Intake, np.ndarray]:
        """A sample, the intake that it sets, and its bins. There must be features."""
        sample = draw_sample(self.table, self.experiment)
        return sample, *Intake.learn(self.experiment, sample, Settings.max_bins, Settings.seed, self._adjusts)

    @cached_property
    def balance(self) -> pd.DataFrame | None:
        weighted = (
            self.roles.propensity_col and self.roles.adjust_cols
        )  # Then the weights must balance those too.
        if not (self.roles.feature_cols or weighted):
            return None
        sample, intake, bins = self.sampled
        features = (intake if weighted else intake.features_alone()).binner.features
        return balance_table(features, bins[: len(features)], sample, len(self.experiment.arms))

    def _load(self, offers: Offers | None, with_features: bool) -> tuple[Snapshot, Source | None]:
        rules = offers.rules if offers else []
        options: dict[str, Any] = {"more": reads_of(rules), "extras": partial(_extras, offers)}
        with explained(self.table, rules):
            if not with_features:
                return Intake.without_features(self.experiment).load(
                    self.table, self.progress, **options
                ), None
            sample, intake, _ = self.sampled
            target = ArmMeans().target(intake, intake.largest_weight, False)
            tally = bag_tally(target, len(self.experiment.arms))
            rows = intake.load(self.table, self.progress, sample, tally=tally, **options)
        return rows, Source(rows, intake.profile, target)

    def _count(self, rows: Snapshot) -> Measures:
        experiment, hidden = self.experiment, self.adjustment.absorbed if self.adjustment else 0.0
        counts = count(
            rows,
            len(experiment.arms),
            (experiment.lowest, experiment.highest),
            experiment.binary,
            self.segments,
            1 if self.roles.higher_is_better else -1,
        )
        return Measures(counts, experiment.arms, self.level, 1 / (1 - hidden))

    def _count_adjusted(self, stage: Adjustment) -> Measures:
        stage.remove_baseline(Settings.seed)
        stage.finish()
        self.adjustment = stage
        return self._count(stage.rows.written(partial(_for_counting, stage.shares, stage.intake.centre)))

    @one_blas_thread()
    def measure(self, offers: Offers | None, describe: bool = False) -> Measures:
        """Count the rows, adjusted if anything predicts the arm or adjust_cols are given. `describe` finds segments."""
        roles = self.roles
        describe = describe and bool(roles.feature_cols)
        rows, source = self._load(offers, describe or (self._adjusts and bool(self.experiment.columns)))
        if rows.n_rows != self.experiment.n_rows:
            raise InputError(SOURCE_CHANGED)
        if source and describe:
            self.segments = find_segments(source, self.sampled[1].features_alone(), self.from_holdout)
        stage = (
            Adjustment.begin(source, self.sampled[1], roles, leans=False)
            if source and self._adjusts
            else None
        )
        if stage is None:
            if roles.adjust_cols and self._adjusts:
                raise notes.too_small_for(roles)
            return self._count(rows)
        stage.rows = stage.rows.then(_with_population)
        stage.balance(Settings.seed)
        if not (stage.causes or roles.adjust_cols or self.balance is None):
            stage.causes = self.balance.index[~self.balance["balanced"]].tolist()
        if stage.causes or roles.adjust_cols:
            return self._count_adjusted(stage)
        measures = self._count(rows)
        if offers is None or measures.score_balance() >= CLEAR:
            return measures
        stage.causes = ["the score"]
        return self._count_adjusted(stage)

    def notes(self, measures: Measures, arms: pd.DataFrame) -> Iterator[str | None]:
        """What was adjusted for, which rows were left out, and what extreme outcomes do."""
        experiment, survey = self.experiment, measures.counts.survey
        if self.from_holdout:
            yield (
                f"Every figure is about the {survey.compared_rows.sum():,} rows that were planned a treatment, "
                "set against those of them that were held out. Nothing shows what treating others would do."
            )
        elif self.adjustment:
            yield notes.moved(self.adjustment, *arms[["plain_effect", "effect"]].to_numpy()[1:].T)
            n_rows = int(survey.rows.sum())
            yield from notes.left_out(self.adjustment, 1 - survey.compared_rows / n_rows, n_rows)
        if survey.outliers:
            sentence = survey.outliers.sentence(
                self.roles.outcome_col, (experiment.lowest, experiment.highest), experiment.arms
            )
            yield sentence and f"{sentence} It is counted in full here, so check that it is real."
