"""Saying in the columns' own words whom a score favours: a small regression tree of the score.

The tree never sees an outcome, so the effects then observed in its leaves are honest.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pyspark.sql import Column
from pyspark.sql import functions as F

from spark_uplift.evaluation.counting import MAX_SEGMENTS
from spark_uplift.evaluation.sampling import Feature, Sample

_MOST_CONDITIONS = 3
_SMALLEST_SHARE = 0.02
_SMALLEST_GAIN = 0.02  # Of the score's variance.
_MOST_CUTS = 200
_MOST_LEVELS = 30


@dataclass(frozen=True)
class _Coded:
    """A feature's rows as codes. `labels` are levels, or the inclusive upper ends of ranges.

    Code len(labels) is all other levels, or values above the last cut. The next code is missing numbers.
    """

    feature: Feature
    codes: np.ndarray
    labels: np.ndarray
    complete: bool  # Every value in the sample has a label of its own.

    @property
    def n_codes(self) -> int:
        return len(self.labels) + 2


def _round_cuts(present: np.ndarray, kind: str) -> np.ndarray:
    """Quantiles, each rounded as far as the distance to its neighbours allows."""
    cuts = np.unique(np.sort(present)[np.arange(_MOST_CUTS) * len(present) // _MOST_CUTS])
    if len(cuts) == 1:
        return cuts
    digits = [-math.floor(math.log10(gap)) for gap in np.minimum(np.gradient(cuts), 1e300).tolist()]
    return np.unique(
        [
            round(cut, n if kind == "number" else min(n, 0))
            for cut, n in zip(cuts.tolist(), digits, strict=True)
        ]
    )


def _coded(feature: Feature, values: np.ndarray, weight: np.ndarray) -> _Coded:
    if feature.kind == "category":
        common = pd.Series(weight).groupby(values).sum().nlargest(_MOST_LEVELS).index.sort_values()
        codes = common.get_indexer(values)
        return _Coded(feature, np.where(codes < 0, len(common), codes), common.to_numpy(), (codes >= 0).all())
    present = values[np.isfinite(values)]
    cuts = np.unique(present)
    complete = len(cuts) <= _MOST_CUTS
    cuts = cuts if complete else _round_cuts(present, feature.kind)
    codes = np.where(np.isnan(values), len(cuts) + 1, np.searchsorted(cuts, values))
    return _Coded(feature, codes, cuts, complete and not np.isinf(values).any())


@dataclass(frozen=True)
class _Leaf:
    rows: np.ndarray
    allowed: dict[int, np.ndarray]  # By feature: which codes reach the leaf.


def _orders(coded: _Coded, means: np.ndarray) -> Iterator[np.ndarray]:
    if coded.feature.kind == "category":
        yield np.argsort(means, kind="stable")
    else:
        yield np.arange(coded.n_codes)
        yield np.roll(np.arange(coded.n_codes), 1)


def _best_split(
    leaf: _Leaf, features: list[_Coded], score: np.ndarray, weight: np.ndarray
) -> tuple[float, int, np.ndarray]:
    """The gain, the feature, and the codes that go left. Weights sum to one over the whole sample."""
    best = (0.0, -1, np.empty(0, bool))
    weight = weight[leaf.rows]
    excess = weight * (score[leaf.rows] - np.average(score[leaf.rows], weights=weight))
    for i, coded in enumerate(features):
        if len(leaf.allowed) == _MOST_CONDITIONS and i not in leaf.allowed:
            continue
        codes = coded.codes[leaf.rows]
        mass, sums = np.bincount(codes, weight, coded.n_codes), np.bincount(codes, excess, coded.n_codes)
        for order in _orders(coded, sums / np.maximum(mass, 1e-300)):
            left, right = np.cumsum(mass[order]), mass.sum() - np.cumsum(mass[order])
            gains = np.cumsum(sums[order]) ** 2 * mass.sum() / np.maximum(left * right, 1e-300)
            # Rounded, so that the order of a float sum cannot choose between equal splits.
            gains = np.where(np.minimum(left, right) >= _SMALLEST_SHARE, gains, 0).round(9)
            if gains.max() > best[0]:
                best = (gains.max(), i, np.isin(np.arange(coded.n_codes), order[: gains.argmax() + 1]))
    return best


def _grow(features: list[_Coded], score: np.ndarray, weight: np.ndarray) -> list[_Leaf]:
    leaves = [_Leaf(np.arange(len(score)), {})]
    splits = [_best_split(leaves[0], features, score, weight)]
    while len(leaves) < MAX_SEGMENTS:
        chosen = int(np.argmax([gain for gain, _, _ in splits]))
        if splits[chosen][0] < _SMALLEST_GAIN:
            break
        parent, (_, i, left) = leaves.pop(chosen), splits.pop(chosen)
        for side in (left, ~left):
            rows = parent.rows[side[features[i].codes[parent.rows]]]
            leaves.append(_Leaf(rows, {**parent.allowed, i: side & parent.allowed.get(i, True)}))
            splits.append(_best_split(leaves[-1], features, score, weight))
    return leaves


def _shown(value: float, kind: str) -> str:
    if kind == "number":
        return f"{value:,.15g}" if abs(value) >= 1e4 else f"{value:.15g}"
    moment = np.datetime64(int(value), "D" if kind == "date" else "us")
    return str(moment).removesuffix(".000000").replace("T", " ")


def _level_condition(coded: _Coded, allowed: np.ndarray) -> tuple[str, Column]:
    name, values = coded.feature.name, coded.feature.values
    inside, outside = coded.labels[allowed[:-2]].tolist(), coded.labels[~allowed[:-2]].tolist()
    test = ~values.isin(outside) if allowed[-2] else values.isin(inside)
    if not allowed[-2] or (coded.complete and len(inside) <= len(outside)):
        return f"{name} is {' or '.join(level or '(empty)' for level in inside)}", test
    return f"{name} is not {' or '.join(level or '(empty)' for level in outside)}", test


def _range_condition(coded: _Coded, allowed: np.ndarray) -> tuple[str, Column]:
    name, kind, values, cuts = coded.feature.name, coded.feature.kind, coded.feature.values, coded.labels
    inside = np.flatnonzero(allowed[:-1])
    if not len(inside):
        return f"{name} is missing", values.isNull()
    first, last = inside[0], inside[-1]
    text, test = name, values.isNotNull()
    if last < len(cuts):
        text, test = f"{text} ≤ {_shown(cuts[last], kind)}", test & (values <= float(cuts[last]))
    if first > 0:
        lower, test = _shown(cuts[first - 1], kind), test & (values > float(cuts[first - 1]))
        text = f"{lower} < {text}" if last < len(cuts) else f"{text} > {lower}"
    if coded.complete and first == min(last, len(cuts) - 1):
        text = f"{name} = {_shown(cuts[first], kind)}"
    elif text == name:
        text = f"{name} is known"
    if allowed[-1] and (coded.codes == coded.n_codes - 1).any():
        text = f"({text} or missing)"
    return text, (test | values.isNull()) if allowed[-1] else test


def describe(sample: Sample, treatments: Sequence[str]) -> tuple[pd.DataFrame, Column] | None:
    """Each segment's `rule` and best `treatment`, and a column that gives a row's segment.

    The sample carries `score`, and `effect<i>` where treatments are told apart. None if the score is flat.
    """
    weight, score = (
        (sample.rows["copies"] / sample.rows["copies"].sum()).to_numpy(),
        sample.rows["score"].to_numpy(),
    )
    if not (np.abs(score) <= 1e100).all() or score.min() == score.max():
        return None  # A score that is not finite is refused, with its count, when the rows are read.
    score = score - np.average(score, weights=weight)
    score = score / np.abs(score).max()
    score = score / math.sqrt(np.average(score**2, weights=weight))
    features = [_coded(*pair, weight) for pair in zip(sample.features, sample.values, strict=True)]
    leaves = _grow(features, score, weight)
    if len(leaves) == 1:
        return None
    effects = sample.rows.filter(regex="^effect").to_numpy()
    described, cases = [], []
    for number, leaf in enumerate(leaves):
        conditions = [
            (_level_condition if features[i].feature.kind == "category" else _range_condition)(
                features[i], codes
            )
            for i, codes in leaf.allowed.items()
        ]
        test = conditions[0][1]
        for _, other in conditions[1:]:
            test &= other
        cases.append(F.when(test, number))
        treatment = treatments[0] if len(treatments) == 1 else "any"
        if effects.size:
            treatment = treatments[int(np.argmax(weight[leaf.rows] @ effects[leaf.rows]))]
        described.append((" and ".join(text for text, _ in conditions), treatment))
    return pd.DataFrame(described, columns=["rule", "treatment"]), F.coalesce(*cases).cast("byte")
