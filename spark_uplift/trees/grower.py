"""The grower. Every tree of every estimator comes from `grow`.

All trees advance one level at a time. While nodes are large, a level is one sweep: each task sums its
own rows into histograms, the partial sums of a node meet in one place, and only the chosen split returns
(`histograms`). A histogram's size does not depend on its rows, so for small nodes the rows are the shorter
message: such nodes are set aside, and at the end their rows are gathered and their subtrees finished in
one job (`subtrees`). Both use one scan on the same integer sums, so the switch changes no tree.

On a cluster, rows that fit one task are the shorter message from the start. Each task then gets them all and
grows its share of the trees as one process would, so the whole forest is one job.

What the sums mean is left to the source's Target and the plan's Criterion, which an estimand provides.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.cuts import BinProfile
from spark_uplift.bins.layout import N_BINS
from spark_uplift.settings import MAX_NODES
from spark_uplift.trees.growth import Frontier, Grown, Growth, Plan, too_many_nodes
from spark_uplift.trees.histograms import sweep_level
from spark_uplift.trees.source import Source
from spark_uplift.trees.subtrees import finish_gathered, most_gathered_rows
from spark_uplift.trees.targets import Target

_SWEPT_LEVELS = 8
_SHALLOW = 10  # Up to this depth, the last levels cost less to sweep than their rows would to shuffle.
_SMALL_NODE_ROWS = 2_000
_SMALL_LOCAL_ROOT_ROWS = 50_000
_LARGE_LEVEL_BYTES = 512 << 20
_PILOT_TREES = 32
_FEWEST_PILOT_TREES = 8
_PILOT_ERRORS = 6  # A forecast is lowered by this many standard errors,
_PILOT_SLACK = 0.1  # and by this share, in case the pilot has missed a kind of small tree.


def _to_gather(source: Source, plan: Plan, frontier: Frontier) -> np.ndarray:
    depth, n_rows = frontier.depth[0], frontier.n_rows
    level_bytes = frontier.sums.nbytes * plan.features_per_node * N_BINS
    small = n_rows.mean() < _SMALL_NODE_ROWS
    if not source.remote:
        deep = depth >= _SWEPT_LEVELS and plan.max_depth > _SHALLOW
        now = (
            (small and depth + 1 < plan.max_depth)
            or deep
            or (depth == 0 and n_rows.mean() < _SMALL_LOCAL_ROOT_ROWS)
        )
    elif plan.max_depth > _SHALLOW:
        now = small or depth >= _SWEPT_LEVELS
    else:
        now = small and level_bytes > _LARGE_LEVEL_BYTES
    return now & (n_rows <= most_gathered_rows(source))


def _refuse_if_far_too_large(source: Source, plan: Plan) -> None:
    """Grow a few of the trees first. They are random draws like the rest, so their sizes tell the total."""
    n_pilots = min(_PILOT_TREES, len(plan.bags) // 4)
    if n_pilots < _FEWEST_PILOT_TREES:
        return
    sizes = np.diff(grow(source, replace(plan, bags=plan.bags[:n_pilots])).trees.start)
    least = (1 - _PILOT_SLACK) * sizes.mean() - _PILOT_ERRORS * sizes.std(ddof=1) / np.sqrt(n_pilots)
    if least * len(plan.bags) > MAX_NODES:
        raise too_many_nodes(
            f"would have about {float(f'{sizes.mean() * len(plan.bags):.2g}'):,.0f} nodes, past"
        )


def grow(source: Source, plan: Plan) -> Grown:
    target = source.census.target
    roots = Frontier.of_roots(source.census.sums_in(plan.bags), plan, target)
    if roots.most_nodes(plan).sum() > MAX_NODES:
        _refuse_if_far_too_large(source, plan)
    frontier = roots.splittable(plan, target)
    if not (source.snapshot.fits_a_task and len(frontier)):
        return _grown_from(source, plan, roots.sums, frontier).finished()
    growth, n_jobs = Growth(roots.sums), min(source.n_workers, len(frontier))
    jobs = [_WholeTrees(source.profile, target, plan, roots.sums, frontier[i::n_jobs]) for i in range(n_jobs)]
    for branches in source.gather(jobs, "growing whole trees"):
        growth.graft(roots.node, branches)
    return growth.finished()


@dataclass(frozen=True)
class _WholeTrees:
    """Some of the trees, grown by a task that has every row."""

    profile: BinProfile
    target: Target
    plan: Plan
    root_sums: np.ndarray
    roots: Frontier
    takes_all = True

    def select(self, block: Block) -> Block:
        return block

    def run(self, blocks: list[Block]) -> Growth:
        source = Source.local(blocks, self.profile, self.target, self.root_sums.shape[1], 1)
        return _grown_from(source, self.plan, self.root_sums, self.roots)


def _grown_from(source: Source, plan: Plan, root_sums: np.ndarray, frontier: Frontier) -> Growth:
    growth, target, set_aside = Growth(root_sums), source.census.target, []
    while len(frontier):
        gather = _to_gather(source, plan, frontier)
        if gather.any():
            set_aside.append(frontier[gather])
            frontier = frontier[~gather]
        if len(frontier):
            frontier = growth.advance(frontier, partial(sweep_level, source, plan, growth), plan, target)
    if set_aside:
        finish_gathered(source, plan, growth, Frontier.join(set_aside))
    return growth
