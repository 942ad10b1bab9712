"""Measure evaluation: the coverage of its intervals, and its speed.

python benchmarks/evaluation.py coverage [--draws 1000]
python benchmarks/evaluation.py speed [--rows 13979592] [--draws 3]
python benchmarks/evaluation.py spark --data FOLDER [--only evaluate allocate]

FOLDER holds the Parquet files of: spark-uplift generate criteo_like --n 13979592 --output FOLDER
"""

import argparse
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from spark_uplift import allocate, evaluate
from spark_uplift.evaluation.policies import Policies
from spark_uplift.experiment.scan import ID_GROUPS

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from evaluation_rows import measured

POPULATION = 4_000_000


def binary(rng, n):
    x, arm = rng.random(n), rng.random(n) < 0.5
    return {"score": x - 0.25, "arm": arm, "outcome": rng.random(n) < 0.2 + 0.2 * x + arm * (0.4 * x - 0.1)}


def rare_and_uneven(rng, n):
    x, arm = rng.random(n), rng.random(n) < 0.85
    return {
        "score": x - 0.25,
        "arm": arm,
        "outcome": rng.random(n) < (0.02 + 0.08 * x**2) * (1 + 0.5 * arm * x),
    }


def tied_scores(rng, n):
    block = binary(rng, n)
    return block | {"score": np.floor(block["score"] * 4) / 4 + 0.01}


def spend(rng, n):
    block = binary(rng, n)
    return block | {"outcome": block["outcome"] * (rng.random(n) < 0.1) * rng.lognormal(4, 0.8, n)}


def three_arms(rng, n):
    x, arm = rng.uniform(-1, 1, n), rng.choice(3, n, p=[0.3, 0.2, 0.5])
    offer = np.where(x > 0, 1, 2)
    outcome = x + np.choose(arm, [0 * x, x, -x]) + rng.normal(size=n)
    return {
        "score": abs(x) - 0.2,
        "arm": arm,
        "outcome": outcome,
        "score_offer": offer,
    }


def known_propensity(rng, n):
    x = rng.random(n)
    chance = 0.15 + 0.7 * x
    arm = rng.random(n) < chance
    outcome = 2 * x + arm * x + rng.normal(size=n)
    return {
        "score": x - 0.25,
        "arm": arm,
        "outcome": outcome,
        "propensity": np.where(arm, chance, 1 - chance),
    }


def five_rows_an_id(rng, n):
    unit = np.arange(n) // 5
    x, arm, habit = rng.random(n // 5)[unit], (rng.random(n // 5) < 0.5)[unit], rng.normal(size=n // 5)[unit]
    outcome = x + arm * x + habit + rng.normal(size=n)
    return {
        "score": x - 0.25,
        "arm": arm,
        "outcome": outcome,
        "group": rng.integers(ID_GROUPS, size=n // 5)[unit],
    }


DESIGNS = {
    binary: 3_000,
    rare_and_uneven: 20_000,
    tied_scores: 3_000,
    spend: 20_000,
    three_arms: 3_000,
    known_propensity: 3_000,
    five_rows_an_id: 5_000,
}


def intervals(design, rng, n):
    """Each figure's value, lower end and upper end in one draw."""
    block = design(rng, n)
    measures = measured(**block, rival=block["score"] + rng.normal(0, 0.3, n))
    metrics, policies = measures.metrics(), Policies(measures).table()
    found = {name: metrics.loc[name] for name in ("qini", "auuc", "autoc", "criteo_auuc")}
    found["top 30%"] = measures.curve().loc[30, ["effect", "effect_lower", "effect_upper"]]
    found["policy"] = policies.loc["model", ["gain", "gain_lower", "gain_upper"]]
    found["paired"] = measures.comparison().loc["qini", ["difference", "lower", "upper"]]
    return pd.DataFrame({name: ends.to_numpy() for name, ends in found.items()})


def coverage(args):
    rows = {}
    for design, n in DESIGNS.items():
        if args.only and design.__name__ not in args.only:
            continue
        rng = np.random.default_rng(0)
        truth = sum(intervals(design, rng, POPULATION // 4).loc[0] for _ in range(4)) / 4
        draws = (intervals(design, rng, n) for _ in range(args.draws))
        covered = sum((draw.loc[1] <= truth) & (truth <= draw.loc[2]) for draw in draws)
        covered["noise beats random"] = 0
        for _ in range(args.draws):
            block = design(rng, n)
            noise = rng.normal(size=n) if "group" not in block else rng.normal(size=n // 5).repeat(5)
            covered["noise beats random"] += measured(**block | {"score": noise}).beats_random()
        rows[f"{design.__name__}, {n:,} rows"] = 100 * covered / args.draws
        print(pd.DataFrame(rows).T.tail(1).round(1).to_string(header=len(rows) == 1), flush=True)


def speed(args):
    """In this process, side by side. Both start with their columns in memory, and all scores are distinct."""
    from sklift.metrics import qini_auc_score

    rng = np.random.default_rng(0)
    block = rare_and_uneven(rng, args.rows)
    rows = pd.DataFrame(
        {"uplift": block["score"] / 20, "treatment": 1 * block["arm"], "outcome": 1 * block["outcome"]}
    )
    runs = {
        "scikit-uplift, no interval": lambda df: qini_auc_score(df.outcome, df.uplift, df.treatment),
        "evaluate, every interval": lambda df: evaluate(df).qini,
        "evaluate, with prices too": lambda df: evaluate(df, value=4, cost=0.05).qini,
    }
    warnings.simplefilter("ignore", FutureWarning)
    times = {name: [] for name in runs}
    for run in runs.values():
        run(rows[:1_100_000])  # Compiles the kernels.
    for _ in range(args.draws):
        for name, run in runs.items():
            wall, cpu, qini = time.perf_counter(), time.process_time(), run(rows)
            times[name].append((time.perf_counter() - wall, time.process_time() - cpu, qini))
    table = pd.DataFrame(
        {name: np.median(own, axis=0) for name, own in times.items()}, ["seconds", "cpu", "qini"]
    ).T
    ratios = table.iloc[0, :2] / table.iloc[:, :2]
    print(f"{args.rows:,} rows, the median of {args.draws}")
    print(
        table.round({"seconds": 2, "cpu": 2, "qini": 9}).join(ratios.round(2), rsuffix=" ratio").to_string()
    )


def on_spark(args):
    from harness import CRITEO, session
    from pyspark.sql import functions as F

    spark = session("6g")
    data, folder = spark.read.parquet(args.data), args.scores or tempfile.mkdtemp() + "/scores"
    if not Path(folder).exists():
        # A noisy model whose scores are all distinct, which is the hardest case for ranking.
        noise = F.xxhash64("id") / 2.0**63
        data.withColumn("uplift", F.col("true_uplift") * (1 + noise / 2) + noise / 200).write.parquet(folder)
    scored = spark.read.parquet(folder)

    def evaluated(df, **options):
        result = evaluate(df, "treatment", "visit", **options)
        return f"qini {result.qini:.9f} within {result.qini_error_bound:.1e}. {result.recommendation}"

    def allocated(df):
        audience = allocate(df, cost=0.01, value=4, budget=10_000, id_col="id")
        return dict(audience.groupBy("action").count().collect())

    runs = [
        (
            "evaluate",
            "with features",
            lambda df: evaluated(df, feature_cols=CRITEO["feature_cols"], id_col="id"),
        ),
        ("evaluate", "a bare score", evaluated),
        ("allocate", "and count the actions", allocated),
    ]
    for name, how, run in runs:
        if not args.only or name in args.only:
            run(scored.filter("id < 1100000"))  # Compiles the kernels and starts the workers.
            start = time.perf_counter()
            outcome = run(scored)
            print(f"{name}, {how}: {time.perf_counter() - start:.1f} s; {outcome}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["coverage", "speed", "spark"])
    parser.add_argument("--rows", type=int, default=13_979_592)
    parser.add_argument("--draws", type=int)
    parser.add_argument("--data")
    parser.add_argument("--scores", help="A folder in which to keep the scored rows between runs.")
    parser.add_argument("--only", nargs="+", help="Some of the designs, or of the things to time.")
    args = parser.parse_args()
    args.draws = args.draws or (1000 if args.what == "coverage" else 3)
    {"coverage": coverage, "speed": speed, "spark": on_spark}[args.what](args)
