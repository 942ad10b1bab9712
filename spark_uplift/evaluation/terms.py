"""What each row adds to a comparison of two ways to give out the arms. counts.py lists a block's values."""

import numpy as np

from spark_uplift.adjustment.rows import comparable_arms, overlap_of
from spark_uplift.bins.blocks import Block
from spark_uplift.evaluation.delta_method import of_cells, tally
from spark_uplift.evaluation.survey import Survey
from spark_uplift.numerics.jit import kernel
from spark_uplift.numerics.statistics import ratio
from spark_uplift.settings import MAX_ARMS
from spark_uplift.tables.snapshot import Summary

ANY = MAX_ARMS  # As an arm to give: the treatments, mixed as they were in the experiment.


@kernel
def _fill_side(
    given: np.ndarray,
    arm: np.ndarray,
    factors: np.ndarray,
    weights: np.ndarray,
    outcome: np.ndarray,
    out: np.ndarray,
) -> None:
    """`out` gets the side's weights and weighted outcomes."""
    for row in range(len(arm)):
        weight = weights[row] * factors[given[row], arm[row]]
        out[0, row], out[1, row] = weight, weight * outcome[row]


@kernel
def _describe(cell: np.ndarray, terms: np.ndarray, is_event: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(cell)):
        treated, control, own = terms[1, row] > 0, terms[3, row] > 0, out[cell[row]]
        own[0] += treated
        own[1] += control
        own[2] += treated & is_event[row]
        own[3] += control & is_event[row]


class Weighed:
    """A block's weights and outcomes, as every tally uses them. An arm to give is a uint8 for each row, or an int."""

    def __init__(self, rows: Block, survey: Survey) -> None:
        block = rows.arrays()
        self.block, self.arm, self.shares, self.group = block, rows.arm, survey.shares, block.get("group")
        self.weight = block["weight"] if "weight" in block else np.ones(len(rows))
        # Stabilised inverse propensity weights: 1 where every row has the same chance of each arm.
        self.balanced = self.weight
        if "propensity" in block:
            self.balanced = self.weight * self.shares[self.arm] / block["propensity"]
        self.compared = comparable_arms(overlap_of(rows, len(self.shares))) if survey.is_partial else None
        self._is_event = rows.outcome != 0
        self.outcome = rows.outcome - np.float64(survey.centre)
        self.money = block.get("money", np.zeros(1)) - np.float64(survey.money_centre)
        if "expected" in block:
            self.outcome = self.outcome - (block["expected"] - survey.baseline)
            self.money = self.money - (block.get("value", 0.0) * block["expected"] - survey.worth)
        self.outcome *= survey.sign

    def _by_row(self, given: np.ndarray | int) -> np.ndarray:
        return np.full(len(self.arm), given, np.uint8) if isinstance(given, int) else given

    def _is_comparable(self, given: np.ndarray) -> np.ndarray:
        assert self.compared is not None
        return self.compared[given % ANY, np.arange(len(given))]

    def possible(self, given: np.ndarray | int) -> np.ndarray:
        """Nothing shows what an arm does to a row that could not have had it, so that row keeps the control."""
        given = self._by_row(given)
        return given if self.compared is None else given * self._is_comparable(given)

    def terms(
        self, outcome: np.ndarray, offer: np.ndarray | int, reference: np.ndarray | int = 0
    ) -> np.ndarray:
        """The five terms of curves.py. Rows that received their offer stand for the treated, and those that
        received their reference for the control."""
        n_arms, terms = len(self.shares), np.empty((5, len(self.arm)))
        factors = np.zeros((ANY + 1, n_arms))  # [arm to give, arm received]
        factors[:n_arms], factors[ANY, 1:] = np.diag(1 / self.shares), 1 / (1 - self.shares[0])
        terms[0] = self.weight
        for first, given, share in ((1, offer, 1 - self.shares[0]), (3, reference, self.shares[0])):
            given, side = self._by_row(given), terms[first : first + 2]
            _fill_side(given, self.arm, factors * share, self.balanced, outcome, side)
            if self.compared is not None:
                mixed = ratio(1 - self.shares[0], self.shares[1:] @ self.compared[1:])
                side *= np.where(given == ANY, mixed, 1)
                terms[0] *= self._is_comparable(given)
        return terms if self.compared is None else terms * (terms[0] > 0)

    def described(self, cell: np.ndarray, n_cells: int, terms: np.ndarray) -> np.ndarray:
        """[cell, 4]: the rows of the two sides, and then their events."""
        out = np.zeros((n_cells, 4), np.int64)
        _describe(cell.astype(np.uint32, copy=False), terms, self._is_event, out)
        return out

    def by_arm(self, outcome: np.ndarray) -> Summary:
        """The cells of `curves.arm_means`: each arm, and then the control's rows that each is compared with."""
        terms, n_arms, group = (
            np.stack([self.balanced, self.balanced * outcome]),
            len(self.shares),
            self.group,
        )
        own = tally(self.arm, n_arms, terms, group)
        if self.compared is None:
            return of_cells(own, lambda part: part[[*range(n_arms), *[0] * n_arms]])
        arm, row = np.nonzero(self.compared & (self.arm == 0))
        matched = tally(arm, n_arms, terms.take(row, 1), None if group is None else group[row])
        return {name: np.concatenate([own[name], matched[name]], int(name == "by_group")) for name in own}
