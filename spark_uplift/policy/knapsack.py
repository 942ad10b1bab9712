"""The most net gain within a budget: the greedy solution of the multiple-choice knapsack's linear program.

A row's worthwhile arms lie on the upper hull of its (cost, net gain) points. Moving along the hull is a
series of steps with falling returns per unit of cost. All rows' steps are taken in order of return until
one does not fit, which leaves less than one row's gain to the linear program.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from spark_uplift.evaluation.passes import Block, Rows, Summary
from spark_uplift.evaluation.score_bins import LAST_KEY, rank_keys, scores_of

_BUCKETS = 1 << 16
ROUNDING = 1 - 2.0**-50  # Lets ten costs of 0.1 fit a budget of 1, though the double is a shade over 0.1.


@dataclass(frozen=True)
class Purse:
    """A budget in whole decimal units, under 2**53 of them, so that sums within it are exact in any order."""

    budget: float
    n_treatments: int

    @property
    def scale(self) -> float:
        return 10.0 ** min(14 - math.floor(math.log10(self.budget)), 300) if self.budget else 1.0

    @property
    def units(self) -> float:
        return float(math.floor(self.budget * self.scale + 0.25))

    @property
    def dearest(self) -> float:
        """Greater costs are all equally unaffordable."""
        return 2 * self.budget + 1 / self.scale

    def price(self, costs: np.ndarray) -> np.ndarray:
        return np.ceil(np.minimum(costs, self.dearest) * self.scale * ROUNDING)


class Step(NamedTuple):
    rows: np.ndarray
    arm: np.ndarray
    key: np.ndarray  # The rank key of the return; strictly later than the row's previous step.
    price: np.ndarray


class Cutoff(NamedTuple):
    """The first step that does not fit. Of the rows that share it, the first `copies` still do."""

    key: int
    tie: int
    copies: int

    @property
    def gain(self) -> float:
        return float(scores_of(np.array([self.key], np.uint64))[0])

    @property
    def signed_tie(self) -> int:
        return self.tie - (1 << 63)


def _steps(block: Block, purse: Purse) -> Iterator[Step]:
    """Walk all rows along their hulls together."""
    arms = range(1, purse.n_treatments + 1)
    nets, prices = [block[f"net{arm}"] for arm in arms], [purse.price(block[f"cost{arm}"]) for arm in arms]
    rows = np.arange(len(nets[0]))
    net, price, earliest = np.zeros(len(rows)), np.zeros(len(rows)), np.zeros(len(rows), np.uint64)
    for _ in arms:
        best, chosen = np.full(len(rows), -1.0), np.zeros(len(rows), np.int8)
        next_net, next_price = net, price
        for arm, all_nets, all_prices in zip(arms, nets, prices, strict=True):
            arm_net, arm_price = all_nets[rows], all_prices[rows]
            with np.errstate(all="ignore"):
                gain = (arm_net - net) / np.maximum(arm_price - price, 0)
            ahead = (gain > best) | ((gain == best) & (arm_price < next_price))
            better = ahead & (arm_net > net) & (arm_price <= purse.units)
            best, chosen = np.where(better, gain, best), np.where(better, np.int8(arm), chosen)
            next_net, next_price = (
                np.where(better, arm_net, next_net),
                np.where(better, arm_price, next_price),
            )
        moved = np.flatnonzero(chosen)
        # A step can only be cheaper than the last through rounding; it then refunds nothing.
        next_price = np.maximum(next_price, price)
        rows, key = rows[moved], np.maximum(rank_keys(best[moved]), earliest[moved])
        yield Step(rows, chosen[moved], key, (next_price - price)[moved])
        net, price, earliest = next_net[moved], next_price[moved], key + np.uint64(1)


def _tie_keys(block: Block) -> np.ndarray:
    return block["tie"].astype(np.int64).view(np.uint64) ^ np.uint64(1 << 63)


def list_steps(block: Block, purse: Purse) -> Block:
    """What `find_cutoff` needs to know of these rows."""
    steps, ties = list(_steps(block, purse)), _tie_keys(block)
    return {
        "key": np.concatenate([step.key for step in steps]),
        "tie": np.concatenate([ties[step.rows] for step in steps]),
        "price": np.concatenate([step.price for step in steps]),
    }


def _census(steps: Block, box: list[tuple[int, int]], axis: int) -> Summary:
    """The extent of the steps inside a box of keys and ties, and their prices by bucket along one axis."""
    (first_key, last_key), (first_tie, last_tie) = np.array(box, np.uint64)
    inside = np.flatnonzero((steps["key"] >= first_key) & (steps["key"] <= last_key))
    inside = inside[(steps["tie"][inside] >= first_tie) & (steps["tie"][inside] <= last_tie)]
    axes, prices = (steps["key"][inside], steps["tie"][inside]), steps["price"][inside]
    first, last = box[axis]
    buckets = (axes[axis] - np.uint64(first)) // np.uint64((last - first) // _BUCKETS + 1)
    return {
        "prices": np.bincount(buckets.astype(np.intp), prices, _BUCKETS),
        "lowest": np.array([values.min(initial=LAST_KEY) for values in axes], np.uint64),
        "highest": np.array([values.max(initial=0) for values in axes], np.uint64),
        "price": {"highest": prices.max(initial=0)},
    }


def find_cutoff(steps: Rows, purse: Purse) -> Cutoff | None:
    """Narrow a box around the first step that does not fit, 16 bits a pass. None if every step fits."""
    box, axis, left = [(0, int(LAST_KEY))] * 2, 0, purse.units
    while True:
        found = steps.summarise(partial(_census, box=box, axis=axis))
        spent = np.cumsum(found["prices"])
        if spent[-1] <= left:
            return None
        first, width = box[axis][0], (box[axis][1] - box[axis][0]) // _BUCKETS + 1
        box = list(zip(found["lowest"].tolist(), found["highest"].tolist(), strict=True))
        if all(lowest == highest for lowest, highest in box):
            return Cutoff(box[0][0], box[1][0], int(left // found["price"]["highest"]))
        if box[axis][0] == box[axis][1]:
            axis = 1
            continue
        bucket = int(np.searchsorted(spent, left, side="right"))
        left -= spent[bucket - 1] if bucket else 0
        first += bucket * width
        box[axis] = (max(first, box[axis][0]), min(first + width - 1, box[axis][1]))


def choose_arms(block: Block, purse: Purse, cutoff: Cutoff | None) -> np.ndarray:
    """Each row's arm; 0 is the control. `copy` numbers, from 1, the rows that share the cutoff's tie key."""
    arms, ties = np.zeros(len(block["tie"]), np.int8), _tie_keys(block)
    if cutoff is None:
        cutoff = Cutoff(int(LAST_KEY), 0, 0)
    key, tie = np.uint64(cutoff.key), np.uint64(cutoff.tie)
    wins_tie = ties < tie
    if cutoff.copies:
        wins_tie |= (ties == tie) & (block["copy"] <= cutoff.copies)
    for step in _steps(block, purse):
        taken = (step.key < key) | ((step.key == key) & wins_tie[step.rows])
        arms[step.rows[taken]] = step.arm[taken]
    return arms
