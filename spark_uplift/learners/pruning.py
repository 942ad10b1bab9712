"""Cutting a tree back to what held-out rows support."""

from typing import NamedTuple

import numpy as np

from spark_uplift.bins.cuts import BinProfile
from spark_uplift.bins.layout import ROWS, WEIGHT
from spark_uplift.numerics.statistics import ratio
from spark_uplift.trees.estimands import Estimand
from spark_uplift.trees.growth import Grown
from spark_uplift.trees.routing import Trees

N_FOLDS = 4
# Under no effect, about one tree in twenty passes. It is above the usual 1.64 because the folds train
# on each other's held-out rows, and because the best of many subtrees is the one tested.
_EVIDENCE_NEEDED = 2.0
_DISTINCT_CUTS = 16
_BY_FAR = 1.4
_PARSIMONY = 0.5  # Take the smallest subtree within this many standard errors of the best.


class _Contrasts(NamedTuple):
    """For each inner node, its children's difference in each effect, and the weight that it applies to."""

    difference: np.ndarray  # [inner node, treatment]
    weight: np.ndarray  # [inner node, 1]: left weight times right weight, over their sum


def _contrasts(estimand: Estimand, left: np.ndarray, sums: np.ndarray) -> _Contrasts:
    (effects, defined), weights = estimand.effects(sums), sums[..., WEIGHT].sum(axis=1, keepdims=True)
    harmonic = ratio(weights[left] * weights[left + 1], weights[left] + weights[left + 1])
    return _Contrasts((effects[left] - effects[left + 1]) * (defined[left] & defined[left + 1]), harmonic)


def _kept_splits(trees: Trees, gains: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Whether the best subtree at each penalty per leaf keeps each split: [node, penalty]."""
    worth, levels = np.zeros((len(gains), len(penalties))), trees.by_depth()
    for level in reversed(levels):
        inner = level[~trees.is_leaf[level]]
        below = worth[trees.left[inner]] + worth[trees.left[inner] + 1]
        worth[inner] = np.maximum(gains[inner, None] - penalties + below, 0)
    kept = worth > 0
    for level in levels[1:]:
        kept[level] &= kept[trees.parent[level]]
    return kept


def cross_validated(
    estimand: Estimand, grown: Grown, sums: np.ndarray, held_out: np.ndarray, honest: bool, own_gains: bool
) -> np.ndarray:
    """Athey and Imbens's cost-complexity pruning: which nodes of tree 0 to collapse.

    The other trees each grew without one fold, whose sums are `held_out[node, group, arm, channel]`.
    `sums` are the real sums of the rows that grew the trees. Gains that are not squared effects
    (`own_gains` false) are replaced by those.
    """
    trees = grown.trees
    inner = np.flatnonzero(~trees.is_leaf)
    left, n_main = trees.left[inner], trees.start[1]
    if not (inner < n_main).any():
        return np.zeros(n_main, bool)
    fitted = _contrasts(estimand, left, sums)
    gains = np.zeros(len(trees.nodes))
    gains[inner] = grown.gains[inner] if own_gains else (fitted.weight * fitted.difference**2).sum(axis=1)
    gains /= np.repeat(sums[trees.start[:-1], :, WEIGHT].sum(axis=1), np.diff(trees.start))
    penalties = np.append(
        gains.max() * 2 ** (-np.arange(80) / 4), 0
    )  # From the root alone to the whole tree.
    kept = _kept_splits(trees, gains, penalties)

    influence, supported = estimand.influence(held_out)
    seen = _contrasts(estimand, left, held_out.sum(axis=1))
    variance = ((influence[left] - influence[left + 1]) ** 2).sum(axis=1)
    weight = seen.weight * (supported[left] & supported[left + 1])
    agreement = weight * fitted.difference * seen.difference
    agreement_variance = (weight * fitted.difference) ** 2 * variance
    if honest:  # The leaves will be estimated afresh, on N_FOLDS times as many rows as a fold has.
        score = weight * (seen.difference**2 - (1 + 1 / N_FOLDS) * variance)
        score_variance = (
            weight**2 * variance * (2 * variance + 4 * np.maximum(seen.difference**2 - variance, 0))
        )
    else:
        score, score_variance = 2 * agreement - weight * fitted.difference**2, 4 * agreement_variance

    def summed(values: np.ndarray) -> np.ndarray:
        # The treatments share their control rows, so their errors add up faster than independent ones.
        return (values.sum(axis=1)[:, None] * kept[inner]).sum(axis=0)

    sharing = 1 + (fitted.difference.shape[1] - 1) / 4
    scores, variances = summed(score), sharing * summed(score_variance)
    best = scores.argmax()
    chosen = np.flatnonzero(
        scores >= scores[best] - _PARSIMONY * np.sqrt(np.abs(variances[best] - variances))
    )[0]
    found = summed(agreement)[chosen] > _EVIDENCE_NEEDED * np.sqrt(
        sharing * summed(agreement_variance)[chosen]
    )
    return ~(kept[:n_main, chosen] & found)


def significant(
    estimand: Estimand, trees: Trees, grouped: np.ndarray, profile: BinProfile
) -> list[np.ndarray]:
    """Whether each split is in a subtree that beats the best of as many chance splits: narrowly, and by far.

    `grouped` are the sums of the rows that chose the splits.
    """
    inner, n_groups = np.flatnonzero(~trees.is_leaf), grouped.shape[1]
    left, (influence, supported) = trees.left[inner], estimand.influence(grouped)
    differences = _contrasts(estimand, left, grouped.sum(axis=1)).difference * (
        supported[left] & supported[left + 1]
    )
    squares = ratio(differences**2, ((influence[left] - influence[left + 1]) ** 2).sum(axis=1))
    # Neighbouring cuts are nearly one test, and each level of a category can go to either side.
    levels = np.where(profile.categorical, profile.n_bins - 3, 0).clip(min=0)[trees.nodes["feature"][inner]]
    chance, n_effects = 2 * np.log(np.minimum(profile.n_bins - 1, _DISTINCT_CUTS).sum()) + 2, squares.shape[1]

    def kept(statistics: np.ndarray, bar: float) -> np.ndarray:
        gains = np.zeros(len(trees.nodes))
        gains[inner] = statistics - levels
        return _kept_splits(trees, gains, np.array([bar]))[:, 0]

    # The second must hold however the treatments' errors go together, and with Student's tails.
    surest = (n_groups - 1.5) * np.log1p(squares.max(axis=1) / (n_groups - 1))
    return [
        kept(squares.sum(axis=1) - n_effects, chance),
        kept(surest, _BY_FAR * (chance + 2 * np.log(n_effects))),
    ]


def validated(estimand: Estimand, trees: Trees, sums: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """Rzepakowski and Jaroszewicz's pruning: which nodes to collapse.

    A node is worth its largest effect, as the validation rows show it and signed as training saw it.
    A subtree stays only if its leaves are together worth more than its root.
    """
    nodes = np.arange(len(sums))
    effects, seen = estimand.effects(sums)[0], np.multiply(*estimand.effects(held_out))
    strongest = np.abs(effects).argmax(axis=1)
    rows = held_out[:, 1:, ROWS] + held_out[:, :1, ROWS]
    worth = np.zeros_like(effects)  # By treatment, since each is weighted by its own rows.
    worth[nodes, strongest] = (rows * np.sign(effects) * seen)[nodes, strongest]
    collapse = np.zeros(len(sums), bool)
    for level in reversed(trees.by_depth()):
        inner = level[~trees.is_leaf[level]]
        below = worth[trees.left[inner]] + worth[trees.left[inner] + 1]
        collapse[inner] = ratio(below, rows[inner]).sum(axis=1) <= ratio(worth[inner], rows[inner]).sum(
            axis=1
        )
        worth[inner] = np.where(collapse[inner, None], worth[inner], below)
    return collapse
