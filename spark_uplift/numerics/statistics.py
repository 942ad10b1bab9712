"""Ratios that allow an empty denominator, and Student's quantiles."""

import numpy as np
import numpy.typing as npt


def ratio(top: npt.ArrayLike, bottom: npt.ArrayLike, otherwise: npt.ArrayLike = 0.0) -> np.ndarray:
    """`otherwise` where there is nothing to divide by. A complex step from zero is still nothing."""
    top, bottom, otherwise = np.asarray(top), np.asarray(bottom), np.asarray(otherwise)
    dtype = complex if "c" in (top.dtype.kind, bottom.dtype.kind, otherwise.dtype.kind) else float
    result = np.full(np.broadcast(top, bottom, otherwise).shape, otherwise, dtype)
    return np.divide(top, bottom, out=result, where=bottom.real != 0)


def t_quantiles(level: float, freedom: npt.ArrayLike) -> np.ndarray:
    """Half-widths, in standard errors, of two-sided intervals at `level`."""
    from scipy.special import stdtrit

    # Rounding leaves a large tree few distinct values to solve for.
    distinct, which = np.unique(np.maximum(freedom, 1).round(1), return_inverse=True)
    return -stdtrit(distinct, (1 - level) / 2)[which].reshape(np.shape(freedom))
