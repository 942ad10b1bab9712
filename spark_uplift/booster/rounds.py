"""Rounds of trees from the grower, until held-out rows stop improving."""

from dataclasses import dataclass

import numpy as np

from spark_uplift.bins.bags import draw_bags
from spark_uplift.bins.layout import ROWS
from spark_uplift.booster.losses import measure_problem
from spark_uplift.booster.members import Booster, Fit, Member, Scores
from spark_uplift.booster.terms import Terms
from spark_uplift.numerics.hashes import hash_of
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
    pairs: bool = False  # Whether products and surfaces come before the trees,
    smooths: bool = False  # and the index and the smooth.
    optional: tuple[int, ...] = ()  # See ArmCriterion.


def _next_tree(
    booster: Booster, member: Member, scores: Scores, boost: Boost, number: int
) -> tuple[Ensemble, float]:
    """Grow a tree and add it to the scores. Also returns the noise's variance."""
    rows, shares = member.training, booster.loss.shares
    w, y = booster.loss.linearised(rows, scores.training)
    most_w, most_gradient, most_square, mean_w, noise = measure_problem(w, y)
    target = OutcomeSums.from_largest(len(rows), most_w, most_gradient, most_square)
    source = Source.local(
        [rows.with_values(outcome=y, weight=w)], booster.layout.profile, target, len(shares), 1
    )

    ridge = max(20 * mean_w, 5 * noise)
    # Few ids are held out, too few to stop trees that learn the others by heart.
    significance = max(boost.significance, _CLUSTERED_SIGNIFICANCE * booster.layout.clustered.any())
    least_gain = significance * noise * max(len(shares) - 1, 1) ** 0.5
    criterion = ArmCriterion(
        booster.loss.criterion,
        boost.min_arm,
        shares,
        shrinkage=ridge,
        noise=noise,
        optional=arm_flags(boost.optional),
    )
    rules = Rules(boost.min_leaf, least_gain, criterion)
    seed = int(hash_of(booster.seed, number, member.bags.argmin()) >> np.uint64(1))
    bags = draw_bags(member.bags, max(round(boost.subsample * member.bags.sum()), 1), np.array([seed]))
    grown = grow(source, Plan(rules, boost.max_depth, bags, len(rows.bins), boost.features_per_node, seed))

    leaves = target.real(grown.sums[grown.trees.is_leaf])
    cover = np.maximum(leaves[..., ROWS].sum(axis=1), 1)
    tree = Ensemble(grown.trees, boost.learning_rate * booster.loss.steps(leaves, ridge), cover)
    tree.add_to(scores.training, rows.bins)
    tree.add_to(scores.held_out, member.held_out.bins)
    return tree, noise


def fit_trees(booster: Booster, fit: Fit, boost: Boost) -> list[Terms]:
    """As many rounds as the held-out rows of all the members together favour."""
    scores = [Scores(member.training.copy(), member.held_out.copy()) for member in fit.scores]
    rounds: list[list[Ensemble]] = [[] for _ in scores]
    losses = [booster.held_out_loss(fit)]

    def advance(member: Member, own: Scores, trees: list[Ensemble]) -> tuple[list[float], float]:
        values = []
        for number in range(len(trees), min(len(trees) + _ROUNDS_AT_ONCE, boost.max_rounds)):
            tree, noise = _next_tree(booster, member, own, boost, number)
            trees.append(tree)
            values.append(booster.loss.value(member.held_out, own.held_out))
        return values, noise

    settled, n_rounds, n_held_out = False, 0, sum(len(member.held_out) for member in booster.members)
    while len(losses) <= boost.max_rounds:
        advanced = booster.each(advance, scores, rounds)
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
    n_groups = len(booster.loss.shares)
    return [Terms(np.zeros(n_groups), trees=[Ensemble.join(trees[:n_rounds], n_groups)]) for trees in rounds]
