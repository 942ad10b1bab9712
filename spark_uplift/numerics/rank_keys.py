"""Scores as integers in the same order, which ranges can be cut and narrowed on exactly."""

import numpy as np

LAST_KEY = np.iinfo(np.uint64).max


def _flip_positives(bits: np.ndarray) -> np.ndarray:
    return bits ^ (~(bits >> 63) & np.iinfo(np.int64).max)


def rank_keys(scores: np.ndarray) -> np.ndarray:
    """uint64 keys that ascend as the scores descend."""
    scores = np.asarray(scores, np.float64) + 0.0  # Adding zero turns -0.0 into 0.0.
    return _flip_positives(scores.view(np.int64)).view(np.uint64)


def scores_of(keys: np.ndarray) -> np.ndarray:
    return _flip_positives(keys.view(np.int64)).view(np.float64)
