"""Add a model's uplift and best arm to every row of a table."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.options import INPUT, MODEL, OUTPUT, SPARK, Option
from spark_uplift.cli.saved_models import spark_model
from spark_uplift.cli.session import start_spark
from spark_uplift.errors import InputError, find_name

OPTIONS = [
    MODEL,
    Option("keep_cols", list, "The input columns to write beside the scores. All of them unless set."),
    Option("interval", float, "A level, such as 0.95: adds uplift_lower and uplift_upper (tree and forest)."),
    *INPUT,
    *OUTPUT,
    *SPARK,
]


def run(args: Namespace) -> dict[str, Any]:
    spark = start_spark(args)
    from spark_uplift.cli.tables import check_output, read_input, write_output
    from spark_uplift.spark.columns import quoted

    check_output(spark, args)
    model = spark_model(args)
    if args.interval is not None:
        if not model.hasParam("interval"):
            raise InputError("A boosted model has no intervals. Leave out --interval.")
        model = model.copy({model.getParam("interval"): args.interval})
    kinds = model.local.column_kinds
    rows = read_input(spark, args, kinds)
    kept = [find_name(name, rows.columns) for name in args.keep_cols] if args.keep_cols else rows.columns
    if args.keep_cols:
        needed = {*kept, *(find_name(name, rows.columns) for name in kinds)}
        rows = rows.select([quoted(name) for name in rows.columns if name in needed])
    scored = model.transform(rows)
    added = [name for name in scored.columns if name not in rows.columns]
    n_rows = write_output(spark, args, scored.select([quoted(name) for name in [*kept, *added]]))
    print(f"Wrote {n_rows:,} scored rows to {args.output}.")
    return {"model": args.model, "output": args.output, "rows": n_rows, "columns": [*kept, *added]}
