"""Time spark-uplift on Spark DataFrames beside its peers, and write the tables of docs/spark-speed.md.

    pip install -e ".[spark,benchmarks]"
    python benchmarks/spark_speed.py [tree] [forest] [awkward] [allocate] [scale] [--shapes dense sparse]

Our times and Spark ML's include reading Parquet. LightGBM and UTBoost get their arrays already in memory.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import threading
import uuid
from contextlib import redirect_stdout, suppress
from functools import partial, reduce
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np
import peers
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import shapes
from harness import session, timed
from pyspark.ml import Pipeline
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.regression import DecisionTreeRegressor
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_uplift import UpliftForest, UpliftTree

Table = partial(harness.Table, page="spark-speed.md")
PLAIN = {"max_depth": peers.DEPTH, "min_samples_leaf": peers.LEAF, "honest": False, "adjust": False}
PLAIN |= {"id_col": "id", "control": 0, "execution": "cluster"}
FOREST_PEERS = {"LightGBM": peers.lightgbm_forest, "UTBoost": peers.utboost_forest}
AWKWARD = {
    "wide": "250,000 rows of 500 doubles",
    "wide_amounts": "250,000 rows of 500 amounts",
    "scattered": "1,000,000 sparse rows in 2,000 partitions",
}
WARM_ROWS, TEST_ROWS, SCATTERED_ROWS, SCATTERED_FILES = 1_000_000, 200_000, 1_000_000, 2000


class Fit(NamedTuple):
    model: object
    seconds: float
    n_jobs: int
    task_megabytes: int  # The peak resident size of any Python worker.


def features_of(df):
    return [name for name in df.columns if name.startswith("x")]


def read(shape, n_rows=None):
    return spark.read.parquet(str(shapes.stored(arguments.data, shape, n_rows)))


def plain_tree(df):
    return UpliftTree(feature_cols=features_of(df), prune=False, **PLAIN)


def plain_forest(df, num_trees=100, max_features=peers.FEATURES_PER_NODE):
    return UpliftForest(feature_cols=features_of(df), num_trees=num_trees, max_features=max_features, **PLAIN)


def measured(estimator, df):
    peak, done, context = [0], threading.Event(), spark.sparkContext

    def watch():
        while not done.wait(0.5):
            with suppress(psutil.Error):
                workers = (p for p in psutil.Process().children(recursive=True) if "python" in p.name())
                peak[0] = max([peak[0], *(worker.memory_info().rss for worker in workers)])

    context.setJobGroup(group := uuid.uuid4().hex, "")
    threading.Thread(target=watch, daemon=True).start()
    model, seconds = timed(estimator.fit, df)
    done.set()
    return Fit(model, seconds, len(context.statusTracker().getJobIdsForGroup(group)), peak[0] >> 20)


def warm_up(shape):
    """Python workers up, kernels loaded, and the JVM's hot loops compiled."""
    df = read(shape, WARM_ROWS)
    plain_tree(df).fit(df)
    plain_forest(df, 4).fit(df)


def error(effects, test):
    return f"{1e6 * np.mean((effects - test.true_uplift.to_numpy()) ** 2):,.0f}"


def spark_ml_tree(df):
    """A regression tree on the transformed outcome."""
    share = df.agg(F.avg("treatment")).first()[0]
    label = F.col("outcome") * (F.col("treatment") - share) / (share * (1 - share))
    tree = DecisionTreeRegressor(maxDepth=peers.DEPTH, maxBins=255, minInstancesPerNode=peers.LEAF)
    pipeline = Pipeline(stages=[VectorAssembler(inputCols=features_of(df), outputCol="features"), tree])
    return measured(pipeline, df.withColumn("label", label))


def race(name):
    return Table(name, "Shape", "Fit", "Seconds", "Times ours", "Spark jobs", "Effect MSE × 10⁶")  # noqa: RUF001


def add_ours(table, label, estimator, df, test):
    ours = measured(estimator, df)
    mse = error(ours.model.predict(test).uplift.to_numpy(), test)
    table.add(label, type(estimator).__name__, f"{ours.seconds:.1f}", "1.0", ours.n_jobs, mse)
    return ours.seconds


def tables():
    """Each shape's label, rows and fresh rows, once the session is warm for it."""
    for shape in arguments.shapes:
        warm_up(shape)
        test = shapes.fresh(shape, TEST_ROWS).to_pandas()
        yield shape, f"{shape}, {arguments.rows:,} rows", read(shape, arguments.rows), test


def tree():
    table = race("tree")
    for shape, label, df, test in tables():
        seconds = add_ours(table, label, plain_tree(df), df, test)
        spark_ml_tree(read(shape, WARM_ROWS))
        theirs = spark_ml_tree(df)
        scored = theirs.model.transform(spark.createDataFrame(test)).select("id", "prediction").toPandas()
        mse = error(scored.sort_values("id").prediction.to_numpy(), test)
        table.add(
            label, "Spark ML", f"{theirs.seconds:.1f}", f"{theirs.seconds / seconds:.1f}", theirs.n_jobs, mse
        )
    table.publish()


def forest():
    table = race("forest")
    for shape, label, df, test in tables():
        seconds, features = add_ours(table, label, plain_forest(df), df, test), features_of(df)
        rows = pq.read_table(shapes.stored(arguments.data, shape, arguments.rows)).to_pandas()
        x, test_x = (np.ascontiguousarray(frame[features], np.float32) for frame in (rows, test))
        for name in arguments.peers:
            predict, theirs = timed(FOREST_PEERS[name], x, rows.treatment.to_numpy(), rows.outcome.to_numpy())
            table.add(
                label, name, f"{theirs:.1f}", f"{theirs / seconds:.1f}", "", error(predict(test_x), test)
            )
    table.publish()


def rewritten(name, shape, n_rows, n_files, change=lambda rows: rows, **options):
    """The path of a shape's rows in so many files."""
    path = arguments.data / f"{name}_{n_rows}"
    if not (path / "_SUCCESS").exists():
        path.mkdir(parents=True, exist_ok=True)
        rows, size = pq.read_table(shapes.stored(arguments.data, shape, n_rows)), n_rows // n_files
        for part in range(n_files):
            pq.write_table(change(rows.slice(part * size, size)), path / f"part-{part:05}.parquet", **options)
        (path / "_SUCCESS").touch()
    return str(path)


def with_all_digits(rows):
    random = np.random.default_rng(rows["id"][0].as_py())
    columns = {name: rows[name].to_numpy() for name in rows.column_names}
    return pa.table({k: v + random.random(len(v)) / 100 if k[0] == "x" else v for k, v in columns.items()})


def awkward_fits():
    """Seconds and jobs, by table."""
    n_wide, fits = shapes.SHAPES["wide"].n_rows, {}
    warm_up("sparse")
    for name in arguments.awkward:
        if name == "scattered":
            df = spark.read.parquet(rewritten(name, "sparse", SCATTERED_ROWS, SCATTERED_FILES))
            spark.conf.set("spark.sql.files.openCostInBytes", "128m")  # One partition for each file.
            fits[name] = measured(plain_forest(df), df)
            spark.conf.unset("spark.sql.files.openCostInBytes")
        else:
            path = name == "wide" and rewritten(
                "doubles", "wide", n_wide, 4, with_all_digits, use_dictionary=False
            )
            df = spark.read.parquet(path) if path else read("wide")
            fits[name] = measured(plain_forest(df, max_features=22), df)
    return {AWKWARD[name]: (fit.seconds, fit.n_jobs) for name, fit in fits.items()}


def awkward():
    ours, theirs = awkward_fits(), {}
    if checkout := arguments.earlier:
        with tempfile.NamedTemporaryFile("r") as found:
            options = ["--data", arguments.data, "--memory", arguments.memory, "--awkward-to", found.name]
            options += ["--awkward", *arguments.awkward]
            environment = os.environ | {"PYTHONPATH": str(checkout)}
            subprocess.run([sys.executable, SCRIPT, *options], cwd=checkout, env=environment, check=True)
            theirs = json.load(found)
    table = Table("awkward", "A forest on", "Seconds", "Spark jobs", "Version 0.1, seconds", "Times ours")
    for name, (seconds, n_jobs) in ours.items():
        beside = (f"{theirs[name][0]:.1f}", f"{theirs[name][0] / seconds:.1f}") if theirs else ("", "")
        table.add(name, f"{seconds:.1f}", n_jobs, *beside)
    table.publish()


def command(*words):
    """Its seconds. It finds the running session."""
    from spark_uplift.cli.main import main

    with redirect_stdout(io.StringIO()):
        code, seconds = timed(main, [*map(str, words), "--engine", "spark", "--overwrite"])
    if code:
        raise SystemExit(code)
    return seconds


def allocate():
    table = Table("allocate", "Table", "`score`, seconds", "`allocate`, seconds", "Times `score`")
    for shape in ("mixed", "arms"):
        small = shapes.fresh(shape, TEST_ROWS).drop_columns("true_uplift").to_pandas()
        with tempfile.TemporaryDirectory() as folder:
            options = PLAIN | {"execution": "auto", "prune": False}
            UpliftTree(feature_cols=features_of(small), **options).fit(small).save(f"{folder}/model")
            small.to_parquet(warm := f"{folder}/warm.parquet")
            for path in (warm, shapes.stored(arguments.data, shape, arguments.scored_rows)):
                both = ["--model", f"{folder}/model", "--input", path, "--output", f"{folder}/out.parquet"]
                prices = ["--cost", 0.1, "--budget", 0.02 * pq.read_table(path, columns=[]).num_rows]
                seconds = command("score", *both), command("allocate", *both, *prices, "--id-col", "id")
        label = f"{shape}, {shapes.SHAPES[shape].n_arms} arms, {arguments.scored_rows:,} rows"
        table.add(label, *(f"{value:.1f}" for value in seconds), f"{seconds[1] / seconds[0]:.1f}")
    table.publish()


def scale():
    """The large table is ten reads of the small one, each with ids of its own."""
    table = Table("scale", "Fit", "Rows", "Seconds", "Times the smaller", "Spark jobs", "Largest task, MB")
    warm_up(shape := arguments.shapes[0])
    small = read(shape, n_rows := arguments.rows)
    large = reduce(DataFrame.union, (small.withColumn("id", F.col("id") + k * n_rows) for k in range(10)))
    for name in arguments.scaled:
        estimator = {"tree": plain_tree, "forest": plain_forest}[name](small)
        fits = {n_rows: measured(estimator, small), 10 * n_rows: measured(estimator, large)}
        for size, fit in fits.items():
            times = f"{fit.seconds:.1f}", f"{fit.seconds / fits[n_rows].seconds:.1f}"
            table.add(f"{type(estimator).__name__}, {shape}", f"{size:,}", *times, *fit[2:])
    table.publish()


SCRIPT = Path(__file__).resolve()
WORKS = {work.__name__: work for work in (tree, forest, awkward, allocate, scale)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    option, full = parser.add_argument, lambda text: Path(text).resolve()
    option("works", nargs="*", default=list(WORKS), help=", ".join(WORKS))
    option("--shapes", nargs="+", default=["dense", "sparse"], choices=["dense", "sparse"])
    option("--rows", type=int, default=shapes.ROWS, help="for tree, forest and scale")
    option("--scored-rows", type=int, default=2_000_000, help="for allocate")
    option("--peers", nargs="*", default=list(FOREST_PEERS), choices=list(FOREST_PEERS), help="for forest")
    option("--scaled", nargs="+", default=["forest"], choices=["tree", "forest"], help="what scale fits")
    option("--awkward", nargs="+", default=list(AWKWARD), choices=list(AWKWARD), help="its tables")
    option("--earlier", type=full, help="a checkout of version 0.1, which awkward also times")
    option("--memory", default="8g", help="the JVM's heap, in which Spark ML must keep its cache")
    option("--data", type=full, default="data", help="where generated tables are kept")
    option("--awkward-to", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    spark = session(arguments.memory)
    if arguments.awkward_to:
        arguments.awkward_to.write_text(json.dumps(awkward_fits()))
    else:
        for name in arguments.works:
            WORKS[name]()
