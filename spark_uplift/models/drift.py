"""How far the features and the scores of new rows have moved from those that a model was trained on."""

import operator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from spark_uplift.bins.features import Feature
from spark_uplift.bins.layout import MISSING_BIN, N_BINS, OTHER_BIN
from spark_uplift.errors import InputError
from spark_uplift.models.schema import Archive, require
from spark_uplift.models.scoring import Inputs
from spark_uplift.numerics.hashes import hash_of
from spark_uplift.report.tree_text import describe_bins
from spark_uplift.tables.table import Batch, Table

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ["column", "psi", "limit", "drifted", "moved_most", "share_before", "share_now", "importance"]
_BANDS = 10
_RARE = 0.02  # A level with a lesser share of the training rows is pooled with those never seen.
_MODERATE = 0.1  # The stability index from which a shift is usually taken to matter.
_CHANCE = 1e-3  # That noise alone passes its allowance in any row of the report.
_SCORED_ROWS = 4096  # Of a batch. More would not change the index, and scoring is the dear part.


def _counts(bins: np.ndarray) -> np.ndarray:
    return np.array([np.bincount(own, minlength=N_BINS) for own in bins])


def _score_bins(cuts: np.ndarray, effects: np.ndarray) -> np.ndarray:
    return np.array([np.searchsorted(own, values) + 1 for own, values in zip(cuts, effects.T, strict=True)])


def _score_cuts(values: np.ndarray) -> np.ndarray:
    """Just below the least, and just above each decile, so that no last digit moves a leaf's score across one."""
    deciles = np.quantile(values, np.linspace(0, 1, _BANDS + 1), method="lower")
    slack = 1e-9 * np.abs(deciles).max()
    return np.append(deciles[0] - slack, deciles[1:] + slack)


@dataclass(frozen=True, eq=False)
class Reference:
    """The distributions of some typical training rows."""

    score_cuts: np.ndarray  # [treatment, cut]
    counts: np.ndarray  # uint16 [each feature and then each treatment's effect, bin]

    def arrays(self) -> dict[str, np.ndarray]:
        return {"reference.score_cuts": self.score_cuts, "reference.counts": self.counts}

    @classmethod
    def read(cls, saved: Archive) -> Self:
        cuts = saved.array("reference.score_cuts", np.float64, saved.n_arms - 1, _BANDS + 1)
        counts = saved.array("reference.counts", np.uint16, saved.binner.n_own + len(cuts), N_BINS)
        require(counts.any(axis=1).all(), "reference.counts")
        return cls(cuts, counts)


def with_reference(model: Any, typical: np.ndarray) -> Any:
    """`typical` is the bins of training rows in a random order."""
    effects = model.effects(typical := typical[:, : np.iinfo(np.uint16).max])
    cuts = np.array(list(map(_score_cuts, effects.T)))
    counts = np.vstack([_counts(typical[: model.binner.n_own]), _counts(_score_bins(cuts, effects))])
    return replace(model, reference=Reference(cuts, counts.astype(np.uint16)))


def _count_batch(model: Any, inputs: Inputs, batch: Batch) -> np.ndarray:
    scored = bins = model.binner.bin(inputs.arrays(batch))
    if (n_rows := bins.shape[1]) > _SCORED_ROWS:
        scored = bins.take((hash_of(np.arange(_SCORED_ROWS)) % np.uint64(n_rows)).astype(np.intp), axis=1)
    scores = _counts(_score_bins(model.reference.score_cuts, model.effects(scored)))
    return np.vstack([_counts(bins[: model.binner.n_own]), scores * (n_rows / scored.shape[1])])


def _bands(feature: Feature, trained: np.ndarray) -> np.ndarray:
    """[band, bin]: the nulls, and then the common levels and the rest, or ranges of about a tenth of the rows."""
    bins, shares = np.arange(N_BINS), trained / trained.sum()
    if feature.categorical:
        band = np.where(shares >= _RARE, bins, OTHER_BIN)
    else:  # By each bin's middle, so that a dominant value has a band to itself.
        band = 1 + (_BANDS * (np.cumsum(shares) - shares / 2)).astype(int)
    band[MISSING_BIN], band[feature.n_bins :] = 0, band[feature.n_bins - 1]
    return band == np.unique(band)[:, None]


def _compare(
    feature: Feature, trained: np.ndarray, found: np.ndarray, noise: float, chance: float
) -> tuple[Any, ...]:
    from scipy.special import chdtri

    bands = _bands(feature, trained)
    counts = np.array([bands @ trained, bands @ found], float)
    bands, counts = bands[counts.any(axis=0)], counts[:, counts.any(axis=0)]
    shares = counts / counts.sum(axis=1, keepdims=True)
    # The same small share is added to both sides, so that an empty band counts for no more than the rows can show.
    terms = np.diff(shares, axis=0)[0] * np.diff(np.log(shares + noise / 2), axis=0)[0]
    limit, most = _MODERATE + noise * chdtri(max(len(bands) - 1, 1), chance), terms.argmax()
    words = describe_bins(replace(feature, has_nulls=False), bands[most])
    return feature.name, terms.sum(), limit, terms.sum() > limit, words, *shares[:, most]


def drift(table: Table, model: Any) -> "pd.DataFrame":
    import pandas as pd

    if (reference := model.reference) is None:
        raise InputError("This model was saved without its training distributions. Fit it again to get them.")
    inputs = Inputs.of(table, model, every_column=True)
    if (found := table.reduce(inputs.reads, partial(_count_batch, model, inputs), operator.add)) is None:
        return pd.DataFrame(columns=_COLUMNS)
    names = ["uplift"] if len(model.arms) == 2 else [f"arm_uplift[{arm}]" for arm in model.arms[1:]]
    scores = [
        Feature(name, name, "number", False, tuple(float(f"{cut:.3g}") for cut in cuts))
        for name, cuts in zip(names, reference.score_cuts, strict=True)
    ]
    noise = 1 / sum(model.training.rows) + 1 / int(reference.counts[0].sum()) + 1 / found[0].sum()
    rows = zip([*model.features, *scores], reference.counts.astype(float), found, strict=True)
    report = pd.DataFrame(
        [_compare(*row, noise, _CHANCE / len(found)) for row in rows], columns=_COLUMNS[:-1]
    )
    report["importance"] = [*model.training.importances, *[np.nan] * len(scores)]
    return report.sort_values("psi", ascending=False, kind="stable", ignore_index=True)
