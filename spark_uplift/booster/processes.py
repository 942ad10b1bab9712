"""Gaussian process regression on a few coordinates, through a basis at some of the rows."""

from typing import NamedTuple, Self

import numpy as np

from spark_uplift.booster.radial import basis, radial_sum, secants
from spark_uplift.booster.ridge import Design, Moments, Ridge
from spark_uplift.numerics.statistics import ratio
from spark_uplift.numerics.sums import sums_by

_MOST_POINTS = 4096
_CHUNK_ROWS = 1 << 17
_SLOPED_POINTS = 600
_JITTER = 1e-7
_FIRST_SCALE, _SCALE_STEP, _STEP_NATS = 0.4, 1.5, 0.3  # Of the inverse length, and what a step must gain.
_MOST_TURNS, _TURN_NATS = 4, 0.1  # What a turn must gain for each coordinate.
# The gradients are noisy, so their outer product is drawn towards its diagonal and its spectrum is flattened.
_DIAGONAL, _POWER, _LEAST_EIGENVALUE = 0.05, 0.3, 0.003


class Points(NamedTuple):
    """A regression that is small enough to fit many times. Each point is a row, or the mean of near rows."""

    coordinates: np.ndarray  # [coordinate, point]
    precisions: np.ndarray
    targets: np.ndarray

    @classmethod
    def of(
        cls,
        design: Design,
        precisions: np.ndarray,
        targets: np.ndarray,
        spreads: np.ndarray,
        most: int = _MOST_POINTS,
    ) -> Self:
        """The coordinates are standardised. Those with larger `spreads` are cut more finely."""
        if len(targets) <= most:
            return cls(design(slice(None)), precisions, targets)
        levels, sums = np.ones(len(spreads), int), np.zeros(1)
        while levels.prod() < most and levels.max() < 256:
            levels[np.argmax(spreads / (levels + 0.5))] += 1
        for first in range(0, len(targets), _CHUNK_ROWS):
            coordinates = design(rows := slice(first, first + _CHUNK_ROWS))
            cell = np.zeros(coordinates.shape[1], np.uint32)
            for values, count in zip(coordinates, levels.tolist(), strict=True):
                cell *= np.uint32(count)
                cell += (
                    (values * (count / (2.5 + np.log(count))) + count / 2)
                    .clip(0, count - 1)
                    .astype(np.uint32)
                )
            sums = sums + sums_by(
                cell, levels.prod(), np.vstack([targets[rows], coordinates]), weight=precisions[rows]
            )
        sums = sums[sums[:, 0] > 0].T
        return cls(sums[2:] / sums[0], sums[0], sums[1] / sums[0])

    def design(self, rows: slice) -> np.ndarray:
        return self.coordinates[:, rows].copy()

    def spread_out(self, count: int) -> np.ndarray:
        """Coordinates of up to `count` distinct points, evenly along an oblique line, whatever their order."""
        along = np.sqrt(np.arange(len(self.coordinates)) + np.pi) @ self.coordinates
        _, first, which = np.unique(along.round(9), return_index=True, return_inverse=True)
        ends = np.cumsum(np.bincount(which, self.precisions) ** 0.5)
        drawn = np.searchsorted(ends, ends[-1] * (np.arange(count) + 0.5) / count)
        return self.coordinates[:, first[np.unique(drawn)]]


class Process(NamedTuple):
    """The posterior mean, as a function of the indexes `directions @ coordinates`."""

    directions: np.ndarray
    centres: np.ndarray
    fit: Ridge

    @classmethod
    def at(cls, directions: np.ndarray, anchors: np.ndarray, points: Points) -> Self:
        """Nyström's approximation, with centres at the coordinates `anchors`."""
        centres, indexes = (directions @ anchors).T, directions @ points.coordinates
        root = np.linalg.cholesky(basis(centres.T, centres) + _JITTER * np.eye(len(centres)))
        moments = Moments.of(lambda rows: basis(indexes[:, rows], centres), *points[1:])
        return cls(directions, centres, moments.ridge(np.linalg.inv(root).T))

    def __call__(self, coordinates: np.ndarray) -> np.ndarray:
        return self.fit.level + radial_sum(self.directions @ coordinates, self.centres, self.fit.coefficients)

    def gradients(self, coordinates: np.ndarray) -> np.ndarray:
        indexes = self.directions @ coordinates
        return self.directions.T @ secants(indexes, indexes, self.centres, self.fit.coefficients)


def rescaled(process: Process, anchors: np.ndarray, points: Points, most_steps: int) -> Process:
    """With the length scale that has the most evidence, among those a few steps away."""
    for factor in (_SCALE_STEP, 1 / _SCALE_STEP):
        start = process
        for _ in range(most_steps):
            other = Process.at(factor * process.directions, anchors, points)
            if other.fit.evidence <= process.fit.evidence + _STEP_NATS:
                break
            process = other
        if process is not start:
            break
    return process


def _turned(process: Process, points: Points) -> np.ndarray:
    """Directions from the mean outer product of the gradients: those along which the function changes."""
    some = points.spread_out(_SLOPED_POINTS)
    gradients = process.gradients(some)
    outer = gradients @ gradients.T
    outer = outer * (1 - _DIAGONAL) + _DIAGONAL * np.diag(np.diag(outer))
    values, vectors = np.linalg.eigh(outer)
    kept = values > _LEAST_EIGENVALUE * values[-1]
    directions = (vectors[:, kept] * values[kept] ** _POWER).T
    spread = [(own @ some).var(axis=1).sum() for own in (process.directions, directions)]
    return directions * np.sqrt(ratio(*spread))


def fit_process(points: Points, spreads: np.ndarray, n_centres: int) -> Process:
    """Learn the directions and length scale. `spreads` is a first guess at each coordinate's inverse length."""
    anchors = points.spread_out(n_centres)
    process = Process.at(np.diag(spreads * _FIRST_SCALE / np.linalg.norm(spreads)), anchors, points)
    process = rescaled(process, anchors, points, 3)
    for _ in range(_MOST_TURNS if len(spreads) > 1 and process.fit.coefficients.any() else 0):
        other = Process.at(_turned(process, points), anchors, points)
        if other.fit.evidence < process.fit.evidence + _TURN_NATS * len(spreads):
            break
        process = other
    return rescaled(process, anchors, points, 1)
