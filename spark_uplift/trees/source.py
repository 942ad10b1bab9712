"""The binned rows as the grower sees them. It hands them jobs, and never learns who runs those."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from spark_uplift.bins.blocks import Block
from spark_uplift.bins.cuts import BinProfile
from spark_uplift.bins.layout import ROWS, WEIGHT, bag_members
from spark_uplift.tables.snapshot import LocalSnapshot, Snapshot
from spark_uplift.trees.cells import sum_bags
from spark_uplift.trees.targets import Target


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

    @property
    def shares(self) -> np.ndarray:
        """Each arm's share of the weight."""
        weights = self.bag_sums[..., WEIGHT].sum(axis=0)
        return weights / weights.sum()

    def sums_in(self, masks: np.ndarray) -> np.ndarray:
        """The sums over each set of bags."""
        return np.tensordot(bag_members(masks).astype(np.int64), self.bag_sums, axes=1)


def bag_tally(target: Target, n_arms: int) -> Callable[[Block], np.ndarray]:
    return partial(sum_bags, target=target, n_arms=n_arms)


class Source:
    """A snapshot of packed blocks whose tally is `bag_tally` of this target."""

    def __init__(self, snapshot: Snapshot, profile: BinProfile, target: Target) -> None:
        self.snapshot, self.profile = snapshot, profile
        self.census = Census(target, snapshot.tally, snapshot.n_bytes)
        self.remote = snapshot.remote
        self.n_workers, self.n_partitions = snapshot.n_workers, snapshot.n_partitions
        self.aggregate, self.gather, self.collect = snapshot.aggregate, snapshot.gather, snapshot.collect

    @classmethod
    def local(
        cls, blocks: list[Block], profile: BinProfile, target: Target, n_arms: int, n_workers: int
    ) -> Self:
        return cls(LocalSnapshot(blocks, bag_tally(target, n_arms), n_workers), profile, target)
