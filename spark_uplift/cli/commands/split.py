"""Split an experiment at random into rows to train on and rows to evaluate on."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.local_files import refuse_overlap
from spark_uplift.cli.options import INPUT, OUTPUT, SPARK, Option, grouped, optional, setting_options
from spark_uplift.cli.session import start_spark
from spark_uplift.errors import InputError, listing

_NOT_SEPARATE = "--output and --test-output must be two separate paths or tables."
OPTIONS = [
    Option("test_fraction", float, "The share of rows, or of ids, to hold out.", 0.3),
    *setting_options("id_col", "seed"),
    *INPUT,
    *grouped(
        "to type a CSV file as train would", optional(setting_options("feature_cols", "categorical_cols"))
    ),
    *OUTPUT,
    Option(
        "test_output", str, "For the held-out rows. The others go to --output.", required=True, group="output"
    ),
    *SPARK,
]


def run(args: Namespace) -> dict[str, Any]:
    for_test = Namespace(**vars(args) | {"output": args.test_output})
    try:
        refuse_overlap(args.test_output, Namespace(input=args.output))
    except InputError:
        raise InputError(_NOT_SEPARATE) from None
    spark = start_spark(args)
    from spark_uplift.cli.tables import check_output, is_same_place, read_input, write_output
    from spark_uplift.experiment.split import train_test_split
    from spark_uplift.tables.stores.location import Location

    if is_same_place(spark, Location.of(args, "output"), Location.of(for_test, "output")):
        raise InputError(_NOT_SEPARATE)
    check_output(spark, args)
    check_output(spark, for_test)
    rows = read_input(spark, args)
    train, test = train_test_split(rows, args.test_fraction, args.id_col, args.seed)
    n_train, n_test = write_output(spark, args, train), write_output(spark, for_test, test)
    print(f"Wrote {n_train:,} rows to {args.output}, and {n_test:,} held-out rows to {args.test_output}.")
    if texts := [name for name, data_type in rows.dtypes if data_type == "string"]:
        print(f"Text columns: {listing(texts)}.")
    return {"output": args.output, "rows": n_train, "test_output": args.test_output, "test_rows": n_test}
