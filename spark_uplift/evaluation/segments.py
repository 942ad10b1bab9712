"""Saying in the columns' own words whom a score favours: a small regression tree of the score.

With prices it is a tree of the net gain. It never sees an outcome, so the effects then observed in its leaves
are honest. Out of fold, the other folds' scores carry a fold's outcomes, so only the first fold is used.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.intake import Intake
from spark_uplift.bins.layout import N_SHARD_KEYS
from spark_uplift.evaluation.terms import ANY
from spark_uplift.models.rules import node_rules
from spark_uplift.numerics.rank_keys import scores_of
from spark_uplift.trees.regression import regression_tree
from spark_uplift.trees.routing import Trees
from spark_uplift.trees.source import Source

_DEPTH = 3
_SAMPLE_ROWS, _SAMPLE_VALUES = 100_000, 10_000_000
_SMALLEST_SHARE = 0.02
_SMALLEST_GAIN = 0.02  # Of the score's variance.
_ROUNDING = 1e-9


class Segments(NamedTuple):
    tree: Trees
    described: pd.DataFrame  # Each leaf's `rule`, the arm that most of its rows get, and their usual `offer`.

    def of_rows(self, block: Block) -> np.ndarray:
        """Rows that must not be counted get a number after the last segment's."""
        segment = self.tree.leaf_number[self.tree.leaves(block.bins)[0]]
        return np.where(block.extra.get("fold", 0) == 0, segment, len(self.described))


def _sampled(block: Block, stop: int, only_treated: bool) -> Block:
    block = block.in_shard_keys(0, stop)
    kept = (block.extra["action"] >= only_treated) & (block.extra.get("fold", 0) == 0)
    return block if kept.all() else block.take(np.flatnonzero(kept))


def find_segments(source: Source, intake: Intake, only_treated: bool) -> Segments | None:
    """From rows that carry a `score`, or only those that their `action` treats. None if it is flat."""
    features, arms = intake.binner.features, intake.facts.arms
    stop = -(-N_SHARD_KEYS * min(_SAMPLE_ROWS, _SAMPLE_VALUES // len(features)) // source.census.n_rows)
    rows = source.collect(
        partial(_sampled, stop=stop, only_treated=only_treated), "describing the score"
    ).in_canonical_order()
    score, n_rows = rows.extra.get("net", scores_of(rows.extra["score"])), len(rows)
    if not n_rows or np.ptp(score) <= _ROUNDING * np.abs(score).max():
        return None
    score = (score - score.mean()) / np.ptp(score)
    min_leaf, min_gain = int(np.ceil(_SMALLEST_SHARE * n_rows)), _SMALLEST_GAIN * float(score @ score)
    features_alone = replace(rows, bins=rows.bins[: len(features)])
    tree, _ = regression_tree(features_alone, score, intake.profile, _DEPTH, min_leaf, min_gain)
    if tree.is_leaf[0]:
        return None
    leaves, reached, worded = (
        np.flatnonzero(tree.is_leaf),
        tree.leaves(rows.bins)[0],
        node_rules(tree, features),
    )

    def commonest(given: np.ndarray | int) -> list[str]:
        found = [np.bincount(np.broadcast_to(given, n_rows)[reached == leaf]).argmax() for leaf in leaves]
        return ["any" if arm == ANY else arms[arm] for arm in found]

    offers = rows.extra.get("offer", rows.extra.get("score_offer", 1 if len(arms) == 2 else ANY))
    described = {"treatment": commonest(rows.extra["action"]), "offer": commonest(offers)}
    return Segments(tree, pd.DataFrame({"rule": [worded[leaf][1] for leaf in leaves], **described}))
