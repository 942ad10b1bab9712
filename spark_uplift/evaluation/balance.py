"""Whether features predict the arm, which they do not when assignment is random. It needs no Spark."""

import math

import numpy as np
import pandas as pd

from spark_uplift.bins.features import Feature
from spark_uplift.bins.layout import MISSING_BIN
from spark_uplift.evaluation.curves import ratio

CLEAR = 0.001  # A p-value below this, after correcting for all the features, is taken as imbalance.
_FEWEST_EXPECTED = 10  # Rows of an arm on the rarer side of a contrast, for the normal approximation.


def _contrasts(feature: Feature, bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's code, and contrasts over the codes.

    A category has one for each level. A number has one for each tenth and for missing, a slope and a bend.
    """
    if feature.categorical:
        return bins, np.eye(feature.n_bins)
    missing = bins == MISSING_BIN
    present = np.sort(bins[~missing], kind="stable")
    cuts = np.unique(present[np.arange(1, 10) * len(present) // 10]) if len(present) else present
    # A value on a cut gets a code of its own, so that a common value does not swallow the rest.
    codes = np.searchsorted(cuts, bins, "left") + np.searchsorted(cuts, bins, "right")
    n_codes = 2 * len(cuts) + 2
    codes[missing] = n_codes - 1
    shares = np.bincount(codes, minlength=n_codes)[:-1] / max(len(present), 1)
    slope = np.append(np.cumsum(shares) - shares / 2 - 0.5, 0)
    return codes, np.vstack([np.eye(n_codes), slope, slope**2])


def _test(codes: np.ndarray, contrasts: np.ndarray, rows: pd.DataFrame, n_arms: int) -> tuple[float, float]:
    """The largest standardised difference from the control, and a p-value corrected for the contrasts."""
    cell, shape = rows["arm"].to_numpy() * contrasts.shape[1] + codes, (n_arms, contrasts.shape[1])
    weight, square = (
        np.bincount(cell, rows[name], math.prod(shape)).reshape(shape) for name in ("weight", "square")
    )
    totals = weight.sum(axis=1, keepdims=True)
    shares, square = ratio(weight, totals), ratio(square, totals**2)
    pooled = weight.sum(axis=0) / weight.sum()
    centred = contrasts - (contrasts @ pooled)[:, None]
    spread = centred**2 @ pooled
    inverse_size = square.sum(axis=1, keepdims=True)
    # The observed variance serves uneven weights; the expected one, a level that an arm happens to lack.
    variance = np.maximum(square @ (centred**2).T, inverse_size * spread)
    gaps = (shares[1:] - shares[0]) @ contrasts.T
    rarer = ratio(spread**2, centred**4 @ pooled)
    testable = (rarer >= _FEWEST_EXPECTED * np.maximum(inverse_size[1:], inverse_size[0])) & (spread > 1e-12)
    testable &= (totals[1:] > 0) & (totals[0] > 0)
    if not testable.any():
        return 0.0, 1.0
    z = np.sqrt(ratio(gaps**2, variance[1:] + variance[0])[testable].max())
    standardised = ratio(gaps, np.sqrt(spread))[testable]
    return float(np.abs(standardised).max()), min(1.0, testable.sum() * math.erfc(z / math.sqrt(2)))


def balance_table(bins: dict[Feature, np.ndarray], rows: pd.DataFrame, n_arms: int) -> pd.DataFrame:
    """One row per feature, the least balanced first. `bins` and `rows` are as in sampling.Sample."""
    tests = [_test(*_contrasts(feature, own), rows, n_arms) for feature, own in bins.items()]
    names = pd.Index([feature.name for feature in bins], name="feature")
    table = pd.DataFrame(tests, names, ["difference", "p_value"])
    table["p_value"] = (table["p_value"] * len(table)).clip(upper=1.0)
    table["balanced"] = table["p_value"] >= CLEAR
    return table.sort_values(["p_value", "difference"], ascending=[True, False])


def follows_treatment(bins: np.ndarray, rows: pd.DataFrame) -> bool:
    """Whether a column looks like another outcome, or another name for the arm.

    Such a column is constant within an arm (opened), or on one side of the outcome (spend, where there
    was no visit).
    """
    return any((pd.Series(bins).groupby(rows[by]).nunique() == 1).any() for by in ("arm", "responded"))
