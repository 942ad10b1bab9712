"""Choose an action for every row, for the most expected net value within a budget."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.options import ENGINE, INPUT, OUTPUT, Option, grouped, setting_options, values_of
from spark_uplift.cli.prices import PRICES, SCORES, amounts, prices_of, read_scored
from spark_uplift.policy.allocation import allocate, totals_by_action

_READING = [
    Option("control", object, "The name for no treatment, if the scores do not tell it."),
    replace(*setting_options("higher_is_better"), default=None),
]
_LIMITS = [
    Option("budget", object, "The most to spend in all, or with --by pairs such as 'uk=500,de=300'."),
    Option("max_rows", object, "The most rows to treat in all, or pairs such as 'mail=4000,call=500'."),
]
_ROWS = [
    Option("by", str, "A column, such as the market, with a budget for each of its values."),
    Option(
        "holdout", float, "The share of all rows that gets the control, so that the campaign can be measured."
    ),
    Option("seed", int, "With the ids, it fixes who is held out.", 0),
    Option("id_col", str, "Breaks ties between rows. An id's rows are held out together."),
]
OPTIONS = [
    *SCORES,
    *_READING,
    *(replace(option, required=option.name == "cost") for option in PRICES),
    *grouped("limits, none unless set", [*_LIMITS, *_ROWS]),
    *INPUT,
    *OUTPUT,
    *ENGINE,
]


def run(args: Namespace) -> dict[str, Any]:
    prices = prices_of(args)
    job = Job(args, "output", holds_input=True)
    limits = {name: amounts(name, given) for name, given in values_of(args, _LIMITS).items()}
    # Up to four passes follow. Held, the rows are read and scored once, and those written are those that were
    # budgeted for.
    with read_scored(job, *prices.values(), by=args.by).held() as scored:
        options = prices | values_of(args, _READING) | {"score_col": args.score_col}
        audience = allocate(scored, **options, **limits, **values_of(args, _ROWS))
        totals = totals_by_action(audience, **options)  # Before the write, which may replace the input.
        [n_rows] = job.write(audience)
    print(totals.to_string(index=False, formatters={"rows": "{:,}".format}, float_format="{:,.2f}".format))
    print(f"\nWrote {n_rows:,} rows with their actions to {args.output}. Spend and net gain are predictions.")
    return {"output": args.output, "rows": n_rows, "actions": totals.to_dict("records")}
