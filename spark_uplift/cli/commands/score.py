"""Add a model's uplift and best arm to every row of a table."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.options import INPUT, MODEL, OUTPUT, SPARK, Option, setting_options
from spark_uplift.cli.saved_models import open_model
from spark_uplift.cli.session import start_spark
from spark_uplift.errors import find_name
from spark_uplift.settings import checked_setting

OPTIONS = [
    MODEL,
    Option("keep_cols", list, "The input columns to write beside the scores. All of them unless set."),
    *setting_options("interval"),
    *INPUT,
    *OUTPUT,
    *SPARK,
]


def run(args: Namespace) -> dict[str, Any]:
    if args.interval is not None:
        checked_setting("interval", args.interval)
    spark = start_spark(args)
    from spark_uplift.cli.tables import check_output, read_input, write_output
    from spark_uplift.tables.rules import quoted

    check_output(spark, args, holds_input=args.keep_cols is None)
    model = open_model(args, spark)
    model, kinds = model.with_interval(args.interval or model.interval), model.column_kinds
    rows = read_input(spark, args, kinds)
    kept = rows.columns
    if args.keep_cols is not None:
        kept = list(dict.fromkeys(find_name(name, rows.columns) for name in args.keep_cols))
        needed = {*kept, *(find_name(name, rows.columns) for name in kinds)}
        rows = rows.select([quoted(name) for name in rows.columns if name in needed])
    scored = model.transform(rows)
    added = [name for name in scored.columns if name not in rows.columns]
    n_rows = write_output(spark, args, scored.select([quoted(name) for name in [*kept, *added]]))
    print(f"Wrote {n_rows:,} scored rows to {args.output}.")
    return {"model": args.model, "output": args.output, "rows": n_rows, "columns": [*kept, *added]}
