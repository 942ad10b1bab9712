"""A smooth function of the few features that matter most, with interactions of any order."""

import numpy as np

from spark_uplift.booster.losses import directions
from spark_uplift.booster.processes import Points, Process, fit_process
from spark_uplift.booster.ridge import looked_up
from spark_uplift.booster.stages import Step
from spark_uplift.booster.terms import Smooth, Terms
from spark_uplift.numerics.statistics import ratio

_SCREENED_VALUES = 2_000_000_000  # Rows times pairs of features.
_FINE_POINTS = 1 << 17
_MOST_SCREENED = 200
_PAIR_PENALTY = 3.2  # Times the log of the features: a χ² that few pairs reach by chance.
_MOST_FEATURES, _LEAST_STRENGTH = 10, 4e-4  # As a share of the strongest's.
_MOST_BINS = 14  # A larger category's curve is too noisy to be a coordinate.
_POWER = 0.35  # From a feature's strength to its first inverse length.
_FEWEST_CENTRES, _MOST_CENTRES, _CENTRES_PER_DEVIATE = 64, 192, 6


def _paired(step: Step, way: np.ndarray) -> np.ndarray:
    """For each feature, the variance that its products with others explain, beyond what chance would."""
    strengths, features = np.zeros(len(step.layout.features)), list(step.layout.positions)[:_MOST_SCREENED]
    if len(features) < 2:
        return strengths
    precisions, residuals = step.regression(way, step.model)
    stop = min(len(precisions), _SCREENED_VALUES // len(features) ** 2)
    design = looked_up(features, [step.layout.positions[f][1] for f in features], step.rows.bins, np.float32)
    gradients, sums, weights = (precisions * residuals).astype(np.float32), 0.0, 0.0
    for first in range(0, stop, 4096):
        values = design(rows := slice(first, min(first + 4096, stop)))
        sums = sums + (values * gradients[rows]) @ values.T
        values *= values * np.sqrt(precisions[rows], dtype=np.float32)
        weights = weights + values @ values.T
    excess = np.maximum(sums**2 / np.maximum(weights, 1e-30) - _PAIR_PENALTY * np.log(len(features)) - 1, 0)
    strengths[features] = ratio(excess.sum(axis=1), precisions[:stop].sum())
    return strengths


def _coordinate(step: Step, feature: int, way: np.ndarray) -> np.ndarray:
    """An ordered feature's value or normal score, whichever its curve follows better. A category's own curve."""
    layout, curve = step.layout, step.model.curves.get(feature)
    if feature not in layout.positions:
        table = layout.standardised(feature, curve @ way)
        return table * np.sign(table[np.abs(table).argmax()])  # The same whichever arm is the control.
    positions = layout.positions[feature]
    if curve is None:
        return positions[1]
    return positions[
        np.abs(positions @ (layout.shares(feature) * layout.standardised(feature, curve @ way))).argmax()
    ]


def fit_smooth(step: Step) -> Terms:
    """A rival to the model's curves of those features, and to its products."""
    layout, ways, chosen = step.layout, directions(step.loss), []
    for way in ways:
        strengths = (step.strengths(way) + _paired(step, way)) * ~layout.clustered
        strengths[[f.categorical and f.n_bins > _MOST_BINS for f in layout.features]] = 0
        order = np.argsort(-strengths, kind="stable")[:_MOST_FEATURES]
        order = order[strengths[order] > _LEAST_STRENGTH * strengths.max()]
        chosen.append((order.tolist(), strengths[order] ** _POWER))
    replaced = {feature for features, _ in chosen for feature in features}
    model = Terms(step.model.constant, {f: c for f, c in step.model.curves.items() if f not in replaced})
    for way, (features, spreads) in zip(ways, chosen, strict=True):
        if not features:
            continue
        precisions, targets = step.regression(way, model)
        tables = [_coordinate(step, feature, way) for feature in features]
        design = looked_up(features, tables, step.rows.bins, np.float64)
        points = Points.of(design, precisions, targets, spreads)
        process = fit_process(points, spreads, _FEWEST_CENTRES)
        n_centres = int(
            np.clip(
                _CENTRES_PER_DEVIATE * max(process.fit.evidence, 0) ** 0.5,
                _FEWEST_CENTRES,
                _MOST_CENTRES,
            )
        )
        anchors = points.spread_out(n_centres)
        points = Points.of(
            design, precisions, targets, np.linalg.norm(process.directions, axis=0), _FINE_POINTS
        )
        process = Process.at(process.directions, anchors, points)
        indexes = dict(zip(features, map(np.outer, tables, process.directions.T), strict=True))
        smooth = Smooth(indexes, process.centres, process.fit.coefficients, way)
        model = Terms.total([model, Terms(process.fit.level * way, smooths=[smooth])])
    return model
