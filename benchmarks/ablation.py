"""What each stage of boosting is worth: the error without it, over the error with it. Writes into docs/accuracy.md.

python benchmarks/ablation.py [--seeds 2] [--rows 6000]
"""

import argparse
import warnings
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
from harness import Table
from yardstick_designs import FAMILIES, draw

from spark_uplift import UpliftBoosting
from spark_uplift.booster import pipeline
from spark_uplift.booster.terms import Terms
from spark_uplift.learners import fit
from spark_uplift.learners.boosting import candidates, shards

FIRST_SEED = 200


def without(unwanted):
    """Candidates are dropped before the blend."""
    whole = candidates.fit_candidates
    return patch.object(
        shards, "fit_candidates", lambda *given: {k: v for k, v in whole(*given).items() if not unwanted(k)}
    )


STAGES = {
    "Products": lambda: patch.object(candidates, "fit_products", lambda step: Terms(0 * step.model.constant)),
    "Index": lambda: patch.object(pipeline, "RIVALS", (pipeline.fit_smooth,)),
    "Smooth": lambda: patch.object(pipeline, "RIVALS", (pipeline.fit_index,)),
    "Trees": lambda: without(lambda stage: stage.name == "trees"),
    "Rules": lambda: without(lambda stage: stage.name == "rules"),
    "Relative scale": lambda: without(lambda stage: stage.scale == "relative"),
    "T-learner": lambda: without(lambda stage: stage == candidates.T_LEARNER),
    "Rare levels": lambda: patch.object(fit, "with_level_effects", lambda model, *_: model),
}


def error(design, change):
    with change():
        model = UpliftBoosting(feature_cols=[name for name in design.train if name[0] == "x"]).fit(
            design.train
        )
    return np.mean((model.predict(design.test).uplift - design.test.true_uplift) ** 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--rows", type=int, default=6000)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    table, logs = Table("ablation", "Family", *STAGES, page="accuracy.md"), []
    for family in FAMILIES:
        # Only a larger table can have more levels than bins.
        n_rows = arguments.rows * (5 if family == "levels" else 1)
        designs = [draw(family, FIRST_SEED + k, None, n_rows, 8) for k in range(arguments.seeds)]
        errors = np.log(
            [[error(one, change) for change in (nullcontext, *STAGES.values())] for one in designs]
        )
        logs.append((errors[:, 1:] - errors[:, :1]).mean(axis=0))
        table.add(family, *(f"{ratio:.2f}" for ratio in np.exp(logs[-1])))
    table.add("**All**", *(f"{ratio:.2f}" for ratio in np.exp(np.mean(logs, axis=0))))
    table.publish()
