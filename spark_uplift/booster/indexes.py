"""A function of one index: a weighted sum of all the ordered features.

Curves leave out a feature that is too weak to prove itself. Where many are, a ridge finds their sum.
"""

import numpy as np

from spark_uplift.booster.losses import directions
from spark_uplift.booster.processes import Points, fit_process
from spark_uplift.booster.ridge import Moments, Ridge, looked_up
from spark_uplift.booster.smoother import mixture
from spark_uplift.booster.stages import Step
from spark_uplift.booster.terms import Smooth, Terms

_MOST_FEATURES = 1000
_CENTRES, _TURNS = 24, 3
_BENDING_NATS = 5.0  # An index with less evidence is too uncertain to have a shape.


def _line(
    step: Step, features: list[int], precisions: np.ndarray, targets: np.ndarray
) -> tuple[float, Terms]:
    """The evidence for a ridge, and its fit: in the features' values, or in their normal scores."""
    fits, lines = list[Ridge](), []
    for tables in zip(*(step.layout.positions[feature] for feature in features), strict=True):
        fit = Moments.of(looked_up(features, tables, step.rows.bins, np.float32), precisions, targets).ridge()
        curves = zip(features, tables, fit.coefficients, strict=True)
        fits.append(fit)
        lines.append(Terms(np.array([fit.level]), {f: table[:, None] * slope for f, table, slope in curves}))
    evidence, weights = mixture(np.array([fit.evidence for fit in fits]) - np.log(2))
    return evidence, Terms.total(lines, weights)


def _bent(step: Step, features: list[int], precisions: np.ndarray, targets: np.ndarray, line: Terms) -> Terms:
    """Projection pursuit: a curve along the index, and the index again by Gauss and Newton's step."""
    for turn in range(_TURNS):
        index = line.add_up(step.rows.bins).T
        mean, spread = index.mean(), index.std()
        index = (index - mean) / spread
        points = Points.of(Points(index, precisions, targets).design, precisions, targets, np.ones(1))
        process = fit_process(points, np.ones(1), _CENTRES)
        if turn == 0:
            straight = Moments.of(points.design, *points[1:]).ridge()
            if process.fit.evidence < straight.evidence:
                return line
        if turn < _TURNS - 1:
            grid = np.linspace(index.min(), index.max(), 200)
            at = ((index[0] - grid[0]) / (grid[1] - grid[0]) + 0.5).astype(int)
            slopes = process.gradients(grid[None])[0].take(at)
            slopes = np.where(np.abs(slopes) < 1e-9, 1e-9, slopes)
            moved = index[0] + (targets - process(index)) / slopes
            _, line = _line(step, features, precisions * slopes**2, moved)
    scale = process.directions[0, 0] / spread
    centres = process.centres + (mean - line.constant[0]) * scale
    smooth = Smooth(line.times(scale).curves, centres, process.fit.coefficients, np.ones(1))
    return Terms(np.array([process.fit.level]), smooths=[smooth])


def fit_index(step: Step) -> Terms:
    """A rival to the model's curves of ordered features."""
    layout = step.layout
    features = [f for f in layout.positions if not layout.clustered[f]][:_MOST_FEATURES]
    others = {f: table for f, table in step.model.curves.items() if f not in features}
    model = Terms(step.model.constant, others)
    for way in directions(step.loss) if len(features) > 1 else ():
        precisions, targets = step.regression(way, model)
        evidence, line = _line(step, features, precisions, targets)
        if evidence > 0:
            fitted = _bent(step, features, precisions, targets, line) if evidence > _BENDING_NATS else line
            model = Terms.total([model, fitted.times(way[None])])
    return model
