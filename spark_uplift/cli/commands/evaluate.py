"""Judge a model or a score on held-out rows of an experiment, and write a report."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.locations import document
from spark_uplift.cli.options import ENGINE, INPUT, MEASURING, OVERWRITE, ROLES, Option, grouped, values_of
from spark_uplift.cli.prices import PRICES, SCORES, prices_of, read_scored
from spark_uplift.evaluation.evaluate import evaluate

_OWN = [
    *grouped(
        "roles, the model's unless set", [replace(role, default=None, required=False) for role in ROLES]
    ),
    Option("compare_col", str, "A rival score, to compare on the same rows."),
    Option("action_col", str, "Actions to judge, such as those from allocate."),
    *MEASURING,
]
_REPORT = [
    Option("output", str, "A local file for the HTML report."),
    Option("title", str, "The report's heading."),
    OVERWRITE,
]
OPTIONS = [*SCORES, *_OWN, *PRICES, *INPUT, *grouped("output", _REPORT), *ENGINE]


def run(args: Namespace) -> dict[str, Any]:
    report, prices = document(args, "report"), prices_of(args)
    scored = read_scored(Job(args), *prices.values(), args.compare_col, action_col=args.action_col)
    result = evaluate(scored, score_col=args.score_col, **values_of(args, _OWN), **prices)
    print(result)
    if report:
        report.write(result.to_html(title=args.title), args.overwrite)
        print(f"\nWrote the report to {args.output}.")
    return {"output": args.output, **result.to_dict()}
