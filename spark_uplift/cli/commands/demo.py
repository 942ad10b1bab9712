"""Train a tree on simulated data, print it beside the true effects, and write a report on it."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.local_files import check_text_output, write_text
from spark_uplift.cli.options import OVERWRITE, SPARK, Option, setting_options
from spark_uplift.cli.session import start_spark
from spark_uplift.report.findings import profit_sentence

OPTIONS = [
    Option("n", int, "The number of rows to train on. Half as many more are held out.", 200_000),
    *setting_options("seed"),
    Option(
        "output", str, "A local file for the report. Each run replaces the default.", "out/demo-report.html"
    ),
    OVERWRITE,
    *SPARK,
]

_FEATURES = [f"x{i}" for i in range(1, 11)]


def run(args: Namespace) -> dict[str, Any]:
    args.overwrite = args.overwrite or "output" not in args.given
    check_text_output(args.output, args)
    spark = start_spark(args)
    from pyspark.sql import functions as F

    from spark_uplift.datasets import athey_imbens
    from spark_uplift.estimators import UpliftTree
    from spark_uplift.evaluation.evaluate import evaluate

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

    print(
        "\nEvaluating on new rows, where a unit of outcome is worth 10 and a treatment costs 8.\n", flush=True
    )
    held_out = athey_imbens(spark, args.n // 2, design=2, noise=1.0, seed=args.seed ^ 1)
    result = evaluate(model.transform(held_out), value=10, cost=8)
    write_text(args.output, result.to_html(title="Uplift report: a simulated experiment"), args)
    print(f"{result.verdict}\n{profit_sentence(result)}\n\nWrote the report to {args.output}.")
    return {"rows": args.n, "leaves": leaves, "beats_random": result.beats_random, "output": args.output}
