"""Which treatments a new row had a chance of, and what is said of the others, from the features alone."""

from collections.abc import Sequence

import numpy as np

from spark_uplift.adjustment.rows import UNTRIED, overlap_of
from spark_uplift.bins.blocks import Block
from spark_uplift.bins.cuts import BinProfile
from spark_uplift.bins.features import Feature
from spark_uplift.bins.layout import MISSING_BIN, ROWS, SUM
from spark_uplift.booster.curves import Curves, constant_ensemble, curve_ensemble
from spark_uplift.booster.smoother import bin_values
from spark_uplift.booster.stages import bin_counts
from spark_uplift.numerics.statistics import ratio
from spark_uplift.trees.regression import regression_tree
from spark_uplift.trees.routing import Ensemble, used_features

_DEPTH, _FEWEST_ROWS = 12, 5
_LEAST_GAIN = 3.0  # In squared flags: more than chance gives where the features do not tell.
# A treatment that ran only on some days is untried in many rows of every leaf, so a leaf is judged against all rows.
_UNTRIED_BELOW = 0.2
_MOST_TRENDS, _FEWEST_LINE_ROWS, _NOISE_FACTOR = 8, 50, 2


def untried_treatments(sample: Block, profile: BinProfile, n_arms: int) -> Ensemble | None:
    """Its output for a treatment is 0 where the row had no chance of it, and else 1. None if all are 1."""
    parts = [constant_ensemble(np.ones(n_arms - 1))]
    for alone, tried in zip(np.eye(n_arms - 1), overlap_of(sample, n_arms) != UNTRIED, strict=True):
        if tried.all():
            continue
        trees, sums = regression_tree(sample, tried * 1.0, profile, _DEPTH, _FEWEST_ROWS, _LEAST_GAIN)
        untried = trees.is_leaf & (sums[:, SUM] <= _UNTRIED_BELOW * tried.mean() * sums[:, ROWS])
        below = trees.summed_upward(np.column_stack([untried, trees.is_leaf]).astype(int))
        if below[0, 0]:
            trees, kept = trees.pruned((below[:, 0] == 0) | (below[:, 0] == below[:, 1]))
            leaves = kept[trees.is_leaf]
            parts.append(Ensemble(trees, np.outer(-1.0 * (below[leaves, 0] > 0), alone), sums[leaves, ROWS]))
    return Ensemble.join(parts, n_arms - 1) if len(parts) > 1 else None


def trends(sample: Block, tried: Ensemble, features: Sequence[Feature]) -> Ensemble:
    """How each effect is taken to go on beyond the rows that had a chance of it, measured from its average.

    Each arm gets a line in the numbers that set the overlap. The control's rests on all its rows, and the gap
    between the slopes is shrunk by its noise.
    """
    n_treatments, curves = tried.values.shape[1], Curves()
    used = [
        index
        for index in used_features([tried.trees]).tolist()
        if not features[index].categorical and features[index].n_bins > 3
    ]
    tables = [np.append(0, bin_values(features[index])) for index in used[:_MOST_TRENDS]]
    x = np.array([table[sample.bins[index]] for index, table in zip(used, tables, strict=False)]).T
    complete = (sample.bins[used[:_MOST_TRENDS]] != MISSING_BIN).all(axis=0)

    def line(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        centred, y = x[rows] - x[rows].mean(axis=0), sample.outcome[rows] - sample.outcome[rows].mean()
        solver = np.linalg.pinv(centred)
        return (slopes := solver @ y), solver**2 @ (y - centred @ slopes) ** 2

    for arm, alone in enumerate(np.eye(n_treatments) if used else (), 1):
        treated, control = (complete & (sample.arm == own) for own in (arm, 0))
        if min(treated.sum(), control.sum()) >= _FEWEST_LINE_ROWS:
            (own, own_noise), (theirs, their_noise) = line(treated), line(control)
            gaps = (own - theirs) * np.maximum(
                1 - ratio(_NOISE_FACTOR * (own_noise + their_noise), (own - theirs) ** 2, 1), 0
            )
            for index, table, gap, mean in zip(used, tables, gaps, x[treated].mean(axis=0), strict=False):
                values = gap * (table - mean) * (np.arange(len(table)) != MISSING_BIN)
                curves[index] = curves.get(index, 0) + np.outer(values, alone)
    return curve_ensemble(
        {f: table for f, table in curves.items() if table.any()},
        features,
        bin_counts(sample.bins),
        n_treatments,
    )
