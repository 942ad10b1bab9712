"""Experiments whose true effects are known, and how often a model's claims about them hold.

A design takes a number of rows and a seed. The tests run each a few times, and
benchmarks/interval_coverage.py runs them in full.
"""

from functools import partial

import numpy as np
import pandas as pd
import support

from spark_uplift import datasets

TEST_ROWS = 30_000
TEST_SEED = 10**6


def athey_imbens(design, n, seed):
    return datasets.local("athey_imbens", n, design=design, seed=seed)


def nie_wager(setup, n, seed):
    return datasets.local("nie_wager", n, setup=setup, seed=seed)


def _observed(random, features, baseline, effect, chance=0.5, binary=False):
    treated = (random.uniform(size=len(features)) < chance).astype(int)
    mean = baseline + treated * effect
    outcome = (random.uniform(size=len(mean)) < mean) * 1.0 if binary else random.normal(mean)
    return features.assign(treatment=treated, outcome=outcome, true_uplift=effect)


def _normal_features(random, n, width):
    return pd.DataFrame(random.normal(size=(n, width)), columns=[f"x{i + 1}" for i in range(width)])


def duplicates(n, seed):
    """Three flags and a binary outcome: 32 distinct rows in all."""
    random = np.random.default_rng(seed)
    x = pd.DataFrame(random.integers(0, 2, (n, 3)), columns=["x1", "x2", "x3"])
    return _observed(random, x, 0.2 + 0.2 * x.x2, 0.25 * x.x1 + 0.1 * x.x3, binary=True)


def repeated_ids(n, seed):
    """Five rows to a unit, which share its arm and most of its noise."""
    random = np.random.default_rng(seed)
    x = _normal_features(random, n // 5, 3)
    units = _observed(random, x, x.x2, 2.0 * (x.x1 > 0)).assign(id=np.arange(len(x)))
    rows = units.loc[units.index.repeat(5)].reset_index(drop=True)
    return rows.assign(outcome=rows.outcome + random.normal(0, 0.3, len(rows)))


def weighted(n, seed):
    """Skewed weights that rise with the effect, so that the unweighted answer is wrong."""
    random = np.random.default_rng(seed)
    x = _normal_features(random, n, 3)
    hidden = random.normal(size=n)
    return _observed(random, x, x.x2, 1.5 * (x.x1 > 0) + 0.5 * hidden).assign(weight=np.exp(0.7 * hidden))


def countries(n, seed):
    """The countries with the best outcomes treat the most. The plain difference of means is 1.9, not 0.5."""
    random = np.random.default_rng(seed)
    country = random.integers(0, 4, n)
    x = _normal_features(random, n, 3).assign(x4=np.array(["de", "fr", "jp", "us"])[country])
    chance = np.array([0.1, 0.3, 0.6, 0.85])[country]
    rows = _observed(random, x, x.x2 + country, np.full(n, 0.5), chance)
    return rows.assign(propensity=np.where(rows.treatment, chance, 1 - chance))


def smooth(n, seed):
    random = np.random.default_rng(seed)
    x = _normal_features(random, n, 6)
    return _observed(random, x, x.x2 + x.x3 / 2, np.tanh(x.x1) / 2 + 0.5)


def no_effect(n, seed, n_arms=2, rate=None, n_levels=0, treated=None):
    """The outcome depends on the features, but on no arm."""
    random = np.random.default_rng(seed)
    x = _normal_features(random, n, 6)
    baseline = x.x1 + x.x2.abs()
    if n_levels:
        x["x7"] = np.char.mod("level %d", random.integers(0, n_levels, n))
    if rate:
        outcome = (random.uniform(size=n) < rate * np.exp(baseline / 2 - 0.57)) * 1.0
    else:
        outcome = random.normal(baseline)
    arm = random.integers(0, n_arms, n) if treated is None else (random.uniform(size=n) < treated) * 1
    return x.assign(treatment=arm, outcome=outcome)


WITHOUT_EFFECT = {
    "1,000 rows": partial(no_effect, 1_000),
    "5,000 rows": partial(no_effect, 5_000),
    "50,000 rows": partial(no_effect, 50_000),
    "5 arms": partial(no_effect, 5_000, n_arms=5),
    "94% treated": partial(no_effect, 10_000, treated=0.94),
    "1% convert": partial(no_effect, 20_000, rate=0.01),
    "a string of 200 levels": partial(no_effect, 5_000, n_levels=200),
}


def leaf_errors(design, n, runs, level=0.9, **options):
    """For each run, each leaf's error over half its interval's width, and its weight among new rows.

    The truth is the leaf's average effect.
    """
    test = design(TEST_ROWS, TEST_SEED)
    weight = test[options["weight_col"]].to_numpy() if "weight_col" in options else np.ones(len(test))
    for seed in range(runs):
        model = support.tree(design(n, seed), seed=seed, **options)
        leaf, segments = model.predict(test).leaf.to_numpy(), model.segments(level)
        mass = np.bincount(leaf, weight, len(segments))
        truth = np.bincount(leaf, weight * test.true_uplift, len(segments)) / mass
        yield ((segments.uplift - truth) / (segments.uplift_upper - segments.uplift)).to_numpy(), mass


def tree_coverage(design, n, runs, level=0.9, **options):
    """For each run, the share of new rows whose leaf's interval holds the truth."""
    found = leaf_errors(design, n, runs, level, **options)
    return np.array([np.average(np.abs(errors) <= 1, weights=mass) for errors, mass in found])


def forest_coverage(design, n, runs, level=0.95, **options):
    """For each run, the share of new rows whose interval holds their own true effect, its mean width, and that
    share among the twentieths of the rows with the least and the greatest true effects."""
    test, results = design(1_000, TEST_SEED), []
    for seed in range(runs):
        scored = support.forest(design(n, seed), seed=seed, interval=level, **options).predict(test)
        covered = test.true_uplift.between(scored.uplift_lower, scored.uplift_upper)
        extreme = (test.true_uplift.rank(pct=True, method="first") - 0.5).abs() > 0.45
        results.append(
            (covered.mean(), (scored.uplift_upper - scored.uplift_lower).mean(), covered[extreme].mean())
        )
    return np.array(results).T


def one_leaf_runs(make, runs, **options):
    return sum(
        len(support.tree(make(seed), seed=seed, control=0, **options).segments()) == 1 for seed in range(runs)
    )
