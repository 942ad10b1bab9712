"""Split an experiment at random into rows to train on and rows to evaluate on."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.job import Job, own_names
from spark_uplift.cli.options import ENGINE, INPUT, OUTPUT, Option, grouped, optional, setting_options
from spark_uplift.errors import listing
from spark_uplift.experiment.split import train_test_split

OPTIONS = [
    Option("test_fraction", float, "The share of rows, or of ids, to hold out.", 0.3),
    Option("stratify_cols", list, "Hold out that share of each combination of these columns' values."),
    *setting_options("id_col", "seed"),
    *INPUT,
    *grouped("to type CSV as train would", optional(setting_options("feature_cols", "categorical_cols"))),
    *OUTPUT,
    Option(
        "test_output", str, "For the held-out rows. The rest go to --output.", required=True, group="output"
    ),
    *ENGINE,
]


def run(args: Namespace) -> dict[str, Any]:
    job = Job(args, "output", "test_output")
    rows = job.read()
    for name in [*(args.feature_cols or ()), *(args.categorical_cols or ())]:
        rows.field(name)  # Refuses a misspelt one.
    sides = train_test_split(
        rows, args.test_fraction, args.id_col, args.seed, stratify_cols=args.stratify_cols
    )
    n_train, n_test = job.write(*sides)
    print(f"Wrote {n_train:,} rows to {args.output}, and {n_test:,} held-out rows to {args.test_output}.")
    if texts := [name for name in own_names(rows) if rows.field(name).kind == "string"]:
        print(f"Text columns: {listing(texts)}.")
    return {"output": args.output, "rows": n_train, "test_output": args.test_output, "test_rows": n_test}
