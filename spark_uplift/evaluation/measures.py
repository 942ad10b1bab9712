"""From the counts of an evaluation to its tables, with intervals."""

import math
from collections.abc import Sequence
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
    variance_of_difference,
)
from spark_uplift.evaluation.score_bins import nearest_firsts
from spark_uplift.numerics.statistics import ratio
from spark_uplift.tables.snapshot import Summary

_ROUNDING = 1e-10  # A smaller area, relative to the outcome's spread, is rounding error.
_FEWEST_ROWS = 2  # Of each side, for a group to have an effect with a variance.
_FEWEST_FOR_VERDICT = 10
_FEWEST_UNITS = 2.5  # Effective ids on each side of a finding.
# The verdict may be wrong by half the level's error rate, so findings about parts of the rows get a third.
_PARTS_TESTS = 3
# A rate is given the variance of at least this many events, so that none in n rows reaches about 3 / n.
_FEWEST_EVENTS = 2.5
_SIDES, _EVENTS, _SCORE = slice(0, 2), slice(2, 4), 4  # The columns of a description of groups of rows.


def _joined(tally: Summary, firsts: np.ndarray) -> Summary:
    return {name: np.add.reduceat(part, firsts, axis=int(name == "by_group")) for name, part in tally.items()}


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
    def total_weight(self) -> float:
        return float(self.counts.survey.weight.sum())

    def _ranked(self, name: str, statistics: Statistics) -> dict[str, Figure]:
        return figures(statistics, self.counts.found[name]["coarse"], self.counts.found[name]["fine"])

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
        sides, survey = self.counts.found["described"][:, _SIDES].sum(axis=0), self.counts.survey
        effective = survey.effective_rows[0], survey.effective_rows[1:].sum()
        few_ids = self._arm_effects("outcome").units()[:, 1:].max(axis=1).min() < _FEWEST_UNITS
        return bool(few_ids or min(*sides, *effective, survey.n_units) < _FEWEST_FOR_VERDICT)

    def _rarer(self, rows: np.ndarray, events: np.ndarray) -> np.ndarray:
        return np.minimum(events, rows - events) if self.counts.survey.binary else events

    def _comparable(self, rows: np.ndarray, events: np.ndarray) -> np.ndarray:
        """Whether both sides, on the last axis, would have enough events if they had one rate.

        A side that has next to none by chance shows no variance, and so would pass for a precise zero.
        """
        rate = ratio(self._rarer(rows.sum(axis=-1), events.sum(axis=-1)), rows.sum(axis=-1))
        return rate * rows.min(axis=-1) >= _FEWEST_FOR_VERDICT

    def _unseen(self, rows: np.ndarray, events: np.ndarray) -> np.ndarray:
        """What the variance of a difference in rates lacks where a side has next to no events."""
        lacking = np.maximum(_FEWEST_EVENTS - self._rarer(rows, events), 0) * self.counts.survey.binary
        return ratio(lacking, np.square(rows, dtype=float)).sum(axis=-1)

    def _findings(self, effect: Figure, rows: np.ndarray, events: np.ndarray, n_tests: int) -> np.ndarray:
        margin = self.confidence.margin(effect, n_tests)
        rounding = 1e-15 * abs(self.counts.survey.centre)
        clear = (np.abs(effect.value) > margin + rounding) & self._comparable(rows, events)
        clear &= effect.units().min(axis=0) >= _FEWEST_UNITS
        return np.where(clear, np.where(effect.value > 0, "helped", "harmed"), "unclear")

    def lacks_events(self) -> bool:
        whole = self.counts.found["described"].sum(axis=0)
        return not self._comparable(whole[_SIDES], whole[_EVENTS])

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
        above_zero = all(area.value > self.confidence.margin(area) for area in tested)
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

    def _beside_control(self) -> list[np.ndarray]:
        """The effective rows, and their events, of each arm and of the control: (arms, 2)."""
        survey = self.counts.survey
        counts = survey.effective_rows, survey.events * survey.effective_rows / survey.rows
        return [np.stack(np.broadcast_arrays(own, own[0]), axis=-1) for own in counts]

    def _arm_effects(self, outcome: str) -> Figure:
        effect = figures(curves.arm_means, self.counts.found["arms", outcome])["effect"]
        unseen = self._unseen(*self._beside_control()) * (np.arange(len(self.arms)) > 0)
        return replace(effect, unseen=unseen * (outcome == "outcome") + self._lone_ids(effect, outcome))

    def _lone_ids(self, effect: Figure, outcome: str = "outcome") -> np.ndarray:
        """What the variance lacks where a side is one id, which shows no spread. Other ids tell how much."""
        means = figures(curves.arm_means, self.counts.found["arms", outcome])["mean"]
        if "by_group" not in means.tally:
            return np.zeros(np.shape(effect.value))
        units = means.units()[0]
        of_an_id = ratio(((units - 1) * units) @ means.variance(), (units - 1).sum().round(6), np.nan)
        lacking = np.maximum(2 - effect.units(), 0).sum(axis=0)
        return np.where(lacking > 1e-6, lacking * of_an_id, 0)

    def arm_table(self) -> pd.DataFrame:
        survey, effect = self.counts.survey, self._arm_effects("outcome")
        rows, events = self._beside_control()
        table = {
            "rows": survey.rows,
            "share": survey.rows / survey.rows.sum(),
            "events": survey.events,
            "mean": curves.arm_means(effect.tally["sums"])["mean"] + survey.centre,
            **self.confidence.columns("effect", effect),
            "finding": ["control", *self._findings(effect, rows, events, len(self.arms) - 1)[1:].tolist()],
            "plain_effect": np.append(0, survey.plain_effects),
            "rows_compared": np.append(survey.rows.sum(), survey.compared_rows),
        }
        return pd.DataFrame(table, pd.Index(self.arms, name="arm"))

    def curve(self, name: str = "score") -> pd.DataFrame:
        table = {"fraction": PERCENTS}
        for statistic, figure in self._ranked(name, curves.curves).items():
            table |= self.confidence.columns(
                statistic, figure, self.counts.survey.centre * (statistic == "response")
            )
        return pd.DataFrame(table)

    def _groups(self, tally: Summary, described: np.ndarray) -> pd.DataFrame:
        weight, rows, events = tally["sums"][:, ALL], described[:, _SIDES], described[:, _EVENTS]
        effect = figures(curves.group_effects, tally)["effect"]
        effect = replace(effect, unseen=self._unseen(rows, events) + self._lone_ids(effect))
        return pd.DataFrame(
            {
                "share": weight / weight.sum(),
                "treated_rows": rows[:, 0].astype(np.int64),
                "control_rows": rows[:, 1].astype(np.int64),
                "predicted": ratio(described[:, _SCORE], weight),
                **self.confidence.columns("observed", effect),
                "finding": self._findings(effect, rows, events, _PARTS_TESTS * int(np.count_nonzero(weight))),
            }
        )

    def deciles(self) -> pd.DataFrame:
        """Tenths of the ranking. Ties stay whole, and a tenth that lacks a side joins its neighbour."""
        tally, described = self.counts.found["score"]["coarse"], self.counts.found["described"]
        firsts = nearest_firsts(tally["sums"][:, ALL], np.arange(1, 10) / 10)
        firsts = _firsts_with_both_sides(described[:, _SIDES], firsts)
        table = self._groups(_joined(tally, firsts), np.add.reduceat(described, firsts))
        table.insert(0, "end", table["share"].cumsum())
        table.insert(0, "start", table["end"].shift(fill_value=0.0))
        return table

    def segments(self, described: pd.DataFrame) -> pd.DataFrame:
        """The observed effect in each described segment, the most promising first."""
        table = self._groups(self.counts.found["segments"], self.counts.found["segments_described"])
        lacking = table[["treated_rows", "control_rows"]].min(axis=1) < _FEWEST_ROWS
        table.loc[lacking, ["observed", "observed_lower", "observed_upper"]] = np.nan
        return described.join(table).sort_values("predicted", ascending=False, ignore_index=True)

    def _policy_values(self, outcome: str) -> dict[str, Figure]:
        tally = self.counts.found["policy", outcome]
        return figures(
            partial(curves.policy_values, reach=tally["sums"][:, ALL].sum() / self.total_weight), tally
        )

    def _policy_columns(self, outcome: str, name: str, scale: float) -> pd.DataFrame:
        """One row for nobody, for everybody under each treatment, for the policy and for its random twin."""
        everybody = self._arm_effects(outcome)
        policy = self._policy_values(outcome)["gain"]
        parts = [pd.DataFrame(self.confidence.columns(name, figure)) for figure in (everybody, policy)]
        return pd.concat([parts[0].mul(self._reach(), axis=0), parts[1]], ignore_index=True) * scale

    def _reach(self) -> np.ndarray:
        """By arm, the share of the weight that "everybody" stands for: the rows that could have had it."""
        survey = self.counts.survey
        return np.append(
            0,
            survey.compared_weight / self.total_weight if survey.is_partial else np.ones(len(self.arms) - 1),
        )

    def policies(self) -> pd.DataFrame:
        found, centre = self.counts.found, self.counts.survey.centre
        responses = (
            figures(partial(curves.blanket_responses, reach=self._reach()), found["arms", "outcome"])[
                "response"
            ],
            self._policy_values("outcome")["response"],
        )
        parts = [pd.DataFrame(self.confidence.columns("response", figure, centre)) for figure in responses]
        table = pd.concat(parts, ignore_index=True).join(self._policy_columns("outcome", "gain", 1.0))
        if ("policy", "money") in found:
            table = table.join(self._policy_columns("money", "profit", self.total_weight))
        treated = found["policy", "outcome"]["sums"][0, ALL] / self.total_weight
        table.insert(0, "treated", [*self._reach(), treated, treated])
        names = ["nobody", *(f"everybody: {arm}" for arm in self.arms[1:]), "model", "random"]
        return table.set_index(pd.Index(names, name="policy"))

    def profit(self) -> pd.DataFrame:
        """Profit on all these rows, spending down the ranking by net gain per unit of cost."""
        gain = self._ranked("yield", curves.curves)["uplift"]
        table = pd.DataFrame(self.confidence.columns("profit", gain)) * gain.tally["sums"][:, ALL].sum()
        table.insert(0, "budget", curves.top_fractions(self.counts.found["yield"]["spend"], PERCENTS)[1])
        table.insert(0, "fraction", PERCENTS)
        return table

    def comparison(self) -> pd.DataFrame:
        """Each area of the score less the rival's. The interval is paired: both saw the same rows."""
        rows = {}
        for name, theirs in self._areas("rival").items():
            ours = self.areas[name]
            variance = variance_of_difference(ours, theirs, self.counts.found.get("crossed"))
            gap, margin = ours.value - theirs.value, self.confidence.margin(ours, variance=variance)
            rows[name] = tuple(map(float, (ours.value, theirs.value, gap, gap - margin, gap + margin)))
        columns = ["score", "rival", "difference", "lower", "upper"]
        return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="metric"), columns)

    def true_error(self) -> dict[str, float]:
        bias, mse = (self.counts.found["error"] / self.total_weight).tolist()
        return {"mse": mse, "rmse": math.sqrt(mse), "bias": bias}
