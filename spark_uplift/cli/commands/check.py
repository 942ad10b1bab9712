"""Check an experiment: arm sizes, events, average effects, feature balance and repeated ids."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.options import ENGINE, INPUT, MEASURING, ROLES, optional, values_of
from spark_uplift.evaluation.check import check_experiment

_OWN = [*optional(ROLES), *MEASURING]
OPTIONS = [*_OWN, *INPUT, *ENGINE]


def run(args: Namespace) -> dict[str, Any]:
    check = check_experiment(Job(args).read(), **values_of(args, _OWN))
    print(check)
    return check.to_dict()
