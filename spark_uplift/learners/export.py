"""From the booster's terms to the parts of a model."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from spark_uplift.adjustment.training import Adjusted
from spark_uplift.booster.curves import curve_ensemble
from spark_uplift.booster.merging import with_smooths_merged
from spark_uplift.booster.stages import bin_counts
from spark_uplift.booster.terms import Terms
from spark_uplift.learners.common import AnyModel
from spark_uplift.models.smooths import SmoothTerm
from spark_uplift.numerics.blas import one_blas_thread
from spark_uplift.trees.estimates import over_control
from spark_uplift.trees.routing import Ensemble

# The share of a part's variance that flattening its curves may lose: far less than its rows can tell.
_MOST_TOLERANCE, _TOLERANCE_ROWS = 5e-4, 300


@one_blas_thread()
def exported(
    parts: Mapping[str, Terms], adjusted: Adjusted
) -> tuple[dict[str, Ensemble], tuple[SmoothTerm, ...]]:
    """Each part's trees, and the smooths of them all."""
    features, ensembles, smooths = adjusted.intake.binner.features, {}, []
    counts = bin_counts(adjusted.typical)
    tolerance = min(_MOST_TOLERANCE, _TOLERANCE_ROWS / adjusted.source.census.n_rows)
    for part, terms in parts.items():
        terms = with_smooths_merged(terms, adjusted.typical)
        ensembles[part] = terms.ensemble(features, counts, tolerance)
        smooths += [
            SmoothTerm(
                part,
                curve_ensemble(indexes, features, counts, centres.shape[1], tolerance),
                centres.copy(),
                *rest,
            )
            for indexes, centres, *rest in terms.smooths
        ]
    return ensembles, tuple(smooths)


def with_pilot(model: AnyModel, adjusted: Adjusted) -> AnyModel:
    """The model was fitted to what the pilot left."""
    if not adjusted.pilot or not model.calibration:
        return model
    effects = Terms.mean(adjusted.pilot.models).times(over_control(np.eye(len(adjusted.shares))))
    trees, smooths = exported({"additions": effects}, adjusted)
    return replace(
        model,
        calibration=model.calibration.plus(trees["additions"], smooths).widened(adjusted.pilot.variances),
    )
