"""How often the defaults go wrong on experiments drawn at random, with the troubles that real ones have. Needs no Java.

    python benchmarks/real_experiments.py [--designs 200] [--first 1000] [--most-rows 30000] [--checks 1000]

Prints the tables of docs/real-experiments.md. The designs are in tests/drawn_experiments.py.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pandas as pd

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from drawn_experiments import ESTIMATORS, TROUBLES, Design, trial


def records(design, estimators):
    return list(trial(design, estimators))


def report(found):
    checks, fits = found[found.by == "check"], found[found.by != "check"]
    groups = {"all": checks} | {
        name: checks[checks.troubles.str.contains(name)] for name in ("none", *TROUBLES)
    }
    coverage = {
        name: (len(own), own.intervals.sum(), own.covered.sum() / own.intervals.sum())
        for name, own in groups.items()
    }
    yield pd.DataFrame(coverage, ["designs", "intervals", "cover"]).T
    yield found[found.effect == "none"].groupby("by").finding.agg(runs="size", findings="sum")
    yield fits.groupby("by").agg(
        fits=("excess", "size"),
        over_twice=("excess", lambda excess: (excess > 2).sum()),
        worst=("excess", "max"),
        untried_choices=("untried", "sum"),
    )
    yield fits.nlargest(8, "excess")[
        ["seed", "n_rows", "n_arms", "outcome", "effect", "troubles", "by", "excess"]
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--designs", type=int, default=200, help="on which every estimator is fitted")
    parser.add_argument("--checks", type=int, default=600, help="on which the averages are checked")
    parser.add_argument("--first", type=int, default=1000, help="the first design's seed")
    parser.add_argument("--most-rows", type=int, default=30_000)
    arguments = parser.parse_args()
    numbers = range(max(arguments.designs, arguments.checks))
    designs = [Design.drawn(arguments.first + number, arguments.most_rows) for number in numbers]
    estimators = [tuple(ESTIMATORS) * (number < arguments.designs) for number in numbers]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        found = pd.DataFrame(record for own in pool.map(records, designs, estimators) for record in own)
    for table in report(found):
        print(table.to_string(float_format="{:.4g}".format), end="\n\n")


if __name__ == "__main__":
    main()
