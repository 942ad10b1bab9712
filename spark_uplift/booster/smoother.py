"""One feature's curve over its bins, as the posterior mean over every shape that it might have.

The candidates are: no curve; a line; smooth or rough curves, in the feature's value or in its rank, with or
without a jump at a value that many rows share; and one step. For a category: a value for each level, or one
level apart from the rest. Each comes in many sizes. All have Gaussian priors, so their evidence is in closed
form and nothing needs tuning.
"""

from typing import NamedTuple

import numpy as np

from spark_uplift.bins.features import Feature
from spark_uplift.bins.layout import MISSING_BIN
from spark_uplift.numerics.statistics import ratio

_N_WAVES = 14
_N_KNOTS = 30
_TAIL = 0.001
_HEAVY_SHARE = 0.25
# A shape's prior variance, in units of the noise that one fitted parameter has.
_SIZES = 4.0 ** np.arange(1, 13)
_SIZE_PRIOR = np.log(0.7 ** np.arange(len(_SIZES)) / (0.7 ** np.arange(len(_SIZES))).sum())


def _wave_variances() -> tuple[np.ndarray, np.ndarray]:
    """Prior variances [shape, wave] of waves that run from the line to the most wiggly, and their log priors."""
    order = np.arange(1.0, _N_WAVES + 1)
    bends = np.append(1, order[:-1] ** -4.0)
    profiles = np.array([order == 1, order**-6, order**-3.5, order**-2, order**-1, bends], float)
    priors = np.log([0.3, 0.15, 0.15, 0.15, 0.1, 0.15])
    return (profiles[:, None] * _SIZES[:, None]).reshape(-1, _N_WAVES), (
        priors[:, None] + _SIZE_PRIOR
    ).reshape(-1)


_VARIANCES, _WAVE_PRIOR = _wave_variances()


class Shape(NamedTuple):
    """A family's log evidence against no curve, and its posterior mean."""

    evidence: float
    curve: np.ndarray


def _waves(position: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """[bin, wave]: the line, then a cubic spline's eigenfunctions from the smoothest on."""
    position = position - np.sum(shares * position)
    position = ratio(position, np.sqrt(np.sum(shares * position**2)))
    knots = np.unique(
        position[
            np.searchsorted(np.cumsum(shares), np.linspace(0.02, 0.98, _N_KNOTS)).clip(0, len(shares) - 1)
        ]
    )
    # Beyond the rows that carry weight only the line goes on, since nothing there holds a bend in check.
    held = position.clip(*position[np.searchsorted(np.cumsum(shares), [_TAIL, 1 - _TAIL])])[:, None]
    hinges = np.maximum(held - knots, 0)
    hinges -= shares @ hinges + held * ((shares * position) @ hinges)
    mixes, strengths, _ = np.linalg.svd(hinges.T @ (shares[:, None] * hinges))
    kept = np.flatnonzero(strengths > 1e-9)[: _N_WAVES - 1]
    return np.column_stack([position, hinges @ mixes[:, kept] / np.sqrt(strengths[kept])])


def _bases(values: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    shares = counts / counts.sum()
    return [_waves(position, shares) for position in (values, np.cumsum(shares) - shares / 2)]


def bin_values(feature: Feature) -> np.ndarray:
    """The middle of each bin but the missing one, on a scale near 1. The feature is a number with two cuts or more."""
    cuts = np.array(feature.cuts, float)
    cuts[0] = cuts[0] if np.isfinite(cuts[0]) else cuts[1]  # Only the first can be infinite.
    cuts = ratio(cuts / 2 - cuts[0] / 2, np.array(cuts[-1] / 2 - cuts[0] / 2))
    edges = np.concatenate([[2 * cuts[0] - cuts[1]], cuts, [2 * cuts[-1] - cuts[-2]]])
    return (edges[:-1] + edges[1:]) / 2


def bases_of(feature: Feature, counts: np.ndarray) -> list[np.ndarray]:
    """Bases [bin, wave] in the feature's value and in its rank. A category, or a flag, has none."""
    counts = counts[MISSING_BIN + 1 : feature.n_bins]
    if feature.categorical or np.count_nonzero(counts) < 3:
        return []
    values = bin_values(feature)
    bases = _bases(values, counts)
    if counts.max() > _HEAVY_SHARE * counts.sum() and np.count_nonzero(counts) > _N_WAVES:
        # A value such as "no purchases" need not lie on the others' curve, and would take all the knots.
        heavy = np.arange(len(counts)) == counts.argmax()
        rest = _bases(values, counts * ~heavy)
        bases += [np.column_stack([heavy, waves * ~heavy[:, None]])[:, :_N_WAVES] for waves in rest]
    return [np.pad(basis, ((1, 0), (0, 0))) for basis in bases]


def _mixture(log_weights: np.ndarray) -> tuple[float, np.ndarray]:
    top = log_weights.max()
    weights = np.exp(log_weights - top)
    return top + np.log(weights.sum()), weights / weights.sum()


def _smooth(basis: np.ndarray, gradient: np.ndarray, precision: np.ndarray) -> Shape:
    n_waves = basis.shape[1]
    basis = basis - precision @ basis / precision.sum()
    gram = basis.T @ (precision[:, None] * basis)
    orthonormal = basis @ np.linalg.inv(np.linalg.cholesky(gram + 1e-6 * precision.sum() * np.eye(n_waves))).T
    z, variances = gradient @ orthonormal, _VARIANCES[:, :n_waves]
    kept = variances / (1 + variances)
    evidence, weights = _mixture(_WAVE_PRIOR + (kept @ z**2 + np.log1p(-kept).sum(axis=1)) / 2)
    return Shape(evidence, orthonormal @ (weights @ kept * z))


def _contrasts(gradient: np.ndarray, inside: np.ndarray, total: float) -> tuple[float, np.ndarray]:
    """Of several sets of bins, one differs from the rest: the evidence, and each set's expected difference."""
    information = inside * (total - inside) / total
    information[information < 1e-9 * total] = 0
    share = (information / total) ** 0.5  # Even cuts are the likelier.
    variances = 4 * _SIZES[:, None] * information / total
    kept = variances / (1 + variances)
    log_prior = _SIZE_PRIOR[:, None] + np.log(ratio(share, share.sum()) + 1e-300)
    evidence, weights = _mixture(log_prior + (kept * ratio(gradient**2, information) + np.log1p(-kept)) / 2)
    return evidence, (weights * kept).sum(axis=0) * ratio(gradient, information)


def _one_step(gradient: np.ndarray, precision: np.ndarray) -> Shape:
    evidence, steps = _contrasts(np.cumsum(gradient), np.cumsum(precision), precision.sum())
    return Shape(evidence, np.cumsum(steps[::-1])[::-1])


def _every_level(gradient: np.ndarray, precision: np.ndarray) -> Shape:
    variances = _SIZES[:, None] / precision.sum()
    kept = variances * precision / (1 + variances * precision)
    means = kept * ratio(gradient, precision)
    evidence, weights = _mixture(_SIZE_PRIOR + (means @ gradient + np.log1p(-kept).sum(axis=1)) / 2)
    return Shape(evidence, weights @ means)


def _averaged(
    shapes: list[Shape], priors: list[float], precision: np.ndarray, inclusion: float
) -> tuple[np.ndarray, float]:
    log_priors = np.log([1 - inclusion, *(inclusion * prior for prior in priors)])
    _, weights = _mixture(log_priors + np.array([0, *(shape.evidence for shape in shapes)]))
    curve = weights[1:] @ np.array([shape.curve for shape in shapes])
    return curve - precision @ curve / precision.sum(), 1 - weights[0]


def fit_curve(
    feature: Feature, bases: list[np.ndarray], gradient: np.ndarray, precision: np.ndarray, inclusion: float
) -> tuple[np.ndarray, float]:
    """A curve of mean zero, and the probability that there is one.

    Bin b alone would say gradient[b] / precision[b], with variance 1 / precision[b]. `inclusion` is the prior
    probability of a curve.
    """
    if np.count_nonzero(precision) < 2:
        return np.zeros(len(gradient)), 0.0
    gradient = gradient - precision * gradient.sum() / precision.sum()
    if not bases:
        shapes = [_every_level(gradient, precision), Shape(*_contrasts(gradient, precision, precision.sum()))]
        curve, probability = _averaged(shapes, [0.6, 0.4], precision, inclusion)
        return curve * (precision > 0), probability

    # Missing values have no place on the line: they differ from the rest, or not, on their own.
    missing = np.arange(len(gradient)) == MISSING_BIN
    present = np.where(missing, 0, precision)
    curve, probability = np.zeros(len(gradient)), 0.0
    if np.count_nonzero(present) > 1:
        within = np.where(missing, 0, gradient - present * gradient[~missing].sum() / present.sum())
        shapes = [*(_smooth(basis, within, present) for basis in bases), _one_step(within, present)]
        curve, probability = _averaged(shapes, [*[0.7 / len(bases)] * len(bases), 0.3], present, inclusion)
        curve[missing] = 0
    if precision[MISSING_BIN] > 0:
        evidence, difference = _contrasts(gradient[missing], precision[missing], precision.sum())
        _, (_, differs) = _mixture(np.log([1 - inclusion, inclusion]) + np.array([0, evidence]))
        curve += differs * difference * (missing - precision[MISSING_BIN] / precision.sum())
        probability = max(probability, differs)
    return curve, probability
