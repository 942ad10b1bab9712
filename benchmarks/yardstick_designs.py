"""Experiments drawn at random, from families of effects that owe nothing to the form of our models."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtr, softmax

TEST_ROWS = 5_000
MOST_VALUES = 2_000_000  # Rows times features, so that the rivals finish.


def standard(values):
    return (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-12)


def log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def some(rng, z, fewest, most):
    return z[:, rng.choice(z.shape[1], min(rng.integers(fewest, most + 1), z.shape[1]), replace=False)]


def dense(rng, z):
    z = some(rng, z, max(z.shape[1] // 2, 3), max(z.shape[1], 3))
    return standard(z @ rng.normal(size=z.shape[1]))


def gaussian_process(rng, z):
    z = some(rng, z, 2, 6)
    frequencies = rng.normal(size=(z.shape[1], 64)) / (rng.uniform(0.6, 1.4) * np.sqrt(z.shape[1]))
    waves = zip(frequencies.T, rng.uniform(0, 2 * np.pi, 64), rng.normal(size=64), strict=True)
    return sum(size * np.cos(z @ frequency + phase) for frequency, phase, size in waves)


def rule_list(rng, z):
    values, open_rows = np.zeros(len(z)), np.ones(len(z), bool)
    for _ in range(rng.integers(2, 8)):
        met = open_rows.copy()
        for column in some(rng, z, 1, 3).T:
            cut = np.quantile(column, rng.uniform(0.2, 0.8))
            met &= (column > cut) if rng.random() < 0.5 and cut < column.max() else (column <= cut)
        values[met], open_rows = rng.normal(), open_rows & ~met
    return values


def dense_index(rng, z):
    shapes = [
        lambda u: u,
        np.tanh,
        lambda u: expit(3 * u),
        lambda u: np.maximum(u, 0),
        lambda u: u + u * u / 3,
    ]
    return shapes[rng.integers(len(shapes))](dense(rng, z))


def sparse_line(rng, z):
    z = some(rng, z, 3, 12)
    return z @ rng.normal(size=z.shape[1])


def network(rng, z):
    z, bend = some(rng, z, 3, 12), np.tanh if rng.random() < 0.5 else lambda u: np.maximum(u, 0)
    for before, after in pairwise([z.shape[1], *rng.integers(4, 17, rng.integers(1, 3))]):
        z = bend(z @ rng.normal(size=(before, after)) * 1.5 / np.sqrt(before) + rng.normal(size=after) / 2)
    return z @ rng.normal(size=z.shape[1])


def polynomial(rng, z):
    z = np.clip(some(rng, z, 3, 8), -2.5, 2.5)
    terms = [z[:, rng.integers(z.shape[1], size=rng.integers(1, 4))].prod(axis=1) for _ in range(8)]
    return standard(np.column_stack(terms)) @ rng.normal(size=8)


def segments(rng, z):
    """Each row belongs, more or less sharply, to the nearest of some typical customers."""
    z = some(rng, z, 2, 8)
    centres = z[rng.integers(len(z), size=rng.integers(3, 9))]
    nearness = z @ centres.T - (centres**2).sum(axis=1) / 2
    return softmax(log_uniform(rng, 1, 8) * nearness, axis=1) @ rng.normal(size=len(centres))


def persuadables(rng, z):
    """Those near a threshold of willingness respond, as far as a second trait lets them."""
    willing, reachable = standard(sparse_line(rng, z)), standard(some(rng, z, 1, 3).sum(axis=1))
    return np.exp(-((willing - rng.normal() / 2) ** 2)) * ndtr(reachable + rng.normal() / 2)


# `levels` adds an effect for each level of a large category. In `log-linear`, the effect multiplies.
TUNING = {
    "Gaussian process": gaussian_process,
    "rule list": rule_list,
    "dense index": dense_index,
    "levels": sparse_line,
    "log-linear": sparse_line,
}
HELD_OUT = {"network": network, "polynomial": polynomial, "segments": segments, "persuadables": persuadables}
FAMILIES = TUNING | HELD_OUT


def simulated_features(rng, n_rows, n_features):
    """The table, and the correlated normal variables behind its columns."""
    loadings, shared = rng.normal(size=(rng.integers(1, 6), n_features)), rng.uniform(0.1, 0.7)
    latent = rng.normal(size=(n_rows, len(loadings))) @ (loadings / np.linalg.norm(loadings, axis=0))
    latent = np.sqrt(shared) * latent + np.sqrt(1 - shared) * rng.normal(size=latent.shape)
    marginals = [
        lambda u: u,
        ndtr,
        lambda u: np.exp(0.8 * u),
        lambda u: np.floor(np.exp(0.7 * u + 0.5)),
        lambda u: np.maximum(np.exp(u) - 1, 0),
        lambda u: 1.0 * (u > rng.normal() / 2),
    ]
    kinds = rng.choice(len(marginals), n_features, p=rng.dirichlet([4, 1, 2, 1, 0.7, 1]))
    frame = pd.DataFrame({f"x{i}": marginals[kind](latent[:, i]) for i, kind in enumerate(kinds)})
    seen = standard(frame.to_numpy()).clip(-5, 5)
    return frame, seen if rng.random() < 0.5 else np.where(kinds < 4, latent, seen)


def real_features(rng, folder: Path):
    """The covariates of a public experiment, in a random order of rows."""
    if rng.random() < 0.6:
        frame = pd.read_csv(folder / "hillstrom.csv").iloc[:, :8]
    else:
        frame = pd.read_csv(folder / "actg175.csv").loc[:, "age":"symptom"].drop(columns="zprior")
    frame = frame.iloc[rng.permutation(len(frame))].reset_index(drop=True)
    frame.columns = [f"x{i}" for i in range(frame.shape[1])]
    numbers = frame.apply(
        lambda c: c.map({v: rng.normal() for v in sorted(set(c))}) if c.dtype == object else c
    )
    return frame, standard(numbers.to_numpy(float)).clip(-5, 5)


@dataclass(frozen=True)
class Design:
    name: str
    family: str
    kind: str
    train: pd.DataFrame
    test: pd.DataFrame  # With `true_uplift`.


def draw(family, seed, data=None, n_rows=None, n_features=None):
    """With `data`, a folder that holds hillstrom.csv and actg175.csv, one design in six has real features."""
    rng = np.random.default_rng([seed, list(FAMILIES).index(family)])
    wanted, width = (
        log_uniform(rng, 500, 80_000),
        round(log_uniform(rng, 5, 200 if rng.random() < 0.4 else 40)),
    )
    real, width = rng.random() < 1 / 6 and data and not n_rows, n_features or width
    n_rows = n_rows or int(min(wanted * (4 if family == "levels" else 1), 80_000, MOST_VALUES / width))
    frame, z = real_features(rng, data) if real else simulated_features(rng, n_rows + TEST_ROWS, width)
    n_all = len(frame)
    n_rows = min(n_rows, n_all * 3 // 4) if real else n_rows

    shape = standard(FAMILIES[family](rng, z))
    ways = [gaussian_process, dense_index, rule_list, sparse_line]
    base = standard(
        sum(standard(ways[k](rng, z)) * rng.uniform(0.3, 1) for k in rng.choice(4, 2, replace=False))
    )
    if family == "levels":
        n_levels = int(min(log_uniform(rng, 30, 3000), n_rows / 20))
        sizes = np.arange(1.0, n_levels + 1) ** -rng.uniform(0, 1)
        level = rng.choice(n_levels, n_all, p=sizes / sizes.sum())
        frame["xlevel"] = np.array([f"L{k}" for k in rng.permutation(n_levels)], object)[level]
        shape = standard(rng.uniform(0, 0.7) * shape + rng.normal(size=n_levels)[level])
        base = standard(base + rng.uniform(0, 1) * rng.normal(size=n_levels)[level])
    if family == "log-linear":
        base = standard(dense(rng, z) + standard(sparse_line(rng, z))).clip(-4, 4)

    share = rng.choice([0.5, 0.5, 0.5, 0.2, 0.85])
    lean = rng.uniform(0.4, 1) * standard(base + standard(sparse_line(rng, z))) * (rng.random() < 0.35)
    treated = rng.random(n_all) < expit(logit(share) + lean).clip(0.02, 0.98)
    # The effect's spread, in units of the noise, is large enough that the rows can show some of it.
    least = np.sqrt(30 / (n_rows * share * (1 - share)))
    effect = max(log_uniform(rng, 0.1, 1), least) * (shape + rng.normal() * 0.7)
    base = base * log_uniform(rng, 0.4, 2)
    kind = rng.choice(
        ["counts", "revenue"] if family == "log-linear" else ["normal", "normal", "tails", "binary"]
    )
    if kind == "binary":
        score = logit(log_uniform(rng, 0.04, 0.5)) + np.minimum(base * 0.7, 3)
        means = expit([score, score + 2 * effect])
    elif family == "log-linear":
        means = np.exp(np.clip([0.4 * base, 0.4 * base + 0.5 * effect], -3, 3))
    else:
        means = np.array([base, base + effect])
    mean = np.where(treated, *means[::-1])
    outcomes = {
        "normal": lambda: mean + rng.normal(size=n_all),
        "tails": lambda: mean + rng.standard_t(5, n_all) * 0.7 * np.exp(0.3 * z[:, 0].clip(-3, 3)),
        "binary": lambda: 1.0 * (rng.random(n_all) < mean),
        "counts": lambda: 1.0 * rng.poisson(mean),
        "revenue": lambda: mean * (rng.random(n_all) < 0.6) / 0.6 * rng.lognormal(-0.18, 0.6, n_all),
    }
    frame = frame.assign(
        treatment=treated.astype(int), outcome=outcomes[kind](), true_uplift=means[1] - means[0]
    )
    name = f"{family}/{seed}/{n_rows}x{z.shape[1]}{'/real' if real else ''}"
    kind += "/confounded" if lean.any() else ""
    return Design(name, family, kind, frame[:n_rows], frame[n_rows:][:TEST_ROWS].reset_index(drop=True))
