"""Cross-validated boosting on rows in one process: a constant, then curves, then trees from the grower."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from spark_uplift.core.bagging import draw_bags
from spark_uplift.core.binning import BinProfile
from spark_uplift.core.blocks import Block
from spark_uplift.core.cells import Target
from spark_uplift.core.criteria import Rules
from spark_uplift.core.features import Feature
from spark_uplift.core.growing import grow
from spark_uplift.core.growth import Plan
from spark_uplift.core.hashing import hash_of
from spark_uplift.core.layout import N_BAGS, N_BINS, ROWS
from spark_uplift.core.sources import LocalSource, in_parallel
from spark_uplift.core.trees import Ensemble
from spark_uplift.training.curves import Curves, add_curves, chance_gain, curve_ensemble, fit_curves
from spark_uplift.training.losses import Loss
from spark_uplift.training.products import fit_products
from spark_uplift.training.smoothing import bases_of

_ROUNDS_AT_ONCE = 4


@dataclass(frozen=True)
class Boost:
    """How to grow the trees."""

    max_rounds: int
    learning_rate: float
    max_depth: int
    features_per_node: int
    subsample: float = 0.5
    min_leaf: int = 20
    min_arm: int = 1
    patience: int = 8  # Stop once this many rounds have gained, on held-out rows,
    tolerance: float = 0.0  # no more than this share of the noise's variance.
    min_rounds: int = 0
    significance: float = 0.0  # A split must gain this many times what chance gives one parameter.


class Scores(NamedTuple):
    """One member's scores [row, group]."""

    training: np.ndarray
    held_out: np.ndarray


class Member(NamedTuple):
    """One of the models, and the rows that it learns from and is checked on."""

    training: Block
    held_out: Block
    bags: np.ndarray  # Whether it learns from each bag.


class Layout(NamedTuple):
    """What all the boosters on one set of rows share."""

    features: Sequence[Feature]
    profile: BinProfile
    counts: np.ndarray  # [feature, bin]
    bases: list[Any]
    n_workers: int

    @classmethod
    def of(cls, rows: Block, features: Sequence[Feature], profile: BinProfile, n_workers: int) -> "Layout":
        counts = np.stack([np.bincount(column, minlength=N_BINS) for column in rows.bins])
        return cls(features, profile, counts, list(map(bases_of, features, counts)), n_workers)


def fold_of_bags(n_folds: int) -> np.ndarray:
    """Neighbouring bags share a fold, so that a fold is one run of a packed block."""
    return np.arange(N_BAGS) * n_folds // N_BAGS


def members_of(rows: Block, n_folds: int, folds: Sequence[int]) -> list[Member]:
    """A member that holds out each of the listed folds."""
    of_bag = fold_of_bags(n_folds)
    of_row = of_bag[rows.bag]
    return [
        Member(
            rows.take(np.flatnonzero(of_row != fold)),
            rows.take(np.flatnonzero(of_row == fold)),
            of_bag != fold,
        )
        for fold in folds
    ]


class Booster:
    """Fits all its members in step. Each method takes their scores so far, and returns what it would add."""

    def __init__(self, members: list[Member], loss: Loss, layout: Layout, seed: int) -> None:
        self.members, self.loss, self.layout, self.seed = members, loss, layout, seed
        self.n_groups = len(loss.shares)

    def _each(self, function: Callable[..., Any], *values: Sequence[Any]) -> list[Any]:
        work = list(zip(self.members, *values, strict=True))
        return list(in_parallel(lambda arguments: function(*arguments), work, self.layout.n_workers))

    def starting_at(self, constants: Sequence[np.ndarray]) -> list[Scores]:
        pairs = zip(self.members, constants, strict=True)
        return [Scores(*(np.tile(scores, (len(rows), 1)) for rows in member[:2])) for member, scores in pairs]

    def held_out_loss(self, scores: list[Scores]) -> float:
        return sum(self.loss.value(m.held_out, s.held_out) for m, s in zip(self.members, scores, strict=True))

    def curves(self, scores: list[Scores]) -> tuple[list[Curves], list[Scores]]:
        def fit(member: Member, start: Scores) -> tuple[Curves, Scores]:
            curves = fit_curves(
                member.training, self.loss, start.training, self.layout.features, self.layout.bases
            )
            training = add_curves(start.training.copy(), curves, member.training.bins)
            return curves, Scores(training, add_curves(start.held_out.copy(), curves, member.held_out.bins))

        fitted = self._each(fit, scores)
        return [curves for curves, _ in fitted], [after for _, after in fitted]

    def products(self, scores: list[Scores], curves: list[Curves]) -> tuple[list[Ensemble], list[Scores]]:
        def fit(member: Member, start: Scores, own: Curves) -> tuple[Ensemble, Scores]:
            products = fit_products(member.training, self.loss, start.training, own, self.layout)
            training = products.add_to(start.training.copy(), member.training.bins)
            return products, Scores(training, products.add_to(start.held_out.copy(), member.held_out.bins))

        fitted = self._each(fit, scores, curves)
        return [products for products, _ in fitted], [after for _, after in fitted]

    def ensemble_of(self, curves: Curves) -> Ensemble:
        return curve_ensemble(curves, self.layout.features, self.layout.counts, self.n_groups)

    def _next_tree(self, member: Member, scores: Scores, boost: Boost, number: int) -> tuple[Ensemble, float]:
        """Grow a tree and add it to the scores. Also returns the noise's variance."""
        rows, shares = member.training, self.loss.shares
        w, y = self.loss.linearised(rows, scores.training)
        pulls, noise = np.abs(w * y), chance_gain(w, y)
        target = Target.from_largest(len(rows), w.max(), pulls.max(), np.abs(pulls * y).max())
        source = LocalSource(
            [rows.with_values(outcome=y, weight=w)], self.layout.profile, target, len(shares), 1
        )

        ridge = max(20 * float(w.mean()), 5 * noise)
        least_gain = boost.significance * noise * max(len(shares) - 1, 1) ** 0.5
        rules = Rules(
            self.loss.criterion,
            boost.min_leaf,
            boost.min_arm,
            shares,
            least_gain,
            shrinkage=ridge,
            noise=noise,
        )
        seed = int(hash_of(self.seed, number, member.bags.argmin()) >> np.uint64(1))
        bags = draw_bags(member.bags, max(round(boost.subsample * member.bags.sum()), 1), np.array([seed]))
        grown = grow(
            source, Plan(rules, boost.max_depth, bags, len(rows.bins), boost.features_per_node, seed)
        )

        leaves = target.real(grown.sums[grown.trees.is_leaf])
        cover = np.maximum(leaves[..., ROWS].sum(axis=1), 1)
        tree = Ensemble(grown.trees, boost.learning_rate * self.loss.steps(leaves, ridge), cover)
        tree.add_to(scores.training, rows.bins)
        tree.add_to(scores.held_out, member.held_out.bins)
        return tree, noise

    def trees(self, start: list[Scores], boost: Boost) -> tuple[list[Ensemble], list[np.ndarray]]:
        """As many rounds as the held-out rows of all the members together favour, and their scores then."""
        scores = [Scores(member.training.copy(), member.held_out.copy()) for member in start]
        rounds: list[list[Ensemble]] = [[] for _ in scores]
        losses = [self.held_out_loss(start)]

        def advance(member: Member, own: Scores, trees: list[Ensemble]) -> tuple[list[float], float]:
            values = []
            for number in range(len(trees), min(len(trees) + _ROUNDS_AT_ONCE, boost.max_rounds)):
                tree, noise = self._next_tree(member, own, boost, number)
                trees.append(tree)
                values.append(self.loss.value(member.held_out, own.held_out))
            return values, noise * len(member.held_out) / 2

        while len(losses) <= boost.max_rounds:
            advanced = self._each(advance, scores, rounds)
            losses.extend(np.sum([values for values, _ in advanced], axis=0))
            worthwhile = boost.tolerance * sum(scale for _, scale in advanced)
            if (
                len(losses) > max(boost.patience, boost.min_rounds)
                and min(losses[: -boost.patience]) - min(losses) <= worthwhile
            ):
                break
        kept = [
            Ensemble.join(trees[: max(int(np.argmin(losses)), boost.min_rounds)], self.n_groups)
            for trees in rounds
        ]
        return kept, self._each(
            lambda m, trees, s: trees.add_to(s.held_out.copy(), m.held_out.bins), kept, start
        )
