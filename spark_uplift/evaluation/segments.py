"""Saying in the columns' own words whom a score favours: a small regression tree of the score.

The tree never sees an outcome, so the effects then observed in its leaves are honest.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from pyspark.sql import Column
from pyspark.sql import functions as F

from spark_uplift.bins.features import Feature
from spark_uplift.bins.layout import MISSING_BIN, OTHER_BIN
from spark_uplift.evaluation.counts import MAX_SEGMENTS
from spark_uplift.evaluation.sampling import Inputs, Sample
from spark_uplift.report.tree_text import describe_bins

_MOST_CONDITIONS = 3
_SMALLEST_SHARE = 0.02
_SMALLEST_GAIN = 0.02  # Of the score's variance.
_ROUNDING = 1e-9  # Averaging a flat score over many copies can move it by this share.


class _Split(NamedTuple):
    gain: float
    feature: Feature
    left: np.ndarray  # By bin.


@dataclass(eq=False)
class _Node:
    rows: np.ndarray
    allowed: dict[Feature, np.ndarray]  # Which of a feature's bins reach the node.
    best: _Split
    children: list["_Node"] = field(default_factory=list)  # Left and right, once `best` is taken.


def _orders(feature: Feature, means: np.ndarray) -> Iterator[np.ndarray]:
    if feature.categorical:
        yield np.argsort(means, kind="stable")
    else:  # Missing values go first, and then last.
        yield np.arange(feature.n_bins)
        yield np.roll(np.arange(feature.n_bins), -1)


def _splits(
    bins_of: dict[Feature, np.ndarray], rows: np.ndarray, score: np.ndarray, weight: np.ndarray
) -> Iterator[_Split]:
    """The best along each order of each feature's bins. Weights sum to one over the whole sample."""
    weight = weight[rows]
    excess = weight * (score[rows] - np.average(score[rows], weights=weight))
    for feature in bins_of:
        bins = bins_of[feature][rows]
        mass, sums = np.bincount(bins, weight, feature.n_bins), np.bincount(bins, excess, feature.n_bins)
        for order in _orders(feature, sums / np.maximum(mass, 1e-300)):
            left, right = np.cumsum(mass[order]), mass.sum() - np.cumsum(mass[order])
            gains = np.cumsum(sums[order]) ** 2 * mass.sum() / np.maximum(left * right, 1e-300)
            # Rounded, so that the order of a float sum cannot choose between equal splits.
            gains = np.where(np.minimum(left, right).round(9) >= _SMALLEST_SHARE, gains, 0).round(9)
            yield _Split(gains.max(), feature, np.argsort(order) <= gains.argmax())


def _grow(sample: Sample, score: np.ndarray, weight: np.ndarray) -> tuple[_Node, list[_Node]]:
    """The root and the leaves."""

    def node(rows: np.ndarray, allowed: dict[Feature, np.ndarray]) -> _Node:
        bins = (
            sample.bins if len(allowed) < _MOST_CONDITIONS else {used: sample.bins[used] for used in allowed}
        )
        return _Node(rows, allowed, max(_splits(bins, rows, score, weight), key=lambda split: split.gain))

    root = node(np.arange(len(score)), {})
    leaves = [root]
    while len(leaves) < MAX_SEGMENTS:
        parent = max(leaves, key=lambda leaf: leaf.best.gain)
        gain, feature, left = parent.best
        if gain < _SMALLEST_GAIN:
            break
        for side in (left, ~left):
            rows = parent.rows[side[sample.bins[feature][parent.rows]]]
            parent.children.append(
                node(rows, {**parent.allowed, feature: side & parent.allowed.get(feature, True)})
            )
        leaves = [leaf for leaf in leaves if leaf is not parent] + parent.children
    return root, leaves


def _in_words(feature: Feature, allowed: np.ndarray, sample: Sample) -> str:
    # Where the sample has no rare level, the shorter of "in" and "not in" serves.
    if feature.categorical and OTHER_BIN not in sample.bins[feature]:
        allowed = allowed.copy()
        allowed[OTHER_BIN] = 2 * allowed[OTHER_BIN + 1 :].sum() > len(feature.cuts)
    return describe_bins(feature, allowed)


def _in_bins(feature: Feature, side: np.ndarray, inputs: Inputs) -> Column:
    """True for the frame's rows on the side of a split that lacks the missing bin; else false or null."""
    values = next(values for column, values in inputs.items() if column.name == feature.column)
    values = values if feature.element is None else F.get(values, feature.element)
    # In Spark, NaN is greater than every number.
    present = values <= math.inf if feature.kind in ("number", "array") else values.isNotNull()
    if feature.categorical:
        levels = zip(feature.cuts, side[OTHER_BIN + 1 :], strict=True)
        listed = [level for level, kept in levels if kept != side[OTHER_BIN]]
        if not side[OTHER_BIN]:
            return values.isin(listed)
        return present & ~values.isin(listed) if listed else present
    kept = np.flatnonzero(side[MISSING_BIN + 1 :])
    if kept[-1] < len(feature.cuts):
        return values <= feature.cuts[kept[-1]]
    return present & (values > feature.cuts[kept[0] - 1]) if kept[0] else present


def _leaf_number(node: _Node, leaves: list[_Node], inputs: Inputs) -> Column:
    """One short test for each split: the JVM does not compile a projection of over 8,000 bytes."""
    if not node.children:
        return F.lit(leaves.index(node))
    _, feature, left = node.best
    first, second = (_leaf_number(child, leaves, inputs) for child in node.children)
    if left[MISSING_BIN]:
        return F.when(_in_bins(feature, ~left, inputs), second).otherwise(first)
    return F.when(_in_bins(feature, left, inputs), first).otherwise(second)


def describe(sample: Sample, inputs: Inputs, treatments: Sequence[str]) -> tuple[pd.DataFrame, Column] | None:
    """Each segment's `rule` and best `treatment`, and a column that gives a row's segment.

    The sample carries `score`, and `effect<i>` where treatments are told apart. None if the score is flat.
    """
    copies, score = sample.rows["copies"].to_numpy(), sample.rows["score"].to_numpy()
    size, weight = np.abs(score).max(), copies / copies.sum()
    if not size <= 1e100 or np.ptp(score) <= _ROUNDING * size:
        return None  # A score that is not finite is refused, with its count, when the rows are read.
    score = (score - np.average(score, weights=weight)) / size
    root, leaves = _grow(sample, score / math.sqrt(np.average(score**2, weights=weight)), weight)
    if len(leaves) == 1:
        return None
    effects = sample.rows.filter(regex="^effect").to_numpy()
    described = []
    for leaf in leaves:
        treatment = treatments[0] if len(treatments) == 1 else "any"
        if effects.size:
            treatment = treatments[int(np.argmax(weight[leaf.rows] @ effects[leaf.rows]))]
        described.append((" and ".join(_in_words(*side, sample) for side in leaf.allowed.items()), treatment))
    return pd.DataFrame(described, columns=["rule", "treatment"]), _leaf_number(root, leaves, inputs).cast(
        "byte"
    )
