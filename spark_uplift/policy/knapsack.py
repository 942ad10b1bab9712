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

from spark_uplift.bins.bags import labelled_by_content
from spark_uplift.bins.blocks import Block
from spark_uplift.numerics.rank_keys import LAST_KEY, rank_keys
from spark_uplift.tables.snapshot import Snapshot, Summary

_BUCKETS = 1 << 16
_ROUNDING = 1 - 2.0**-50  # Lets ten costs of 0.1 fit a budget of 1, though the double is a shade over 0.1.


@dataclass(frozen=True)
class Budget:
    """A budget in whole decimal units, under 2**53 of them, so that sums within it are exact in any order."""

    amount: float

    @property
    def scale(self) -> float:
        return 10.0 ** min(14 - math.floor(math.log10(self.amount)), 300) if self.amount else 1.0

    @property
    def units(self) -> float:
        return float(math.floor(self.amount * self.scale + 0.25))

    @property
    def dearest(self) -> float:
        """Greater costs are all equally unaffordable."""
        return 2 * self.amount + 1 / self.scale

    def price(self, costs: np.ndarray) -> np.ndarray:
        return np.ceil(np.minimum(costs, self.dearest) * self.scale * _ROUNDING)


class Options(NamedTuple):
    nets: np.ndarray  # [treatment, row], as are the costs
    costs: np.ndarray
    ties: np.ndarray  # int64: among equal returns, the least goes first.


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


def hull_steps(nets: np.ndarray, prices: np.ndarray, dearest: float = np.inf) -> Iterator[Step]:
    """Walk all rows along their hulls together. Both arrays are [treatment, row].

    The nth result holds the rows that have an nth step. A budget buys steps in rising order of their keys.
    """
    arms, rows = range(1, len(nets) + 1), np.arange(len(nets[0]))
    net, price, earliest = np.zeros(len(rows)), np.zeros(len(rows)), np.zeros(len(rows), np.uint64)
    for _ in arms:
        best, chosen = np.full(len(rows), -1.0), np.zeros(len(rows), np.int8)
        next_net, next_price = net, price
        for arm, all_nets, all_prices in zip(arms, nets, prices, strict=True):
            arm_net, arm_price = all_nets[rows], all_prices[rows]
            with np.errstate(all="ignore"):
                gain = (arm_net - net) / np.maximum(arm_price - price, 0)
            ahead = (gain > best) | ((gain == best) & (arm_price < next_price))
            better = ahead & (arm_net > net) & (arm_price <= dearest)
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


def _steps(options: Options, budget: Budget) -> Iterator[Step]:
    return hull_steps(options.nets, budget.price(options.costs), budget.units)


def _tie_keys(options: Options) -> np.ndarray:
    return options.ties.view(np.uint64) ^ np.uint64(1 << 63)


def list_steps(options: Options, budget: Budget) -> Block:
    """For `find_cutoff`: a row for each step, whose outcome is its price."""
    rows, arm, key, price = map(np.concatenate, zip(*_steps(options, budget), strict=True))
    return labelled_by_content(
        Block.unlabelled(arm, price, extra={"key": key, "tie": _tie_keys(options)[rows]})
    )


def _census(steps: Block, box: list[tuple[int, int]], axis: int) -> Summary:
    """The extent of the steps inside a box of keys and ties, and their prices by bucket along one axis."""
    (first_key, last_key), (first_tie, last_tie) = np.array(box, np.uint64)
    keys, ties = steps.extra["key"], steps.extra["tie"]
    inside = np.flatnonzero((keys >= first_key) & (keys <= last_key))
    inside = inside[(ties[inside] >= first_tie) & (ties[inside] <= last_tie)]
    axes, prices = (keys[inside], ties[inside]), steps.outcome[inside]
    first, last = box[axis]
    buckets = (axes[axis] - np.uint64(first)) // np.uint64((last - first) // _BUCKETS + 1)
    return {
        "prices": np.bincount(buckets.astype(np.intp), prices, _BUCKETS),
        "lowest": np.array([values.min(initial=LAST_KEY) for values in axes], np.uint64),
        "highest": np.array([values.max(initial=0) for values in axes], np.uint64),
        "price": {"highest": prices.max(initial=0)},
    }


def find_cutoff(steps: Snapshot, budget: Budget) -> Cutoff | None:
    """Narrow a box around the first step that does not fit, 16 bits a pass. None if every step fits."""
    box, axis, left = [(0, int(LAST_KEY))] * 2, 0, budget.units
    while steps.n_rows:
        found = steps.summarise(partial(_census, box=box, axis=axis), "finding the cutoff")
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
    return None


def choose_arms(
    options: Options, budget: Budget, cutoff: Cutoff | None, copy: np.ndarray | float
) -> np.ndarray:
    """Each row's arm; 0 is the control. `copy` numbers, from 1, the rows that share the cutoff's step and tie."""
    arms, ties = np.zeros(len(options.ties), np.int8), _tie_keys(options)
    key, tie, copies = cutoff or Cutoff(int(LAST_KEY), 0, 0)
    wins_tie = (ties < np.uint64(tie)) | ((ties == np.uint64(tie)) & (copy <= copies))
    for step in _steps(options, budget):
        taken = (step.key < np.uint64(key)) | ((step.key == np.uint64(key)) & wins_tie[step.rows])
        arms[step.rows[taken]] = step.arm[taken]
    return arms
