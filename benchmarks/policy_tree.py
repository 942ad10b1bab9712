"""PolicyTree's speed, in CPU seconds.

python benchmarks/policy_tree.py peer            # Beside pystreed, on the same scores and cuts.
python benchmarks/policy_tree.py large --data D  # On 14 million rows of Parquet.
"""

import argparse
import resource
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import shapes

from spark_uplift import PolicyTree, effect_scores
from spark_uplift.bins.blocks import Block
from spark_uplift.bins.cuts import BinProfile
from spark_uplift.bins.layout import N_BAGS
from spark_uplift.tables.snapshot import LocalSnapshot
from spark_uplift.trees.policy_search import Search

COST = 0.05


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def experiment(n_rows, n_features):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(n_rows, n_features))).add_prefix("x")
    frame["treatment"] = random.integers(2, size=n_rows)
    effect = 0.3 * np.sign(frame.x0 * frame.x1) + 0.1 * frame.x2
    return frame.assign(outcome=random.normal(frame.x3 + frame.treatment * effect))


def searched(bins, gains, n_bins):
    n_features, zeros = len(bins), np.zeros(len(gains), np.uint8)
    block, cells = Block.unlabelled(zeros, zeros, bins), np.stack([np.ones(len(gains)), gains])
    profile = BinProfile(np.full(n_features, n_bins + 1), np.zeros(n_features, bool), None, None)
    (family,) = Search(profile, lambda _: cells, 2, 1, 0.0).run(
        LocalSnapshot([block]), np.zeros(N_BAGS, int), 2
    )
    return family[-1][0]


def peer(n_rows, n_features, bin_counts):
    from pystreed import STreeDInstanceCostSensitiveClassifier

    frame = experiment(n_rows, n_features)
    features = list(frame)[:n_features]
    # In thousandths, so that both programs add them exactly.
    gains = (1000 * (effect_scores(frame, features).effect_score.to_numpy() - COST)).round()
    print("bins | pystreed | the same search | ratio | PolicyTree.fit, whole | ratio | gains (theirs, ours)")
    for n_bins in bin_counts:
        estimator = PolicyTree(features, cost=COST, max_bins=n_bins)
        estimator.fit(frame[:5000])  # Loads the kernels.
        model, whole = timed(estimator.fit, frame)
        bins = model.local.binner.bin([pa.array(frame[name]) for name in features])
        ours, seconds = timed(searched, bins, gains, n_bins)
        binary = np.vstack([own > np.arange(1, own.max())[:, None] for own in bins]).T.astype(np.intc)
        costs = np.column_stack([gains.clip(0), (-gains).clip(0)])  # The regret of each action.
        solver, theirs = timed(STreeDInstanceCostSensitiveClassifier(max_depth=2).fit, binary, costs)
        earned = gains @ solver.predict(binary)
        print(
            f"{n_bins} | {theirs:.1f} | {seconds:.3f} | {theirs / seconds:.0f} | {whole:.2f} | {theirs / whole:.0f} | "
            f"{earned:.0f}, {ours:.0f}",
            flush=True,
        )


def large(folder):
    path = shapes.stored(folder, "dense")
    estimator = PolicyTree(shapes.features_in(path), cost=0.04)
    start = time.perf_counter()
    model, seconds = timed(estimator.fit, path)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        model,
        f"\n{seconds:.1f} CPU seconds, {time.perf_counter() - start:.1f} elapsed, {peak:.1f} GB at most",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=("peer", "large"))
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--features", type=int, default=10)
    parser.add_argument("--bins", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--data", type=Path, default=Path("data"), help="where generated tables are kept")
    given = parser.parse_args()
    peer(given.rows, given.features, given.bins) if given.task == "peer" else large(given.data)
