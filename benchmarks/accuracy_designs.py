"""Experiments with known effects, as pandas frames with `x1`.., `treatment`, `outcome` and `true_uplift`.

The defaults were chosen on TUNING. CONFIRMATION played no part in that choice.
"""

import numpy as np
import pandas as pd

from spark_uplift import datasets


def expit(values):
    return 1 / (1 + np.exp(-values))


def generated(name, **options):
    def make(n, seed):
        frame = datasets.local(name, n, seed=seed, **options)
        return frame.rename(columns={"visit": "outcome", **{f"f{i}": f"x{i + 1}" for i in range(12)}})

    return make


def mixed_features(random, n, n_features):
    """Columns that cycle through normal, uniform, log-normal, count, flag and text, with some correlation."""
    shared, columns = random.normal(size=n), {}
    for i in range(n_features):
        normal = 0.4 * shared + np.sqrt(0.84) * random.normal(size=n)
        levels = np.array([f"v{k:02}" for k in range(4 + 6 * (i // 6))], object)
        kinds = [
            normal,
            random.uniform(size=n),
            np.exp(normal),
            random.poisson(3, n),
            (random.uniform(size=n) < 0.35).astype(int),
            levels[(random.uniform(size=n) ** 1.5 * len(levels)).astype(int)],
        ]
        columns[f"x{i + 1}"] = kinds[i % 6]
    return pd.DataFrame(columns)


def designed(n_features, control, effect, propensity=lambda x: 0.5, outcome="normal"):
    """`control(x)` is the expected outcome without treatment, and `effect(x, control)` what treatment adds."""

    def make(n, seed):
        random = np.random.default_rng([seed, n_features])
        x = mixed_features(random, n, n_features)
        treated = random.uniform(size=n) < propensity(x)
        base = control(x)
        uplift = effect(x, base)
        mean = np.asarray(base + treated * uplift)
        if outcome == "normal":
            observed = mean + random.normal(size=n)
        else:
            observed = (random.uniform(size=n) < mean) * 1.0
        if outcome == "revenue":  # Buyers spend 50 on average.
            observed, uplift = observed * 50 * np.exp(0.8 * random.normal(size=n) - 0.32), 50 * uplift
        return x.assign(treatment=treated.astype(int), outcome=observed, true_uplift=uplift)

    return make


def odds_shift(shift):
    return lambda x, base: expit(np.log(base / (1 - base)) + shift(x)) - base


def wavy(x):
    return np.sin(2 * x.x1) + x.x2 * x.x4 / 2 + 0.5 * np.log(x.x3) + 0.5 * x.x5


def rare(x):
    return expit(-4 + 0.8 * x.x1 + 0.5 * np.log(x.x3) + 0.7 * x.x5)


def in_levels(column, *numbers):
    return column.isin([f"v{k:02}" for k in numbers]) * 1.0


TUNING = {
    "nie_wager A": (generated("nie_wager", setup="A"), 10_000),
    "nie_wager B": (generated("nie_wager", setup="B"), 5_000),
    "nie_wager D": (generated("nie_wager", setup="D"), 10_000),
    "athey_imbens 3": (generated("athey_imbens", design=3), 5_000),
    "logistic": (generated("logistic"), 10_000),
    "criteo_like": (generated("criteo_like"), 50_000),
    "corner step": (designed(12, wavy, lambda x, _: 1.0 * (x.x1 > 0.3) * (x.x2 < 0.6)), 10_000),
    "segments": (designed(30, wavy, lambda x, _: 0.6 * in_levels(x.x12, 1, 4, 7) - 0.4 * (x.x4 > 3)), 5_000),
    "product": (designed(12, wavy, lambda x, _: x.x1 * (x.x2 - 0.3), lambda x: expit(0.7 * x.x1)), 10_000),
    "rare": (designed(12, rare, odds_shift(lambda x: 0.3 + 0.6 * (x.x2 > 0.5)), outcome="binary"), 30_000),
    "revenue": (
        designed(
            12,
            lambda x: expit(-2.5 + 0.7 * x.x1 + 0.5 * x.x5),
            odds_shift(lambda x: x.x2 - 0.2),
            outcome="revenue",
        ),
        20_000,
    ),
    "weak": (designed(18, wavy, lambda x, _: 0.2 + 0.08 * x.x1 + 0.2 * x.x8), 5_000),
}


def by_country(x):
    return 0.25 + 0.5 * in_levels(x.x6, 1, 3)


def kinked(x):
    return 2 * np.abs(x.x7) - np.sqrt(x.x9) + x.x5 * x.x1 + in_levels(x.x6, 1, 2)


CONFIRMATION = {
    "nie_wager A, 12 features": (generated("nie_wager", setup="A", n_features=12, noise=0.5), 5_000),
    "athey_imbens 2": (generated("athey_imbens", design=2), 4_000),
    "one step, 60 features": (designed(60, kinked, lambda x, _: 0.8 * (x.x13 > 0.5) - 0.2), 4_000),
    "wave, confounded by country": (
        designed(12, kinked, lambda x, _: 0.6 * np.sin(6 * x.x8) + 0.2 * x.x7, by_country),
        6_000,
    ),
    "three-way rule": (
        designed(12, kinked, lambda x, _: 1.2 * (x.x4 > 2) * (x.x7 < 0.5) * (1 - x.x11)),
        8_000,
    ),
    "bump": (designed(9, kinked, lambda x, _: 1.5 * np.exp(-(x.x1**2 + x.x7**2) / 1.5)), 8_000),
    "many small slopes": (
        designed(24, kinked, lambda x, _: 0.15 * (x.x1 - x.x7 + x.x13 - x.x19) + 0.5 * (x.x2 - x.x14)),
        5_000,
    ),
    "levels, 20% treated": (
        designed(
            18, kinked, lambda x, _: 0.7 * in_levels(x.x18, 0, 5, 9) + 0.3 * np.log(x.x3), lambda x: 0.2
        ),
        8_000,
    ),
    "rare conversion": (
        designed(
            9,
            lambda x: expit(-3.8 + 0.9 * x.x7 - 1.5 * x.x8 + 0.3 * x.x4),
            odds_shift(lambda x: 0.4 - 0.35 * x.x1),
            outcome="binary",
        ),
        20_000,
    ),
    "revenue, mostly zero": (
        designed(
            9,
            lambda x: expit(-2.2 + 0.6 * np.log(x.x3) - 0.8 * x.x5),
            odds_shift(lambda x: 0.7 * (x.x4 > 2)),
            outcome="revenue",
        ),
        15_000,
    ),
}
