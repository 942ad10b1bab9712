"""Cross-validated boosting on rows in one process: a constant, then curves, then trees from the grower."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from spark_uplift.bins.bags import draw_bags
from spark_uplift.bins.blocks import Block
from spark_uplift.bins.layout import N_BAGS, ROWS
from spark_uplift.booster.backfit import Curves, Layout, add_curves, fit_curves
from spark_uplift.booster.losses import Loss, measure_problem
from spark_uplift.booster.products import fit_products
from spark_uplift.booster.surfaces import fit_surfaces
from spark_uplift.booster.terms import Terms
from spark_uplift.numerics.hashes import hash_of
from spark_uplift.numerics.threads import in_parallel
from spark_uplift.trees.criteria import ArmCriterion, arm_flags
from spark_uplift.trees.grower import grow
from spark_uplift.trees.growth import Plan
from spark_uplift.trees.routing import Ensemble
from spark_uplift.trees.source import Source
from spark_uplift.trees.splits import Rules
from spark_uplift.trees.targets import OutcomeSums

_ROUNDS_AT_ONCE = 4
_CLUSTERED_SIGNIFICANCE = 8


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
    overshoot: float = 1.0  # Keep this many times the rounds that the held-out rows favour.
    significance: float = 0.0  # A split must gain this many times what chance gives one parameter.
    pairs: bool = False  # Whether `curves_then_trees` fits surfaces and products between the two.
    optional: tuple[int, ...] = ()  # See ArmCriterion.


class Scores(NamedTuple):
    """One member's scores [row, group]."""

    training: np.ndarray
    held_out: np.ndarray


class Member(NamedTuple):
    """One of the models, and the rows that it learns from and is checked on."""

    training: Block
    held_out: Block
    bags: np.ndarray  # Whether it learns from each bag.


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

    def curves(self, scores: list[Scores], tolerance: float = 0.0) -> tuple[list[Curves], list[Scores]]:
        def fit(member: Member, start: Scores) -> tuple[Curves, Scores]:
            curves = fit_curves(member.training, self.loss, start.training, self.layout, tolerance)
            training = add_curves(start.training.copy(), curves, member.training.bins)
            return curves, Scores(training, add_curves(start.held_out.copy(), curves, member.held_out.bins))

        fitted = self._each(fit, scores)
        return [curves for curves, _ in fitted], [after for _, after in fitted]

    def _added(
        self, scores: list[Scores], fit: Callable[..., Ensemble], *more: Sequence[Any]
    ) -> tuple[list[Ensemble], list[Scores]]:
        def add(member: Member, start: Scores, *own: Any) -> tuple[Ensemble, Scores]:
            found = fit(member.training, self.loss, start.training, *own, self.layout)
            training = found.add_to(start.training.copy(), member.training.bins)
            return found, Scores(training, found.add_to(start.held_out.copy(), member.held_out.bins))

        fitted = self._each(add, scores, *more)
        return [found for found, _ in fitted], [after for _, after in fitted]

    def products(self, scores: list[Scores], curves: list[Curves]) -> tuple[list[Ensemble], list[Scores]]:
        return self._added(scores, fit_products, curves)

    def _next_tree(self, member: Member, scores: Scores, boost: Boost, number: int) -> tuple[Ensemble, float]:
        """Grow a tree and add it to the scores. Also returns the noise's variance."""
        rows, shares = member.training, self.loss.shares
        w, y = self.loss.linearised(rows, scores.training)
        most_w, most_gradient, most_square, mean_w, noise = measure_problem(w, y)
        target = OutcomeSums.from_largest(len(rows), most_w, most_gradient, most_square)
        source = Source.local(
            [rows.with_values(outcome=y, weight=w)], self.layout.profile, target, len(shares), 1
        )

        ridge = max(20 * mean_w, 5 * noise)
        # Few ids are held out, too few to stop trees that learn the others by heart.
        significance = max(boost.significance, _CLUSTERED_SIGNIFICANCE * self.layout.clustered.any())
        least_gain = significance * noise * max(len(shares) - 1, 1) ** 0.5
        criterion = ArmCriterion(
            self.loss.criterion,
            boost.min_arm,
            shares,
            shrinkage=ridge,
            noise=noise,
            optional=arm_flags(boost.optional),
        )
        rules = Rules(boost.min_leaf, least_gain, criterion)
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
            return values, noise

        settled, n_rounds, n_held_out = False, 0, sum(len(member.held_out) for member in self.members)
        while len(losses) <= boost.max_rounds:
            advanced = self._each(advance, scores, rounds)
            losses.extend(np.sum([values for values, _ in advanced], axis=0))
            if not settled:
                noise = np.mean([noise for _, noise in advanced])
                # Only a gain that chance does not explain is worth overshooting.
                surely = int(np.argmax(losses <= min(losses) + noise))
                n_rounds = max(round(boost.overshoot * surely), int(np.argmin(losses)))
                gain = min(losses[: -boost.patience], default=np.inf) - min(losses)
                settled = gain <= boost.tolerance * noise * n_held_out / 2
            if settled and len(losses) > n_rounds:
                break
        kept = [Ensemble.join(trees[:n_rounds], self.n_groups) for trees in rounds]
        return kept, self._each(
            lambda m, trees, s: trees.add_to(s.held_out.copy(), m.held_out.bins), kept, start
        )

    def curves_then_trees(self, constant: float, boost: Boost) -> tuple[list[Terms], float]:
        """Each member's whole model, and what they gain over the constant on held-out rows."""
        first = np.full(self.n_groups, constant)
        start = self.starting_at([first] * len(self.members))
        curves, scores = self.curves(start, boost.tolerance / 10)
        if not self.held_out_loss(scores) < self.held_out_loss(start):
            curves, scores = [{} for _ in curves], start
        pairs: list[list[Ensemble]] = []
        stages = partial(self.products, curves=curves), partial(self._added, fit=fit_surfaces)
        for stage in stages if boost.pairs else ():
            found, after = stage(scores)
            if self.held_out_loss(after) < self.held_out_loss(scores):
                pairs, scores = [*pairs, found], after
        trees, held_out = self.trees(scores, boost)
        gain = self.held_out_loss(start) - self.held_out_loss([Scores(values, values) for values in held_out])
        return [Terms(first, own, rest) for own, *rest in zip(curves, *pairs, trees, strict=True)], gain
