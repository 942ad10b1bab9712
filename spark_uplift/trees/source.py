"""The binned rows as the grower sees them. It hands them jobs, and never learns who runs those."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.cuts import BinProfile
from spark_uplift.bins.intake import Intake
from spark_uplift.bins.layout import ROWS, bag_members
from spark_uplift.tables.snapshot import LocalSnapshot, Snapshot
from spark_uplift.trees.cells import COUNTED, Target, sum_bags

_WILD = 1000  # In spreads.


def target_for(intake: Intake, largest_weight: float | None, uses_baseline: bool, coarse: bool) -> Target:
    """`coarse` allows sums that are only good enough to choose splits."""
    if intake.facts.binary and largest_weight is None and not uses_baseline:
        return COUNTED
    n_rows, wild = intake.facts.n_rows, float(_WILD * intake.spread)
    target = Target.bounded(n_rows, largest_weight, intake.reach, intake.centre, uses_baseline, wild)
    return target.coarse(intake.reach) if coarse and largest_weight is None else target


@dataclass(frozen=True)
class Census:
    target: Target
    bag_sums: np.ndarray  # int64 [bag, arm, channel]
    n_bytes: int

    @property
    def n_arms(self) -> int:
        return self.bag_sums.shape[1]

    @property
    def n_rows(self) -> int:
        return int(self.bag_sums[..., ROWS].sum())

    def sums_in(self, masks: np.ndarray) -> np.ndarray:
        """The sums over each set of bags."""
        return np.tensordot(bag_members(masks).astype(np.int64), self.bag_sums, axes=1)


def bag_tally(target: Target, n_arms: int) -> Callable[[Block], np.ndarray]:
    return partial(sum_bags, target=target, n_arms=n_arms)


class Source:
    """A snapshot of packed blocks whose tally is `bag_tally` of this target."""

    def __init__(self, snapshot: Snapshot, profile: BinProfile, target: Target, coarse: bool = False) -> None:
        self.snapshot, self.profile, self.coarse = snapshot, profile, coarse
        self.census = Census(target, snapshot.tally, snapshot.n_bytes)
        self.remote, self.n_workers, self.n_partitions = (
            snapshot.remote,
            snapshot.n_workers,
            snapshot.n_partitions,
        )
        self.aggregate, self.gather, self.collect = snapshot.aggregate, snapshot.gather, snapshot.collect

    @classmethod
    def local(
        cls, blocks: list[Block], profile: BinProfile, target: Target, n_arms: int, n_workers: int
    ) -> Self:
        return cls(LocalSnapshot(blocks, bag_tally(target, n_arms), n_workers), profile, target)

    def rewritten(
        self, rewrite: Callable[[Block], Block], target: Target, keeps_shard_keys: bool, step: str
    ) -> Self:
        """The same rows with new values. This source must not be used afterwards."""
        snapshot = self.snapshot.rewritten(
            rewrite, step, bag_tally(target, self.census.n_arms), keeps_shard_keys
        )
        return type(self)(snapshot, self.profile, target, self.coarse)
