"""Choose an action for every row, for the most expected net value within a budget."""

from argparse import Namespace
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.locations import location_of
from spark_uplift.cli.options import ENGINE, INPUT, OUTPUT, Option, grouped, setting_options, values_of
from spark_uplift.cli.prices import PRICES, SCORES, amounts, prices_of, read_scored
from spark_uplift.policy.allocation import allocate
from spark_uplift.settings import MAX_ARMS
from spark_uplift.tables.expressions import Number, Plain
from spark_uplift.tables.stores.local import format_of
from spark_uplift.tables.stores.paths import is_delta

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


def _is_quick_to_reread(job: Job) -> bool:
    """Spark lists a path's files once, and reads a few of their columns in less time than caching all takes."""
    location = location_of(job.args, "input")
    if job.spark is None or job.args.model or not location.is_path or is_delta(job.spark, location.name):
        return False
    return (location.format or format_of(location.name)) in (None, "parquet", "orc")


def run(args: Namespace) -> dict[str, Any]:
    prices = prices_of(args)
    job = Job(args, "output", holds_input=True)
    limits = {name: amounts(name, given) for name, given in values_of(args, _LIMITS).items()}
    # Several passes follow. Held, the rows are read and scored once, and those written are those that were
    # budgeted for.
    rows = read_scored(job, *prices.values(), by=args.by)
    with nullcontext(rows) if _is_quick_to_reread(job) else rows.held() as scored:
        options = prices | limits | values_of(args, [*_READING, *_ROWS])
        audience = allocate(
            scored, **options, score_col=args.score_col, spend_col=(spend := scored.spare_name("spend"))
        )
        # Before the write, which may replace the input.
        found = audience.totals(
            Plain("action"), {"spend": Number(spend), "net_gain": Number("net_gain")}, MAX_ARMS
        )
        [n_rows] = job.write(audience.drop(spend))
    actions = [
        {"action": action, "rows": group.n_rows}
        | {name: totals.total for name, totals in group.totals.items()}
        for action, group in sorted(
            found.items(), key=lambda pair: (pair[1].totals["net_gain"].highest > 0, pair[0])
        )
    ]
    lines = [["action", "rows", "spend", "net_gain"]]
    lines += [
        [own["action"], f"{own['rows']:,}", f"{own['spend']:,.2f}", f"{own['net_gain']:,.2f}"]
        for own in actions
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print("\n".join(" ".join(map(str.rjust, line, widths)) for line in lines))
    print(f"\nWrote {n_rows:,} rows with their actions to {args.output}. Spend and net gain are predictions.")
    return {"output": args.output, "rows": n_rows, "actions": actions}
