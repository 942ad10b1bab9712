"""How often intervals cover, and how often a model finds what is not there. Needs no Java.

    python benchmarks/interval_coverage.py [tree] [hard] [null] [confounded] [forest] [--runs 60]

Prints the tables of docs/methods.md. The designs are in tests/simulations.py.
This file must not be called coverage.py: numba imports any module of that name.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import simulations
import support

from spark_uplift import datasets

_CHEAPER = 5  # A fit without adjustment is so quick that it gets this many times the runs.


def percent(shares):
    """The mean over the runs, with its standard error."""
    return f"{100 * shares.mean():.1f} ± {100 * shares.std(ddof=1) / np.sqrt(len(shares)):.1f}"


def tree(runs):
    yield "90% intervals, 2,000 rows", "Honest", "Adaptive", "Honest, no `adjust`", "Adaptive, no `adjust`"
    for number in (1, 2, 3):
        measure = partial(simulations.tree_coverage, partial(simulations.athey_imbens, number), 2_000)
        cells = [measure(runs, honest=honest) for honest in (True, False)]
        cells += [measure(_CHEAPER * runs, honest=honest, adjust=False) for honest in (True, False)]
        yield f"Athey-Imbens design {number}", *map(percent, cells)


def hard(runs):
    yield "90% intervals, 5,000 rows", "Default tree"
    for name, design, options in [
        ("32 distinct rows, no id", simulations.duplicates, {}),
        ("Five rows to an id", simulations.repeated_ids, {"id_col": "id"}),
        ("Skewed weights", simulations.weighted, {"weight_col": "weight"}),
        ("10% to 85% treated, by country", simulations.countries, {}),
    ]:
        yield name, percent(simulations.tree_coverage(design, 5_000, runs, **options))


def null(runs):
    runs //= 3
    yield "No effect", f"One leaf, of {runs} runs"
    for name, make in simulations.WITHOUT_EFFECT.items():
        yield name, simulations.one_leaf_runs(make, runs)


def confounded(runs):
    yield "Setup C, 100,000 rows, true effect 1", "Average effect", "Its spread over rows"
    test = datasets.local("nie_wager", 5_000, setup="C", seed=simulations.TEST_SEED)
    frames = [
        datasets.local("nie_wager", 100_000, setup="C", seed=seed) for seed in range(max(runs // 30, 1))
    ]
    for name, fit in [
        ("Tree", support.tree),
        ("Forest", support.forest),
        ("Boosting", support.boosting),
        ("Tree, no `adjust`", partial(support.tree, adjust=False)),
    ]:
        effects = np.array([fit(frame).predict(test).uplift for frame in frames])
        means = effects.mean(axis=1)
        yield name, f"{means.min():.3f} to {means.max():.3f}", f"at most {effects.std(axis=1).max():.3f}"


def forest(runs):
    yield "95% intervals, default forest, 5,000 rows", "Cover", "Cover of extreme effects", "Mean width"
    designs = {
        "A smooth, bounded effect": simulations.smooth,
        "Athey-Imbens design 2": partial(simulations.athey_imbens, 2),
    }
    for name, design in (
        designs | {f"Nie-Wager {setup}": partial(simulations.nie_wager, setup) for setup in "ABD"}
    ).items():
        shares, widths, extremes = simulations.forest_coverage(design, 5_000, max(runs // 12, 2))
        yield name, percent(shares), percent(extremes), f"{widths.mean():.2f}"


def main():
    tables = {table.__name__: table for table in (tree, hard, null, confounded, forest)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(tables)}; all by default"
    )
    parser.add_argument("--runs", type=int, default=60, help="of a small tree; slower fits get a share of it")
    arguments = parser.parse_args()
    for name in arguments.tables or tables:
        for position, row in enumerate(tables[name](arguments.runs)):
            print("|", " | ".join(map(str, row)), "|", flush=True)
            if not position:
                print("|" + "---|" * len(row))
        print()


if __name__ == "__main__":
    main()
