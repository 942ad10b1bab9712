"""Turning any experiment into a clean, quiet one. Training, checking, evaluation and ranking all start here.

Each row gets a weight, under which the arms that it could get have their overall shares at every x; its overlap
with each treatment; and a baseline to take off its outcome. The weighted residual is its doubly robust score:
the bias of an effect is the product of the errors in the weights and in the baseline.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn

import numpy as np

from spark_uplift.adjustment.baselines import (
    Baselines,
    fit_baseline,
    quick_boost,
    undersmoothed_boost,
    with_one_level,
)
from spark_uplift.adjustment.outliers import Outliers, tail_sums
from spark_uplift.adjustment.pilot import Pilot
from spark_uplift.adjustment.propensities import Propensities, fit_log_odds, pair_of, predict_arms
from spark_uplift.adjustment.rows import COMPARED, Fitter, Rows, Step, overlap_of
from spark_uplift.adjustment.strata import (
    CROSSED,
    Bounds,
    CommonControl,
    LevelEvidence,
    Strata,
    with_crossed_levels,
)
from spark_uplift.bins.blocks import Block
from spark_uplift.bins.intake import Intake
from spark_uplift.booster.losses import weights_of
from spark_uplift.booster.members import fold_of_bags
from spark_uplift.booster.outcomes import OutcomeScale
from spark_uplift.booster.rounds import Boost
from spark_uplift.booster.stages import Layout
from spark_uplift.booster.terms import Terms
from spark_uplift.errors import InputError, listing
from spark_uplift.numerics.statistics import ratio
from spark_uplift.numerics.threads import N_CORES
from spark_uplift.settings import Roles
from spark_uplift.trees.importances import swap_changes
from spark_uplift.trees.source import Source

FEATURES_BASELINE = "features_baseline"  # In `extra`: the part of the baseline that a model can keep.

MOSTLY = 0.9  # A treatment that is compared with less of the control ran in only some rows.

_SAMPLE_ROWS = 300_000
_SAMPLE_VALUES = 8_000_000
_THOROUGH = 6  # A thorough sample is this many times larger.
_FEWEST_ROWS = 100
TAME_SPREADS = 20
# Held-out log-likelihood that a model must gain over the arms' shares to be used, and to be refused.
_CONFOUNDING_NATS, _REFUSING_NATS = 4.0, 8.0
_REFUSING_DEVIATE = 5.0  # The same for a feature's levels.
# Without evidence of confounding, one of adjust_cols gets fixed effects if its leverage is below this.
_MOST_LEVERAGE = {True: 0.6, False: 0.1}  # By whether it is a category.
_MOST_LONE = 0.3
_SMALL_LEVELS = 0.004  # A leverage.
_LEAST_OVERLAP = 0.05


@dataclass
class Adjustment:
    """The stage's findings so far, and the rows with each step that it has added."""

    rows: Rows
    intake: Intake
    roles: Roles
    shares: np.ndarray  # Those that the weights give the arms.
    leans: bool  # Whether the weights are overlap weights, or else inverse propensities.
    thorough: bool  # Whether the caller keeps the baseline, and so repays a better one.
    largest_weight: float | None
    limits: tuple[float, float]  # Of the outcome.
    causes: list[str] = field(default_factory=list)  # The columns that were found to predict the arm.
    strata: dict[str, str] = field(default_factory=dict)  # The columns with fixed effects, by key in `extra`.
    # The features among them whose levels are small. A cross-fitted value for such a level is off the other way
    # from the rows that it is for, so no model may see them.
    small_strata: list[int] = field(default_factory=list)
    absorbed: float = 0.0  # The share of the residuals' variance that those hide.
    confounded: bool = False  # Whether there is a model of the propensities.
    outliers: Outliers | None = None
    baselines: Baselines | None = None  # On the features alone, if `thorough`.

    @classmethod
    def begin(
        cls, source: Source, intake: Intake, roles: Roles, leans: bool, thorough: bool = False
    ) -> "Adjustment | None":
        """None if there are too few units to cross-fit."""
        facts = intake.facts
        size = max(
            min(_SAMPLE_ROWS, _SAMPLE_VALUES // facts.n_features) * (_THOROUGH if thorough else 1), 30_000
        )
        rows, limits = Rows.of(source.snapshot, size), (facts.lowest, facts.highest)
        stage = cls(rows, intake, roles, source.census.shares, leans, thorough, intake.largest_weight, limits)
        filled = np.bincount(fold_of_bags(stage.n_folds)[rows.sample.bag], rows.sample.weight)
        return (
            stage if len(rows.sample) >= _FEWEST_ROWS and np.count_nonzero(filled) == stage.n_folds else None
        )

    @property
    def n_folds(self) -> int:
        return 2 if len(self.rows.sample) > (100_000 if self.thorough else 30_000) else 4

    @property
    def _bounds(self) -> Bounds:
        reach = 2 * (self.limits[1] - self.limits[0])
        return Bounds(self.rows.snapshot.n_rows, self.largest_weight or 1.0, self.intake.centre, reach)

    @property
    def _rows_per_unit(self) -> float:
        """How many rows of the sample tell as much about the arms as one independent row."""
        correlations, sampled = self.intake.correlations, len(self.rows.sample) / self.rows.snapshot.n_rows
        return 1 + correlations.others * sampled * correlations.arm

    @property
    def compared(self) -> np.ndarray:
        """[treatment, row of the sample]"""
        return overlap_of(self.rows.sample, len(self.shares)) == COMPARED

    def _layout(self, rows: Block, correlation: float) -> Layout:
        """For fitting a value with this correlation within ids."""
        profile = self.intake.profile.with_inflation(self.intake.correlations.inflation(correlation))
        return Layout.of(rows, self.intake.binner.features, profile, N_CORES)

    def _fitted(self, fitter: Fitter, correlation: float, prepare: Step, purpose: str | None) -> list[Terms]:
        """Models of the prepared rows: from the sample, or for a `purpose` from all the rows."""
        layout = self._layout(sample := prepare(self.rows.sample), correlation)
        if purpose is None:
            return fitter(sample, layout, range(self.n_folds))
        self.rows = self.rows.settled()
        return self.rows.fit(fitter, prepare, self.n_folds, layout, purpose)

    def cap_outliers(self) -> None:
        intake, n_rows = self.intake, self.rows.snapshot.n_rows
        if intake.facts.binary:
            return
        tame = np.minimum(np.abs(self.rows.sample.outcome - intake.centre), TAME_SPREADS * intake.spread)
        if 9 * intake.reach**2 <= n_rows * np.mean(tame**2):  # No cap could be reached.
            return
        summarise = partial(tail_sums, intake.centre, intake.reach, len(self.shares))
        sums = self.rows.reduce(summarise, operator.add, "looking for outliers")
        if outliers := Outliers.find(sums, intake.centre, intake.reach):
            self.outliers, self.rows = outliers, self.rows.then(outliers)
            self.limits = max(self.limits[0], outliers.limits[0]), min(self.limits[1], outliers.limits[1])

    def _refuse_as_not_random(self, names: list[str]) -> NoReturn:
        within = f" within {listing(self.roles.adjust_cols)}" if self.roles.adjust_cols else ""
        raise InputError(
            f"randomized is set, but the arm can be predicted from {listing(names, 5)}{within}. If that was "
            "recorded after the treatment, take it out of feature_cols. If the chances of the arms depended on it, "
            "add it to adjust_cols."
        )

    def _stratify(self, key: str) -> None:
        step = Strata.of(self.rows, key, self.strata[key], self._bounds, self.shares, self.leans)
        self.rows, self.largest_weight = self.rows.then(step), step.largest_weight

    def _add_strata(self, key: str, names: list[str], survey: LevelEvidence) -> None:
        self.strata[key] = " by ".join(names)
        self._stratify(key)
        self.causes += [name for name in names if survey.confounds and name not in self.causes]
        self.absorbed += (1 - self.absorbed) * survey.absorbed
        self._require_overlap(names)

    def _find_strata(self) -> None:
        facts, given = self.intake.facts, dict[str, str]()
        for position in reversed(self.intake.levelled):  # So adjust_cols come first.
            column, key = facts.columns[position], f"level{position}"
            survey = LevelEvidence.of(self.rows, key, self._bounds, len(self.shares))
            # A value that is hardly ever repeated is an amount or a time, which its bins serve.
            repeats, cheap = survey.lone < _MOST_LONE, survey.leverage < _MOST_LEVERAGE[column.categorical]
            if position >= len(facts.columns) - facts.n_adjusting:
                wanted = (repeats and cheap) or (survey.confounds and (repeats or column.categorical))
                given |= {key: column.name} if wanted else {}
            elif self.roles.randomized and survey.evidence > _REFUSING_DEVIATE:
                self._refuse_as_not_random([column.name])
            else:
                wanted = survey.confounds and not self.roles.randomized
            if wanted:
                self._add_strata(key, [column.name], survey)
                if survey.leverage > _SMALL_LEVELS:
                    self.small_strata.append(sum(earlier.width for earlier in facts.columns[:position]))
        for key in [*self.strata][:-1]:  # Balancing one column unsettles the others.
            self._stratify(key)
        if len(given) > 1:  # The chances may have been set for each store on each day.
            self.rows = self.rows.then(partial(with_crossed_levels, [*given]))
            if (survey := LevelEvidence.of(self.rows, CROSSED, self._bounds, len(self.shares))).confounds:
                self._add_strata(CROSSED, [*given.values()], survey)

    def _predictors(self, rows: Block, hidden: list[int], seed: int) -> tuple[np.ndarray, float]:
        """The columns that predict the arm, most first, and how clearly they do."""
        layout = self._layout(sample := blinded(hidden, rows), self.intake.correlations.arm)
        terms, gain = predict_arms(sample, layout, self.n_folds, seed)
        if not (gain := gain / self._rows_per_unit) > _CONFOUNDING_NATS:
            return np.arange(0), 0.0
        model = terms.ensemble(layout.features, layout.counts)
        bins = np.ascontiguousarray(sample.bins[:, np.argsort(sample.shard_key, kind="stable")[:2000]])
        changes = swap_changes(model.add_up, [model.trees], bins)
        return np.argsort(-changes, kind="stable")[: np.count_nonzero(changes > changes.max() / 20)], gain

    def _pair_tests(self, hidden: list[int], seed: int) -> Iterator[tuple[np.ndarray, float, float]]:
        """For each treatment against its own control rows: the predictors, their gain, and that without `hidden`.

        Among all the arms, any feature that marks where a treatment ran would predict the arm.
        """
        for arm, compared in enumerate(self.compared, 1):
            if (pair := pair_of(self.rows.sample, arm, compared, self.n_folds)) is not None:
                predictors, gain = self._predictors(pair, self.small_strata, seed)
                if gain:
                    yield predictors, gain, self._predictors(pair, hidden, seed)[1]

    def _require_overlap(self, names: list[str]) -> None:
        sample, arms = self.rows.sample, self.intake.facts.arms
        for arm, compared in enumerate(self.compared, 1):
            kept = [compared[rows].mean() for rows in (sample.arm == arm, sample.arm == 0) if rows.any()]
            if max(kept, default=1) < _LEAST_OVERLAP or min(kept, default=1) == 0:
                raise InputError(
                    f"The arm is almost fully determined by {listing(names, 5)}: few rows had a chance of both "
                    f"{arms[arm]!r} and the control. If that column was recorded after the treatment, leave it out. "
                    "If its values are what was randomized, such as whole stores, give it as id_col. Otherwise the "
                    "data has no overlap." + " Leave that arm out to compare the others." * (len(arms) > 2)
                )

    def balance(self, seed: int) -> None:
        """Weight the rows against whatever predicts the arm."""
        if self.roles.propensity_col:
            return
        self._find_strata()
        features, hidden = self.intake.binner.features, self.small_strata
        predictors, gain = self._predictors(sample := self.rows.sample, hidden, seed)
        if gain and self.roles.randomized:
            hidden = [*hidden, *range(len(features) - self.intake.facts.n_adjusting)]
            suspects = predictors
            predictors, allowed = (
                self._predictors(sample, hidden, seed) if self.roles.adjust_cols else (np.arange(0), 0.0)
            )
            tests = self._pair_tests(hidden, seed) if self.is_partial else [(suspects, gain, allowed)]
            for suspects, gain, allowed in tests:
                names = [features[index].name for index in suspects if index in hidden]
                if names and gain > 1.1 * allowed + _REFUSING_NATS:
                    self._refuse_as_not_random(names)
        if not len(predictors):
            return
        fitter = partial(fit_log_odds, self.shares, self.n_folds, seed)
        log_odds = self._fitted(
            fitter, self.intake.correlations.arm, partial(blinded, hidden), "fitting the propensities"
        )
        step = Propensities.of(log_odds, self.shares, self.leans, self.rows.sample, self._rows_per_unit)
        self.rows, self.confounded = self.rows.then(step), True
        self.largest_weight = (self.largest_weight or 1) * step.largest_factor
        self.causes = list(dict.fromkeys([*self.causes, *(features[index].name for index in predictors)]))
        self._require_overlap(self.causes)

    def _baselines(self, hidden: list[int], seed: int, name: str | None = None) -> Baselines:
        intake, sample, reach = self.intake, self.rows.sample, TAME_SPREADS * self.intake.spread
        limits = max(intake.centre - reach, self.limits[0]), min(intake.centre + reach, self.limits[1])
        scale, careful = OutcomeScale.of(sample, limits, intake.facts.binary), self.confounded and not name
        boost: Callable[[int, int], Boost] = (
            undersmoothed_boost if careful else partial(quick_boost, thorough=self.thorough)
        )
        fitter = partial(fit_baseline, scale, boost, self.n_folds, seed)
        # A node pools the control's rows, so their residual must not depend on the treatments that they could get.
        of_controls = self.leans and not self.thorough and self.compared_controls.min() < MOSTLY
        prepare = _controls if of_controls else blinded
        models = self._fitted(
            fitter,
            intake.correlations.outcome,
            partial(prepare, hidden),
            "fitting the baseline" if careful else None,
        )
        return Baselines(with_one_level(models, scale, sample), scale, intake.centre, name)

    def remove_baseline(self, seed: int) -> None:
        self.baselines = self._baselines(self.small_strata, seed)
        self.rows = self.rows.then(self.baselines)
        if self.thorough and (n_adjusting := self.intake.facts.n_adjusting):
            self.baselines = self._baselines([*range(-n_adjusting, 0)], seed, FEATURES_BASELINE)
            self.rows = self.rows.then(self.baselines)
        elif self.thorough and (self.strata or self.is_partial):
            self.rows = self.rows.then(_with_features_baseline)

    @property
    def compared_controls(self) -> np.ndarray:
        """By treatment: the share of the control's weight that it is compared with."""
        controls = weights_of(self.rows.sample) * (self.rows.sample.arm == 0)
        return ratio(self.compared @ controls, controls.sum(), 1)

    @property
    def is_partial(self) -> bool:
        """Whether the treatments differ in the rows that they are compared on."""
        return bool(np.ptp(self.compared * 1, axis=0).any())

    def finish(self) -> None:
        """Restore the exact balance within levels, and centre the residuals there."""
        if self.strata and (self.confounded or self.baselines):
            self.rows = self.rows.settled()
            for key in [*self.strata] * min(len(self.strata), 2):
                self._stratify(key)
        if self.leans and self.baselines and self.is_partial:
            self.rows = self.rows.settled()
            self.rows = self.rows.then(CommonControl.of(self.rows, self._bounds, len(self.shares)))

    def remove_pilot(self) -> Pilot | None:
        correlations = self.intake.correlations
        sample = blinded([*range(-self.intake.facts.n_adjusting, 0)], self.rows.sample)
        layout = self._layout(sample, correlations.arm * correlations.outcome)
        pilot = Pilot.of(sample, layout, self.shares, self.intake.centre, self.limits, 4)
        self.rows = self.rows.then(pilot) if pilot else self.rows
        return pilot

    @property
    def inflation(self) -> np.ndarray:
        """By treatment: the factor on a variance that takes the residuals as independent and the control as one."""
        control, treated = self.shares[0], self.shares[1:]
        return (control + treated) / (control + treated * self.compared_controls) / (1 - self.absorbed)


def blinded(hidden: list[int], block: Block) -> Block:
    if not hidden:
        return block
    bins = block.bins.copy()
    bins[hidden] = 0
    return replace(block, bins=bins, _derived={})


def _controls(hidden: list[int], block: Block) -> Block:
    return blinded(hidden, block.take(np.flatnonzero(block.arm == 0)))


def _with_features_baseline(block: Block) -> Block:
    return block.with_values(extra=block.extra | {FEATURES_BASELINE: block.baseline})
