"""The most net gain where a row counts against several limits: its budget, and caps on the rows.

The linear program has a variable for each row and arm, so it is solved over classes of rows, as Bienstock and
Zuckerberg (2010) do. A pass splits the classes by each row's best arm at the limits' shadow prices, and by how
close that choice was. The program over those classes gives new shadow prices, and the old ones bound what any
allocation can earn. Once the bound is met, at most one class for each limit is shared between arms. Those are
split by a hash, and solved again, until each is one row.

A row's class follows from the splits and merges alone, so the driver never holds a row.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import optimize, sparse

from spark_uplift.bins.bags import labelled_by_content
from spark_uplift.bins.blocks import Block
from spark_uplift.numerics.hashes import hash_of
from spark_uplift.numerics.jit import kernel
from spark_uplift.numerics.sums import addable, sums_by
from spark_uplift.policy.knapsack import Options
from spark_uplift.policy.limits import Limits
from spark_uplift.tables.snapshot import Snapshot

_OCTAVES = 32  # Of the margin between a row's two best arms.
_MOST_ROUNDS = 100
_KEPT = 300  # The closest classes are not merged, which saves about two passes in three.
_STEP = "sharing out the limits"
_HALF = 2.0**26  # Prices are summed in two halves, each of which stays exact.
# In rows: what may be left to the bound, the solver's error, and the room in a budget that absorbs that error.
_GAP, _ERROR, _ROOM = 1e-6, 1e-6, 1e-3


class _Split(NamedTuple):
    """By the shadow prices of a unit of each budget and of a row of each treatment. Without them, by a hash."""

    by_group: np.ndarray | None = None
    by_treatment: np.ndarray | None = None


def _worthwhile(options: Options) -> Options:
    """With a net gain and a price of zero for a treatment that does not pay or cannot be paid for."""
    pays = (options.nets > 0) & (options.prices < np.inf)
    return options._replace(nets=np.where(pays, options.nets, 0), prices=np.where(pays, options.prices, 0))


def list_rows(options: Options) -> Block:
    """For `solve`: the rows that some treatment pays in. The outcome is the greatest net gain."""
    nets, prices, ties, groups = _worthwhile(options)
    rows = np.flatnonzero((best := nets.max(axis=0)) > 0)
    extra = {str(i): values[rows] for i, values in enumerate([*nets, *prices, ties, groups])}
    return labelled_by_content(Block.unlabelled(np.zeros(len(rows)), best[rows], extra=extra))


@kernel
def _split_by_choice(nets: Any, prices: Any, groups: Any, split: Any, largest: float, cells: Any) -> None:
    for row in range(len(cells)):
        best, second, arm = 0.0, -largest, 0
        for treatment in range(len(nets)):
            if nets[treatment, row] > 0:
                gain = (
                    nets[treatment, row]
                    - split[0][groups[row]] * prices[treatment, row]
                    - split[1][treatment]
                )
                arm = treatment + 1 if gain > best else arm
                best, second = max(best, gain), max(second, min(best, gain))
        exponent: Any = np.float64((best - second) / largest).view(np.int64) >> 52
        cells[row] += arm * _OCTAVES + min(max(1023 - exponent, 0), _OCTAVES - 1)


@dataclass(frozen=True, eq=False)
class Solution:
    """Label `group * n_arms + arm` is for the rows that get that arm. Later labels are for classes still open."""

    n_arms: int
    n_groups: int
    n_rows: int
    largest: float  # Of the net gains.
    open_groups: np.ndarray  # The group of each open class.
    rounds: tuple[
        tuple[_Split, np.ndarray], ...
    ] = ()  # Each split, and the label that each of its cells takes.

    @property
    def width(self) -> int:
        """The cells that a label splits into."""
        return self.n_arms * _OCTAVES

    @property
    def n_settled(self) -> int:
        return self.n_groups * self.n_arms

    def then(self, split: _Split, classes: "_Classes", arms: np.ndarray, is_open: np.ndarray) -> Self:
        """With the classes of one more split merged by their arms, but for those that stay open."""
        table = np.zeros(classes.cells.max() + 1, np.int32)
        table[classes.cells] = np.where(
            is_open, self.n_settled + np.cumsum(is_open) - 1, classes.groups * self.n_arms + arms
        )
        return replace(self, open_groups=classes.groups[is_open], rounds=(*self.rounds, (split, table)))

    def _cells(self, options: Options, labels: np.ndarray, split: _Split, salt: int) -> np.ndarray:
        cells = labels * self.width
        if split.by_group is None:
            rows = np.flatnonzero(labels >= self.n_settled)
            cells[rows] += (hash_of(salt, options.ties[rows]) % np.uint64(self.width)).astype(np.int32)
        else:
            _split_by_choice(options.nets, options.prices, options.groups, tuple(split), self.largest, cells)
        return cells

    def _labelled(self, options: Options) -> tuple[Options, np.ndarray]:
        """The options with gains that add up alike in any order, and each row's label."""
        options = options._replace(nets=addable(options.nets, self.largest, self.n_rows))
        labels = options.groups.astype(np.int32) * self.n_arms
        for salt, (split, table) in enumerate(self.rounds):
            labels = table.take(self._cells(options, labels, split, salt), mode="clip")
        return options, labels

    def sums(self, split: _Split, block: Block) -> dict[int, np.ndarray]:
        """By cell of one more split: its rows, and each treatment's gain, rows, and halves of its price."""
        *amounts, ties, groups = (block.extra[str(i)] for i in range(2 * self.n_arms))
        nets, prices = np.split(np.array(amounts), 2)
        options, labels = self._labelled(Options(nets, prices, ties, groups))
        cells, pays = self._cells(options, labels, split, len(self.rounds)), options.nets > 0
        found, high = np.bincount(cells) > 0, np.floor((prices := prices * pays) / _HALF)
        terms = np.vstack([np.ones(len(ties)), options.nets, pays, high, prices - high * _HALF])
        sums = sums_by((np.cumsum(found) - 1)[cells], int(found.sum()), terms)
        return dict(zip(np.flatnonzero(found).tolist(), sums, strict=True))

    def choose(self, options: Options) -> np.ndarray:
        """Each row's arm; 0 is the control."""
        options, labels = self._labelled(_worthwhile(options))
        arms = labels % self.n_arms
        return arms * (np.take_along_axis(options.nets, arms[None] - 1, 0)[0] > 0)


def _added(sums: dict[int, np.ndarray], more: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    return sums | {cell: values + sums.get(cell, 0) for cell, values in more.items()}


class _Classes(NamedTuple):
    """A row without a net gain from its class's arm is left alone, and adds nothing to that arm's sums."""

    cells: np.ndarray
    groups: np.ndarray
    sizes: np.ndarray
    gains: np.ndarray  # [class, arm]
    usage: Any  # Sparse [limit, class and arm]: the budgets and then the caps.

    @classmethod
    def of(cls, rows: Snapshot, solution: Solution, split: _Split, limits: Limits) -> Self:
        found = rows.reduce(partial(solution.sums, split), _added, _STEP)
        cells, sums, n_arms = (
            np.array(sorted(found)),
            np.array([found[cell] for cell in sorted(found)]),
            solution.n_arms,
        )
        gains, counts, high, low = (
            np.pad(part, ((0, 0), (1, 0))) for part in np.split(sums[:, 1:], 4, axis=1)
        )
        groups = np.append(np.arange(solution.n_settled) // n_arms, solution.open_groups)[
            cells // solution.width
        ]
        places = np.repeat(groups, n_arms), np.arange(gains.size)
        spend = sparse.csr_matrix(((high * _HALF + low).ravel(), places), (solution.n_groups, gains.size))
        capped = (np.pad(limits.capped, ((0, 0), (1, 0)))[:, None] * counts).reshape(-1, gains.size)
        return cls(
            cells, groups, sums[:, 0], gains, sparse.vstack([spend, sparse.csr_matrix(capped)]).tocsc()
        )

    def only(self, kept: np.ndarray) -> Self:
        usage = self.usage[:, np.repeat(kept, self.gains.shape[1])]
        return type(self)(self.cells[kept], self.groups[kept], self.sizes[kept], self.gains[kept], usage)

    @property
    def usual_gain(self) -> float:
        return self.gains.max(axis=1).sum() / self.sizes.sum() or 1.0

    def used(self, arms: np.ndarray) -> np.ndarray:
        """Of each limit, if each class got its arm."""
        return self.usage @ np.eye(self.gains.shape[1])[arms].ravel()

    def _reduced(self, shadow: np.ndarray) -> np.ndarray:
        return self.gains - (shadow @ self.usage).reshape(self.gains.shape)

    def closest(self, shadow: np.ndarray) -> np.ndarray:
        """The classes, from the one whose best arm wins by least. An arm that no row can get is no rival."""
        reduced = self._reduced(shadow)
        reduced[:, 1:][self.gains[:, 1:] == 0] = -np.inf
        second, best = np.sort(reduced)[:, -2:].T
        return np.argsort((best - second) / self.sizes, kind="stable")

    def surplus(self, shadow: np.ndarray) -> float:
        """What the classes would earn if they could buy any amount of the limits at these prices."""
        return self._reduced(shadow).max(axis=1).sum()

    def best_shares(self, left: np.ndarray, n_budgets: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of each class to give each arm, and each limit's shadow price."""
        # The solver's tolerances are absolute, so everything is measured in usual rows.
        per_row = sparse.diags(1 / np.repeat(self.sizes, n_arms := self.gains.shape[1]))
        scales = 1 / np.maximum((self.usage @ per_row).max(axis=1).toarray()[:, 0], 1)
        found = optimize.linprog(
            -self.gains.ravel() @ per_row / self.usual_gain,
            sparse.diags(scales) @ self.usage @ per_row,
            np.maximum(left * scales - _ROOM * (np.arange(len(left)) < n_budgets), 0),
            sparse.kron(sparse.eye(len(self.sizes)), np.ones((1, n_arms))),
            self.sizes,
            method="highs-ds",
            options={"dual_feasibility_tolerance": 1e-9},
        )
        return found.x.reshape(self.gains.shape), -found.ineqlin.marginals * scales * self.usual_gain

    def are_shared(self, shares: np.ndarray) -> np.ndarray:
        return shares.max(axis=1) < self.sizes - _ERROR


def _optimised(rows: Snapshot, solution: Solution, limits: Limits) -> Solution:
    """The linear program's optimum, with the classes that it shares between arms left open."""
    totals, n_groups = limits.totals, solution.n_groups
    shadow, surplus, earned = np.zeros(len(totals)), -np.inf, -np.inf
    while True:
        split = _Split(shadow[:n_groups], shadow[n_groups:] @ limits.capped)
        classes = _Classes.of(rows, solution, split, limits)
        gap, slight = classes.surplus(shadow) - surplus, _GAP * classes.usual_gain
        shares, shadow = classes.best_shares(totals, n_groups)
        if gap <= slight or len(solution.rounds) == _MOST_ROUNDS:
            return solution.then(split, classes, shares.argmax(axis=1), classes.are_shared(shares))
        was, earned, surplus = (
            earned,
            (shares * classes.gains).sum(axis=1) @ (1 / classes.sizes),
            classes.surplus(shadow),
        )
        # Merging classes after a round that gained nothing could go round in circles.
        is_open = classes.are_shared(shares) | (earned - was <= slight)
        is_open[classes.closest(shadow)[:_KEPT]] = True
        solution = solution.then(split, classes, shares.argmax(axis=1), is_open)


def _rounded(rows: Snapshot, solution: Solution, limits: Limits) -> Solution:
    """With one arm for every row. Only this stage's last choices may use the room that was left in the budgets."""
    while len(solution.open_groups):
        classes = _Classes.of(rows, solution, _Split(), limits)
        labels = classes.cells // solution.width
        arms, is_open = labels % solution.n_arms * (labels < solution.n_settled), labels >= solution.n_settled
        left, rest = limits.totals - classes.used(arms), classes.only(is_open)
        shares, _ = rest.best_shares(left, solution.n_groups)
        shared = rest.are_shared(shares)
        own = shares.argmax(axis=1) * ~shared
        # The rows of one id share their hash, and cannot be split.
        if (rest.sizes[shared] == 1).all() or len(rest.sizes) == len(solution.open_groups):
            for column in np.argsort(-shares.ravel(), kind="stable")[: np.count_nonzero(shares)]:
                last, arm = divmod(column, solution.n_arms)
                if shared[last] and not own[last]:
                    own[last] = arm
                    own[last] *= (rest.used(own) <= left).all()
            shared[:] = False
        arms[is_open], is_open[is_open.copy()] = own, shared
        solution = solution.then(_Split(), classes, arms, is_open)
    return solution


def solve(rows: Snapshot | None, limits: Limits) -> Solution:
    """`rows` holds what `list_rows` gave."""
    nobody = Solution(limits.capped.shape[1] + 1, len(limits.budgets.units), 1, 1.0, np.arange(0))
    if not (rows and rows.n_rows):
        return nobody
    start = replace(nobody, n_rows=rows.n_rows, largest=rows.reduce(_largest_gain, max, _STEP))
    return _rounded(rows, _optimised(rows, start, limits), limits)


def _largest_gain(block: Block) -> float:
    return block.outcome.max(initial=0)
