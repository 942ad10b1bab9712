"""Train a tree on simulated data, print it beside the true effects, and write a report on it."""

from argparse import Namespace
from importlib.util import find_spec
from textwrap import fill
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.locations import document
from spark_uplift.cli.options import ENGINE, OVERWRITE, Option, setting_options
from spark_uplift.datasets import athey_imbens
from spark_uplift.datasets.tables import STREAMED
from spark_uplift.evaluation.evaluate import evaluate
from spark_uplift.learners.fit import fit
from spark_uplift.models.scoring import with_scores
from spark_uplift.report.findings import as_text
from spark_uplift.settings import TreeSettings
from spark_uplift.tables.expressions import Plain
from spark_uplift.tables.frames import as_table

OPTIONS = [
    Option("n", int, "The number of rows to train on. Half as many more are held out.", 200_000),
    *setting_options("seed"),
    Option("output", str, "A local file for the report. The default is replaced.", "out/demo-report.html"),
    OVERWRITE,
    *ENGINE,
]

_FEATURES = [f"x{i}" for i in range(1, 11)]


def run(args: Namespace) -> dict[str, Any]:
    args.overwrite = args.overwrite or "output" not in args.given
    if args.engine == "auto" and find_spec("pyspark"):  # The demo shows Spark at work, where there is one.
        args.engine = "spark"
    report, spark = document(args, "report"), Job(args).spark
    print(
        f"Simulating a randomized experiment of {args.n:,} rows in {'Spark' if spark else 'this process'}. "
        "Of 10 features, only x1 and x2\nchange the effect, which is max(x1, 0) + max(x2, 0).\n",
        flush=True,
    )
    experiment, held_out = (
        as_table(athey_imbens(spark or STREAMED, n_rows, design=2, noise=1.0, seed=seed))
        for n_rows, seed in ((args.n, args.seed), (args.n // 2, args.seed ^ 1))
    )
    settings = TreeSettings(
        feature_cols=_FEATURES, id_col="id", max_depth=3, interval=0.95, seed=args.seed, execution="cluster"
    )
    model = fit(experiment, settings)
    print(model, flush=True)

    means = {name: Plain(name) for name in ("uplift", "uplift_lower", "uplift_upper", "true_uplift")}
    by_leaf = with_scores(experiment, model).totals(Plain("leaf"), means, args.n)
    leaves = [
        {"leaf": leaf, "rows": n_rows, **{name: totals[name].total / n_rows for name in means}}
        for leaf, (n_rows, totals) in sorted(by_leaf.items())
    ]
    print(f"\n{'leaf':>4} {'estimate':>9} {'95% interval':>17} {'true effect':>12}")
    for leaf in leaves:
        interval = "{uplift_lower:.3f} to {uplift_upper:.3f}".format(**leaf)
        print("{leaf:4} {uplift:9.3f} {0:>17} {true_uplift:12.3f}".format(interval, **leaf))

    print("\nEvaluating on new rows, where a unit of outcome is worth 10 and treating costs 8.\n", flush=True)
    result = evaluate(
        with_scores(held_out, model), value=10, cost=8, currency="$", labels={"rows": "customers"}
    )
    if report:
        report.write(
            result.to_html(title="Uplift report: a simulated experiment", model=model), args.overwrite
        )
    print(f"{as_text([fill(result.verdict, 100)])}\n\nWrote the report to {args.output}.")
    return {
        "rows": args.n,
        "leaves": leaves,
        "recommendation": result.recommendation,
        "beats_random": result.beats_random,
        "output": args.output,
    }
