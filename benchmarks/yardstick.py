"""Our estimators' errors beside the best rival's, on designs drawn at random. Writes into docs/accuracy.md.

    python benchmarks/yardstick.py [held_out] [tuned] [ihdp] [rows] [--data FOLDER]

FOLDER holds hillstrom.csv, actg175.csv and ihdp/. Needs the `benchmarks` extra, and Rscript with grf. The
rivals' errors are kept in --cache, so a second run fits only ours.
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from harness import Table
from rivals import RIVALS, Rivals
from yardstick_designs import HELD_OUT, TUNING, Design, draw

from spark_uplift import UpliftBoosting, UpliftForest, UpliftTree

OURS = {"Boosting": UpliftBoosting, "Forest": UpliftForest, "Tree": UpliftTree}
FIRST_SEED = 100  # Tuning used 0 to 8.
SMALL = 5_000


def mean_square(effects, design):
    return float(np.mean((np.ravel(effects) - design.test.true_uplift.to_numpy()) ** 2))


def rivals_errors(design, names=RIVALS):
    rivals, errors = Rivals(design.train, design.test), {}
    for name in names:
        method, most_rows = RIVALS[name]
        if len(design.train) <= most_rows:
            path = arguments.cache / f"{design.name} {name}.json".replace("/", " ")
            if not path.exists():
                path.write_text(json.dumps(mean_square(method(rivals), design)))
            errors[name] = json.loads(path.read_text())
    return errors


def our_errors(design, names):
    found, truth = {}, design.test.true_uplift
    for name in names:
        model = OURS[name](feature_cols=[column for column in design.train if column[0] == "x"]).fit(
            design.train
        )
        scores = model.local.predict(design.test, interval=0.95)
        found[name] = mean_square(scores.uplift, design)
        found[f"{name} covers"] = truth.between(scores.uplift_lower, scores.uplift_upper).mean()
        found[f"{name} width"] = (scores.uplift_upper - scores.uplift_lower).mean()
    return found


def measured(designs):
    """A row for each design."""
    rows = []
    for design in designs:
        rivals = rivals_errors(design)
        rows.append({"design": design.name, "family": design.family, "rows": len(design.train)})
        rows[-1] |= {"best": min(rivals.values())} | rivals | our_errors(design, arguments.estimators)
        print(json.dumps(rows[-1]), flush=True)
    return pd.DataFrame(rows)


def geometric(ratios):
    return np.exp(np.log(ratios.dropna()).mean())


def summarise(name, designs):
    results, ours = measured(designs), arguments.estimators
    covered = [one for one in ours if one != "Tree"]
    header = [*ours, *RIVALS, "Boosting's worst", *(f"{one}'s intervals cover" for one in covered)]
    table = Table(name, "Family", "Designs", *header, page="accuracy.md")
    groups = [*results.groupby("family", sort=False), ("**All**", results)]
    for family, part in [*groups, (f"Under {SMALL:,} rows", results[results.rows < SMALL])] if ours else ():
        ratios = [f"{geometric(part[one] / part.best):.2f}".replace("nan", "") for one in (*ours, *RIVALS)]
        coverage = [f"{part[f'{one} covers'].mean():.0%}" for one in covered]
        table.add(family, len(part), *ratios, f"{(part.Boosting / part.best).max():.2f}", *coverage)
    if ours:
        table.publish()


def drawn(families, n_seeds):
    seeds = range(arguments.seed, arguments.seed + n_seeds)
    return (draw(family, seed, arguments.data) for seed in seeds for family in families)


def held_out():
    large = (draw(family, arguments.seed, n_rows=n, n_features=10) for family, n in LARGE.items())
    summarise("held_out", (design for designs in (drawn(HELD_OUT, 8), large) for design in designs))


LARGE = {"polynomial": 300_000, "segments": 1_000_000}


def ihdp():
    """Hill's ten replications, scored on the rows that were fitted, as is usual."""
    names = ["treatment", "outcome", "other", "mu0", "mu1", *(f"x{i}" for i in range(1, 26))]
    frames = {path.stem: pd.read_csv(path, names=names) for path in sorted(arguments.data.glob("ihdp/*.csv"))}
    results = measured(
        Design(k, "IHDP", "", f, f.assign(true_uplift=f.mu1 - f.mu0)) for k, f in frames.items()
    )
    errors = np.sqrt(results[[*arguments.estimators, *RIVALS]])
    table = Table("ihdp", "Root PEHE", *errors, page="accuracy.md")
    for name, values in {"Mean": errors.mean(), "Worst": errors.max()}.items():
        table.add(name, *(f"{value:.2f}" for value in values))
    table.publish()


def by_rows():
    """One design, of which each fit gets the first rows."""
    whole = draw("network", arguments.seed, n_rows=14_000_000, n_features=10)
    table = Table("rows", "Rows", "LightGBM R", "Boosting", page="accuracy.md")
    for n_rows in (1_000_000, 4_000_000, 14_000_000):
        design = Design(f"{whole.name}/{n_rows}", whole.family, whole.kind, whole.train[:n_rows], whole.test)
        rivals = rivals_errors(design, ["LightGBM R"] * (n_rows <= arguments.rival_rows))
        errors = rivals.get("LightGBM R"), our_errors(design, ["Boosting"])["Boosting"]
        shares = (f"{error / whole.test.true_uplift.var():.2%}" if error else "not run" for error in errors)
        table.add(f"{n_rows:,}", *shares)
    table.publish()


SUITES = {
    "held_out": held_out,
    "tuned": lambda: summarise("tuned", drawn(TUNING, 3)),
    "ihdp": ihdp,
    "rows": by_rows,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", default=["held_out"], help=", ".join(SUITES))
    parser.add_argument("--data", type=Path, help="without it, no design has real features")
    parser.add_argument("--seed", type=int, default=FIRST_SEED, help="the first")
    parser.add_argument(
        "--estimators", nargs="*", default=list(OURS), choices=OURS, help="none fills the cache"
    )
    parser.add_argument(
        "--rival-rows", type=int, default=14_000_000, help="the most that `rows` gives LightGBM"
    )
    parser.add_argument("--cache", type=Path, default=Path("data/rivals"))
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for suite in arguments.suites:
        SUITES[suite]()
