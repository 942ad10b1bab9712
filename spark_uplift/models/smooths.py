"""A model's smooth terms: their place in its formula, and in its saved form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from spark_uplift.booster.radial import radial_sum
from spark_uplift.models.formula import Term, operation, sums, total
from spark_uplift.models.schema import Archive, ensemble_arrays, require
from spark_uplift.trees.routing import Ensemble


class SmoothTerm(NamedTuple):
    """Adds `loading` times Σ weight / (1 + |indexes - centre|²)⁴ to the outputs of one part of a model."""

    part: str
    indexes: Ensemble  # An output for each index.
    centres: np.ndarray  # [centre, index]
    weights: np.ndarray
    loading: np.ndarray


@operation
def radial(smooth: SmoothTerm, *indexes: np.ndarray) -> np.ndarray:
    return radial_sum(np.array(indexes), smooth.centres, smooth.weights)


def part_sums(part: str, ensemble: Ensemble, smooths: Sequence[SmoothTerm]) -> list[Term]:
    """Each output of a part: its trees and its smooths."""
    own = [(radial(one, *sums(one.indexes)), one.loading.tolist()) for one in smooths if one.part == part]
    added = [
        [term * loading[k] for term, loading in own if loading[k]] for k in range(ensemble.values.shape[1])
    ]
    return [total(trees, *more) if more else trees for trees, more in zip(sums(ensemble), added, strict=True)]


def smooth_arrays(smooths: Sequence[SmoothTerm]) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for number, (part, indexes, centres, weights, loading) in enumerate(smooths):
        own = {"part": part, "centres": centres, "weights": weights, "loading": loading}
        arrays |= {f"smooth{number}.{name}": values for name, values in own.items()}
        arrays |= ensemble_arrays(f"smooth{number}.indexes", indexes)
    return arrays


def read_smooths(saved: Archive, n_outputs: dict[str, int], prefix: str = "") -> tuple[SmoothTerm, ...]:
    """`n_outputs` has the model's parts."""
    smooths = list[SmoothTerm]()
    while saved.has(f"{(name := f'{prefix}smooth{len(smooths)}')}.part"):
        part, centres = (
            saved.array(f"{name}.part", str).item(),
            saved.array(f"{name}.centres", np.float64, None, None),
        )
        require(part in n_outputs and centres.size, name)
        smooths.append(
            SmoothTerm(
                part,
                saved.ensemble(f"{name}.indexes", centres.shape[1]),
                centres,
                saved.array(f"{name}.weights", np.float64, len(centres)),
                saved.array(f"{name}.loading", np.float64, n_outputs[part]),
            )
        )
    return tuple(smooths)
