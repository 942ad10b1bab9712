"""Score every row with a model that was trained on the other folds, so that evaluate can use them all."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.options import ENGINE, INPUT, OUTPUT, Option, grouped, setting_options, values_of
from spark_uplift.estimators import UpliftBoosting, UpliftForest, UpliftTree
from spark_uplift.evaluation.cross_prediction import cross_predict
from spark_uplift.settings import PARAMETERS

ESTIMATORS: dict[str, Any] = {"tree": UpliftTree, "forest": UpliftForest, "boosting": UpliftBoosting}
FOLDS = Option("folds", int, "Each row is scored by a model of the others.", 5)
SETTINGS = grouped("as for train", setting_options(*PARAMETERS))
_ESTIMATOR = Option("estimator", str, "The kind of model.", "boosting", choices=tuple(ESTIMATORS))
OPTIONS = [_ESTIMATOR, FOLDS, *INPUT, *OUTPUT, *SETTINGS, *ENGINE]


def run(args: Namespace) -> dict[str, Any]:
    estimator = ESTIMATORS[args.estimator](**values_of(args, SETTINGS))
    job = Job(args, "output", holds_input=True)
    [n_rows] = job.write(cross_predict(estimator, job.read(), args.folds, seed=args.seed))
    print(f"Wrote {n_rows:,} rows, scored out of {args.folds} folds, to {args.output}.")
    return {"output": args.output, "rows": n_rows, "folds": args.folds}
