"""A model's scores as arithmetic on its ensembles' sums. Prediction, SQL and explanation all read it.

Operators and numpy's functions, applied to a Term, give another Term. So a formula is written as if on
arrays. To be exported, a function needs its SQL in `sql.arithmetic`; to be explained, its multipliers in
`contributions`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce, wraps
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from spark_uplift.trees.routing import Ensemble

_ROWS_AT_ONCE = 16_384  # So that the terms' values stay in the CPU's cache.


class Term(NDArrayOperatorsMixin):
    """A value for each row: a function of other terms and of constants."""

    __hash__ = object.__hash__

    def __init__(self, function: Any, *arguments: Any) -> None:
        self.function, self.arguments = function, arguments
        self.inputs = [argument for argument in arguments if isinstance(argument, Term)]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *arguments: Any, **options: Any) -> Any:
        return Term(ufunc, *arguments) if method == "__call__" and not options else NotImplemented

    def given(self, known: Mapping["Term", Any]) -> list[Any]:
        """The arguments, with each term replaced by what is known of it."""
        return [known[argument] if isinstance(argument, Term) else argument for argument in self.arguments]


BINS = Term(None)  # [feature, row]: where every formula starts.


def operation(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a function of arrays take terms too."""

    @wraps(function)
    def deferred(*arguments: Any) -> Any:
        term = Term(deferred, *arguments)
        return term if term.inputs else function(*arguments)

    return deferred


@operation
def add_up(ensemble: Ensemble, bins: np.ndarray) -> np.ndarray:
    return ensemble.add_up(bins)


@operation
def output(matrix: np.ndarray, position: int) -> np.ndarray:
    return matrix[:, position]


def sums(ensemble: Ensemble) -> list[Term]:
    """Each of the ensemble's outputs, summed over its trees."""
    matrix = add_up(ensemble, BINS)
    return [output(matrix, position) for position in range(ensemble.values.shape[1])]


# These take any number of values, so that a formula for a hundred arms is no deeper than one for two.
@operation
def total(*values: Any) -> np.ndarray:
    return reduce(np.add, values)


@operation
def greatest(*values: Any) -> np.ndarray:
    return reduce(np.maximum, values)


@operation
def least(*values: Any) -> np.ndarray:
    return reduce(np.minimum, values)


@operation
def clipped(value: np.ndarray, lowest: float, highest: float) -> np.ndarray:
    return np.clip(value, lowest, highest)


@operation
def argmax(*values: Any) -> np.ndarray:
    """Among equals the first wins."""
    top, position = values[0], np.zeros(np.shape(values[-1]), np.int32)
    for candidate, value in enumerate(values[1:], 1):
        top, position = np.maximum(top, value), np.maximum(position, (value > top) * np.int32(candidate))
    return position


@operation
def choose(position: np.ndarray, *values: np.ndarray) -> np.ndarray:
    return np.take_along_axis(np.stack(values), position[None], axis=0)[0] if len(values) > 1 else values[0]


def ordered(results: Iterable[Term], known: Iterable[Term] = (BINS,)) -> list[Term]:
    """The terms that lead from the known ones to the results, each once and after its inputs."""
    seen, order = set(known), []

    def visit(term: Term) -> None:
        if term not in seen:
            seen.add(term)
            for earlier in term.inputs:
                visit(earlier)
            order.append(term)

    for result in results:
        visit(result)
    return order


def evaluate(results: Sequence[Term], known: Mapping[Term, Any]) -> dict[Term, Any]:
    """The values of the results and of the known terms. Any other is dropped after its last use."""
    values, terms, kept = dict(known), ordered(results, known), {*results, *known}
    last_user = {earlier: term for term in terms for earlier in term.inputs if earlier not in kept}
    for term in terms:
        values[term] = term.function(*term.given(values))
        for earlier in term.inputs:
            if last_user.get(earlier) is term:
                values.pop(earlier, None)
    return values


def ensembles(results: Iterable[Term]) -> dict[Term, Ensemble]:
    """Those that the results depend on, by the term that adds each one up."""
    return {term: term.arguments[0] for term in ordered(results) if term.function is add_up}


def possible_level(control: Any, effects: Sequence[Any], limits: tuple[float, float]) -> Any:
    """Keeps outcomes within their limits by moving the level rather than the effects, which are the better known."""
    return least(greatest(control, limits[0] - least(0, *effects)), limits[1] - greatest(0, *effects))


class Column(NamedTuple):
    """A column that scoring adds."""

    terms: Sequence[Term]  # One, or one for each key.
    keys: tuple[str, ...] = ()  # If set, the column is a map.
    labels: tuple[str, ...] = ()  # If set, the term is a position among these, and the column is text.
    integer: bool = False

    def empty(self, n_rows: int) -> np.ndarray:
        return np.empty((len(self.terms), n_rows), np.int32 if self.integer or self.labels else np.float64)


class Formula(NamedTuple):
    effects: Sequence[Term]  # By treatment.
    best: Term  # The position among them of the effect that is the row's uplift.
    columns: dict[str, Column]

    @classmethod
    def of(
        cls,
        arms: tuple[str, ...],
        limits: tuple[float, float] | None,
        control: Term,
        effects: Sequence[Term],
        intervals: Sequence[tuple[Term, Term]] = (),
        tried: Sequence[Term] = (),
        higher_is_better: bool = True,
        **others: Column,
    ) -> Self:
        """From the outcome without treatment, and for each treatment its effect, its interval, and 0 if the row
        had no chance of it. That needs `limits`, the outcome's."""
        uplift = (greatest if higher_is_better else least)(*effects)
        ranked = [effect if higher_is_better else -effect for effect in effects]
        if tried and limits:
            penalty = 4 * (limits[1] - limits[0])  # More than any two effects can differ by.
            ranked = [benefit + (flag - 1) * penalty for benefit, flag in zip(ranked, tried, strict=True)]
            others |= {"arm_tried": Column(tried, keys=arms[1:])}
        best = argmax(*ranked)
        if not higher_is_better:  # Always 1. A column, unlike its metadata, survives any file or join.
            others |= {"lower_is_better": Column([clipped(best, 1, 1)], integer=True)}
        control = possible_level(control, effects, limits) if limits else control
        outcomes = [control, *(control + effect for effect in effects)]
        columns = {
            "uplift": Column([choose(best, *effects) if tried else uplift]),
            "best_arm": Column([argmax(0, *ranked)], labels=arms),
            "arm_uplift": Column(effects, keys=arms[1:]),
            "arm_outcome": Column([clipped(one, *limits) if limits else one for one in outcomes], keys=arms),
            **others,
        }
        for name, ends in zip(("uplift_lower", "uplift_upper"), zip(*intervals, strict=True), strict=False):
            columns[name] = Column([choose(best, *ends)])
        return cls(effects, best, columns)

    @property
    def results(self) -> list[Term]:
        return [term for column in self.columns.values() for term in column.terms]

    def score(self, bins: np.ndarray) -> dict[str, np.ndarray]:
        """Each column's values. A map is a matrix [row, key], and text is a position among its labels."""
        scores = {name: column.empty(bins.shape[1]) for name, column in self.columns.items()}
        for start in range(0, bins.shape[1], _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            values = evaluate(self.results, {BINS: np.ascontiguousarray(bins[:, rows])})
            for name, column in self.columns.items():
                for out, term in zip(scores[name], column.terms, strict=True):
                    out[rows] = values[term]
        return {name: array.T if self.columns[name].keys else array[0] for name, array in scores.items()}
