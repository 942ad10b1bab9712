"""What each policy earns, and which to follow."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pandas as pd

from spark_uplift.evaluation import curves
from spark_uplift.evaluation.curves import ALL, PERCENTS
from spark_uplift.evaluation.delta_method import Estimate, Figure, figures, of_cells
from spark_uplift.evaluation.measures import EVENTS, FEWEST_FOR_VERDICT, FEWEST_UNITS, SIDES, Measures
from spark_uplift.evaluation.terms import ANY
from spark_uplift.tables.snapshot import Summary

_ROUNDING = 1e-9  # Relative to the sums that a figure comes from.
_NAMES = {"outcome": "gain", "money": "profit"}


class Advice(NamedTuple):
    recommendation: str
    best_blanket: int
    gain: Estimate  # Of the model's policy over that one.


@dataclass(frozen=True)
class Policies:
    """Gains are in the outcome for each row, and profits are totals on these rows."""

    measures: Measures
    # False for a campaign that gave each row its planned arm or the control, and so tried no blanket policy.
    has_blankets: bool = True

    @property
    def _found(self) -> Summary:
        return self.measures.counts.found

    @cached_property
    def _scales(self) -> dict[str, float]:
        """For each outcome that was counted. The last decides."""
        scales = {"outcome": 1.0, "money": self.measures.total_weight}
        return {name: scale for name, scale in scales.items() if ("policy", name) in self._found}

    @cached_property
    def _reach(self) -> np.ndarray:
        """By arm, the share of the weight that "everybody" stands for: the rows that could have had it."""
        survey = self.measures.counts.survey
        reach = survey.compared_weight / self.measures.total_weight
        return np.append(0, reach if survey.is_partial else np.ones(len(reach)))

    @cached_property
    def _mix(self) -> np.ndarray:
        """By arm, the share of the weight to which the model's policy gives it. The control's is left at zero."""
        given, shares = (
            self._found["actions"] / self.measures.total_weight,
            self.measures.counts.survey.shares,
        )
        return np.append(0, given[1 : len(shares)] + given[ANY] * shares[1:] / shares[1:].sum())

    def _blankets(self, outcome: str) -> Figure:
        return self.measures.arm_effects(outcome).times(self._reach * self._scales[outcome])

    def _versus(self, outcome: str, reference: int | str) -> Figure:
        """Measured on the rows where the two policies differ, since the rest would add only noise."""
        found = self._found["policy", outcome][reference]
        differing, share = found["described"][0], found["tally"]["sums"][0, ALL] / self.measures.total_weight
        unseen = self.measures.unseen(differing[SIDES], differing[EVENTS], outcome) * share**2
        gain = figures(curves.policy_values, found["tally"])["gain"]
        return replace(gain, unseen=unseen).times(self._scales[outcome])

    def table(self) -> pd.DataFrame:
        """Treating nobody, everybody with each treatment, the model's choice, and its arms dealt at random."""
        measures, survey = self.measures, self.measures.counts.survey

        # Of the blanket policies, the model's and the random one. Only the model's depends on each row's score.
        confidences = measures.confidence, measures.verdict_confidence, measures.confidence

        def columns(name: str, *parts: Figure, shift: float = 0.0) -> pd.DataFrame:
            rows = [
                pd.DataFrame(confidence.columns(name, part, shift), _index(part))
                for confidence, part in zip(confidences, parts, strict=True)
            ]
            return pd.concat(rows, ignore_index=True)

        def dealt(outcome: str, mixes: np.ndarray) -> dict[str, Figure]:
            return figures(partial(curves.mixtures, mixes=mixes), self._found["arms", outcome])

        responses = (
            dealt("outcome", np.diag(self._reach)),
            figures(curves.policy_values, self._found["policy", "outcome"][0]["tally"]),
            dealt("outcome", self._mix[None]),
        )
        table = columns(
            "response", *(own["response"].times(survey.sign) for own in responses), shift=survey.centre
        )
        for outcome, scale in self._scales.items():
            random = dealt(outcome, self._mix[None])["gain"].times(scale)
            table = table.join(
                columns(_NAMES[outcome], self._blankets(outcome), self._versus(outcome, 0), random)
            )
        table.insert(0, "treated", [*self._reach, *[min(self._mix.sum(), 1.0)] * 2])
        names = ["nobody", *(f"everybody: {arm}" for arm in measures.arms[1:]), "model", "random"]
        return table.set_index(pd.Index(names, name="policy"))

    def actions(self) -> dict[str, float]:
        """The share of the rows to which the model's policy gives each arm."""
        shares = [max(1 - float(self._mix.sum()), 0.0), *self._mix[1:].tolist()]
        return dict(zip(self.measures.arms, shares, strict=True))

    def comparison(self) -> pd.DataFrame:
        """Following the score and following the rival, in the columns of `Measures.comparison`."""
        rows = {
            _NAMES[outcome]: (
                *(float(self._versus(outcome, own).value) for own in (0, "rival's")),
                *self.measures.verdict_confidence.estimate(self._versus(outcome, "rival")),
            )
            for outcome in self._scales
        }
        columns = ["score", "rival", "difference", "lower", "upper"]
        return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="metric"), columns)

    def profit(self) -> pd.DataFrame:
        """What `allocate` earns on these rows as its budget grows. Within a tie it is a straight line."""
        found, total = self._found["budgets"], self.measures.total_weight
        steps, treated, spend = np.cumsum(np.vstack([np.zeros(3), found["spend"]]), axis=0).T
        tally, points = of_cells(found["changes"], lambda part: 0 * part[:2]), [Estimate(0.0, 0.0, 0.0)]
        for first in range(0, 2 * len(found["spend"]), 2):
            change = of_cells(found["changes"], itemgetter(slice(first, first + 2)))
            tally = {name: tally[name] + change[name] for name in tally}
            # Rows that have moved on to a dearer arm leave rounding errors behind.
            sums = tally["sums"] * (np.abs(tally["sums"]) > _ROUNDING * np.abs(change["sums"]))
            gain = figures(curves.policy_values, tally | {"sums": sums})["gain"]
            points.append(self.measures.verdict_confidence.estimate(gain.times(total)))
        names = ["fraction", "budget", "profit", "profit_lower", "profit_upper"]
        columns = zip(names, [treated / total, spend, *np.transpose(points)], strict=True)
        table = pd.DataFrame({name: np.interp(PERCENTS * steps[-1], steps, own) for name, own in columns})
        if found["dearest"] > spend[-1] * (1 + _ROUNDING):  # No more would be spent.
            table.loc[len(table)] = table.iloc[-1].to_dict() | {"budget": found["dearest"]}
        return table

    def _is_supported(self, outcome: str, arm: int, gain: Figure) -> bool:
        """Whether the rows that the model treats otherwise than this blanket policy can show that it is better."""
        found = self._found["policy", outcome][arm]
        size = (
            np.abs(found["tally"]["sums"][:, 2::2]).sum() * self._scales[outcome] / self.measures.total_weight
        )
        enough = (
            found["described"][0, SIDES].min() >= FEWEST_FOR_VERDICT and gain.units().min() >= FEWEST_UNITS
        )
        return bool(enough and gain.value > _ROUNDING * size)

    def _gain_over_best(self, outcome: str, best: int, n_blankets: int) -> Estimate:
        """The gain over the truly best blanket policy is the least of the gains over each, so each bounds it.

        The least of several close estimates errs low. Where there is a close contender, the lower end is
        therefore one-sided, which still keeps a false "target" within the level's error rate (Berger's
        intersection-union test), and the upper end is corrected for the number of contenders.
        """
        gains = [self._versus(outcome, arm) for arm in range(n_blankets)]
        values = np.array([float(gain.value) for gain in gains])

        def margins(n_tests: float) -> np.ndarray:
            return np.array([float(self.measures.verdict_confidence.margin(gain, n_tests)) for gain in gains])

        one_sided, least = margins(0.5), values.argmin()
        n_close = np.count_nonzero(values - values[least] <= np.hypot(one_sided, one_sided[least]))
        lowers = values - (one_sided if n_close > 1 else margins(1))
        supported = [self._is_supported(outcome, arm, gain) for arm, gain in enumerate(gains)]
        lower = np.where(supported, lowers, np.minimum(lowers, 0)).min()
        upper = (values + margins(max(n_close / 2, 1))).min()
        return Estimate(float(values[best]), float(lower), float(max(upper, values[best])))

    @cached_property
    def advice(self) -> Advice:
        measures, outcome = self.measures, [*self._scales][-1]
        blankets = self._blankets(outcome)
        n_blankets = len(measures.arms) if self.has_blankets else 1
        best = int(blankets.value[:n_blankets].argmax())
        gain = self._gain_over_best(outcome, best, n_blankets)
        # To pay, the best of the treatments must outdo chance. To be ruled out, each must lose.
        pays = measures.arm_findings(blankets, len(measures.arms) - 1)[best] == "helped"
        loses = (
            (measures.arm_findings(blankets, 1)[1:] == "harmed").all()
            if self.has_blankets
            else gain.upper < 0
        )
        if measures.is_too_small() or measures.lacks_events() or math.isnan(gain.lower):
            return Advice("undecided", best, gain)
        found = {"target": gain.lower > 0, "treat_all": pays, "treat_none": loses, "undecided": True}
        return Advice(next(name for name, holds in found.items() if holds), best, gain)


def _index(figure: Figure) -> range:
    return range(np.size(figure.value))
