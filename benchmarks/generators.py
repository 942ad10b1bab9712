"""Time criteo_like in a local Spark, and profile it beside the figures published for the real benchmark."""

import numpy as np
import pandas as pd
from harness import session, timed

from spark_uplift.datasets import criteo_like, local
from spark_uplift.datasets.criteo import CRITEO_ROWS

PUBLISHED_DISTINCT = [2_181_959, 60, 808_663, 552, 260, 132, 1_645, 622_143, 3_743, 1_594, 483_634, 136]


def seconds_to_generate() -> float:
    spark = session("1g")
    for n in (1_000, CRITEO_ROWS):  # The first run starts the workers.
        _, seconds = timed(criteo_like(spark, n).write.format("noop").mode("overwrite").save)
    spark.stop()
    return seconds


def profile() -> None:
    table = local("criteo_like", CRITEO_ROWS)
    features = table.filter(regex=r"^f\d")
    summary = features.agg(["mean", "std", "min", "max"]).T.round(3)
    summary["distinct"] = [len(pd.unique(column.astype(np.float32))) for _, column in features.items()]
    summary["published distinct"] = PUBLISHED_DISTINCT
    print(summary.to_string())
    print(f"Treated: {table.treatment.mean():.4%}")
    print(table.groupby("treatment")[["visit", "conversion", "exposure"]].mean())
    print(table.true_uplift.describe(percentiles=[0.5, 0.9, 0.99]).round(5).to_string())


if __name__ == "__main__":
    print(f"{CRITEO_ROWS:,} rows in {seconds_to_generate():.1f} s")
    profile()
