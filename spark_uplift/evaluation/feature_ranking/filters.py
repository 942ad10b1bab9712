"""Each filter's score for one feature, from its sums. docs/explaining.md defines them.

The tests compare two models of the outcome: one where each arm follows the feature in its own way, and one
where the arms differ by constants. They return a score, its degrees of freedom, and a normal deviate.
"""

import math
from typing import NamedTuple

import numpy as np

from spark_uplift.bins.layout import MISSING_BIN
from spark_uplift.numerics.statistics import ratio

_RANK_TOLERANCE = 1e-11
_RAREST_RATE = 1e-6
_PRIOR_ROWS = 3  # Times the kurtosis, which for a rare outcome is the number of rows to an event.
_MOST_NEWTON_STEPS = 60


class Test(NamedTuple):
    score: float
    freedom: int
    z: float


def _tested(chi_square: float, freedom: int, score: float | None = None) -> Test:
    """The deviate is the signed root of the deviance, which holds far into the tail, plus its bias."""
    if freedom <= 0:
        return Test(0.0, 0, 0.0)
    mean_square = max(chi_square / freedom, 1e-12)
    root = math.sqrt(freedom * max(mean_square - 1 - math.log(mean_square), 0))
    z = math.copysign(root, mean_square - 1) + math.sqrt(2 / (9 * freedom))
    return Test(z if score is None else score, freedom, z)


def _solve(gram: np.ndarray, pull: np.ndarray) -> tuple[np.ndarray, int]:
    """Least squares from the normal equations, and their rank."""
    scale = ratio(np.ones(len(gram)), np.sqrt(np.maximum(gram.diagonal(), 0)))
    solution, _, rank, _ = np.linalg.lstsq(gram * np.outer(scale, scale), pull * scale, _RANK_TOLERANCE)
    return solution * scale, int(rank)


class _Interaction(NamedTuple):
    gain: float  # What it takes off the sum of squares,
    freedom: int
    explained: float  # and the same two for the whole model.
    rank: int


def _interaction(grams: np.ndarray, pulls: np.ndarray, constant: np.ndarray) -> _Interaction:
    """From each arm's normal equations in some basis. `constant` is the function 1 in that basis."""
    apart = [_solve(gram, pull) for gram, pull in zip(grams, pulls, strict=True)]
    explained = sum(solution @ pull for (solution, _), pull in zip(apart, pulls, strict=True))
    rank, shifts = sum(rank for _, rank in apart), grams[1:] @ constant
    pull = np.append(pulls.sum(axis=0), pulls[1:] @ constant)
    solution, shared_rank = _solve(
        np.block([[grams.sum(axis=0), shifts.T], [shifts, np.diag(shifts @ constant)]]), pull
    )
    return _Interaction(max(explained - solution @ pull, 0.0), rank - shared_rank, explained, rank)


def _between_bins(weights: np.ndarray, sums: np.ndarray) -> _Interaction:
    occupied = weights.any(axis=0)
    each = np.eye(occupied.sum())
    return _interaction(weights[:, occupied, None] * each, sums[:, occupied], each.diagonal())


def causal(cells: np.ndarray, outcomes: np.ndarray, inflation: float) -> Test:
    """Cochran's Q for the effect across the bins, from `cells[arm, bin, k]` and `outcomes[arm, k]`.

    Each cell has its own variance, so a feature that only moves the noise does not score. It is drawn
    towards its arm's, or else a cell with few events would pass for a precise one. Every variance
    is multiplied by `inflation`.
    """
    _, mean, second, third, fourth = (outcomes / outcomes[:, :1]).T
    spread = np.maximum(second - mean**2, 0)
    kurtosis = ratio(fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4, spread**2)
    prior = _PRIOR_ROWS * kurtosis.clip(3, 3 + outcomes[:, 0])[:, None]
    if not spread.any():
        return _tested(0, 0)
    spread = np.maximum(spread, 1e-6 * spread.max())  # An arm may have no events at all.
    rows, sums, squares = np.moveaxis(cells, -1, 0)
    within = np.maximum(squares - ratio(sums**2, rows), 0)
    variances = (within + prior * spread[:, None]) / (np.maximum(rows - 1, 0) + prior)
    found = _between_bins(rows / variances, (sums - rows * mean[:, None]) / variances)
    return _tested(found.gain / inflation, found.freedom)


def _f_test(found: _Interaction, outcomes: np.ndarray) -> Test:
    n_rows, _, squares = outcomes.sum(axis=0)[:3]
    if found.freedom <= 0 or n_rows <= found.rank or squares <= 0:
        return _tested(0, 0)
    noise = max(squares - found.explained, 1e-12 * squares) / (n_rows - found.rank)
    return _tested(found.gain / noise, found.freedom, found.gain / noise / found.freedom)


def f_of_levels(cells: np.ndarray, outcomes: np.ndarray) -> Test:
    return _f_test(_between_bins(cells[..., 0], cells[..., 1]), outcomes)


def f_of_moments(moments: np.ndarray, outcomes: np.ndarray) -> Test:
    """The basis is the powers of x where it is present, and then 1 where it is missing."""
    powers = np.arange(moments.shape[-1] // 2 + 1)
    grams = np.zeros((len(moments), len(powers) + 1, len(powers) + 1))
    grams[:, :-1, :-1] = moments[:, 0][:, powers[:, None] + powers]
    grams[:, -1, -1] = outcomes[:, 0] - moments[:, 0, 0]
    pulls = np.column_stack([moments[:, 1, powers], outcomes[:, 1] - moments[:, 1, 0]])
    return _f_test(_interaction(grams, pulls, np.append(powers == 0, 1.0)), outcomes)


def _logistic(design: np.ndarray, y: np.ndarray, rows: np.ndarray) -> tuple[float, int]:
    """The greatest log-likelihood, by Newton's method, and the design's rank."""

    def likelihood(score: np.ndarray) -> float:
        return -float(rows @ np.logaddexp(0, np.where(y, -score, score)))

    score = np.zeros(len(y))
    best, rank = likelihood(score), _solve(design.T * rows @ design, np.zeros(design.shape[1]))[1]
    for _ in range(_MOST_NEWTON_STEPS):
        rate = (1 + np.tanh(score / 2)) / 2
        step = (
            design @ _solve(design.T * (rows * rate * (1 - rate)) @ design, design.T @ (rows * (y - rate)))[0]
        )
        while (reached := likelihood(score + step)) < best and abs(step).max() > 1e-9:
            step /= 2
        score, gain, best = score + step, reached - best, reached
        if gain < 1e-9:
            break
    return best, rank


def likelihood_ratio(cells: np.ndarray, order: int | None) -> Test:
    """From `cells[2 * arm + outcome, bin, k]`. A feature with no `order` is categorical.

    A cell's rows stand at two points, which have their mean and variance. That is exact where a bin holds
    one value.
    """
    group, bins = np.nonzero(cells[..., 0])
    rows, sums, squares = cells[group, bins].T
    if order is None:
        basis = 1.0 * (bins[:, None] == np.unique(bins))
    else:
        mean = sums / rows
        variance = squares / rows - mean**2
        spread = np.sqrt(variance * (variance > 1e-10 * mean**2))
        x = np.concatenate([mean - spread, mean + spread])
        group, present, rows = np.tile(group, 2), np.tile(bins != MISSING_BIN, 2), np.tile(rows / 2, 2)
        x = (x - ratio(np.array(rows @ x), np.array(rows @ present))) * present
        x /= abs(x).max() or 1
        basis = np.column_stack([np.vander(x, order + 1) * present[:, None], ~present])
    arm, y = group // 2, group % 2
    arms = np.unique(arm)
    apart = [_logistic(basis[arm == a], y[arm == a], rows[arm == a]) for a in arms]
    shared, shared_rank = _logistic(np.column_stack([basis, arm[:, None] == arms[1:]]), y, rows)
    statistic = max(2 * (sum(likelihood for likelihood, _ in apart) - shared), 0.0)
    return _tested(statistic, sum(rank for _, rank in apart) - shared_rank, statistic)


def _divergences(method: str, counts: np.ndarray) -> np.ndarray:
    """The sum over the treatments of their divergence from the control, from `counts[outcome, arm, bin]`."""
    rows = counts.sum(axis=0)
    rates = ratio(counts[1], rows)
    p, q = rates[1:], rates[0]
    if method == "ed":
        each = 2 * (p - q) ** 2
    elif method == "chi2":
        each = (p - q) ** 2 * (1 / np.maximum(q, _RAREST_RATE) + 1 / np.maximum(1 - q, _RAREST_RATE))
    else:
        r = q.clip(_RAREST_RATE, 1 - _RAREST_RATE)
        each = sum(a * np.log(np.where(a > 0, a / b, 1)) for a, b in ((p, r), (1 - p, 1 - r))) * (p != q)
    return (each * (rows[1:] > 0) * (rows[0] > 0)).sum(axis=0)


def divergence_gain(method: str, cells: np.ndarray) -> float:
    """The bins' mean divergence less that of all rows, from `cells[arm, bin, k]` of an outcome of 0 and 1."""
    counts = np.stack([cells[..., 0] - cells[..., 1], cells[..., 1]])
    counts = np.concatenate([counts, counts.sum(axis=2, keepdims=True)], axis=2)
    # An empty count becomes 1 where the bin has that arm and that outcome, so that no rate is 0 by chance.
    smoothed = np.maximum(counts, counts.any(axis=0, keepdims=True) & counts.any(axis=1, keepdims=True))
    divergences = _divergences(method, smoothed)
    if np.count_nonzero(cells[..., 0].any(axis=0)) < 2:
        return 0.0
    return float(smoothed.sum(axis=(0, 1))[:-1] @ divergences[:-1] / cells[..., 0].sum() - divergences[-1])
