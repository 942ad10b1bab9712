"""Estimates from a refill's sums, as both the tree and the forest need them."""

import numpy as np

from spark_uplift.bins.layout import SUM
from spark_uplift.trees.criteria import Rules, shrink_means
from spark_uplift.trees.estimates import arm_means
from spark_uplift.trees.refill import RAW_SUM
from spark_uplift.trees.routing import Trees


def baseline_sums(sums: np.ndarray) -> np.ndarray:
    """Each node's weighted sum of the baseline, over all arms."""
    return (sums[..., RAW_SUM] - sums[..., SUM]).sum(axis=-1)


def shrunk_means(trees: Trees, sums: np.ndarray, rules: Rules) -> np.ndarray:
    """CTS's estimates `[node, arm]`, each pulled towards its parent's."""
    means = arm_means(sums)
    for level in trees.by_depth()[1:]:
        estimates = means[trees.parent[level]]
        shrink_means(sums[level], estimates, rules.min_arm, rules.shrinkage)
        means[level] = estimates
    return means
