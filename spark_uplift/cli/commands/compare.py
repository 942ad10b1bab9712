"""Choose among estimators by cross-validation, with paired intervals."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.commands import cross_predict
from spark_uplift.cli.job import Job
from spark_uplift.cli.options import ENGINE, INPUT, Option, flag_of, values_of
from spark_uplift.cli.prices import PRICES, prices_of
from spark_uplift.errors import InputError, suggestion
from spark_uplift.estimators import PolicyTree
from spark_uplift.evaluation.comparison import compare
from spark_uplift.policy.effects import measure_roles
from spark_uplift.settings import USUAL_LEVEL, column_roles

_KINDS = cross_predict.ESTIMATORS | {"policy-tree": PolicyTree}
_SETTINGS = [option for option in cross_predict.SETTINGS if option.name not in ("interval", "prefix")]
_ESTIMATORS = (
    f"Any of {', '.join(_KINDS)}, between commas. In a config file it may be a table of tables by name, each with "
    "its estimator and its own parameters."
)
OPTIONS = [
    Option("estimators", object, _ESTIMATORS, "tree,forest,boosting"),
    cross_predict.FOLDS,
    Option("interval", float, "The level of the intervals.", USUAL_LEVEL),
    *(option for option in PRICES if option.name != "conversion_cost"),
    *INPUT,
    *_SETTINGS,
    *ENGINE,
]


def _estimators(given: Any, shared: dict[str, Any]) -> dict[str, Any]:
    """Each gets those of the shared parameters that it takes."""
    given = given.split(",") if isinstance(given, str) else given
    given = {str(kind).strip(): {} for kind in given} if isinstance(given, list) else given
    if not isinstance(given, dict) or not all(isinstance(own, dict) for own in given.values()):
        raise InputError("--estimators must list kinds of model, or be a table of tables of parameters.")
    estimators = {}
    for name, own in given.items():
        if (kind := str(own.pop("estimator", name))) not in _KINDS:
            raise InputError(f"--estimators cannot hold {kind!r}. {suggestion(kind, _KINDS)}")
        taken = {key: value for key, value in shared.items() if key in _KINDS[kind]().get_params()}
        estimators[name] = _KINDS[kind](**taken | own)
    for key in shared.keys() - {"value", "cost"}:
        if not any(key in estimator.get_params() for estimator in estimators.values()):
            raise InputError(f"None of --estimators takes {flag_of(key)}. Leave it out.")
    return estimators


def run(args: Namespace) -> dict[str, Any]:
    prices = prices_of(args)
    estimators, roles = (
        _estimators(args.estimators, values_of(args, _SETTINGS) | prices),
        measure_roles(*prices.values()),
    )
    for estimator in estimators.values():
        roles |= column_roles(estimator.get_params())
    rows = Job(args).read(roles, copies=False)
    comparison = compare(estimators, rows, args.folds, **prices, interval=args.interval, seed=args.seed)
    print(comparison)
    return comparison.to_dict()
