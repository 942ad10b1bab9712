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
_FARTHEST = 6.0  # Standard deviations.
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
_KEPT, _OCCAM = _VARIANCES / (1 + _VARIANCES), np.log1p(_VARIANCES)
_JITTER = 1e-6 * np.eye(_N_WAVES)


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


def positions_of(feature: Feature, counts: np.ndarray) -> np.ndarray:
    """Each bin's value and its normal score, standardised. A missing value is at the mean."""
    from scipy.special import ndtri

    shares = counts[MISSING_BIN + 1 : feature.n_bins] / counts[MISSING_BIN + 1 :].sum()
    scores = ndtri((np.cumsum(shares) - shares / 2).clip(_TAIL, 1 - _TAIL))
    positions = np.array([bin_values(feature) if len(feature.cuts) > 1 else scores, scores])
    positions -= (positions @ shares)[:, None]
    positions = ratio(positions, np.sqrt(positions**2 @ shares)[:, None]).clip(-_FARTHEST, _FARTHEST)
    return np.pad(positions, ((0, 0), (1, 0)))


def bases_of(feature: Feature, counts: np.ndarray) -> np.ndarray:
    """Bases [basis, bin, wave] in the feature's value and in its rank. A category, or a flag, has none."""
    counts = counts[MISSING_BIN + 1 : feature.n_bins]
    if feature.categorical or np.count_nonzero(counts) < 3:
        return np.empty((0, feature.n_bins, _N_WAVES))
    values = bin_values(feature)
    bases = _bases(values, counts)
    if counts.max() > _HEAVY_SHARE * counts.sum() and np.count_nonzero(counts) > _N_WAVES:
        # A value such as "no purchases" need not lie on the others' curve, and would take all the knots.
        heavy = np.arange(len(counts)) == counts.argmax()
        rest = _bases(values, counts * ~heavy)
        bases += [np.column_stack([heavy, waves * ~heavy[:, None]])[:, :_N_WAVES] for waves in rest]
    padded = np.zeros((len(bases), feature.n_bins, _N_WAVES))
    for room, basis in zip(padded, bases, strict=True):
        room[MISSING_BIN + 1 :, : basis.shape[1]] = basis
    return padded


def mixture(log_weights: np.ndarray) -> tuple[float, np.ndarray]:
    top = log_weights.max()
    weights = np.exp(log_weights - top)
    return top + np.log(weights.sum()), weights / weights.sum()


def _smooth(bases: np.ndarray, gradient: np.ndarray, precision: np.ndarray) -> Shape:
    """`gradient` sums to zero."""
    total, sums = precision.sum(), precision @ bases
    gram = (bases * precision[:, None]).transpose(0, 2, 1) @ bases - sums[:, :, None] * sums[:, None] / total
    whitening = np.linalg.inv(np.linalg.cholesky(gram + total * _JITTER))
    z, present = (whitening @ (gradient @ bases)[:, :, None])[:, :, 0], gram.diagonal(0, 1, 2) > 0
    evidence, weights = mixture(_WAVE_PRIOR + (z**2 @ _KEPT.T - present @ _OCCAM.T) / 2)
    coefficients = whitening.transpose(0, 2, 1) @ (weights @ _KEPT * z)[:, :, None]
    return Shape(evidence - np.log(len(bases)), (bases @ coefficients).sum(axis=(0, 2)))


def _contrasts(gradient: np.ndarray, inside: np.ndarray, total: float) -> tuple[float, np.ndarray]:
    """Of several sets of bins, one differs from the rest: the evidence, and each set's expected difference."""
    balance = inside / total * (1 - inside / total)
    balance[balance < 1e-9] = 0
    if not balance.any():
        return 0.0, balance
    differences, priors = gradient / np.where(balance, balance * total, np.inf), np.sqrt(balance)
    left = 1 / (1 + 4 * _SIZES[:, None] * balance)  # The share that shrinking takes off.
    logs = (1 - left) * (gradient * differences / 2) + _SIZE_PRIOR[:, None]
    weights = np.exp(logs - (top := logs.max())) * np.sqrt(left) * priors  # Even cuts are the likelier.
    return top + np.log(weights.sum() / priors.sum()), (weights * (1 - left)).sum(
        axis=0
    ) * differences / weights.sum()


def _one_step(gradient: np.ndarray, precision: np.ndarray) -> Shape:
    evidence, steps = _contrasts(np.cumsum(gradient), np.cumsum(precision), precision.sum())
    return Shape(evidence, np.cumsum(steps[::-1])[::-1])


def _every_level(gradient: np.ndarray, precision: np.ndarray) -> Shape:
    variances = _SIZES[:, None] / precision.sum()
    kept = variances * precision / (1 + variances * precision)
    means = kept * ratio(gradient, precision)
    evidence, weights = mixture(_SIZE_PRIOR + (means @ gradient + np.log1p(-kept).sum(axis=1)) / 2)
    return Shape(evidence, weights @ means)


def _averaged(
    shapes: list[Shape], priors: list[float], precision: np.ndarray, inclusion: float
) -> tuple[np.ndarray, float]:
    log_priors = np.log([1 - inclusion, *(inclusion * prior for prior in priors)])
    _, weights = mixture(log_priors + np.array([0, *(shape.evidence for shape in shapes)]))
    curve = weights[1:] @ np.array([shape.curve for shape in shapes])
    return curve - precision @ curve / precision.sum(), 1 - weights[0]


def fit_curve(
    feature: Feature, bases: np.ndarray, gradient: np.ndarray, precision: np.ndarray, inclusion: float
) -> tuple[np.ndarray, float]:
    """A curve of mean zero, and the probability that there is one.

    Bin b alone would say gradient[b] / precision[b], with variance 1 / precision[b]. `inclusion` is the prior
    probability of a curve.
    """
    if np.count_nonzero(precision) < 2:
        return np.zeros(len(gradient)), 0.0
    gradient = gradient - precision * gradient.sum() / precision.sum()
    if not len(bases):
        shapes = [_every_level(gradient, precision), Shape(*_contrasts(gradient, precision, precision.sum()))]
        curve, probability = _averaged(shapes, [0.6, 0.4], precision, inclusion)
        return curve * (precision > 0), probability

    # Missing values have no place on the line: they differ from the rest, or not, on their own.
    missing = np.arange(len(gradient)) == MISSING_BIN
    present = np.where(missing, 0, precision)
    curve, probability = np.zeros(len(gradient)), 0.0
    if np.count_nonzero(present) > 1:
        within = np.where(missing, 0, gradient - present * gradient[~missing].sum() / present.sum())
        shapes = [_smooth(bases, within, present), _one_step(within, present)]
        curve, probability = _averaged(shapes, [0.7, 0.3], present, inclusion)
        curve[missing] = 0
    if precision[MISSING_BIN] > 0:
        evidence, difference = _contrasts(gradient[missing], precision[missing], precision.sum())
        _, (_, differs) = mixture(np.log([1 - inclusion, inclusion]) + np.array([0, evidence]))
        curve += differs * difference * (missing - precision[MISSING_BIN] / precision.sum())
        probability = max(probability, differs)
    return curve, probability
