"""Print a saved model and its most important features. A local folder needs no Spark."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from spark_uplift.cli.job import open_model
from spark_uplift.cli.messages import note
from spark_uplift.cli.options import ENGINE, MODEL, Option
from spark_uplift.cli.prices import PRICES, prices_of
from spark_uplift.errors import InputError

OPTIONS = [
    replace(MODEL, positional=True),
    Option("top", int, "The most features to list.", 15),
    *PRICES,
    *ENGINE,
]


def run(args: Namespace) -> dict[str, Any]:
    model, prices = open_model(args), prices_of(args)
    segments = model.segments(**prices) if hasattr(model, "segments") else None
    if prices and segments is None:
        raise InputError(
            "Prices choose an arm for each segment of an uplift tree. For this model, use score."
        )
    print(model)
    if prices and segments is not None:
        print("\nThe best arm by net gain")
        print(
            segments[["leaf", "best_arm", "best_net_gain"]].to_string(
                index=False, float_format="{:,.4g}".format
            )
        )
    importances = model.feature_importances.sort_values(ascending=False, kind="stable")
    used = importances[importances > 0].head(max(args.top, 0))
    if len(used):
        print("\nFeature importances")
        print(used.to_string(header=False, float_format="{:.3f}".format))
    for sentence in model.notes:
        note(sentence)
    result = {"model": model.summary(), "feature_importances": importances.to_dict()}
    if segments is not None:
        result["segments"] = segments.reset_index().to_dict("records")
    return result
