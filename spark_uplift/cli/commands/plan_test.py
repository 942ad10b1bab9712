"""Say how many rows an experiment needs, or the least effect that given rows can show."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.options import ENGINE, INPUT, Option, optional, setting_options, values_of
from spark_uplift.errors import InputError
from spark_uplift.evaluation.planning import plan_test
from spark_uplift.settings import USUAL_LEVEL

_OWN = [
    Option("effect", float, "The change in the outcome to show. Give this, --lift or --rows."),
    Option("lift", float, "The same as a share of the baseline, such as 0.1."),
    Option("rows", int, "The rows of each treatment."),
    Option("std", float, "The standard deviation of an amount. Without it, --baseline is a rate."),
    Option("treatments", int, "How many are compared with the control.", 1),
    Option("control_share", float, "Of all the rows. Unset, every arm has the same size."),
    Option("power", float, "The chance of a finding, if the effect is real.", 0.8),
    Option("interval", float, "The level of the two-sided test.", USUAL_LEVEL),
    *setting_options("higher_is_better"),
]
_PAST = [
    replace(option, required=False, group="of the past table")
    for option in setting_options(
        "outcome_col", "feature_cols", "categorical_cols", "id_col", "treatment_col", "control"
    )
]
OPTIONS = [
    Option("baseline", float, "The rate or mean without treatment. Or measure it on a past --input."),
    *_OWN,
    *_PAST,
    *optional(INPUT),
    *ENGINE,
]


def run(args: Namespace) -> dict[str, Any]:
    if (args.baseline is None) == (args.input is None):
        raise InputError("plan-test needs one of --baseline and --input.")
    if args.input is None:  # A config file's shared roles are meant for other commands.
        plan = plan_test(args.baseline, **values_of(args, _OWN))
    else:
        plan = plan_test(Job(args).read(copies=False), **values_of(args, [*_OWN, *_PAST]))
    print(plan)
    return plan.to_dict()
