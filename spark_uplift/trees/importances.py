"""How much the predictions of some trees depend on each feature."""

from collections.abc import Callable

import numpy as np

from spark_uplift.numerics.threads import in_parallel
from spark_uplift.trees.routing import Trees, used_features

_PROBE_BUDGET = 30_000_000  # Rows times features times trees.


def swap_changes(
    predict: Callable[[np.ndarray], np.ndarray], forests: list[Trees], bins: np.ndarray
) -> np.ndarray:
    """For each feature, how much predictions change when it is swapped between rows: its total Sobol index.

    `forests` are the trees behind `predict`, and the rows must be in a random order.
    """
    used = used_features(forests)
    bins = bins[:, : max(_PROBE_BUDGET // (len(used) * (sum(map(len, forests)) + 20) + 1), 200)].copy()
    usual = predict(bins)

    def change(feature: int) -> float:
        swapped = bins.copy()
        swapped[feature] = np.roll(bins[feature], 1)
        return float(np.mean((predict(swapped) - usual) ** 2))

    changes = np.zeros(len(bins))
    changes[used] = list(in_parallel(change, list(used)))
    return changes
