"""The pass that turns rows into the sums behind every figure of an evaluation.

A block has `arm` (0 is the control) and `outcome`, and any of:

    population           the user's weight, where the adjustment has set that of some rows to zero
    weight, propensity   as the user gave them, or as the adjustment estimated them
    expected             the outcome that the features predict, which is subtracted
    overlap<arm>         see adjustment/rows.py; a row that is compared with no treatment has no weight
    group                a hash of the id, below ID_GROUPS
    money, value         the outcome's worth less what the row's arm cost; the worth of one unit
    score, rival, yield  rankings, as rank keys; `yield` is net gain per unit of cost
    policy               0 to treat, and else 1
    <name>_offer         the treatment that a ranking or the policy would give; 0 or absent is "any"
    spend, truth         the expected cost of the yield's offer; the true effect of the score's
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from spark_uplift.adjustment.outliers import Outliers, tail_sums
from spark_uplift.adjustment.rows import COMPARED, comparable_arms, overlap_of
from spark_uplift.bins.blocks import Block
from spark_uplift.evaluation.delta_method import products, tally
from spark_uplift.evaluation.score_bins import Bins, census, coarse_firsts, fine_bins
from spark_uplift.evaluation.segments import Segments
from spark_uplift.experiment.scan import ID_GROUPS
from spark_uplift.numerics.rank_keys import scores_of
from spark_uplift.numerics.statistics import ratio
from spark_uplift.numerics.sums import sums_by
from spark_uplift.tables.snapshot import Snapshot, Summary

RANKINGS = ("score", "rival", "yield")


@dataclass(frozen=True)
class Survey:
    """What must be known of all rows before any can be counted."""

    names: frozenset[str]
    rows: np.ndarray  # By arm, like the next four.
    events: np.ndarray
    plain_means: np.ndarray
    weight: np.ndarray
    effective_rows: np.ndarray  # As many rows of equal weight would be as precise (Kish).
    plain_effects: np.ndarray  # By treatment, like the next two: weighted only as the user asked.
    compared_rows: np.ndarray  # The rows that its average effect is about,
    compared_weight: np.ndarray  # and their weight.
    outliers: Outliers | None
    n_units: int
    centre: float  # Taken off a continuous outcome, so that a large mean costs no precision.
    money_centre: float
    baseline: float
    worth: float  # The mean of value times baseline.
    binary: bool

    @property
    def shares(self) -> np.ndarray:
        return self.weight / self.weight.sum()

    @property
    def is_partial(self) -> bool:
        """Whether some treatment is compared on only some of the rows that have weight."""
        return bool((self.compared_weight < (1 - 1e-9) * self.weight.sum()).any())


def _survey(rows: Block, n_arms: int, tails: tuple[float, float] | None) -> Summary:
    block = rows.arrays()
    arm, outcome = block["arm"].astype(np.intp), block["outcome"]
    weight = block.get("weight", np.ones(len(arm)))
    balanced = weight / block["propensity"] if "propensity" in block else weight
    averaged: dict[str, np.ndarray] = {
        name: block[name] for name in ("outcome", "money", "expected") if name in block
    }
    if "expected" in block and "value" in block:
        averaged["worth"] = block["value"] * block["expected"]
    given, compared = block.get("population", weight), overlap_of(rows, n_arms) == COMPARED
    return {
        "plain": sums_by(rows.arm, n_arms, [outcome], weight=given),
        "compared": np.stack([np.count_nonzero(compared, axis=1), compared @ weight])
        if "overlap1" in block
        else np.tile([[len(arm)], [weight.sum()]], n_arms - 1),
        "tails": tail_sums(*tails, n_arms, rows) if tails else 0,
        "rows": np.bincount(arm, minlength=n_arms),
        "events": np.bincount(arm[outcome != 0], minlength=n_arms),
        "outcomes": np.bincount(arm, outcome, n_arms),
        "weight": np.bincount(arm, weight, n_arms),
        "balanced": np.stack([np.bincount(arm, power, n_arms) for power in (balanced, balanced**2)]),
        "groups": np.bincount(block.get("group", [0]), minlength=ID_GROUPS),
        "names": dict.fromkeys(block, 0),
        "census": {name: census(rows, name) for name in RANKINGS if name in block},
        "sums": {name: (weight * values).sum() for name, values in averaged.items()},
    }


def _read_survey(found: Summary, binary: bool, tails: tuple[float, float] | None) -> Survey:
    plain = found["plain"][:, 1] / found["plain"][:, 0]
    means = {name: float(total / found["weight"].sum()) for name, total in found["sums"].items()}
    return Survey(
        names=frozenset(found["names"]),
        rows=found["rows"],
        events=found["events"],
        plain_means=found["outcomes"] / found["rows"],
        weight=found["weight"],
        effective_rows=found["balanced"][0] ** 2 / found["balanced"][1],
        plain_effects=plain[1:] - plain[0],
        compared_rows=found["compared"][0].astype(np.int64),
        compared_weight=found["compared"][1],
        outliers=Outliers.find(found["tails"], *tails) if tails else None,
        n_units=int(np.count_nonzero(found["groups"]))
        if "group" in found["names"]
        else int(found["rows"].sum()),
        centre=0.0 if binary else means["outcome"],
        money_centre=means.get("money", 0.0),
        baseline=means.get("expected", 0.0),
        worth=means.get("worth", 0.0),
        binary=binary,
    )


@dataclass(frozen=True)
class Ranking:
    fine: Bins
    firsts: np.ndarray  # The fine bins with which the coarse ones begin.

    def coarse_of_fine(self) -> np.ndarray:
        return np.repeat(
            np.arange(len(self.firsts), dtype=np.uint32), np.diff(self.firsts, append=len(self.fine.rows))
        )


class _Weighed:
    """A block's weights and outcomes, as every tally uses them."""

    def __init__(self, rows: Block, survey: Survey) -> None:
        block = rows.arrays()
        self.block, self.arm, self.shares = block, block["arm"], survey.shares
        self.weight = block.get("weight", np.ones(len(self.arm)))
        # Stabilised inverse propensity weights: 1 where every row has the same chance of each arm.
        self.balanced = self.weight
        if "propensity" in block:
            self.balanced = self.weight * self.shares[self.arm] / block["propensity"]
        self.compared = comparable_arms(overlap_of(rows, len(self.shares))) if survey.is_partial else None
        self.outcome = block["outcome"] - np.float64(survey.centre)
        self.money = block.get("money", np.zeros(1)) - np.float64(survey.money_centre)
        if "expected" in block:
            self.outcome = self.outcome - (block["expected"] - survey.baseline)
            self.money = self.money - (block.get("value", 0.0) * block["expected"] - survey.worth)

    def terms(self, name: str, outcome: np.ndarray) -> np.ndarray:
        """The five terms of curves.py. Rows that received the offer stand for all treated rows."""
        terms = np.empty((5, len(self.arm)))
        terms[0] = self.weight
        np.multiply(self.balanced, self.arm > 0, out=terms[1])
        np.multiply(self.balanced, self.arm == 0, out=terms[3])
        offer, pooled = self.block.get(f"{name}_offer"), np.ones(1)
        if self.compared is not None:
            offer = np.zeros_like(self.arm) if offer is None else offer
            pooled = ratio(1 - self.shares[0], self.shares[1:] @ self.compared[1:])
            # Nothing shows what an offer does to a row that could not have had it, so the row is left out.
            terms[[0, 1, 3]] *= self.compared[offer, np.arange(len(offer))]
        if offer is not None:
            scale = (1 - self.shares[0]) / self.shares[self.arm]
            terms[1] *= np.where(offer == 0, pooled, scale * (offer == self.arm))
        np.multiply(terms[1], outcome, out=terms[2])
        np.multiply(terms[3], outcome, out=terms[4])
        return terms

    def by_arm(self, outcome: np.ndarray) -> Summary:
        """The cells of `curves.arm_means`: each arm, and then the control's rows that each is compared with."""
        terms, n_arms, group = (
            np.stack([self.balanced, self.balanced * outcome]),
            len(self.shares),
            self.block.get("group"),
        )
        own = tally(self.arm, n_arms, terms, group)
        if self.compared is None:
            return {
                name: part.take([*range(n_arms), *[0] * n_arms], int(name == "by_group"))
                for name, part in own.items()
            }
        arm, row = np.nonzero(self.compared & (self.arm == 0))
        matched = tally(arm, n_arms, terms[:, row], None if group is None else group[row])
        return {name: np.concatenate([own[name], matched[name]], int(name == "by_group")) for name in own}


def _count_rankings(
    rows: _Weighed, rankings: dict[str, Ranking], segments: tuple[np.ndarray, int] | None
) -> Summary:
    block, group = rows.block, rows.block.get("group")
    found: Summary = {}
    cells = {}
    for name, ranking in rankings.items():
        terms = rows.terms(name, rows.money if name == "yield" else rows.outcome)
        fine, n_fine, n_coarse = ranking.fine.index(block[name]), len(ranking.fine.rows), len(ranking.firsts)
        coarse = ranking.coarse_of_fine()[fine]
        cells[name] = coarse, terms
        found[name] = {"coarse": tally(coarse, n_coarse, terms, group), "fine": sums_by(fine, n_fine, terms)}
        if name == "yield":
            found[name]["spend"] = sums_by(fine, n_fine, [terms[0], terms[0] * block["spend"]])
        if name == "score":
            scores = scores_of(block[name])
            sides = terms[1::2] > 0
            # Treated and control rows, the events of each, and the weighted score.
            described = np.vstack([sides, sides & (block["outcome"] != 0), rows.weight * scores])
            found["described"] = sums_by(coarse, n_coarse, described)
            if ranking.fine.pooled.any():
                found["sizes"] = sums_by(fine, n_fine, np.abs(terms[2::2]))
                found["outcome"] = {"highest": np.abs(rows.outcome).max()}
            if segments:
                found["segments"] = tally(*segments, terms, group)
                found["segments_described"] = sums_by(*segments, described)
            if "truth" in block:
                error = scores - block["truth"]
                found["error"] = np.array([(rows.weight * error).sum(), (rows.weight * error**2).sum()])
    if "rival" in rankings and group is None:
        (ours, our_terms), (theirs, their_terms) = cells["score"], cells["rival"]
        n_ours, n_theirs = len(rankings["score"].firsts), len(rankings["rival"].firsts)
        found["crossed"] = products(ours * n_theirs + theirs, n_ours * n_theirs, our_terms, their_terms)
    return found


def _count(survey: Survey, rankings: dict[str, Ranking], segments: Segments | None, own: Block) -> Summary:
    rows = _Weighed(own, survey)
    block, group = rows.block, rows.block.get("group")
    found = _count_rankings(rows, rankings, segments and (segments.of_rows(own), len(segments.described)))
    for name in ("outcome", "money"):
        if name in block:
            outcome = getattr(rows, name)
            found["arms", name] = rows.by_arm(outcome)
            if "policy" in block:
                found["policy", name] = tally(block["policy"], 2, rows.terms("policy", outcome), group)
    return found


@dataclass(frozen=True)
class Counts:
    survey: Survey
    rankings: dict[str, Ranking]
    found: Summary


def count(
    rows: Snapshot, n_arms: int, limits: tuple[float, float], binary: bool, segments: Segments | None = None
) -> Counts:
    """`limits` are the outcome's."""
    tails = None if binary or limits[0] == limits[1] else (float(np.clip(0, *limits)), limits[1] - limits[0])
    found = rows.summarise(partial(_survey, n_arms=n_arms, tails=tails), "surveying the rows")
    survey, rankings = _read_survey(found, binary, tails), {}
    for name, first_census in found["census"].items():
        fine = fine_bins(rows, name, first_census)
        rankings[name] = Ranking(fine, coarse_firsts(fine, int(survey.rows.min())))
    return Counts(
        survey, rankings, rows.summarise(partial(_count, survey, rankings, segments), "counting the rows")
    )
