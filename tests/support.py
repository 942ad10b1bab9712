"""Short ways to fit on a pandas frame, and a stand-in for a cluster that needs no JVM."""

import pickle
from functools import reduce

import numpy as np
import pandas as pd

from spark_uplift.learners.fit import fit
from spark_uplift.numerics.hashes import hash_of
from spark_uplift.settings import BoostingSettings, ForestSettings, TreeSettings
from spark_uplift.tables.arrow.table import ArrowTable
from spark_uplift.tables.expressions import Plain
from spark_uplift.tables.frames import as_table
from spark_uplift.tables.snapshot import LocalSnapshot


def buckets(ids, seed=0):
    """The bucket that a fit with `id_col` gives each row."""
    table = as_table(pd.DataFrame({"id": ids}))
    hashes = table.collect({"id": table.id_hash("id")})["id"].to_numpy()
    return (hash_of(seed, hashes) >> np.uint64(56)).astype(int)


def bins_of(model, frame):
    return model.binner.bin(
        as_table(frame).collect({c.name: Plain(c.name) for c in model.binner.columns}).columns
    )


def _sent(value):
    return pickle.loads(pickle.dumps(value))


class ScatteredSnapshot(LocalSnapshot):
    """Stands for a cluster: each block is summed apart, and jobs and results travel as pickles."""

    remote = True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.n_partitions, self.n_workers = len(self.blocks), 3

    def aggregate(self, jobs, step):
        finished = []
        for job in _sent(jobs):
            pieces = zip(*(job.partials([block]) for block in reversed(self.blocks)), strict=True)
            finished.append([job.finish(piece, partials) for piece, partials in enumerate(pieces)])
        return _sent(finished)

    def gather(self, jobs, step):
        return _sent([job.run(_sent([job.select(block) for block in self.blocks])) for job in _sent(jobs)])

    def reduce(self, summarise, merge, step):
        return reduce(merge, [_sent(summarise(block)) for block in reversed(self.blocks)])


def in_blocks(frame, block_rows=None, scattered=False):
    """A table whose snapshot has blocks of this size, and may stand for a cluster."""

    class Blocked(ArrowTable):
        remote = True

        def snapshot(self, reads, recipe, progress):
            blocks = [
                block.take(np.arange(start, min(start + (block_rows or len(block)), len(block))))
                for block in super().snapshot(reads, recipe, progress).blocks
                for start in range(0, len(block), block_rows or len(block) or 1)
            ]
            return (ScatteredSnapshot if scattered else LocalSnapshot)(blocks, recipe.tally)

    return Blocked(**vars(as_table(frame)))


def _fit(settings_class, frame, batch_rows=None, scattered=False, **options):
    options.setdefault("feature_cols", [name for name in frame if name.startswith("x")])
    if batch_rows or scattered:
        frame, options = in_blocks(frame, batch_rows, scattered), options | {"execution": "cluster"}
    return fit(frame, settings_class(**options))


def tree(frame, **options):
    return _fit(TreeSettings, frame, **options)


def forest(frame, **options):
    return _fit(ForestSettings, frame, **options)


def boosting(frame, **options):
    return _fit(BoostingSettings, frame, **options)


def mixed(n, seed=0, n_arms=2, binary=False):
    """A small experiment with awkward features, each with few values and a bearing on the effect.

    x1 is a number with nulls, x2 an integer, x3 a string with nulls, and x4 is mostly zero.
    """
    random = np.random.default_rng(seed)
    x1 = np.where(random.uniform(size=n) < 0.15, np.nan, random.integers(0, 9, n) / 2)
    x2, level = random.integers(-3, 4, n), random.integers(0, 7, n)
    x4 = (random.uniform(size=n) < 0.3) * random.integers(1, 5, n)
    arm = random.choice(n_arms, n, p=np.arange(2, n_arms + 2) / np.arange(2, n_arms + 2).sum())
    odd = 0.3 * ~(x1 <= 2) - 0.3 * np.isin(level, (1, 4, 6))
    even = 0.3 * (x4 > 1) - 0.25 * (x2 > 0)
    mean = 0.4 + 0.02 * x2 + (arm > 0) * np.where(arm % 2, odd + even / 3, even)
    return pd.DataFrame(
        {
            "id": np.arange(n),
            "x1": x1,
            "x2": x2,
            "x3": np.array([*"abcdef", None], object)[level],
            "x4": x4,
            "treatment": arm,
            "outcome": (random.uniform(size=n) < mean) * 1.0 if binary else random.normal(mean, 0.3),
            "weight": random.uniform(0.2, 3, n),
        }
    )
