"""The regressions under boosting's stages, beside their textbook forms."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from spark_uplift.booster import ridge
from spark_uplift.booster.members import rival_share
from spark_uplift.booster.processes import Points, Process, fit_process
from spark_uplift.booster.radial import basis, radial_sum, secants


def exact_posterior(kernel, precisions, targets):
    """The evidence and fitted values of a Gaussian process with a free level, averaged over the prior's sizes."""
    centring = np.eye(len(targets)) - precisions / precisions.sum()
    kernel, noise, centred = centring @ kernel @ centring.T, np.diag(1 / precisions), centring @ targets
    priors = [size * kernel / (precisions @ np.diag(kernel)) for size in ridge._SIZES[:22]]
    logs = ridge._SIZE_PRIOR[:22] + [multivariate_normal.logpdf(centred, cov=one + noise) for one in priors]
    fits = [one @ np.linalg.solve(one + noise, centred) for one in priors]
    evidence = np.logaddexp.reduce(logs) - multivariate_normal.logpdf(centred, cov=noise)
    return evidence, targets - centred + np.average(fits, 0, np.exp(logs - logs.max()))


@pytest.mark.parametrize("seed", range(4))
def test_the_ridge_is_the_exact_posterior(seed, monkeypatch):
    monkeypatch.setattr(ridge, "_CHUNK_ROWS", 16)
    random = np.random.default_rng(seed)
    x, precisions = random.normal(3, size=(6, 50)), random.uniform(0.5, 2, 50)
    y = 7 + seed * 0.2 * x.sum(axis=0) + random.normal(size=50)
    fit = ridge.Moments.of(Points(x, precisions, y).design, precisions, y).ridge()
    evidence, fitted = exact_posterior(x.T @ x, precisions, y)
    assert fit.evidence == pytest.approx(evidence, abs=1e-4)
    np.testing.assert_allclose(fit.level + fit.coefficients @ x, fitted, atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_a_process_with_a_centre_at_every_row_is_the_exact_one(seed):
    random = np.random.default_rng(seed)
    x, precisions, directions = (
        random.normal(size=(3, 40)),
        random.uniform(2, 8, 40),
        random.normal(size=(2, 3)),
    )
    y = np.sin(x[0] + x[1]) + random.normal(size=40) / 2
    process, indexes = Process.at(directions, x, Points(x, precisions, y)), directions @ x
    kernel = (1 + np.square(indexes[:, None] - indexes[:, :, None]).sum(axis=0)) ** -4.0
    evidence, fitted = exact_posterior(kernel, precisions, y)
    assert process.fit.evidence == pytest.approx(evidence, abs=1e-2)
    np.testing.assert_allclose(process(x), fitted, atol=1e-3)


@pytest.mark.parametrize("n_rows", [1, 511, 1300])
def test_secants_share_out_the_whole_change(n_rows):
    random = np.random.default_rng(n_rows)
    points, usual, centres = (
        random.normal(size=(3, n_rows)),
        random.normal(size=(3, 1)),
        random.normal(size=(9, 3)),
    )
    weights = random.normal(size=9)
    values = radial_sum(points, centres, weights)
    np.testing.assert_allclose(values, weights @ basis(points, centres), atol=1e-14)
    shared = (secants(points, usual, centres, weights) * (points - usual)).sum(axis=0)
    np.testing.assert_allclose(shared, values - radial_sum(usual, centres, weights), atol=1e-13)


def test_pooled_points_keep_the_sums_of_a_line():
    random = np.random.default_rng(0)
    rows = Points(random.normal(size=(3, 9000)), random.uniform(size=9000), random.normal(size=9000))
    pooled = Points.of(rows.design, *rows[1:], np.array([1, 0.5, 0.1]), most=500)
    assert 100 < len(pooled.targets) < 1000
    for name in ("coordinates", "targets"):
        np.testing.assert_allclose(
            getattr(pooled, name) @ pooled.precisions, getattr(rows, name) @ rows.precisions
        )


def test_a_process_turns_towards_the_index_that_matters():
    random = np.random.default_rng(0)
    x, index = random.normal(size=(8, 3000)), random.normal(size=8)
    index /= np.linalg.norm(index)
    process = fit_process(
        Points(x, np.ones(3000), np.cos(1.5 * index @ x) * 2 + random.normal(size=3000)), np.ones(8), 64
    )
    assert np.linalg.norm(process.directions @ index) > 0.8 * np.linalg.norm(process.directions)  # From 0.35.


def test_a_rival_s_share_follows_the_evidence():
    assert rival_share(0, 0) == pytest.approx(0.5)
    assert (rival_share(-60, 100), rival_share(60, 100)) == (0, 1)
    assert rival_share(-200, 1000) == pytest.approx(0.3, abs=0.01)
