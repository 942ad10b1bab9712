"""The most net gain within budgets: the greedy solution of the multiple-choice knapsack's linear program.

A row's worthwhile arms lie on the upper hull of its (cost, net gain) points. Moving along the hull is a
series of steps with falling returns per unit of cost. Each budget buys its rows' steps in order of return until
one does not fit, which leaves less than one row's gain to the linear program.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from spark_uplift.bins.bags import labelled_by_content
from spark_uplift.bins.blocks import Block
from spark_uplift.numerics.jit import kernel
from spark_uplift.numerics.rank_keys import LAST_KEY, rank_keys
from spark_uplift.tables.snapshot import Snapshot, Summary

_MOST_BITS = 18  # Of the buckets in a pass, which the budgets share.
_ROUNDING = 1 - 2.0**-50  # Lets ten costs of 0.1 fit a budget of 1, though the double is a shade over 0.1.
_EVERYWHERE, _NOWHERE = [(0, int(LAST_KEY))] * 2, [(1, 0)] * 2

Box = list[tuple[int, int]]  # The first and last key, and the first and last tie.


class Options(NamedTuple):
    nets: np.ndarray  # [treatment, row]
    prices: np.ndarray  # [treatment, row] or [treatment, 1], in the units of the row's budget.
    ties: np.ndarray  # int64: among equal returns, the least goes first.
    groups: np.ndarray  # uint16: the position of each row's budget.


@dataclass(frozen=True, eq=False)
class Budgets:
    """Each in whole decimal units, under 2**53 of them, so that sums within it are exact in any order."""

    scales: np.ndarray
    units: np.ndarray

    @classmethod
    def of(cls, amounts: Sequence[float]) -> Self:
        scales = np.array(
            [10.0 ** min(14 - math.floor(math.log10(one)), 300) if one else 1 for one in amounts]
        )
        return cls(scales, np.floor(amounts * scales + 0.25))

    def own(self, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """From a value for each budget to one that broadcasts to the rows."""
        return values[groups] if len(self.units) > 1 else values

    def price(self, costs: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Infinite where the whole budget would not pay."""
        with np.errstate(over="ignore"):
            prices = np.ceil(costs * self.own(self.scales, groups) * _ROUNDING)
        return np.where(prices <= self.own(self.units, groups), prices, np.inf)


class Step(NamedTuple):
    rows: np.ndarray
    arm: np.ndarray
    key: np.ndarray  # The rank key of the return; strictly later than the row's previous step.
    price: np.ndarray


def hull_steps(nets: np.ndarray, prices: np.ndarray) -> Iterator[Step]:
    """Walk all rows along their hulls together. Both arrays broadcast to [treatment, row].

    The nth result holds the rows that have an nth step. A budget buys steps in rising order of their keys.
    """
    nets, prices = np.asarray(nets, np.float64), np.array(np.broadcast_to(prices, nets.shape), np.float64)
    n_rows = nets.shape[1]
    rows, earliest = np.arange(n_rows), np.zeros(n_rows, np.uint64)
    net, price = np.zeros((2, n_rows))
    for _ in nets:
        returns, chosen, extra = np.empty(len(rows)), np.zeros(len(rows), np.int8), np.empty(len(rows))
        _step_up(nets, prices, rows, net, price, returns, chosen, extra)
        moved = np.flatnonzero(chosen)
        rows, key = rows[moved], np.maximum(rank_keys(returns[moved]), earliest[moved])
        yield Step(rows, chosen[moved], key, extra[moved])
        earliest = key + np.uint64(1)


@kernel
def _step_up(
    nets: Any, prices: Any, rows: Any, net: Any, price: Any, returns: Any, chosen: Any, extra: Any
) -> None:
    """Move these rows' `net` and `price` on to the arm with the greatest return, and of those the cheapest."""
    for i, row in enumerate(rows):
        best, next_net, next_price = -1.0, net[row], price[row]
        for treatment in range(len(nets)):
            own_net, own_price = nets[treatment, row], prices[treatment, row]
            if own_net > net[row] and own_price < np.inf:
                gain = (own_net - net[row]) / max(own_price - price[row], 0.0)
                if gain > best or (gain == best and own_price < next_price):
                    best, next_net, next_price, chosen[i] = gain, own_net, own_price, treatment + 1
        # A step can only be cheaper than the last through rounding; it then refunds nothing.
        next_price = max(next_price, price[row])
        returns[i], extra[i], net[row], price[row] = best, next_price - price[row], next_net, next_price


def _tie_keys(options: Options) -> np.ndarray:
    return options.ties.view(np.uint64) ^ np.uint64(1 << 63)


def list_steps(options: Options) -> Block:
    """For `find_cutoffs`: a row for each step, whose outcome is its price."""
    rows, arm, key, price = map(np.concatenate, zip(*hull_steps(options.nets, options.prices), strict=True))
    extra = {"key": key, "tie": _tie_keys(options)[rows], "group": options.groups[rows]}
    return labelled_by_content(Block.unlabelled(arm, price, extra=extra))


class Cutoffs(NamedTuple):
    """For each budget, the first step that does not fit. Of the rows that share it, the first `copies` still do."""

    keys: np.ndarray
    ties: np.ndarray
    copies: np.ndarray

    def choose(self, options: Options, copy: np.ndarray | float = np.inf) -> np.ndarray:
        """Each row's arm; 0 is the control. `copy` numbers, from 1, the rows that share the cutoff's step and tie."""
        arms, ties = np.zeros(len(options.ties), np.int8), _tie_keys(options)
        keys, last_ties, copies = (values[options.groups] for values in self)
        wins_tie = (ties < last_ties) | ((ties == last_ties) & (np.maximum(copy, 1) <= copies))
        for step in hull_steps(options.nets, options.prices):
            taken = (step.key < keys[step.rows]) | ((step.key == keys[step.rows]) & wins_tie[step.rows])
            arms[step.rows[taken]] = step.arm[taken]
        return arms


@kernel
def _tally(steps: Any, boxes: Any, axes: Any, shifts: Any, spent: Any, lowest: Any, highest: Any) -> None:
    groups, keys, ties, prices = steps
    for i, group in enumerate(groups):
        place, box = (keys[i], ties[i], np.uint64(prices[i])), boxes[group]
        if box[0, 0] <= place[0] <= box[0, 1] and box[1, 0] <= place[1] <= box[1, 1]:
            axis = axes[group]
            spent[group, (place[axis] - box[axis, 0]) >> shifts[group]] += prices[i]
            for j in range(3):
                lowest[group, j], highest[group, j] = (
                    min(lowest[group, j], place[j]),
                    max(highest[group, j], place[j]),
                )


def _census(boxes: Any, axes: Any, shifts: Any, bits: int, steps: Block) -> Summary:
    """The steps in each budget's box: their prices by bucket of one axis, and the extreme keys, ties and prices."""
    spent, lowest = np.zeros((len(boxes), 1 << bits)), np.full((len(boxes), 3), LAST_KEY, np.uint64)
    columns = steps.extra["group"], steps.extra["key"], steps.extra["tie"], steps.outcome
    _tally(columns, boxes, axes, shifts, spent, lowest, highest := np.zeros_like(lowest))
    return {"spent": spent, "lowest": lowest, "highest": highest}


def _narrowing(left: float, bits: int, cutoff: np.ndarray) -> Generator[tuple[Box, int, int], Any, None]:
    """Narrow a box around one budget's first step that does not fit, and write that step to `cutoff`.

    It yields a box, an axis and the shift that gives a bucket, and is sent the census of that box.
    """
    box, axis = _EVERYWHERE, 0
    while True:
        first, shift = box[axis][0], max((box[axis][1] - box[axis][0]).bit_length() - bits, 0)
        prices, lowest, highest = yield box, axis, shift
        spent, box = np.cumsum(prices), list(zip(lowest[:2].tolist(), highest[:2].tolist(), strict=True))
        if spent[-1] <= left:
            break
        if all(low == high for low, high in box):
            cutoff[:] = *highest[:2], np.uint64(left // highest[2])
            break
        if box[axis][0] == box[axis][1]:
            axis = 1
            continue
        bucket = int(np.searchsorted(spent, left, side="right"))
        left -= spent[bucket - 1] if bucket else 0
        box[axis] = (
            max(first + (bucket << shift), box[axis][0]),
            min(first + (bucket + 1 << shift) - 1, box[axis][1]),
        )
    while True:
        yield _NOWHERE, 0, 0


def find_cutoffs(steps: Snapshot | None, budgets: Budgets) -> Cutoffs:
    """Each pass narrows the search of every budget. One that pays for all its steps has the last key."""
    bits = min(_MOST_BITS - (len(budgets.units) - 1).bit_length(), 16)
    cutoffs = np.tile(np.array([LAST_KEY, 0, 0], np.uint64), (len(budgets.units), 1))
    searches = [_narrowing(units, bits, own) for units, own in zip(budgets.units, cutoffs, strict=True)]
    asked = list(map(next, searches))
    while steps and steps.n_rows and any(box is not _NOWHERE for box, *_ in asked):
        boxes, axes, shifts = (np.array(values, np.uint64) for values in zip(*asked, strict=True))
        found = steps.summarise(partial(_census, boxes, axes, shifts, bits), "finding the cutoff")
        asked = [search.send(own) for search, *own in zip(searches, *found.values(), strict=True)]
    return Cutoffs(*cutoffs.T)
