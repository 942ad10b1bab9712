"""Whether features predict the arm, which they do not when assignment is random."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from spark_uplift.bins.features import Feature
from spark_uplift.bins.layout import MISSING_BIN
from spark_uplift.experiment.sample import Sample
from spark_uplift.numerics.statistics import ratio
from spark_uplift.numerics.sums import sums_by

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


def _test(
    codes: np.ndarray, contrasts: np.ndarray, arm: np.ndarray, weights: list[np.ndarray], n_arms: int
) -> tuple[float, float]:
    """The largest standardised difference from the control, and a p-value corrected for the contrasts."""
    weight, square = sums_by(codes, contrasts.shape[1], weights, arm, n_arms).T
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


def balance_table(features: Sequence[Feature], bins: np.ndarray, sample: Sample, n_arms: int) -> pd.DataFrame:
    """One row for each feature, the least balanced first. `bins` are the sample's."""
    known = {
        name: sample.rows[name].to_numpy() for name in {"weight", "propensity"} & {*sample.rows.column_names}
    }
    weight, arm = known.get("weight", 1.0) / known.get("propensity", 1.0), sample.rows["arm"].to_numpy()
    # The second bounds the variance of a sum of rows that are not independent.
    weights = [weight * sample.copies, weight**2 * sample.copies * sample.clumps]
    tests = [_test(*_contrasts(*own), arm, weights, n_arms) for own in zip(features, bins, strict=True)]
    names = pd.Index([feature.name for feature in features], name="feature")
    table = pd.DataFrame(tests, names, ["difference", "p_value"])
    table["p_value"] = (table["p_value"] * len(table)).clip(upper=1.0)
    table["balanced"] = table["p_value"] >= CLEAR
    return table.sort_values(["p_value", "difference"], ascending=[True, False])


def follows_treatment(bins: np.ndarray, sample: Sample) -> bool:
    """Whether a column looks like another outcome, or another name for the arm.

    Such a column is constant within an arm (opened), or on one side of the outcome (spend, where there
    was no visit).
    """
    sides = sample.rows["arm"].to_numpy(), sample.rows["outcome"].to_numpy() != 0
    return any((pd.Series(bins).groupby(side).nunique() == 1).any() for side in sides)
