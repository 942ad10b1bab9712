"""Each estimator's error beside its peers' on designs from the literature, written into docs/accuracy.md.

    python benchmarks/accuracy.py [confirmation] [tuning] [cts] [--seeds 11 12] [--peers EconML]

Needs the `benchmarks` extra, and Rscript with grf. The peers' errors are kept in --cache, so a second
run fits only ours. Each design is scored on 5,000 fresh rows; peers get strings one-hot encoded.
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import peers
from accuracy_designs import CONFIRMATION, TUNING
from harness import Table

from spark_uplift import UpliftBoosting, UpliftForest, UpliftTree, datasets

OURS = {"Boosting": UpliftBoosting, "Forest": UpliftForest, "Tree": UpliftTree}
PEERS = {
    "grf": peers.grf,
    "R-learner": peers.lightgbm_r_learner,
    "EconML": peers.econml_dml,
    "X-learner": peers.causalml_x_learner,
    "CausalML forest": peers.causalml_forest,
    "UTBoost": peers.utboost_boosting,
}


def features_of(frame):
    return [name for name in frame if name.startswith("x")]


def error_of(name, train, test):
    features = features_of(train)
    if name in OURS:
        effects = OURS[name](feature_cols=features).fit(train).predict(test).uplift
    else:
        x = pd.get_dummies(pd.concat([train[features], test[features]])).to_numpy(float)
        x = np.ascontiguousarray(x)
        effects = PEERS[name](x[: len(train)], train.treatment.to_numpy(), train.outcome.to_numpy(float))(
            x[len(train) :]
        )
    return float(np.mean((np.ravel(effects) - test.true_uplift.to_numpy()) ** 2))


def compare(title, draws_by_design):
    """Each MSE as a multiple of grf's. A draw is (its name, the training rows, the test rows)."""
    others, reference = [*OURS, *arguments.peers], "grf"
    names = [*others, reference]
    table, ratios = Table(title, "Design", "Rows", f"{reference}'s MSE", *others, page="accuracy.md"), []
    for design, draws in draws_by_design.items():
        errors = {name: [] for name in names}
        for draw, train, test in draws:
            for name in names:
                key = f"{design}/{len(train)}/{draw}/{name}"
                if name in PEERS and key not in cache:
                    cache[key] = error_of(name, train, test)
                    arguments.cache.write_text(json.dumps(cache))
                errors[name].append(cache[key] if name in PEERS else error_of(name, train, test))
        ratios.append([np.mean(errors[name]) / np.mean(errors[reference]) for name in others])
        table.add(
            design, f"{len(train):,}", f"{np.mean(errors[reference]):.3g}", *(f"{r:.2f}" for r in ratios[-1])
        )
    if len(ratios) > 1:
        table.add(
            "**Geometric mean**", "", "", *(f"**{r:.2f}**" for r in np.exp(np.log(ratios).mean(axis=0)))
        )
    table.publish()


def simulated(designs):
    def draws(make, n):
        return ((seed, make(n, seed), make(5000, 1000 + seed)) for seed in arguments.seeds)

    return {design: draws(make, n) for design, (make, n) in designs.items()}


def cts():
    """The share of the best policy's gain over a fixed arm that `best_arm` captures."""
    table, test = (
        Table("cts", "Estimator", "Share of the optimal gain", page="accuracy.md"),
        datasets.local("cts", 50_000, seed=999),
    )
    train, features = datasets.local("cts", 4 * 32_000, seed=arguments.seeds[0]), features_of(test)
    effects = np.column_stack([np.zeros(len(test)), test.filter(like="true_uplift")])
    estimators = {"UpliftBoosting": UpliftBoosting(), "UpliftForest, `cts`": UpliftForest(criterion="cts")}
    for name, estimator in estimators.items():
        chosen = (
            estimator.setParams(feature_cols=features, control=0)
            .fit(train)
            .predict(test)
            .best_arm.astype(int)
        )
        gain = effects[np.arange(len(test)), chosen].mean() - effects.mean()
        table.add(name, f"{gain / (effects.max(axis=1).mean() - effects.mean()):.1%}")
    table.publish()


SUITES = {
    "confirmation": lambda: compare("confirmation", simulated(CONFIRMATION)),
    "tuning": lambda: compare("tuning", simulated(TUNING)),
    "cts": cts,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", default=["confirmation", "cts"], help=", ".join(SUITES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12])
    parser.add_argument("--peers", nargs="*", default=[], choices=PEERS, help="beside grf")
    parser.add_argument("--cache", type=Path, default=Path("data/peer_errors.json"))
    arguments = parser.parse_args()
    arguments.cache.parent.mkdir(exist_ok=True)
    cache = json.loads(arguments.cache.read_text()) if arguments.cache.exists() else {}
    warnings.simplefilter("ignore")
    for suite in arguments.suites:
        SUITES[suite]()
