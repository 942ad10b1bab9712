"""Writes causalml_scores.json: what CausalML's filters make of simulated tables, for the tests to match.

CausalML installs over a gigabyte, so the tests keep its answers instead. To renew them, run this file where
spark-uplift[benchmarks] is installed.
"""

import json
from importlib.metadata import version
from pathlib import Path

from spark_uplift.datasets import local

FEATURES = [f"x{i}" for i in range(8, 20)]
SIZES = (307, 10_000)
FILTERS = [("F", 1), ("F", 3), ("LR", 1), ("LR", 3), ("KL", 1), ("ED", 1), ("Chi", 1)]


def table(n):
    return local("logistic", n)[[*FEATURES, "treatment", "outcome"]]


def scores(n, method, order):
    from causalml.feature_selection.filters import FilterSelect

    found = FilterSelect().get_importance(
        table(n), FEATURES, "outcome", method, "treatment", 0, 1, 10, order=order
    )
    return found.set_index("feature").score[FEATURES].astype(float).to_dict()


if __name__ == "__main__":
    found = {
        f"{name}, order {order}, {n} rows": scores(n, name, order) for n in SIZES for name, order in FILTERS
    }
    text = json.dumps({"causalml": version("causalml"), "scores": found}, indent=1)
    Path(__file__).with_suffix(".json").write_text(text + "\n")
