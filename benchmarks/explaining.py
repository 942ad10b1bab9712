"""Rows a second of `explain` for the three default models, beside LightGBM's TreeSHAP on like ensembles."""

import time

import numpy as np
import pandas as pd
from harness import session
from pyspark.sql import functions as F

from spark_uplift import UpliftBoosting, UpliftForest, UpliftTree
from spark_uplift.datasets import logistic

FEATURES = [f"x{i}" for i in range(1, 37)]
ROWS = {UpliftTree: 300_000, UpliftForest: 6_000, UpliftBoosting: 60_000}


def rate(function, frame: pd.DataFrame) -> float:
    function(frame.head(10))
    start = time.perf_counter()
    function(frame)
    return len(frame) / (time.perf_counter() - start)


def lightgbm_rate(train: pd.DataFrame, n_trees: int, n_leaves: int) -> float:
    """A random forest with as many leaves to a tree. TreeSHAP is linear in the trees, so 20 stand for all."""
    import lightgbm

    options = {"boosting": "rf", "bagging_fraction": 0.25, "bagging_freq": 1, "verbose": -1, "num_threads": 2}
    options |= {"num_leaves": round(n_leaves / n_trees), "min_data_in_leaf": 20}
    target = train["outcome"] * (4 * train["treatment"] - 2)
    peer = lightgbm.train(options, lightgbm.Dataset(train[FEATURES], target), 20)
    sample = train[FEATURES].head(500)
    return rate(lambda rows: peer.predict(rows, pred_contrib=True), sample) * 20 / n_trees


def main() -> None:
    spark = session("1g")
    train = logistic(spark, 50_000).cache()
    frame = train.toPandas()
    for estimator, n_rows in ROWS.items():
        model = estimator(feature_cols=FEATURES).fit(train)
        df = logistic(spark, n_rows, seed=1, partitions=2).cache()
        df.count()
        for rows in (df.limit(10), df):  # The first run loads the kernels.
            start = time.perf_counter()
            model.explain(rows).agg(
                F.sum("uplift_base"), F.sum(F.array_max(F.map_values("contributions")))
            ).first()
            seconds = time.perf_counter() - start
        sample = frame.head(min(n_rows, 50_000))
        some = model.explain(sample.head(500))
        total = some["uplift_base"] + [sum(parts.values()) for parts in some["contributions"]]
        gap, size = np.abs(total - model.predict(some)["uplift"]).max(), model.local.summary()
        print(
            f"{model.kind:9}{size['trees']:5,} trees {size['leaves']:8,} leaves  gap to uplift {gap:.0e}"
            f"  Spark {n_rows / seconds:9,.0f}  pandas {rate(model.explain, sample):9,.0f}",
            flush=True,
        )
        if estimator is UpliftForest:
            print(f"LightGBM, the forest's size: {lightgbm_rate(frame, size['trees'], size['leaves']):,.0f}")


if __name__ == "__main__":
    main()
