"""Running the evaluation's passes on arrays, with no JVM."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from spark_uplift.evaluation.counts import count, prepare
from spark_uplift.evaluation.measures import Measures
from spark_uplift.evaluation.passes import LocalRows, merge


@dataclass
class ScatteredRows:
    """Takes the cluster's route: blocks are summarised apart, and scores are binned."""

    blocks: list
    n_rows: int
    passes: int = 0

    def summarise(self, summary_of):
        self.passes += 1
        return reduce(merge, map(summary_of, self.blocks))


def as_rows(block, n_blocks=None):
    n_rows = len(next(iter(block.values())))
    if n_blocks is None:
        return LocalRows(block, n_rows)
    return ScatteredRows([{k: v[i::n_blocks] for k, v in block.items()} for i in range(n_blocks)], n_rows)


def measured(score, arm, outcome, n_blocks=None, **more):
    block = {"score": score, "arm": np.asarray(arm, np.int8), "outcome": np.asarray(outcome, float), **more}
    block = {"policy": (np.asarray(score) <= 0).astype(np.int8)} | {
        k: np.asarray(v) for k, v in block.items()
    }
    n_arms, binary = int(block["arm"].max()) + 1, bool(np.isin(outcome, [0, 1]).all())
    counts = count(as_rows(prepare(block), n_blocks), n_arms, binary)
    return Measures(counts, [str(arm) for arm in range(n_arms)], 0.95)
