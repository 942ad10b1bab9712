"""From the counts of an evaluation to its tables, with intervals."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from spark_uplift.evaluation import curves
from spark_uplift.evaluation.counts import Counts
from spark_uplift.evaluation.curves import ALL, PERCENTS
from spark_uplift.evaluation.delta_method import (
    Confidence,
    Estimate,
    Figure,
    Statistics,
    figures,
    of_cells,
    variance_of_difference,
)
from spark_uplift.evaluation.score_bins import nearest_firsts
from spark_uplift.numerics.statistics import ratio
from spark_uplift.tables.snapshot import Summary

_ROUNDING = 1e-10  # A smaller area, relative to the outcome's spread, is rounding error.
_FEWEST_ROWS = 2  # Of each side, for a group to have an effect with a variance.
FEWEST_FOR_VERDICT = 10
FEWEST_UNITS = 2.5  # Effective ids on each side of a finding.
# The verdict may be wrong by half the level's error rate, so findings about parts of the rows get a third.
_PARTS_TESTS = 3
# A rate is given the variance of at least this many events, so that none in n rows reaches about 3 / n.
FEWEST_EVENTS = 2.5
# Each of two folds is both a teacher and a pupil of the other, which can double a variance under the null.
_OUT_OF_FOLD = 2
SIDES, EVENTS = slice(0, 2), slice(2, 4)  # The columns of `Weighed.described`.


def _of_groups(groups: Summary, change: Callable[[np.ndarray], np.ndarray]) -> Summary:
    return {"tally": of_cells(groups["tally"], change)} | {
        name: change(groups[name]) for name in ("described", "predicted")
    }


def _firsts_with_both_sides(sides: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """Drop the boundaries that would leave a group without treated or control rows."""
    above = np.concatenate([[[0, 0]], np.cumsum(sides, axis=0)])
    kept = [0]
    for first in firsts[1:]:
        if min(*(above[first] - above[kept[-1]]), *(above[-1] - above[first])) >= _FEWEST_ROWS:
            kept.append(first)
    return np.array(kept)


@dataclass(frozen=True)
class Measures:
    counts: Counts
    arms: Sequence[str]
    level: float
    inflation: float = 1.0  # See Confidence.

    @property
    def confidence(self) -> Confidence:
        return Confidence(self.level, self.counts.survey.n_units, self.inflation)

    @property
    def verdict_confidence(self) -> Confidence:
        """For the claims that a score is better than another, or than doing without."""
        factor = _OUT_OF_FOLD if "fold" in self.counts.survey.names else 1
        return replace(self.confidence, inflation=self.inflation * factor)

    @property
    def total_weight(self) -> float:
        return float(self.counts.survey.weight.sum())

    def _ranked(self, name: str, statistics: Statistics) -> dict[str, Figure]:
        return figures(statistics, self.counts.found[name]["tally"], self.counts.found[name]["fine"])

    def _areas(self, name: str) -> dict[str, Figure]:
        areas = self._ranked(name, partial(curves.areas, binary=self.counts.survey.binary))
        if len(self.counts.rankings[name].fine.rows) == 1:  # A flat score's areas are rounding error.
            for metric in areas.keys() - {"criteo_auuc"}:
                areas[metric] = Figure(np.zeros(()), 0 * areas[metric].gradient, areas[metric].tally)
        return areas

    @cached_property
    def areas(self) -> dict[str, Figure]:
        return self._areas("score")

    def metrics(self) -> pd.DataFrame:
        rows = [self.confidence.estimate(area) for area in self.areas.values()]
        return pd.DataFrame(rows, pd.Index(list(self.areas), name="metric"), Estimate._fields)

    def is_too_small(self) -> bool:
        """Whether a normal interval has too little to stand on."""
        sides, survey = self.counts.found["score"]["described"][:, SIDES].sum(axis=0), self.counts.survey
        effective = survey.effective_rows[0], survey.effective_rows[1:].sum()
        few_ids = self.arm_effects("outcome").units()[:, 1:].max(axis=1).min() < FEWEST_UNITS
        return bool(few_ids or min(*sides, *effective, survey.n_units) < FEWEST_FOR_VERDICT)

    def _rarer(self, rows: np.ndarray, events: np.ndarray) -> np.ndarray:
        return np.minimum(events, rows - events) if self.counts.survey.binary else events

    def _comparable(self, rows: np.ndarray, events: np.ndarray) -> np.ndarray:
        """Whether both sides, on the last axis, would have enough events if they had one rate.

        A side that has next to none by chance shows no variance, and so would pass for a precise zero.
        """
        rate = ratio(self._rarer(rows.sum(axis=-1), events.sum(axis=-1)), rows.sum(axis=-1))
        return rate * rows.min(axis=-1) >= FEWEST_FOR_VERDICT

    def unseen(self, rows: np.ndarray, events: np.ndarray, outcome: str) -> np.ndarray:
        """What the variance of a difference in means lacks where a side has next to no events."""
        lacking = np.maximum(FEWEST_EVENTS - self._rarer(rows, events), 0)
        return (
            ratio(lacking, np.square(rows, dtype=float)).sum(axis=-1)
            * self.counts.survey.event_squares[outcome]
        )

    def _findings(self, effect: Figure, rows: np.ndarray, events: np.ndarray, n_tests: int) -> np.ndarray:
        margin = self.confidence.margin(effect, n_tests)
        rounding = 1e-15 * abs(self.counts.survey.centre)
        clear = (np.abs(effect.value) > margin + rounding) & self._comparable(rows, events)
        clear &= effect.units().min(axis=0) >= FEWEST_UNITS
        return np.where(clear, np.where(effect.value > 0, "helped", "harmed"), "unclear")

    def lacks_events(self) -> bool:
        whole = self.counts.found["score"]["described"].sum(axis=0)
        return not self._comparable(whole[SIDES], whole[EVENTS])

    def beats_random(self) -> bool:
        if self.is_too_small() or self.lacks_events():
            return False
        # Estimated propensities leave the treated rows a little unevenly spread along the ranking. That
        # bends the Qini curve, but not the uplift curve, so then both must agree.
        tested = [
            self.areas[name] for name in ("qini", "auuc")[: 1 + ("expected" in self.counts.survey.names)]
        ]
        sums = self.counts.found["score"]["fine"]
        size = np.abs(sums[:, 2::2]).sum() / self.total_weight + abs(self.counts.survey.centre) * 1e-5
        above_zero = all(area.value > self.verdict_confidence.margin(area) for area in tested)
        return bool(above_zero and self.areas["qini_area"].value > _ROUNDING * size)

    @cached_property
    def score_gap(self) -> Figure:
        return self._ranked("score", curves.imbalance)["gap"]

    def score_balance(self) -> float:
        """A p-value for "the score does not predict the arm", with Bonferroni's correction."""
        if self.is_too_small():
            return 1.0
        gap = self.score_gap
        variance = np.where(np.abs(gap.value) > _ROUNDING, np.maximum(gap.variance(), _ROUNDING**4), 0)
        freedom = self.counts.survey.n_units - 2
        squared = ratio(gap.value**2, variance).max() * freedom / (freedom + 2)
        # Student's t as a normal deviate.
        normal = math.sqrt((freedom - 0.5) * math.log1p(squared / freedom))
        return min(1.0, len(gap.value) * math.erfc(normal / math.sqrt(2)))

    def qini_error_bound(self) -> float:
        found = self.counts.found
        if "sizes" not in found:
            return 0.0
        pooled, largest = self.counts.rankings["score"].fine.pooled, found["outcome"]["highest"]
        return curves.pooling_bound(
            found["score"]["fine"], found["sizes"], pooled, largest, self.counts.survey.binary
        )

    def _beside_control(self) -> tuple[np.ndarray, np.ndarray]:
        """The effective rows, and their events, of each arm and of the control: (arms, 2)."""
        survey = self.counts.survey
        counts = survey.effective_rows, survey.events * survey.effective_rows / survey.rows
        rows, events = (np.stack(np.broadcast_arrays(own, own[0]), axis=-1) for own in counts)
        return rows, events

    def arm_effects(self, outcome: str) -> Figure:
        effect = figures(curves.arm_means, self.counts.found["arms", outcome])["effect"]
        unseen = self.unseen(*self._beside_control(), outcome) * (np.arange(len(self.arms)) > 0)
        return replace(effect, unseen=unseen + self._lone_ids(effect, outcome))

    def _lone_ids(self, effect: Figure, outcome: str = "outcome") -> np.ndarray:
        """What the variance lacks where a side is one id, which shows no spread. Other ids tell how much."""
        means = figures(curves.arm_means, self.counts.found["arms", outcome])["mean"]
        if "by_group" not in means.tally:
            return np.zeros(np.shape(effect.value))
        units = means.units()[0]
        of_an_id = ratio(((units - 1) * units) @ means.variance(), (units - 1).sum().round(6), np.nan)
        lacking = np.maximum(2 - effect.units(), 0).sum(axis=0)
        return np.where(lacking > 1e-6, lacking * of_an_id, 0)

    def arm_findings(self, effect: Figure, n_tests: int) -> np.ndarray:
        return self._findings(effect, *self._beside_control(), n_tests)

    def arm_table(self) -> pd.DataFrame:
        survey, effect = self.counts.survey, self.arm_effects("outcome")
        table = {
            "rows": survey.rows,
            "share": survey.rows / survey.rows.sum(),
            "events": survey.events,
            "mean": survey.sign * curves.arm_means(effect.tally["sums"])["mean"] + survey.centre,
            **self.confidence.columns("effect", effect.times(survey.sign)),
            "finding": ["control", *self.arm_findings(effect, len(self.arms) - 1)[1:].tolist()],
            "plain_effect": np.append(0, survey.plain_effects),
            "rows_compared": np.append(survey.rows.sum(), survey.compared_rows),
        }
        return pd.DataFrame(table, pd.Index(self.arms, name="arm"))

    def curve(self, name: str = "score") -> pd.DataFrame:
        table, survey = {"fraction": PERCENTS}, self.counts.survey
        for statistic, figure in self._ranked(name, curves.curves).items():
            figure = figure.times(survey.sign) if statistic in ("effect", "response") else figure
            table |= self.confidence.columns(statistic, figure, survey.centre * (statistic == "response"))
        return pd.DataFrame(table)

    def _group_effects(self, groups: Summary, outcome: str) -> tuple[Figure, np.ndarray]:
        """Each group's benefit, and the finding on it."""
        rows, events = groups["described"][:, SIDES], groups["described"][:, EVENTS]
        effect = figures(curves.group_effects, groups["tally"])["effect"]
        effect = replace(effect, unseen=self.unseen(rows, events, outcome) + self._lone_ids(effect, outcome))
        n_groups = max(int(np.count_nonzero(groups["tally"]["sums"][:, ALL])), 1)
        return effect, self._findings(effect, rows, events, _PARTS_TESTS * n_groups)

    def _groups(self, groups: Summary) -> pd.DataFrame:
        weight, sign = groups["tally"]["sums"][:, ALL], self.counts.survey.sign
        effect, findings = self._group_effects(groups, "outcome")
        return pd.DataFrame(
            {
                "share": ratio(weight, weight.sum()),
                "treated_rows": groups["described"][:, 0],
                "control_rows": groups["described"][:, 1],
                "predicted": sign * ratio(groups["predicted"], weight),
                **self.confidence.columns("observed", effect.times(sign)),
                "finding": findings,
            }
        )

    @cached_property
    def _deciles(self) -> Summary:
        groups = self.counts.found["score"]
        firsts = nearest_firsts(groups["tally"]["sums"][:, ALL], np.arange(1, 10) / 10)
        firsts = _firsts_with_both_sides(groups["described"][:, SIDES], firsts)
        return _of_groups(groups, lambda part: np.add.reduceat(part, firsts))

    def deciles(self) -> pd.DataFrame:
        """Tenths of the ranking. Ties stay whole, and a tenth that lacks a side joins its neighbour."""
        table = self._groups(self._deciles)
        table.insert(0, "end", table["share"].cumsum())
        table.insert(0, "start", table["end"].shift(fill_value=0.0))
        return table

    def calibration(self) -> pd.DataFrame:
        """The line through the deciles. One decile has no slope, and its offset is observed less predicted."""
        tally, sign = self._deciles["tally"], self.counts.survey.sign
        predicted = ratio(self._deciles["predicted"], tally["sums"][:, ALL])
        line = figures(partial(curves.calibration, predicted=predicted), tally)
        rows = np.array(
            [self.confidence.estimate(own) for own in (line["slope"], line["offset"].times(sign))]
        )
        if np.ptp(predicted) <= _ROUNDING * np.abs(predicted).max():
            rows[0], rows[1] = np.nan, rows[1] - sign * predicted[0]
        return pd.DataFrame(rows, pd.Index(["slope", "offset"], name="term"), Estimate._fields)

    def segments(self, described: pd.DataFrame) -> pd.DataFrame:
        """The observed effect in each described segment, and with prices its net gain. The most promising first."""
        found = self.counts.found
        groups = _of_groups(found["segments", "outcome"], lambda part: part[:-1])
        table = self._groups(groups)
        if ("segments", "money") in found:
            groups = _of_groups(found["segments", "money"], lambda part: part[:-1])
            net, findings = self._group_effects(groups, "money")
            table = table.assign(
                **self.confidence.columns("net_gain", net),
                net_finding=[
                    {"helped": "pays", "harmed": "loses"}.get(own, own) for own in findings.tolist()
                ],
            )
        lacking = table[["treated_rows", "control_rows"]].min(axis=1) < _FEWEST_ROWS
        table.loc[lacking, table.filter(regex="^(observed|net_gain)").columns] = np.nan
        promise = ratio(groups["predicted"], groups["tally"]["sums"][:, ALL])
        table = described.join(table).iloc[np.argsort(-promise, kind="stable")]
        return table[table["share"] > 0].reset_index(drop=True)

    def comparison(self) -> pd.DataFrame:
        """Each area of the score less the rival's. The interval is paired: both saw the same rows."""
        rows = {}
        for name, theirs in self._areas("rival").items():
            ours = self.areas[name]
            variance = variance_of_difference(ours, theirs, self.counts.found.get("crossed"))
            gap, margin = ours.value - theirs.value, self.verdict_confidence.margin(ours, variance=variance)
            rows[name] = tuple(map(float, (ours.value, theirs.value, gap, gap - margin, gap + margin)))
        columns = ["score", "rival", "difference", "lower", "upper"]
        return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="metric"), columns)

    def true_error(self) -> dict[str, float]:
        bias, mse = (self.counts.found["error"] / self.total_weight).tolist()
        return {"mse": mse, "rmse": math.sqrt(mse), "bias": self.counts.survey.sign * bias}
