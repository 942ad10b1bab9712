"""The steps that `check_experiment` and `evaluate` share: scan, check the balance, load, adjust and count."""

from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from spark_uplift.adjustment.stage import Adjustment, fit_adjustment
from spark_uplift.bins.blocks import Block
from spark_uplift.bins.intake import Intake
from spark_uplift.errors import SOURCE_CHANGED, InputError, listing
from spark_uplift.evaluation.balance import CLEAR, balance_table
from spark_uplift.evaluation.counts import count
from spark_uplift.evaluation.measures import Measures
from spark_uplift.evaluation.offers import Offers
from spark_uplift.evaluation.segments import Segments, find_segments
from spark_uplift.experiment.sample import Sample, draw_sample
from spark_uplift.experiment.scan import ID_GROUPS, scan
from spark_uplift.settings import Roles, Settings
from spark_uplift.tables.progress import Progress
from spark_uplift.tables.rules import explained, reads_of, require
from spark_uplift.tables.snapshot import Snapshot
from spark_uplift.tables.table import Batch, Table
from spark_uplift.trees.estimands import ArmMeans
from spark_uplift.trees.source import Source, bag_tally

SUSPECT = 0.01  # A p-value for balance below this is worth the cost of fitting an adjustment.


def given_roles(**roles: Any) -> dict[str, Any]:
    return {name: value for name, value in roles.items() if value is not None}


def _extras(offers: Offers | None, batch: Batch) -> dict[str, np.ndarray]:
    extras = {"propensity": np.array(batch["propensity"])} if "propensity" in batch else {}
    if "id" in batch:
        extras["group"] = (np.asarray(batch["id"]) % ID_GROUPS).astype(np.int16)
    if offers:
        require(offers.rules, batch)
    return extras | (offers(batch) if offers else {})


def _with_adjustment(adjustment: Adjustment, mean: float, block: Block) -> Block:
    propensity = adjustment.balance(block)[0] if adjustment.propensities else adjustment.shares[block.arm]
    expected = adjustment.baseline(block) if adjustment.baselines else np.full(len(block), mean)
    return block.with_values(extra=block.extra | {"propensity": propensity, "expected": expected})


class Study:
    """Its snapshot lasts as long as `progress`."""

    def __init__(self, table: Table, roles: Roles, level: float, progress: Progress) -> None:
        self.table, self.roles, self.level, self.progress = table, roles, level, progress
        progress.report("checking the experiment")
        # Given propensities are kept apart from the weights here, so the intake must not fold them in.
        self.experiment = replace(scan(table, roles), least_propensity=None)
        self.adjusted, self.notes = False, list[str]()
        self.segments: Segments | None = None

    @cached_property
    def sampled(self) -> tuple[Sample, Intake, np.ndarray]:
        """A sample, the intake that it sets, and its bins. There must be features."""
        sample = draw_sample(self.table, self.experiment)
        return sample, *Intake.learn(self.experiment, sample, Settings.max_bins, Settings.seed)

    @cached_property
    def balance(self) -> pd.DataFrame | None:
        if not self.experiment.columns:
            return None
        sample, intake, bins = self.sampled
        return balance_table(intake.binner.features, bins, sample, len(self.experiment.arms))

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

    def _adjusted(self, source: Source, p_value: float, cause: str) -> Snapshot | None:
        """The rows with what doubly robust figures need, if `cause` predicts the arm with such a p-value."""
        if p_value >= SUSPECT or self.adjusted:
            return None
        fitted = fit_adjustment(source, self.sampled[1], Settings(**asdict(self.roles)))
        if not fitted.propensities and p_value >= CLEAR:
            return None
        note = (
            f"Assignment was not random: it follows {cause}. The figures are adjusted for the features, "
            "and hold only if nothing else drove both the arm and the outcome."
        )
        self.adjusted, self.notes = True, [note, *fitted.notes]
        mean = float(self.experiment.shares @ self.experiment.mean_outcomes)
        return source.snapshot.rewritten(partial(_with_adjustment, fitted, mean), "adjusting the rows")

    def _count(self, rows: Snapshot) -> Measures:
        experiment = self.experiment
        return Measures(
            count(rows, len(experiment.arms), experiment.binary, self.segments), experiment.arms, self.level
        )

    def measure(self, offers: Offers | None, adjust: bool, describe: bool = False) -> Measures:
        """Count the rows, adjusted if the features or the score predict the arm. `describe` finds segments."""
        has_features = bool(self.experiment.columns)
        balance = self.balance if adjust and not self.roles.propensity_col else None
        suspects = [] if balance is None else balance.index[balance["p_value"] < SUSPECT].tolist()
        rows, source = self._load(
            offers, bool(suspects or (offers and balance is not None) or (describe and has_features))
        )
        if rows.n_rows != self.experiment.n_rows:
            raise InputError(SOURCE_CHANGED)
        if source and describe:
            self.segments = find_segments(source, self.sampled[1])
        if source is None or balance is None:
            return self._count(rows)
        measures = self._count(self._adjusted(source, balance["p_value"].min(), listing(suspects, 5)) or rows)
        adjusted = self._adjusted(source, measures.score_balance(), "the score") if offers else None
        return self._count(adjusted) if adjusted else measures
