"""The grower. Every tree of every estimator comes from `grow`.

All trees advance one level at a time. While nodes are large, a level is one sweep: each task sums its
own rows into histograms, the partial sums of a node meet in one place, and only the chosen split returns
(`sweeping`). A histogram's size does not depend on its rows, so for small nodes the rows are the shorter
message: such nodes are set aside, and at the end their rows are gathered and their subtrees finished in
one job (`gathering`). Both use one scan on the same integer sums, so the switch changes no tree.
"""

from functools import partial

import numpy as np

from spark_uplift.bins.layout import CELL_BYTES, N_BINS
from spark_uplift.trees.growth import Frontier, Grown, Growth, Plan
from spark_uplift.trees.histograms import sweep_level
from spark_uplift.trees.source import Source
from spark_uplift.trees.subtrees import finish_gathered, most_gathered_rows

_SWEPT_LEVELS = 8
_SHALLOW = 10  # Up to this depth, the last levels cost less to sweep than their rows would to shuffle.
_SMALL_NODE_ROWS = 2_000
_SMALL_LOCAL_ROOT_ROWS = 50_000
_LARGE_LEVEL_BYTES = 512 << 20


def _to_gather(source: Source, plan: Plan, frontier: Frontier) -> np.ndarray:
    depth, n_rows = frontier.depth[0], frontier.n_rows
    level_bytes = len(frontier) * plan.features_per_node * source.census.n_arms * N_BINS * CELL_BYTES
    small = n_rows.mean() < _SMALL_NODE_ROWS
    if not source.remote:
        now = small or depth >= _SWEPT_LEVELS or (depth == 0 and n_rows.mean() < _SMALL_LOCAL_ROOT_ROWS)
    elif plan.max_depth > _SHALLOW:
        now = small or depth >= _SWEPT_LEVELS
    else:
        now = small and level_bytes > _LARGE_LEVEL_BYTES
    return now & (n_rows <= most_gathered_rows(source))


def grow(source: Source, plan: Plan) -> Grown:
    target = source.census.target
    roots = Frontier.of_roots(source.census.sums_in(plan.bags), target)
    growth, frontier, set_aside = Growth(roots.sums), roots.splittable(plan, target), []
    while len(frontier):
        gather = _to_gather(source, plan, frontier)
        if gather.any():
            set_aside.append(frontier[gather])
            frontier = frontier[~gather]
        if len(frontier):
            frontier = growth.advance(frontier, partial(sweep_level, source, plan, growth), plan, target)
    if set_aside:
        finish_gathered(source, plan, growth, Frontier.join(set_aside))
    return growth.finished()
