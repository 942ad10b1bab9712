"""The pass that turns rows into the sums behind every figure of an evaluation.

A block has `arm` (0 is the control) and `outcome`, and any of:

    population            the user's weight, where the adjustment has set that of some rows to zero
    weight, propensity    as the user gave them, or as the adjustment estimated them
    expected              the outcome that the features predict, which is subtracted
    overlap<arm>          see adjustment/rows.py; a row that is compared with no treatment has no weight
    group                 a hash of the id, below ID_GROUPS
    fold                  for scores that were made out of fold
    money, value          the outcome's worth less what the row's arm cost; the worth of one unit, with its sign
    score, rival          rankings, as rank keys of the predicted benefit
    <ranking>_offer       the treatment with that benefit; absent is `terms.ANY`
    truth                 its true benefit, for the score
    action, rival_action  the arm that following the score, or the rival, gives
    offer, benefit, net   the treatment that is advised or comes nearest to it, and its predicted benefit and net
                          gain; absent, they are the score's
    step<n>               the rank key of the row's nth step in policy/knapsack.py, or LAST_KEY if it has none
    step<n>_offer, _spend the arm that the step leads to, and what it adds to the spend
    dearest               the cost of the dearest treatment
"""

from dataclasses import dataclass
from functools import partial
from itertools import count as numbers
from itertools import takewhile

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.evaluation.curves import PERCENTS
from spark_uplift.evaluation.delta_method import products, tally
from spark_uplift.evaluation.score_bins import Bins, Keys, census, coarse_firsts, fine_bins, nearest_firsts
from spark_uplift.evaluation.segments import Segments
from spark_uplift.evaluation.survey import Survey, read_survey, survey_sums
from spark_uplift.evaluation.terms import ANY, Weighed
from spark_uplift.numerics.rank_keys import LAST_KEY, scores_of
from spark_uplift.numerics.sums import sums_by
from spark_uplift.tables.snapshot import Snapshot, Summary

RANKINGS = ("score", "rival")


@dataclass(frozen=True)
class Ranking:
    keys: Keys
    fine: Bins
    firsts: np.ndarray  # The fine bins with which the coarse ones begin.

    def coarse_of_fine(self) -> np.ndarray:
        return np.repeat(
            np.arange(len(self.firsts), dtype=np.uint32), np.diff(self.firsts, append=len(self.fine.rows))
        )


def _all_keys(block: Block) -> dict[str, Keys]:
    steps = tuple(takewhile(block.extra.__contains__, map("step{}".format, numbers(1))))
    return {name: Keys((name,)) for name in RANKINGS if name in block.extra} | (
        {"steps": Keys(steps)} if steps else {}
    )


def _survey(block: Block, n_arms: int, tails: tuple[float, float] | None) -> Summary:
    found = survey_sums(block, n_arms, tails)
    found["folds"] = {"highest": block.extra.get("fold", np.zeros(1, int)).max()}
    return found | {"census": {(name, keys): census(block, keys) for name, keys in _all_keys(block).items()}}


def _groups(
    rows: Weighed, cell: np.ndarray, n_cells: int, terms: np.ndarray, predicted: np.ndarray
) -> Summary:
    return {
        "tally": tally(cell, n_cells, terms, rows.group),
        "described": rows.described(cell, n_cells, terms),
        "predicted": sums_by(cell, n_cells, [terms[0] * predicted])[:, 0],
    }


def _count_rankings(rows: Weighed, own: Block, rankings: dict[str, Ranking]) -> Summary:
    block, cells = rows.block, {}
    found: Summary = {}
    for name in rankings.keys() & RANKINGS:
        ranking, scores = rankings[name], scores_of(block[name])
        terms = rows.terms(rows.outcome, block.get(f"{name}_offer", ANY))
        fine, n_fine = ranking.fine.index(ranking.keys.of(own, name)), len(ranking.fine.rows)
        cells[name] = (coarse := ranking.coarse_of_fine().take(fine)), terms
        found[name] = _groups(rows, coarse, len(ranking.firsts), terms, scores)
        found[name]["fine"] = sums_by(fine, n_fine, terms)
        if name == "score" and ranking.fine.pooled.any():
            found["sizes"] = sums_by(fine, n_fine, np.abs(terms[2::2]))
            found["outcome"] = {"highest": np.abs(rows.outcome).max()}
        if name == "score" and "truth" in block:
            error = scores - block["truth"]
            found["error"] = np.array([(rows.weight * error).sum(), (rows.weight * error**2).sum()])
    if "rival" in rankings and rows.group is None:
        (ours, our_terms), (theirs, their_terms) = cells["score"], cells["rival"]
        n_ours, n_theirs = len(rankings["score"].firsts), len(rankings["rival"].firsts)
        found["crossed"] = products(ours * n_theirs + theirs, n_ours * n_theirs, our_terms, their_terms)
    return found


def _count_segments(rows: Weighed, own: Block, segments: Segments) -> Summary:
    block, cell, n_cells = rows.block, segments.of_rows(own), len(segments.described) + 1
    offer = block.get("offer", block.get("score_offer", ANY))
    predicted = {"outcome": block.get("benefit", scores_of(block["score"])), "money": block.get("net")}
    return {
        ("segments", name): _groups(rows, cell, n_cells, rows.terms(getattr(rows, name), offer), values)
        for name, values in predicted.items()
        if values is not None
    }


def _versus(rows: Weighed, outcome: np.ndarray, action: np.ndarray, reference: np.ndarray | int) -> Summary:
    """Two policies, in the cells of `curves.policy_values`: the rows where they differ, and the rest."""
    action, reference = rows.possible(action), rows.possible(reference)
    cell, terms = (action == reference).astype(np.uint32), rows.terms(outcome, action, reference)
    return {"tally": tally(cell, 2, terms, rows.group), "described": rows.described(cell, 2, terms)}


def _count_policies(rows: Weighed, name: str, decides: bool) -> Summary:
    """The policy against the control and the rival's, and if this outcome `decides` against every treatment."""
    outcome, action = getattr(rows, name), rows.block["action"]
    references = range(len(rows.shares) if decides else 1)
    found: Summary = {arm: _versus(rows, outcome, action, arm) for arm in references}
    if (rivals := rows.block.get("rival_action")) is not None:
        found |= {
            "rival": _versus(rows, outcome, action, rivals),
            "rival's": _versus(rows, outcome, rivals, 0),
        }
    return found


def _count_budgets(rows: Weighed, own: Block, steps: Ranking) -> Summary:
    """By budget, what the steps that it adds change in the cells of `_versus` the control, and in the spend."""
    cuts, n_budgets = steps.fine.starts[steps.firsts[1:]], len(steps.firsts)

    def state(offer: np.ndarray, budget: np.ndarray) -> Summary:
        offer = rows.possible(offer)
        return tally(2 * budget + (offer == 0), 2 * n_budgets + 2, rows.terms(rows.money, offer), rows.group)

    before, spend = np.zeros(len(own), np.uint8), np.zeros((n_budgets + 1, 3))
    changes = state(before, np.zeros(len(own), np.uint32))
    for name in steps.keys.names:
        if not (taken := own.extra[name] != LAST_KEY).any():
            break
        # One more budget takes the steps that do not exist.
        budget = np.where(taken, np.searchsorted(cuts, steps.keys.of(own, name), "right"), n_budgets)
        new, old = state(after := own.extra[f"{name}_offer"], budget), state(before, budget)
        changes = {part: changes[part] + (new[part] - old[part]) for part in changes}
        amounts = [np.ones(len(own)), rows.weight * (before == 0), rows.weight * own.extra[f"{name}_spend"]]
        before, spend = after, spend + sums_by(budget, n_budgets + 1, amounts)
    return {"changes": changes, "spend": spend[:-1], "dearest": (rows.weight * own.extra["dearest"]).sum()}


def _count(survey: Survey, rankings: dict[str, Ranking], segments: Segments | None, own: Block) -> Summary:
    rows = Weighed(own, survey)
    found = _count_rankings(rows, own, rankings) | (_count_segments(rows, own, segments) if segments else {})
    names = [name for name in ("outcome", "money") if name in rows.block]
    for name in names:
        found["arms", name] = rows.by_arm(getattr(rows, name))
        if "action" in rows.block:
            found["policy", name] = _count_policies(rows, name, decides=name == names[-1])
    if "action" in rows.block:
        found["actions"] = sums_by(rows.possible(rows.block["action"]), ANY + 1, [rows.weight])[:, 0]
    if "steps" in rankings:
        found["budgets"] = _count_budgets(rows, own, rankings["steps"])
    return found


@dataclass(frozen=True)
class Counts:
    survey: Survey
    rankings: dict[str, Ranking]
    found: Summary


def count(
    rows: Snapshot,
    n_arms: int,
    limits: tuple[float, float],
    binary: bool,
    segments: Segments | None = None,
    sign: int = 1,
) -> Counts:
    """`limits` are the outcome's, and `sign` is -1 if a lower one is better."""
    tails = None if binary or limits[0] == limits[1] else (float(np.clip(0, *limits)), limits[1] - limits[0])
    found = rows.summarise(partial(_survey, n_arms=n_arms, tails=tails), "surveying the rows")
    survey, rankings = read_survey(found, binary, sign, tails), {}
    for (name, keys), first_census in found["census"].items():
        if "fold" in survey.names:
            keys, first_census = keys.within_folds(rows, int(found["folds"]["highest"]) + 1), None
        fine = fine_bins(rows, keys, first_census)
        firsts = (
            nearest_firsts(fine.rows, PERCENTS)
            if name == "steps"
            else coarse_firsts(fine, int(survey.rows.min()))
        )
        rankings[name] = Ranking(keys, fine, firsts)
    return Counts(
        survey, rankings, rows.summarise(partial(_count, survey, rankings, segments), "counting the rows")
    )
