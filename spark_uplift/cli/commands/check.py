"""Check an experiment: arm sizes, events, average effects, feature balance and repeated ids."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.options import ENGINE, INPUT, MEASURING, optional, setting_options, values_of

_OWN = [
    *setting_options("treatment_col", "outcome_col", "control"),
    *optional(setting_options("feature_cols", "categorical_cols", "id_col", "weight_col", "propensity_col")),
    *MEASURING,
]
OPTIONS = [*_OWN, *INPUT, *ENGINE]


def run(args: Namespace) -> dict[str, Any]:
    table = Job(args).read()
    from spark_uplift.evaluation.check import check_experiment

    check = check_experiment(table, **values_of(args, *(option.name for option in _OWN)))
    print(check)
    return check.to_dict()
