"""Floating-point sums of rows by cell."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from spark_uplift.numerics.jit import kernel

_FEW_TERMS = 8  # Each length of tuple is compiled apart, with its loop unrolled.
_FEW_CELLS = 256
_COPIES = 4  # Of a few cells' sums, so that a dominant cell is not one long chain of dependent additions.


@kernel
def _add_rows(cell: Any, group: Any, weight: Any, terms: Any, sums: np.ndarray) -> None:
    """`sums` is [copy, cell, group, term]. The tests for None are settled when the kernel is compiled."""
    last_copy, n_terms = len(sums) - 1, len(terms)
    for row in range(len(cell)):
        own = sums[np.uint64(row & last_copy), cell[row], 0 if group is None else group[row]]
        if weight is None:
            for term in range(n_terms):
                own[term] += terms[term][row]
        else:
            own[0] += weight[row]
            for term in range(n_terms):
                own[term + 1] += weight[row] * terms[term][row]


def _read_only(values: np.ndarray) -> np.ndarray:
    """One type for every array of floats, so that they can share a tuple and a compiled kernel."""
    view = np.ascontiguousarray(values, np.float64).view()
    view.flags.writeable = False
    return view


def _unsigned(index: np.ndarray) -> np.ndarray:
    return index if index.dtype == np.uint8 else index.astype(np.uint32, copy=False)


def addable(values: np.ndarray, largest: float, n_rows: int) -> np.ndarray:
    """Rounded so that any sum of `n_rows` values up to `largest` is exact, and so the same in any order."""
    unit = math.ldexp(1.0, max(math.frexp(largest * n_rows)[1] - 52, -1000))
    return np.rint(values / unit) * unit


def sums_by(
    cell: np.ndarray,
    n_cells: int,
    terms: np.ndarray | Sequence[np.ndarray],
    group: np.ndarray | None = None,
    n_groups: int = 1,
    weight: np.ndarray | None = None,
) -> np.ndarray:
    """The sums of `terms[term][row]`, as `[cell, term]`, or with `group` as `[cell, group, term]`.

    With `weight`, the terms are weighted and the sum of the weights comes before them.
    Nothing checks that the cells and groups are in range.
    """
    n_copies = _COPIES if max(n_cells, n_groups) <= _FEW_CELLS else 1
    sums = np.zeros((n_copies, n_cells, n_groups, len(terms) + (weight is not None)))
    _add_rows(
        _unsigned(cell),
        None if group is None else _unsigned(group),
        None if weight is None else _read_only(weight),
        tuple(map(_read_only, terms)) if len(terms) <= _FEW_TERMS else _read_only(np.asarray(terms)),
        sums,
    )
    total = sums.sum(axis=0) if n_copies > 1 else sums[0]
    return total[:, 0] if group is None else total
