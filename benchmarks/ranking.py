"""rank_features: its `speed` beside CausalML's filters, or its `recall` of the true features."""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from harness import session, timed

from spark_uplift import rank_features
from spark_uplift.datasets import local, logistic

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
import support
from local_ranking import ranked

PEER_NAMES = {"f": "F", "lr": "LR", "kl": "KL", "ed": "ED", "chi2": "Chi"}
UPLIFT_FEATURES = {f"x{i}" for i in range(11, 17)}


def peer_scores(frame: pd.DataFrame, features: list[str], method: str) -> pd.Series:
    from causalml.feature_selection.filters import FilterSelect

    peer = FilterSelect()
    if method in ("f", "lr"):  # get_importance would copy the frame first.
        options = {"disp": False} if method == "lr" else {}
        found = getattr(peer, f"filter_{method.upper()}")(frame, "treatment", features, "outcome", **options)
    else:
        found = peer.filter_D(frame, features, "outcome", 10, PEER_NAMES[method], 0, "treatment")
    return found.set_index("feature")["score"].astype(float)


def speed(args: argparse.Namespace) -> None:
    """We read Parquet; CausalML has its frame in memory. It loops over the features, so its time scales."""
    spark = session("4g")
    features = [f"x{i}" for i in range(1, 101)]
    with tempfile.TemporaryDirectory() as folder:
        made = logistic(spark, args.rows or 1_000_000, n_irrelevant=84)
        made.select(*features, "treatment", "outcome").write.parquet(f"{folder}/rows")
        df, frame = spark.read.parquet(f"{folder}/rows"), pd.read_parquet(f"{folder}/rows")
        for method in ("f", "causal"):  # Starts the workers and warms the JVM.
            rank_features(df, features, method=method)
        for method in args.methods or ["causal", *PEER_NAMES]:
            ours, seconds = timed(rank_features, df, features, method=method)
            line = f"{method:7}{seconds:6.1f} s"
            if method in PEER_NAMES and args.peer_features:
                some = features[:: 100 // args.peer_features]
                peer_scores(frame.head(1000), some[:1], method)  # Its imports are not timed.
                theirs, peer_seconds = timed(peer_scores, frame, some, method)
                peer_seconds *= len(features) / len(some)
                gap = (ours.set_index("feature")["score"] - theirs).abs().max() / ours["score"].max()
                line += f"  CausalML {peer_seconds:6.1f} s  {peer_seconds / seconds:5.1f}x"
                line += f"  largest gap {gap:.1e} of the top score"
            print(line, flush=True)


def recall(args: argparse.Namespace) -> None:
    """The share of the 6 uplift features among the first 6 of 36. It needs no JVM."""
    found = {}
    for seed in range(args.trials):
        frame = local("logistic", args.rows or 10_000, seed=seed, structure_seed=seed)
        for method in args.methods or ["causal", *PEER_NAMES, "forest"]:
            for order in (1, 3) if method in ("f", "lr") else (1,):
                if method == "forest":
                    ranking = support.forest(frame).feature_importances
                else:
                    ranking = ranked(frame, method, order, batch_rows=10_000)
                found.setdefault(f"{method} {order}", []).append(
                    ranking.index[:6].isin(UPLIFT_FEATURES).mean()
                )
    for name, shares in found.items():
        print(f"{name:9} recall {np.mean(shares):.2f}  all six in {shares.count(1)} of {len(shares)} trials")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "recall"])
    parser.add_argument("--rows", type=int)
    parser.add_argument("--methods", nargs="*")
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--peer-features", type=int, default=100, help="How many CausalML is timed on.")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    {"speed": speed, "recall": recall}[args.measure](args)
