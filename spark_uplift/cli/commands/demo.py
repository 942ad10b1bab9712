"""Train a tree on simulated data, and print it beside the true effects."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.options import SPARK, Option, setting_options
from spark_uplift.cli.session import start_spark

OPTIONS = [Option("n", int, "The number of rows to train on.", 200_000), *setting_options("seed"), *SPARK]

_FEATURES = [f"x{i}" for i in range(1, 11)]


def run(args: Namespace) -> dict[str, Any]:
    spark = start_spark(args)
    from pyspark.sql import functions as F

    from spark_uplift.datasets import athey_imbens
    from spark_uplift.estimators import UpliftTree

    print(
        f"Simulating a randomized experiment of {args.n:,} rows in Spark. Of 10 features, only x1 and x2\n"
        "change the effect, which is max(x1, 0) + max(x2, 0).\n",
        flush=True,
    )
    experiment = athey_imbens(spark, args.n, design=2, noise=1.0, seed=args.seed)
    tree = UpliftTree(
        feature_cols=_FEATURES, id_col="id", max_depth=3, interval=0.95, seed=args.seed, execution="cluster"
    )
    model = tree.fit(experiment)
    print(model, flush=True)

    means = [F.avg(name).alias(name) for name in ("uplift", "uplift_lower", "uplift_upper", "true_uplift")]
    by_leaf = model.transform(experiment).groupBy("leaf").agg(F.count("*").alias("rows"), *means)
    leaves = sorted((row.asDict() for row in by_leaf.collect()), key=lambda leaf: leaf["leaf"])
    print(f"\n{'leaf':>4} {'estimate':>9} {'95% interval':>17} {'true effect':>12}")
    for leaf in leaves:
        interval = "{uplift_lower:.3f} to {uplift_upper:.3f}".format(**leaf)
        print("{leaf:4} {uplift:9.3f} {0:>17} {true_uplift:12.3f}".format(interval, **leaf))
    return {"rows": args.n, "leaves": leaves}
