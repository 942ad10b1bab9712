"""How a boosted score becomes an expected outcome."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Elementwise = Callable[[np.ndarray], np.ndarray]


class Link(NamedTuple):
    mean: Elementwise  # From the score.
    score: Elementwise  # From the mean.
    slope: Elementwise  # The mean's derivative in the score, from the mean.
    cumulant: Elementwise  # A row's loss is cumulant(score) - outcome * score.


LINKS = {
    "identity": Link(lambda score: score, lambda mean: mean, np.ones_like, lambda score: score**2 / 2),
    "log": Link(np.exp, np.log, lambda mean: mean, np.exp),
    "logit": Link(
        lambda score: 1 / (1 + np.exp(-score)),
        lambda mean: np.log(mean / (1 - mean)),
        lambda mean: mean * (1 - mean),
        lambda score: np.log1p(np.exp(score)),
    ),
}
