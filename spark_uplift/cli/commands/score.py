"""Add a model's uplift and best arm to every row of a table."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.job import Job, own_names
from spark_uplift.cli.options import ENGINE, INPUT, MODEL, OUTPUT, Option, setting_options
from spark_uplift.errors import find_name
from spark_uplift.models.scoring import with_scores
from spark_uplift.models.unknown_levels import unknown_levels
from spark_uplift.settings import checked_setting

OPTIONS = [
    MODEL,
    Option("keep_cols", list, "The input columns to write beside the scores. All of them unless set."),
    *setting_options("interval"),
    Option("prefix", str, "Before each scored column's name. The model's unless set."),
    *INPUT,
    *OUTPUT,
    *ENGINE,
]


def run(args: Namespace) -> dict[str, Any]:
    if args.interval is not None:
        checked_setting("interval", args.interval)
    job = Job(args, "output", holds_input=args.keep_cols is None)
    model = job.model().with_prefix(args.prefix)
    model, kinds = model.with_interval(args.interval or model.interval), model.column_kinds
    rows = job.read(kinds)
    kept = names = own_names(rows)
    if args.keep_cols is not None:
        kept = list(dict.fromkeys(find_name(name, names) for name in args.keep_cols))
        rows = job.only(rows, list(dict.fromkeys([*kept, *(find_name(name, names) for name in kinds)])))
    scored = with_scores(rows, model)
    columns = [*kept, *scored.names[len(rows.names) :]]
    unknown = unknown_levels(rows, model.binner)  # Before the write, which may replace the input.
    [n_rows] = job.write(job.only(scored, columns))
    print(f"Wrote {n_rows:,} scored rows to {args.output}.")
    if counts := [f"{count:,} in {name!r}" for name, count in unknown.items() if count]:
        print(f"Rows with a level that the model does not know, scored as a rare one: {', '.join(counts)}.")
    written = {"output": args.output, "rows": n_rows, "columns": columns}
    return {"model": args.model, **written, "unknown_levels": unknown}
