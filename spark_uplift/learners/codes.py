"""Noticing whole numbers that name things, such as postcodes, among the features that are taken as quantities."""

import re

import numpy as np

from spark_uplift.bins.features import Feature
from spark_uplift.bins.intake import Intake
from spark_uplift.bins.layout import MISSING_BIN, N_BINS
from spark_uplift.errors import listing
from spark_uplift.experiment.sample import Sample

_NAME = re.compile(r"(^|[\W_])(id|code|zip\d?|(zip|post|postal)code|sku|no|nr|number)$", re.IGNORECASE)
_FEWEST_VALUES, _FEWEST_ROWS = 8, 10
_CLEAR = 6  # Standard errors.
_ROUGH = 0.7  # Neighbouring codes differ as much as any two do, and neighbouring quantities far less.


def _is_whole(feature: Feature) -> bool:
    is_whole = feature.kind == "integer" or (
        feature.kind == "number" and all(cut.is_integer() for cut in feature.cuts)
    )
    return is_whole and not feature.categorical and len(feature.cuts) + 1 >= _FEWEST_VALUES


def _jumps_about(bins: np.ndarray, outcomes: np.ndarray, clump: float) -> bool:
    """Von Neumann's test: whether the outcome differs by bin, and nearly as much between neighbours."""
    rows, sums = np.bincount(bins, minlength=N_BINS), np.bincount(bins, outcomes, N_BINS)
    kept = (rows >= _FEWEST_ROWS) & (np.arange(N_BINS) != MISSING_BIN)
    if (n_kept := kept.sum()) < _FEWEST_VALUES:
        return False
    rows, means = rows[kept], sums[kept] / rows[kept]
    noise = clump * outcomes.var()
    spread = rows @ (means - np.average(means, weights=rows)) ** 2 / (n_kept - 1) - noise
    jumps = np.diff(means) ** 2 / (1 / rows[1:] + 1 / rows[:-1])
    # The median of a squared normal is 0.455. Unlike the mean, one step or one outlier does not move it.
    rough = np.median(jumps) / 0.455 - noise
    return (
        rough > max(_CLEAR * noise * np.sqrt(6 / n_kept), _ROUGH * spread / 2)
        and jumps.mean() - noise > _ROUGH * spread
    )


def code_notes(intake: Intake, bins: np.ndarray, sample: Sample) -> tuple[str, ...]:
    """A feature looks like a code by its name, or by how an arm's outcome runs along it. `bins` are the sample's."""
    arms, outcomes, clump = (
        sample.rows["arm"].to_numpy(),
        sample.rows["outcome"].to_numpy(),
        sample.clumps.mean(),
    )
    by_arm = [np.flatnonzero(arms == arm) for arm in range(len(intake.facts.arms))]
    codes = [
        feature.name
        for feature, own in zip(intake.features_alone().binner.features, bins, strict=False)
        if _is_whole(feature)
        if _NAME.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", feature.name))
        or any(_jumps_about(own[rows], outcomes[rows], clump) for rows in by_arm)
    ]
    note = (
        f"The whole numbers in {listing(codes, 5)} look like codes, but were taken as quantities, so that near "
        "numbers count as alike. If they name things, such as postcodes or stores, list them in categorical_cols."
    )
    return (note,) if codes else ()
