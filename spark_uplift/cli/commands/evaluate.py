"""Say from held-out rows whether to target, treat everyone or treat nobody, and write a report."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.locations import document
from spark_uplift.cli.options import ENGINE, INPUT, MEASURING, OVERWRITE, ROLES, Option, grouped, values_of
from spark_uplift.cli.prices import PRICES, SCORES, prices_of, read_scored
from spark_uplift.evaluation.evaluate import evaluate
from spark_uplift.evaluation.results import Evaluation
from spark_uplift.settings import checked_value

_OWN = [
    *grouped(
        "roles, the model's unless set", [replace(role, default=None, required=False) for role in ROLES]
    ),
    Option("compare_col", str, "A rival score, to compare on the same rows."),
    Option("action_col", str, "Actions to judge, such as those from allocate."),
    Option("fold_col", str, "Each row's fold, if the scores were made out of fold."),
    *MEASURING,
    Option("currency", str, "Such as $ or EUR, for the text and the report."),
    Option("labels", dict, "Your words for columns, arms and rows, such as rows=customers 1=Coupon."),
]
_REPORT = [
    Option("output", str, "A local file for the HTML report."),
    Option("title", str, "The report's heading."),
    OVERWRITE,
]
_RECOMMENDATIONS = ("target", "treat_all", "treat_none", "undecided")
_CONDITIONS = ("no_gain", "loss", *_RECOMMENDATIONS)
_FAIL_IF = Option(
    "fail_if",
    list,
    "End with exit code 4 if any of these holds: no_gain (targeting is not shown to beat every blanket policy), "
    f"loss (it does clearly worse than treating nobody), or a recommendation: {', '.join(_RECOMMENDATIONS)}.",
    group="output",
)
OPTIONS = [*SCORES, *_OWN, *PRICES, *INPUT, *grouped("output", _REPORT), _FAIL_IF, *ENGINE]


def _holds(condition: str, result: Evaluation) -> bool:
    if condition == "loss":
        return bool(
            result.policies.at["model", "profit_upper" if "profit" in result.policies else "gain_upper"] < 0
        )
    return result.recommendation != "target" if condition == "no_gain" else result.recommendation == condition


def run(args: Namespace) -> dict[str, Any]:
    conditions = [checked_value("fail_if", name, str, _CONDITIONS, None) for name in args.fail_if or ()]
    report, prices, job = document(args, "report"), prices_of(args), Job(args)
    scored = read_scored(job, *prices.values(), args.compare_col, action_col=args.action_col)
    result = evaluate(scored, score_col=args.score_col, **values_of(args, _OWN), **prices)
    print(result)
    if report:
        report.write(result.to_html(title=args.title, model=args.model and job.model()), args.overwrite)
        print(f"\nWrote the report to {args.output}.")
    met = [name for name in conditions if _holds(name, result)]
    failure = f"--fail-if {met[0]} holds. The recommendation is {result.recommendation}." if met else None
    return {"output": args.output, "failed_condition": failure, **result.to_dict()}
