"""Empirical Bayes for a few noisy estimates that may well be all the same."""

import numpy as np

_SPREADS = 2.0 ** np.arange(-2, 13)  # Variances of the true values, over the usual variance of an estimate.
_CERTAIN = 1e4  # A mean squared deviate beyond which no prior matters.


def kept_shares(estimates: np.ndarray, variances: np.ndarray, odds_alike: float) -> np.ndarray:
    """The share of each estimate's distance from their common mean that is not noise.

    The true values are all equal with prior odds `odds_alike`, and else normal with any of a wide range of spreads.
    """
    usual = np.median(variances)
    if len(estimates) < 2 or np.var(estimates) >= _CERTAIN * usual:
        return np.ones(len(estimates))
    spreads = usual * np.append(0, _SPREADS)[:, None]
    precisions = 1 / (np.maximum(variances, 1e-6 * usual) + spreads)
    means = (precisions * estimates).sum(axis=1, keepdims=True) / precisions.sum(axis=1, keepdims=True)
    # The restricted likelihood, which allows for the fitted mean.
    logs = (np.log(precisions) - precisions * (estimates - means) ** 2).sum(axis=1) - np.log(
        precisions.sum(axis=1)
    )
    weights = np.exp((logs - logs.max()) / 2) * np.append(odds_alike * len(_SPREADS), np.ones(len(_SPREADS)))
    return weights @ (spreads * precisions) / weights.sum()
