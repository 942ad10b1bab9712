"""Training on pandas frames with no JVM, through the same intake and fitting code as Spark uses."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_uplift.bins.features import InputColumn
from spark_uplift.bins.intake import Facts, Intake
from spark_uplift.experiment.arms import arm_name, order_arms
from spark_uplift.learners.boosting.shards import fit_boosting
from spark_uplift.learners.common import require_fitting_outcome, with_importances
from spark_uplift.learners.forest import fit_forest
from spark_uplift.learners.tree import fit_tree
from spark_uplift.models.frames import arrow_kind, frame_arrays
from spark_uplift.numerics.hashes import hash_of
from spark_uplift.settings import BoostingSettings, ForestSettings, TreeSettings
from spark_uplift.trees.source import LocalSource


def prepare(frame, settings, batch_rows=None):
    """The source, the intake and some typical rows' bins."""
    values = order_arms(
        frame[settings.treatment_col].unique().tolist(), settings.control, settings.treatment_col
    )
    arm = frame[settings.treatment_col].map({value: i for i, value in enumerate(values)}).to_numpy(np.int32)
    outcome = frame[settings.outcome_col].to_numpy(float)
    columns = []
    for name in settings.feature_cols:
        kind = arrow_kind(pa.array(frame[name], from_pandas=True).type)
        categorical = kind == "string" or name in (settings.categorical_cols or ())
        columns.append(
            InputColumn(name, kind, categorical, len(frame[name].iloc[0]) if kind == "array" else 1)
        )
    arrays = {f"c{i}": array for i, array in enumerate(frame_arrays(frame, columns))}
    arrays |= {"arm": arm, "outcome": outcome}
    for role in ("weight", "propensity"):
        if name := getattr(settings, f"{role}_col"):
            arrays[role] = frame[name].to_numpy(float)
    if settings.id_col:
        arrays["id"] = _id_hashes(frame[settings.id_col])
    rows = np.bincount(arm)
    facts = Facts(
        arms=tuple(map(arm_name, values)),
        rows=tuple(rows.tolist()),
        mean_outcomes=tuple(np.bincount(arm, outcome) / rows),
        binary=bool(np.isin(outcome, (0, 1)).all()),
        lowest=outcome.min(),
        highest=outcome.max(),
        largest_weight=arrays["weight"].max() if settings.weight_col else None,
        least_propensity=arrays["propensity"].min() if settings.propensity_col else None,
        propensities_complete=True,
    )
    require_fitting_outcome(settings, facts)
    table = pa.table(arrays)
    intake, typical = Intake.learn(facts, columns, table, settings, repetitive=False)
    blocks = list(intake.finished(intake.blocks(table.to_batches())))
    if batch_rows:
        starts = [(block, start) for block in blocks for start in range(0, len(block), batch_rows)]
        blocks = [
            block.take(np.arange(start, min(start + batch_rows, len(block)))) for block, start in starts
        ]
    return LocalSource(blocks, intake.profile, intake.target, len(values)), intake, typical


def _id_hashes(ids):
    return pd.util.hash_array(ids.to_numpy()).view(np.int64)


def buckets(ids, seed=0):
    """The bucket that a fit with `id_col` gives each row."""
    return (hash_of(seed, _id_hashes(ids)) >> np.uint64(56)).astype(int)


def bins_of(model, frame):
    return model.binner.bin(frame_arrays(frame, model.binner.columns))


class ScatteredSource(LocalSource):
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


def _sent(value):
    return pickle.loads(pickle.dumps(value))


def _fit(fit, settings_class, frame, options):
    """Beside the settings, `options` may have `batch_rows`, the size of a block, and `scattered`."""
    batch_rows, scattered = options.pop("batch_rows", None), options.pop("scattered", False)
    options.setdefault("feature_cols", [name for name in frame if name.startswith("x")])
    settings = settings_class(**options)
    source, intake, typical = prepare(frame, settings, batch_rows)
    if scattered:
        source = ScatteredSource(source.blocks, source.profile, intake.target, source.census.n_arms)
    return with_importances(fit(source, intake, settings), typical)


def tree(frame, **options):
    return _fit(fit_tree, TreeSettings, frame, options)


def forest(frame, **options):
    return _fit(fit_forest, ForestSettings, frame, options)


def boosting(frame, **options):
    return _fit(fit_boosting, BoostingSettings, frame, options)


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
