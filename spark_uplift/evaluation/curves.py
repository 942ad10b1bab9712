"""The formulas: uplift and Qini curves, their areas and group effects, as functions of sums by bin.

`sums` is (..., bins, 5), best scores first. It may be complex (see delta_method.py), so branches look at
real parts only. The five terms are the weight of all rows, then the weight and the weighted outcome of
the treated rows and of the control rows.
"""

import numpy as np

from spark_uplift.numerics.statistics import ratio

ALL, TREATED, TREATED_SUM, CONTROL, CONTROL_SUM = range(5)
PERCENTS = np.arange(101) / 100
_DECILES = np.arange(11) / 10


def _running(sums: np.ndarray) -> np.ndarray:
    """Totals from the top, beginning with zero: (5, ..., bins + 1)."""
    by_term = np.moveaxis(sums, -1, 0)
    return np.concatenate([np.zeros_like(by_term[..., :1]), np.cumsum(by_term, axis=-1)], axis=-1)


def _area(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (np.diff(x) * (y[..., 1:] + y[..., :-1])).sum(axis=-1) / 2


def _uplift(top: np.ndarray) -> np.ndarray:
    return (ratio(top[TREATED_SUM], top[TREATED]) - ratio(top[CONTROL_SUM], top[CONTROL])) * top[ALL]


def _qini(top: np.ndarray) -> np.ndarray:
    return top[TREATED_SUM] - top[CONTROL_SUM] * ratio(top[TREATED], top[CONTROL])


def _above_line(top: np.ndarray, curve: np.ndarray) -> np.ndarray:
    """The area between a curve and its chord, with the horizontal axis scaled to one."""
    return _area(ratio(top[ALL], top[ALL][..., -1:]), curve) - curve[..., -1] / 2


def _perfect_areas(total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Qini and uplift areas of scikit-uplift's perfect rankings of a binary outcome."""
    zero = np.zeros_like(total[ALL])

    def responders(weight: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
        # An adjusted sum can stray outside the range of a count.
        return np.where(outcomes.real < 0, zero, np.where(outcomes.real > weight.real, weight, outcomes))

    treated, control = responders(*total[1:3]), responders(*total[3:5])
    treated_idle, control_idle = total[TREATED] - treated, total[CONTROL] - control
    treated_yes = np.stack([treated, treated, treated, zero, zero], axis=-1)
    treated_no = np.stack([treated_idle, treated_idle, zero, zero, zero], axis=-1)
    control_yes = np.stack([control, zero, zero, control, control], axis=-1)
    control_no = np.stack([control_idle, zero, zero, control_idle, zero], axis=-1)
    last = (
        [control_yes, treated_no] if np.all(control.real > treated_idle.real) else [treated_no, control_yes]
    )
    for_qini = _running(np.stack([treated_yes, treated_no + control_no, control_yes], axis=-2))
    for_uplift = _running(np.stack([treated_yes, control_no, *last], axis=-2))
    return (
        ratio(_above_line(for_qini, _qini(for_qini)), total[TREATED]),
        ratio(_above_line(for_uplift, _uplift(for_uplift)), total[TREATED] + total[CONTROL]),
    )


def _autoc(top: np.ndarray) -> np.ndarray:
    """The integral over q of (the effect among the top q) - (the average effect).

    With doubly robust scores averaged within a bin, q times that difference is piecewise linear, so
    the integral is exact: each bin's excess is weighed by the bin's mean of -log q.
    """
    total = top[..., -1:]

    def excess(weight: int, outcomes: int) -> np.ndarray:
        return ratio(top[outcomes] - top[weight] * ratio(total[outcomes], total[weight]), total[weight])

    q = ratio(top[ALL], total[ALL])
    antiderivative = q - q * np.log(np.where(q.real == 0, 1, q))
    gains = np.diff(excess(TREATED, TREATED_SUM) - excess(CONTROL, CONTROL_SUM))
    return (gains * ratio(np.diff(antiderivative), np.diff(q))).sum(axis=-1)


def areas(sums: np.ndarray, binary: bool) -> dict[str, np.ndarray]:
    """Every one-number summary of a ranking."""
    top = _running(sums)
    total = top[..., -1]
    qini_area = ratio(_above_line(top, _qini(top)), total[TREATED])
    uplift_area = ratio(_above_line(top, _uplift(top)), total[ALL])
    perfect_qini, perfect_uplift = _perfect_areas(total) if binary else (np.ones(1)[0],) * 2
    return {
        "qini": ratio(qini_area, perfect_qini),
        "auuc": ratio(uplift_area, perfect_uplift),
        "qini_area": qini_area,
        "uplift_area": uplift_area,
        "autoc": _autoc(top),
        "criteo_auuc": ratio(_area(top[TREATED], top[TREATED_SUM]), total[TREATED] ** 2)
        - ratio(_area(top[CONTROL], top[CONTROL_SUM]), total[CONTROL] ** 2),
    }


def top_fractions(sums: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Totals of the top fractions of the weight: (terms, ..., fractions). A cut tie counts pro rata."""
    top = _running(sums)
    plain = top[ALL].real.reshape(-1, top.shape[-1])[0]
    after = np.clip(np.searchsorted(plain, fractions * plain[-1]), 1, len(plain) - 1)
    before, step = top[..., after - 1], top[..., after] - top[..., after - 1]
    return before + step * ratio(fractions * top[ALL][..., -1:] - before[ALL], step[ALL])


def _effects(part: np.ndarray, total: np.ndarray) -> np.ndarray:
    """A part that lacks an arm borrows that arm's overall mean."""
    treated = ratio(part[TREATED_SUM], part[TREATED], ratio(total[TREATED_SUM], total[TREATED]))
    return treated - ratio(part[CONTROL_SUM], part[CONTROL], ratio(total[CONTROL_SUM], total[CONTROL]))


def curves(sums: np.ndarray) -> dict[str, np.ndarray]:
    """The curves at each whole percent, per row of the population."""
    top = top_fractions(sums, PERCENTS)
    total = top[..., -1:]
    effect = _effects(top, total)
    return {
        "effect": effect,
        "uplift": effect * PERCENTS,
        "qini": effect * ratio(top[TREATED], total[TREATED]),
        "response": ratio(total[CONTROL_SUM], total[CONTROL]) + effect * PERCENTS,
        "over_random": (effect - effect[..., -1:]) * PERCENTS,
    }


def group_effects(sums: np.ndarray) -> dict[str, np.ndarray]:
    by_term = np.moveaxis(sums, -1, 0)
    return {"effect": _effects(by_term, by_term.sum(axis=-1, keepdims=True))}


def calibration(sums: np.ndarray, predicted: np.ndarray) -> dict[str, np.ndarray]:
    """The least-squares line through the bins' effects, against their mean predictions."""
    shares, effect = (
        ratio(sums[..., ALL], sums[..., ALL].sum(axis=-1, keepdims=True)),
        group_effects(sums)["effect"],
    )
    mean = (shares * predicted).sum(axis=-1)
    centred = predicted - mean[..., None]
    slope = ratio((shares * centred * effect).sum(axis=-1), (shares * centred**2).sum(axis=-1))
    return {"slope": slope, "offset": (shares * effect).sum(axis=-1) - slope * mean}


def policy_values(sums: np.ndarray) -> dict[str, np.ndarray]:
    """The gain from giving the first of two bins its offers, and the mean outcome then."""
    by_term = np.moveaxis(sums, -1, 0)
    chosen, total = by_term[..., 0], by_term.sum(axis=-1)
    gain = ratio(chosen[ALL], total[ALL]) * _effects(chosen, total)
    return {"gain": gain, "response": ratio(total[CONTROL_SUM], total[CONTROL]) + gain}


def arm_means(sums: np.ndarray) -> dict[str, np.ndarray]:
    """`sums` is (..., 2 * arms, 2): the weight and the weighted outcome of each arm, and then of the control's
    rows that each is compared with."""
    mean, control = np.split(ratio(sums[..., 1], sums[..., 0]), 2, axis=-1)
    return {"mean": mean, "effect": (mean - control) * (np.arange(mean.shape[-1]) > 0)}


def mixtures(sums: np.ndarray, mixes: np.ndarray) -> dict[str, np.ndarray]:
    """As `policy_values`, for policies that deal the arms at random in the shares `mixes[policy, arm]`."""
    arms = arm_means(sums)
    gain = arms["effect"] @ mixes.T
    return {"gain": gain, "response": arms["mean"][..., :1] + gain}


def imbalance(sums: np.ndarray) -> dict[str, np.ndarray]:
    """How far the arms' shares of each decile, and of all above it, differ. Zero under random assignment."""
    top = top_fractions(sums, _DECILES)
    gap = ratio(top[TREATED], top[TREATED][..., -1:]) - ratio(top[CONTROL], top[CONTROL][..., -1:])
    return {"gap": np.concatenate([gap[..., 2:-2], np.diff(gap)], axis=-1)}


def pooling_bound(
    sums: np.ndarray, sizes: np.ndarray, pooled: np.ndarray, largest: float, binary: bool
) -> float:
    """The most by which `qini` could change if the rows inside each pooled bin were put in order.

    `sizes` is (bins, 2): the treated and the control sums of weight times |outcome|. `largest` is the
    largest |outcome|. Inside a bin each running total stays within known ends, and so does the curve.
    """
    top = _running(sums)

    def ends(outcomes: int, size: np.ndarray) -> np.ndarray:
        return top[outcomes][:-1] + (sums[:, outcomes] + np.stack([-size, size])) / 2

    def weights(term: int) -> np.ndarray:
        return np.stack([top[term][:-1], top[term][1:]])

    means = ratio(ends(CONTROL_SUM, sizes[:, 1])[:, None], weights(CONTROL)).reshape(4, -1)
    means[:2] = np.where(top[CONTROL][:-1] > 0, means[:2], [[-largest], [largest]])
    expected = (means[:, None] * weights(TREATED)).reshape(8, -1)
    widths = sizes[:, 0] + expected.max(axis=0) - expected.min(axis=0)
    area = ratio((sums[:, ALL] * widths)[pooled].sum(), top[ALL][-1] * top[TREATED][-1])
    return float(abs(ratio(area, _perfect_areas(top[:, -1])[0]) if binary else area))
