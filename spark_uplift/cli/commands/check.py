"""Check an experiment: arm sizes, events, average effects, feature balance and repeated ids."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.options import INPUT, MEASURING, SPARK, optional, setting_options, values_of
from spark_uplift.cli.session import start_spark

_OWN = [
    *setting_options("treatment_col", "outcome_col", "control"),
    *optional(setting_options("feature_cols", "categorical_cols", "id_col", "weight_col", "propensity_col")),
    *MEASURING,
]
OPTIONS = [*_OWN, *INPUT, *SPARK]


def run(args: Namespace) -> dict[str, Any]:
    spark = start_spark(args)
    from spark_uplift.cli.tables import read_input
    from spark_uplift.evaluation.check import check_experiment

    check = check_experiment(read_input(spark, args), **values_of(args, *(option.name for option in _OWN)))
    print(check)
    return check.to_dict()
