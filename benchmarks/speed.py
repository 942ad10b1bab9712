"""Time the in-process engine beside its peers, and write the tables of docs/speed.md.

    pip install -e ".[benchmarks]"
    python benchmarks/speed.py [WORK ...] [--shapes dense sparse:2000000 ...] [--rows N] [--data FOLDER]

Our fits read Parquet. The peers start from arrays in memory, with text as integer codes.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import harness
import numpy as np
import peers
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import shapes

from spark_uplift import UpliftBoosting, UpliftForest, UpliftTree

Table = partial(harness.Table, page="speed.md")
ROLES = {"id_col": "id", "control": 0}
PLAIN = {"max_depth": peers.DEPTH, "min_samples_leaf": peers.LEAF, "honest": False, "adjust": False}
N_TREES, WARM_ROWS, TEST_VALUES = 100, 200_000, 12_000_000
FIRST_FIT = """
import sys, time, shapes, spark_uplift
rows = shapes.fresh("mixed", 200_000)
features = [name for name in rows.column_names if name.startswith("x")]
clock = getattr(time, sys.argv[2])
for _ in range(2):
    start = clock()
    getattr(spark_uplift, sys.argv[1])(feature_cols=features, id_col="id", control=0).fit(rows)
    print(clock() - start)
"""


def timed(function, *values, **options):
    clock = (lambda: sum(os.times()[:4])) if arguments.cpu else time.perf_counter
    start = clock()
    return function(*values, **options), clock() - start


class Data:
    """One stored table, and fresh rows to measure errors on."""

    def __init__(self, shape, n_rows):
        self.shape, self.n_rows, self.path = shape, n_rows, shapes.stored(arguments.data, shape, n_rows)
        self.features = shapes.features_in(self.path)
        self.test = shapes.fresh(shape, TEST_VALUES // len(self.features))
        self.per_node = max(peers.FEATURES_PER_NODE, math.isqrt(len(self.features)))
        self.texts = [i for i, name in enumerate(self.features) if self.test[name].type == pa.string()]

    def __str__(self):
        return f"{self.shape}, {self.n_rows:,}"

    def matrix(self, columns):
        """`columns` gives each feature by name. Levels are numbered from the commonest, as their names are."""
        matrix = np.empty((len(columns("id")), len(self.features)), np.float32)
        for i, name in enumerate(self.features):
            text = i in self.texts
            matrix[:, i] = pc.ascii_ltrim(columns(name), "level ").cast(pa.int32()) if text else columns(name)
        return matrix

    @cached_property
    def arrays(self):
        def column(name):
            return pq.read_table(self.path, columns=[name])[0]

        return self.matrix(column), column("treatment").to_numpy(), column("outcome").to_numpy()

    @cached_property
    def test_matrix(self):
        return self.matrix(self.test.column)

    def error(self, effects):
        return np.mean((np.asarray(effects) - self.test["true_uplift"].to_numpy()) ** 2)

    def fit(self, estimator, **options):
        """After a fit on a few rows, so that the kernels are compiled and loaded."""
        estimator = estimator(feature_cols=self.features, **ROLES, **options)
        estimator.fit(self.test[: WARM_ROWS * 12 // len(self.features)])
        return timed(estimator.fit, self.path)

    def ours(self, estimator, **options):
        model, seconds = self.fit(estimator, **options)
        return model, seconds, self.error(model.predict(self.test)["uplift"])

    def peer(self, fit, **options):
        predict, seconds = timed(fit, *self.arrays, **options)
        return predict, seconds, self.error(predict(self.test_matrix))


def lightgbm_trees(x, w, y, texts, per_node=None):
    """A forest if `per_node` is given, and otherwise one tree."""
    import lightgbm

    options = {"objective": "l2", "verbose": -1, "num_threads": peers.CORES, "learning_rate": 1.0}
    options |= {"max_depth": peers.DEPTH, "num_leaves": 2**peers.DEPTH, "min_data_in_leaf": peers.LEAF}
    if per_node:
        options |= {"boosting": "rf", "bagging_fraction": 0.5, "bagging_freq": 1}
        options |= {"feature_fraction_bynode": per_node / x.shape[1]}
    rows = lightgbm.Dataset(x, peers.transformed(w, y), categorical_feature=texts)
    return lightgbm.train(options, rows, N_TREES if per_node else 1).predict


def publish(name, header, rows):
    """Each row starts with its ratio, by which the worst comes first."""
    table = Table(name, *header)
    for ratio, label, *cells in sorted(rows, key=lambda row: row[0]):
        table.add(label, *(f"{cell:.2f}" for cell in cells[:-1]), f"**{ratio:.1f}**", cells[-1])
    table.publish()


def tree(tables):
    rows = []
    for data in tables:
        _, ours, error = data.ours(UpliftTree, **PLAIN, prune=False)
        _, theirs, their_error = data.peer(lightgbm_trees, texts=data.texts)
        rows.append((theirs / ours, str(data), ours, theirs, f"{error / their_error:.2f}"))
    publish("tree", ["Table", "UpliftTree, s", "LightGBM, s", "Times as fast", "Error over LightGBM's"], rows)


def forest(tables):
    fits, scorings = [], []
    for data in tables:
        model, ours, error = data.ours(UpliftForest, **PLAIN, num_trees=N_TREES, max_features=data.per_node)
        predict, theirs, their_error = data.peer(lightgbm_trees, texts=data.texts, per_node=data.per_node)
        utboost = data.peer(peers.utboost_forest)[1]
        fits.append(
            (min(theirs, utboost) / ours, str(data), ours, theirs, utboost, f"{error / their_error:.2f}")
        )
        ours, theirs = timed(model.predict, data.test)[1], timed(predict, data.test_matrix)[1]
        scorings.append((theirs / ours, data.shape, ours, theirs, f"{len(data.test):,}"))
        print(fits[-1], scorings[-1], flush=True)
    peer_times = "LightGBM, s", "UTBoost, s", "Times the faster"
    publish("forest", ["Table", "UpliftForest, s", *peer_times, "Error over LightGBM's"], fits)
    publish("scoring", ["Shape", "`predict`, s", "LightGBM's, s", "Times as fast", "Rows"], scorings)


def boosting(tables):
    rows = []
    for data in tables:
        _, ours, error = data.ours(UpliftBoosting)
        _, theirs, their_error = data.peer(peers.utboost_boosting)
        rows.append((theirs / ours, str(data), ours, theirs, f"{error / their_error:.2f}"))
    publish(
        "boosting",
        ["Table", "UpliftBoosting, s", "UTBoost, s", "Times as fast", "Error over UTBoost's"],
        rows,
    )


def mixed(tables):
    table, first = Table("mixed", "Table", "Default UpliftForest, s", "Times the first row"), None
    for data in tables:
        seconds = data.fit(UpliftForest)[1]
        table.add(data, f"{seconds:.1f}", f"{seconds / (first := first or seconds):.2f}")
    table.publish()


def command(*words):
    """Runs it in a new process. Returns its peak memory in MB, less mapped files, which the system can drop."""
    process = psutil.Popen(
        [sys.executable, "-m", "spark_uplift", *map(str, words)], stdout=subprocess.DEVNULL
    )
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            memory = process.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, words)
    return peak >> 20


def training(path, estimator, model):
    features = ",".join(shapes.features_in(path))
    roles = "--feature-cols", features, "--id-col", "id", "--control", 0
    return "train", "--input", path, *roles, "--estimator", estimator, "--output", model, "--overwrite"


def commands(tables):
    table = Table("commands", "Table", "Command", "Seconds", "pyarrow, s", "Times pyarrow", "Peak memory, MB")
    for data in tables:
        with tempfile.TemporaryDirectory(dir=arguments.data) as folder:
            model, output, copy = (Path(folder, name) for name in ("model", "output", "copy.parquet"))
            command(*training(few := shapes.stored(arguments.data, data.shape, 20_000), "tree", model))
            for name, *options in (
                ("split", "--id-col", "id", "--test-output", f"{folder}/test"),
                ("score", "--model", model),
                ("allocate", "--model", model, "--id-col", "id", "--cost", 0.01, "--budget", 20),
            ):
                for path in (few, data.path):  # The first compiles whatever it needs.
                    words = name, "--input", path, *options, "--output", output, "--overwrite"
                    megabytes, ours = timed(command, *words)
                written = data.path if name == "split" else output
                theirs = timed(lambda path=written, to=copy: pq.write_table(pq.read_table(path), to))[1]
                table.add(
                    data, f"`{name}`", f"{ours:.1f}", f"{theirs:.1f}", f"**{ours / theirs:.1f}**", megabytes
                )
    table.publish()


def scale(tables):
    table = Table(
        "scale", "`train`, with defaults", "Table", "Seconds", "Times a tenth of the rows", "Peak memory, MB"
    )
    for data in tables:
        with tempfile.TemporaryDirectory() as folder:
            for estimator in arguments.estimators:
                command(
                    *training(
                        shapes.stored(arguments.data, data.shape, 2_000_000), estimator, folder + "/model"
                    )
                )
                tenth = None
                for n_rows in (data.n_rows, 10 * data.n_rows):
                    path = shapes.stored(arguments.data, data.shape, n_rows)
                    megabytes, seconds = timed(command, *training(path, estimator, folder + "/model"))
                    growth, tenth = f"{seconds / tenth:.1f}" if tenth else "", seconds
                    table.add(
                        estimator, f"{data.shape}, {n_rows:,}", f"{seconds:.1f}", growth, f"{megabytes:,}"
                    )
    table.publish()


def first_fit(tables):
    table = Table("first_fit", "Default estimator", "First fit, s", "Second fit, s")
    for name in (f"Uplift{estimator.title()}" for estimator in arguments.estimators):
        with tempfile.TemporaryDirectory() as cache:
            words = sys.executable, "-c", FIRST_FIT, name, "process_time" if arguments.cpu else "perf_counter"
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            printed = subprocess.check_output(words, cwd=Path(__file__).parent, env=environment)
        table.add(name, *(f"{float(seconds):.1f}" for seconds in printed.split()))
    table.publish()


RACED = ["dense", "sparse", "strings", "wide"]
WORKS = {
    **dict.fromkeys((tree, forest, boosting), RACED),
    **{mixed: ["numeric", "mixed"], commands: ["dense", "mixed"], scale: ["dense"], first_fit: []},
}

if __name__ == "__main__":
    names = {work.__name__: work for work in WORKS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("works", nargs="*", default=list(names), help=", ".join(names))
    parser.add_argument("--shapes", nargs="+", help="each as shape[:rows], in place of the work's own")
    parser.add_argument("--rows", type=int, help="the most rows in a shape that does not give its own")
    parser.add_argument(
        "--estimators", nargs="+", default=["tree", "forest", "boosting"], help="for scale, first_fit"
    )
    parser.add_argument("--cpu", action="store_true", help="count CPU seconds, as a busy machine needs")
    parser.add_argument("--data", type=Path, default=Path("data"), help="where generated tables are kept")
    arguments = parser.parse_args()

    def opened(text):
        shape, n_rows = shapes.parsed(text)
        return Data(shape, n_rows if ":" in text else min(n_rows, arguments.rows or n_rows))

    for work in map(names.__getitem__, arguments.works):
        work(map(opened, arguments.shapes or WORKS[work]))
