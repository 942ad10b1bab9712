"""Fit on separate executor processes while things die, and print whether each model was the same.

Run by test_failures.py in a process of its own, since a process has only one SparkContext.
"""

import hashlib
import json
import time

import psutil
from pyspark.sql import SparkSession

from spark_uplift import UpliftForest, datasets
from spark_uplift.models.archive import to_bytes
from spark_uplift.tables.spark import cluster
from spark_uplift.tables.spark.cluster import ClusterSnapshot

spark = (
    SparkSession.builder.master("local-cluster[2,1,1024]").config("spark.ui.enabled", "false").getOrCreate()
)
df = datasets.nie_wager(spark, 20_000, setup="D", partitions=3)
aggregate, killed = ClusterSnapshot.aggregate, {}
cluster._WHOLE_BYTES = 0  # So that there are levels between which things can die.


def own_processes(mark):
    return [
        p
        for p in psutil.Process().children(recursive=True)
        if p.status() != "zombie" and mark in " ".join(p.cmdline())
    ]


def kill_worker(source):
    workers = [
        p for p in own_processes("pyspark.daemon") if "pyspark.daemon" in " ".join(p.parent().cmdline())
    ]
    for worker in workers:
        worker.kill()
    return len(workers)


def kill_executor(source):
    own_processes("CoarseGrainedExecutorBackend")[0].kill()
    time.sleep(1)
    return 1


def drop_blocks(source):
    cached = list(spark.sparkContext._jsc.getPersistentRDDs().values())
    for rdd in cached:
        rdd.unpersist(True)
    return len(cached)


def digest(execution, harm=None):
    def harmful(source, jobs, step):
        if harm and step.endswith("depth 1"):
            killed[harm.__name__] = harm(source)
        return aggregate(source, jobs, step)

    ClusterSnapshot.aggregate = harmful
    forest = UpliftForest(feature_cols=["x1", "x2", "x3"], num_trees=4, max_depth=3, execution=execution)
    return hashlib.sha256(to_bytes(forest.fit(df).local)).hexdigest()


digests = [digest("driver"), *(digest("cluster", harm) for harm in (kill_worker, drop_blocks, kill_executor))]
print(json.dumps({"digests": digests, "killed": killed}))
