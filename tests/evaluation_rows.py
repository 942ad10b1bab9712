"""Running the evaluation's passes on arrays."""

from unittest.mock import patch

import numpy as np
from support import ScatteredSnapshot

from spark_uplift.bins.blocks import Block
from spark_uplift.evaluation import score_bins
from spark_uplift.evaluation.counts import RANKINGS, count
from spark_uplift.evaluation.measures import Measures
from spark_uplift.numerics.rank_keys import rank_keys


def as_rows(block, n_blocks=None):
    n_blocks = n_blocks or 1
    return ScatteredSnapshot([block.take(np.arange(i, len(block), n_blocks)) for i in range(n_blocks)])


def measured(score, arm, outcome, n_blocks=None, weight=None, **more):
    """With `n_blocks`, scores are pooled into bins as those of a large table are."""
    extra = {"score": score, **more}
    extra |= {name: np.asarray(extra[name], np.uint8) for name in extra if name.endswith("_offer")}
    extra["action"] = (np.asarray(score) > 0) * extra.get("score_offer", np.uint8(1))
    extra = {name: (rank_keys if name in RANKINGS else np.asarray)(values) for name, values in extra.items()}
    weight = None if weight is None else np.asarray(weight, float)
    block = Block.unlabelled(np.asarray(arm), np.asarray(outcome, float), weight=weight, extra=extra)
    n_arms, binary = int(block.arm.max()) + 1, bool(np.isin(outcome, [0, 1]).all())
    with patch.object(score_bins, "EXACT_ROWS", 0 if n_blocks else np.inf):
        counts = count(as_rows(block, n_blocks), n_arms, (block.outcome.min(), block.outcome.max()), binary)
    return Measures(counts, [str(arm) for arm in range(n_arms)], 0.95)
