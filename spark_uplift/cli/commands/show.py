"""Print a saved model and its most important features. A local folder needs no Spark."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from spark_uplift.cli.job import open_model
from spark_uplift.cli.messages import note
from spark_uplift.cli.options import ENGINE, MODEL, Option

OPTIONS = [replace(MODEL, positional=True), Option("top", int, "The most features to list.", 15), *ENGINE]


def run(args: Namespace) -> dict[str, Any]:
    model = open_model(args)
    print(model)
    importances = model.feature_importances.sort_values(ascending=False, kind="stable")
    used = importances[importances > 0].head(max(args.top, 0))
    if len(used):
        print("\nFeature importances")
        print(used.to_string(header=False, float_format="{:.3f}".format))
    for sentence in model.notes:
        note(sentence)
    result = {"model": model.summary(), "feature_importances": importances.to_dict()}
    if hasattr(model, "segments"):
        result["segments"] = model.segments().reset_index().to_dict("records")
    return result
