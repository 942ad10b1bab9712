"""How much less the rows tell than their number suggests, where many of them share an id."""

from typing import NamedTuple, Self

import numpy as np

from spark_uplift.experiment.sample import Sample

_OUTCOME_RANKS = 256


class IdCorrelations(NamedTuple):
    """Correlations between two rows of one id. Their product gives Moulton's factor on a variance."""

    others: float  # How many other rows share a row's id, on average.
    arm: float
    outcome: float
    features: np.ndarray

    @classmethod
    def of(cls, sample: Sample, bins: np.ndarray, n_rows: int) -> Self:
        if "id" not in sample.rows.column_names:
            return cls(0.0, 0.0, 0.0, np.zeros(len(bins)))
        unit, copies = np.unique(sample.rows["id"], return_inverse=True)[1], sample.copies.astype(float)
        sizes = np.bincount(unit, copies)
        if not (n_pairs := sizes @ (sizes - 1)):
            return cls(0.0, 0.0, 0.0, np.zeros(len(bins)))

        def correlation(codes: np.ndarray) -> float:
            centred = codes - np.average(codes, weights=copies)
            squares = copies @ centred**2
            if squares < 1e-6:
                return 0.0
            pairs = np.square(np.bincount(unit, copies * centred)).sum() - squares
            # Rounded, because the last digits depend on the order of the sample.
            return round(float(np.clip(pairs / n_pairs / (squares / copies.sum()), 0, 1)), 3)

        outcomes = sample.rows["outcome"].to_numpy()
        ranks = np.searchsorted(np.sort(outcomes), outcomes) * _OUTCOME_RANKS // len(outcomes)
        others = n_pairs / sizes.sum() * (1 if sample.whole_ids else n_rows / sizes.sum())
        # Doubled, since a baseline mostly takes away variation within ids.
        outcome = min(2 * correlation(ranks), 1.0)
        return cls(
            others, correlation(sample.rows["arm"].to_numpy()), outcome, np.array([*map(correlation, bins)])
        )

    def inflation(self, *correlations: float) -> np.ndarray:
        """For each feature, the factor on the variance of its covariance with values of these correlations."""
        return 1 + self.others * np.prod(correlations) * self.features
