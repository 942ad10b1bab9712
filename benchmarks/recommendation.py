"""Measure the recommendation on simulated campaigns: its false alarms, its power and its interval's coverage.

python benchmarks/recommendation.py [--draws 1000] [--seed 0] [--only NAME ...]

Every run draws a design of its own: segments, their baselines and advised arms, the arms' shares, costs and
worth. The effects are then scaled so that targeting's true gain over the truly best blanket policy is exactly zero
(the hardest case in which it cannot win), or three standard errors of their paired difference.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from spark_uplift.evaluation.policies import Policies
from spark_uplift.experiment.scan import ID_GROUPS

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from evaluation_rows import measured

SPEND_SPREAD = 0.8  # Of the logarithm of an order.


class Family(NamedTuple):
    outcome: str
    rate: float  # The typical mean outcome.
    rows: int
    arms: int = 2
    apart: float = 8  # The spread of the blanket policies' worth, in rough standard errors.
    copies: int = 1  # Of each id's row.


FAMILIES = {
    "binary": Family("binary", 0.3, 4000),
    "rare": Family("binary", 0.02, 30_000),
    "spend": Family("spend", 0.05, 20_000),
    "continuous": Family("normal", 1, 2000),
    "ids": Family("normal", 1, 1500, copies=3),
    "three_arms": Family("binary", 0.3, 6000, arms=3),
    "eight_arms": Family("normal", 1, 8000, arms=8),
    "two_close": Family("binary", 0.3, 4000, apart=2),
    "two_tied": Family("binary", 0.3, 4000, apart=0),
    "three_tied": Family("binary", 0.3, 6000, arms=3, apart=0),
    "eight_tied": Family("normal", 1, 8000, arms=8, apart=0),
}


def variance(family, mean):
    squares = {"binary": mean, "spend": mean * np.exp(SPEND_SPREAD**2), "normal": 1 + mean**2}
    return squares[family.outcome] - mean**2


def design(rng, family, errors):
    """Segments' shares and advised arms, arms' shares and costs, the mean outcome [segment, arm], and the gain."""
    n_segments, arms = family.arms + rng.integers(4), np.arange(family.arms)
    sizes, shares = rng.dirichlet(np.full(n_segments, 6)), rng.dirichlet(np.full(family.arms, 8))
    advised = np.append(rng.permutation(arms), rng.choice(arms, n_segments - family.arms))
    given, costs = advised[:, None] == arms, (arms > 0) * rng.uniform(0, 0.3 * family.rate, family.arms)
    rough = np.sqrt(variance(family, family.rate) * family.arms / family.rows)
    worth, mix = family.apart * rough * rng.normal(size=family.arms) / 2, sizes @ given
    baseline, gain = family.rate * rng.uniform(0.6, 1.6, (n_segments, 1)), 0.0

    def error(net, blanket):
        total, differs = 0, advised != blanket
        for arm in (advised[differs], blanket):
            own = net[differs, arm]
            spread = variance(family, own + costs[arm]) + (own - np.average(own, weights=sizes[differs])) ** 2
            total += sizes[differs] @ (spread / shares[arm])
        return np.sqrt(total / family.rows)

    for _ in range(6):  # The standard error depends a little on the effects.
        net = baseline + worth + (given - mix) * (gain + worth.max() - mix @ worth) / (1 - mix @ mix)
        if family.outcome != "normal" and not 0 < (net + costs).min() <= (net + costs).max() < 1:
            return design(rng, family, errors)
        used, gain = gain, errors * max(error(net, best) for best in np.flatnonzero(worth == worth.max()))
    return sizes, advised, shares, costs, net + costs, used


def campaign(rng, family, errors):
    """Whether "target" was advised, and whether the interval held the true gain."""
    sizes, advised, shares, costs, means, gain = design(rng, family, errors)
    segment, arm = (rng.choice(len(own), family.rows, p=own) for own in (sizes, shares))
    if family.outcome == "normal":
        outcome = rng.normal(means[segment, arm])
    else:
        outcome = 1.0 * (rng.random(family.rows) < means[segment, arm])
    if family.outcome == "spend":
        outcome *= rng.lognormal(-(SPEND_SPREAD**2) / 2, SPEND_SPREAD, family.rows)
    action = advised[segment]
    block = {"score": action - 0.5, "score_offer": np.maximum(action, 1), "arm": arm, "outcome": outcome}
    block |= {"money": outcome - costs[arm], "value": np.ones(family.rows)}
    block |= {"group": rng.integers(ID_GROUPS, size=family.rows)} if family.copies > 1 else {}
    advice = Policies(measured(**{name: own.repeat(family.copies) for name, own in block.items()})).advice
    total = gain * family.rows * family.copies
    return advice.recommendation == "target", advice.gain.lower <= total <= advice.gain.upper


def out_of_fold(rng, rows=3000, n_folds=5, n_cells=40):
    """Nothing has any effect, and each fold is scored by the other folds' differences in means, cell by cell."""
    cell, arm, outcome = rng.integers(n_cells, size=rows), rng.integers(2, size=rows), rng.normal(size=rows)
    fold, sums = np.arange(rows) % n_folds, np.zeros((n_folds, n_cells))
    np.add.at(sums, (fold, cell), (2 * arm - 1) * outcome)
    measures = measured((sums.sum(axis=0) - sums)[fold, cell], arm, outcome, fold=fold.astype(np.uint8))
    target = Policies(measures).advice.recommendation == "target"
    return target, measures.beats_random(), measures.metrics().at["qini", "lower"] > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[*FAMILIES, "out_of_fold"])
    args = parser.parse_args()
    columns = ["no gain: target", "covered", "3 errors: target", "covered"]
    print(f"{'':12}", *columns, sep="  ")
    for number, (name, family) in enumerate(FAMILIES.items()):
        if name in args.only:
            rng = np.random.default_rng([args.seed, number])
            runs = [[campaign(rng, family, errors) for errors in (0, 3)] for _ in range(args.draws)]
            cells = zip(100 * np.mean(runs, axis=0).ravel(), columns, strict=True)
            print(f"{name:12}", *(f"{rate:{len(column)}.1f}" for rate, column in cells), sep="  ", flush=True)
    if "out_of_fold" in args.only:
        rng = np.random.default_rng(args.seed)
        runs = [out_of_fold(rng) for _ in range(args.draws)]
        rates = pd.Series(100 * np.mean(runs, axis=0), ["target", "beats_random", "qini_interval above zero"])
        print("\nOut of fold, with no effect:", rates.round(1).to_string(), sep="\n")
