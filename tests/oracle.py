"""The published formulas in plain Python on lists of rows: slow, exact, and independent of the package.

Where the package departs from a paper, so does this, as docs/methods.md describes.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
import support


class Row(NamedTuple):
    position: int
    x: dict
    arm: int
    y: float
    w: float
    bucket: int

    @property
    def bag(self):
        return self.bucket // 4


def rows_of(frame, weighted=False):
    """The rows of a frame that is fitted with `id_col="id"` and seed 0."""
    return [
        Row(
            position,
            {
                name: None if pd.isna(value) else value
                for name, value in record.items()
                if name.startswith("x")
            },
            record["treatment"],
            record["outcome"],
            record["weight"] if weighted else 1.0,
            int(bucket),
        )
        for position, (record, bucket) in enumerate(
            zip(frame.to_dict("records"), support.buckets(frame.id), strict=True)
        )
    ]


def mass(rows):
    return sum(row.w for row in rows)


def mean(rows):
    return sum(row.w * row.y for row in rows) / mass(rows)


def variance(rows):
    centre = mean(rows)
    return sum(row.w * (row.y - centre) ** 2 for row in rows) / mass(rows)


def in_arm(rows, arm):
    return [row for row in rows if row.arm == arm]


def effect(rows, arm=1):
    return mean(in_arm(rows, arm)) - mean(in_arm(rows, 0))


def kl(p, q):
    return sum(a * math.log2(a / b) for a, b in zip(p, q, strict=True))


def euclid(p, q):
    return sum((a - b) ** 2 for a, b in zip(p, q, strict=True))


def chi_squared(p, q):
    return sum((a - b) ** 2 / b for a, b in zip(p, q, strict=True))


def entropy(p):
    return -sum(a * math.log2(a) for a in p if a)


def gini(p):
    return 1 - sum(a * a for a in p)


def proportions(*counts, laplace=0):
    return [(count + laplace) / (sum(counts) + laplace * len(counts)) for count in counts]


@dataclass
class Criterion:
    name: str
    shares: list  # Of the whole experiment's weight, by arm.
    min_leaf: int
    min_arm: int
    honest: bool = False
    normalize: bool = True
    control_emphasis: float = 1.0
    n_reg: float = 3.0

    @property
    def arms(self):
        return range(len(self.shares))

    def noise(self, rows, arm):
        spread = sum(variance(in_arm(rows, t)) / self.shares[t] for t in (0, arm))
        return spread * mass(rows) / len(rows)

    def causal(self, left, right, prior):
        def score(rows, arm, centre):
            return mass(rows) * (effect(rows, arm) - centre) ** 2 - 2 * self.honest * self.noise(rows, arm)

        centres = {arm: effect(left + right, arm) for arm in self.arms[1:]}
        return sum(
            score(left, *pair) + score(right, *pair) - score(left + right, *pair) for pair in centres.items()
        )

    def _between_arms(self, distance, rows):
        arms = [in_arm(rows, arm) for arm in self.arms]
        control, *treated = [proportions(len(a) * mean(a), len(a) * (1 - mean(a)), laplace=1) for a in arms]
        to_control = sum(distance(p, control) for p in treated) / len(treated)
        to_each_other = sum(distance(p, q) for p in treated for q in treated) / len(treated) ** 2
        return self.control_emphasis * to_control + (1 - self.control_emphasis) * to_each_other

    def _normaliser(self, distance, impurity, left, right):
        counts = [(len(in_arm(left, arm)), len(in_arm(right, arm))) for arm in self.arms]
        sizes, ways = [sum(pair) for pair in counts], [proportions(*pair, laplace=1) for pair in counts]
        pooled = proportions(*map(sum, zip(*counts[1:], strict=True)), laplace=1)
        together = impurity(proportions(sum(sizes[1:]), sizes[0])) * distance(pooled, ways[0])
        apart = sum(
            impurity(proportions(sizes[t], sizes[0])) * distance(ways[t], ways[0]) for t in self.arms[1:]
        )
        unevenness = sum(sizes[arm] / sum(sizes) * impurity(ways[arm]) for arm in self.arms)
        return self.control_emphasis * together + (1 - self.control_emphasis) * apart + unevenness + 0.5

    def _divergence_gain(self, distance, impurity, left, right):
        after = sum(mass(side) * self._between_arms(distance, side) for side in (left, right))
        gain = after / mass(left + right) - self._between_arms(distance, left + right)
        return gain / self._normaliser(distance, impurity, left, right) if self.normalize else gain

    def kl(self, left, right, prior):
        return self._divergence_gain(kl, entropy, left, right)

    def ed(self, left, right, prior):
        return self._divergence_gain(euclid, gini, left, right)

    def chi2(self, left, right, prior):
        return self._divergence_gain(chi_squared, gini, left, right)

    def shrunk(self, rows, prior):
        """CTS's estimate for each arm. The root has no prior."""
        arms = [in_arm(rows, arm) for arm in self.arms]
        if prior is None:
            return [mean(own) for own in arms]
        return [
            above
            if len(own) < self.min_arm
            else (len(own) * mean(own) + self.n_reg * above) / (len(own) + self.n_reg)
            for own, above in zip(arms, prior, strict=True)
        ]

    def cts(self, left, right, prior):
        rises = (mass(side) * (max(self.shrunk(side, prior)) - max(prior)) for side in (left, right))
        return sum(rises) / mass(left + right)

    def ddp(self, left, right, prior):
        return sum(abs(effect(left, arm) - effect(right, arm)) for arm in self.arms[1:])

    def iddp(self, left, right, prior):
        total = 0
        for arm in self.arms[1:]:
            gain = abs(effect(left, arm) - effect(right, arm)) - abs(effect(left + right, arm))
            counts = [(len(in_arm(left, t)), len(in_arm(right, t))) for t in (0, arm)]
            sizes = proportions(*map(sum, counts))
            unevenness = sum(
                size * entropy(proportions(*pair)) for size, pair in zip(sizes, counts, strict=True)
            )
            total += (
                gain / (entropy(sizes) * 2 * (gain + 1) / 3 + unevenness + 0.5) if self.normalize else gain
            )
        return total

    def it(self, left, right, prior):
        total = 0
        for arm in self.arms[1:]:
            cells = [in_arm(side, t) for side in (left, right) for t in (0, arm)]
            pooled = sum((len(c) - 1) * variance(c) for c in cells) / sum(len(c) - 1 for c in cells)
            total += (effect(left, arm) - effect(right, arm)) ** 2 / (pooled * sum(1 / len(c) for c in cells))
        return total

    def cit(self, left, right, prior):
        def likelihood(rows):
            arms = [in_arm(rows, arm) for arm in self.arms]
            errors = sum(len(own) * variance(own) for own in arms)
            return -len(rows) / 2 * math.log(len(rows) * errors) + sum(
                len(a) * math.log(len(a)) for a in arms
            )

        return 2 * (likelihood(left) + likelihood(right) - likelihood(left + right))

    def _level_orders(self, rows, name):
        """Levels by each treatment's effect, with five rows of the node's own means added to each arm."""
        added = 5 * mass(rows) / len(rows)

        def smoothed(level, arm):
            own = [row for row in in_arm(rows, arm) if row.x[name] == level]
            if not in_arm(rows, arm):
                return 0
            return (sum(r.w * r.y for r in own) + added * mean(in_arm(rows, arm))) / (mass(own) + added)

        levels = sorted({row.x[name] for row in rows}, key=lambda level: level or "")
        for arm in self.arms[1:]:
            excess = 2 / math.pi * max(len(levels) - 4, 0)
            penalty = excess * self.noise(rows, arm) if self.name == "causal" else 0
            yield sorted(levels, key=lambda level: smoothed(level, arm) - smoothed(level, 0)), penalty

    def _orders(self, rows, name):
        values = {row.x[name] for row in rows}
        if any(isinstance(value, str) for value in values):
            return self._level_orders(rows, name)
        known = sorted(values - {None})
        return [([None, *known], 0), ([*known, None], 0)] if None in values else [(known, 0)]

    def _allows(self, side):
        if self.name == "cts":
            return len(side) >= self.min_leaf
        return len(side) >= self.min_leaf and all(len(in_arm(side, arm)) >= self.min_arm for arm in self.arms)

    def splits(self, rows, prior):
        """Every split worth making, as (gain, the positions of the rows on one side)."""
        thin = all(len(in_arm(rows, arm)) < self.min_arm for arm in self.arms)
        if self.name == "cts" and (thin or len({row.y for row in rows}) == 1):
            return
        for name in rows[0].x:
            for order, penalty in self._orders(rows, name):
                for length in range(1, len(order)):
                    left = [row for row in rows if row.x[name] in order[:length]]
                    right = [row for row in rows if row.x[name] not in order[:length]]
                    if self._allows(left) and self._allows(right):
                        gain = getattr(self, self.name)(left, right, prior) - penalty
                        if gain > 0 or (gain == 0 and self.name == "cts"):
                            yield gain, {row.position for row in left}


def goes_right(node, level_sets, value):
    """The rule in bins/layout.py, for one bin."""
    listed = int(level_sets[node["levels"]][value // 8]) >> value % 8 & 1
    return bool(listed) or (value - int(node["shift"])) % 256 > node["threshold"]


class Branch(NamedTuple):
    """A node of a fitted tree, with the rows that reach it."""

    index: int  # Among the nodes of all the trees.
    rows: list
    children: tuple

    def walk(self):
        yield self
        for child in self.children:
            yield from child.walk()

    def leaves(self):
        return [branch for branch in self.walk() if not branch.children]


def branches(trees, bins, rows, tree=0, local=0):
    """Send rows down a fitted tree one at a time."""
    index = int(trees.start[tree]) + local
    node = trees.nodes[index]
    if node["left"] == local:
        return Branch(index, rows, ())
    right = [goes_right(node, trees.level_sets, value) for value in range(256)]
    column = bins[node["feature"]].tolist()
    sides = [[row for row in rows if right[column[row.position]] == side] for side in (False, True)]
    return Branch(
        index, rows, tuple(branches(trees, bins, sides[k], tree, int(node["left"]) + k) for k in (0, 1))
    )


def _influences(rows):
    """What each bucket adds to the error of a weighted mean."""
    buckets, centre, total = {}, mean(rows), mass(rows)
    for row in rows:
        buckets.setdefault(row.bucket, []).append(row)
    correction = math.sqrt(1 - sum((mass(own) / total) ** 2 for own in buckets.values()))
    return {bucket: mass(own) * (mean(own) - centre) / total / correction for bucket, own in buckets.items()}


def contrast_variance(*terms):
    """Of a sum of (sign, rows) means, with the buckets as independent clusters."""
    totals = {}
    for sign, rows in terms:
        for bucket, influence in _influences(rows).items():
            totals[bucket] = totals.get(bucket, 0) + sign * influence
    return sum(total**2 for total in totals.values())
