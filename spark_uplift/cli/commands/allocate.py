"""Choose an action for every row, for the most expected net value within a budget."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.options import ENGINE, INPUT, OUTPUT, Option
from spark_uplift.cli.prices import PRICES, SCORES, prices_of, read_scored
from spark_uplift.policy.allocation import allocate, totals_by_action

OPTIONS = [
    *SCORES,
    Option("id_col", str, "Breaks ties between rows."),
    Option("control", object, "The name for no treatment, if the scores do not tell it."),
    *(replace(option, required=option.name == "cost") for option in PRICES),
    Option("budget", float, "The most to spend in all. No limit unless set.", group="prices"),
    *INPUT,
    *OUTPUT,
    *ENGINE,
]


def run(args: Namespace) -> dict[str, Any]:
    prices = prices_of(args)
    job = Job(args, "output", holds_input=True)
    options = prices | {"score_col": args.score_col, "control": args.control}
    # Up to four passes follow. Held, the rows are read and scored once, and those written are those that were
    # budgeted for.
    with read_scored(job, *prices.values()).held() as scored:
        audience = allocate(scored, budget=args.budget, id_col=args.id_col, **options)
        totals = totals_by_action(audience, **options)  # Before the write, which may replace the input.
        [n_rows] = job.write(audience)
    print(totals.to_string(index=False, formatters={"rows": "{:,}".format}, float_format="{:,.2f}".format))
    print(f"\nWrote {n_rows:,} rows with their actions to {args.output}. Spend and net gain are predictions.")
    return {"output": args.output, "rows": n_rows, "actions": totals.to_dict("records")}
