"""Ranking features by how much the effect varies with them."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_uplift.bins.cuts import learn_bins
from spark_uplift.bins.features import Feature, InputColumn, feature_values
from spark_uplift.bins.intake import Intake
from spark_uplift.bins.layout import N_BINS
from spark_uplift.errors import SOURCE_CHANGED, InputError, listing, suggestion
from spark_uplift.evaluation.balance import balance_table
from spark_uplift.evaluation.feature_ranking import filters
from spark_uplift.evaluation.feature_ranking.adjusted import causal_tests
from spark_uplift.evaluation.feature_ranking.moments import Summer, Sums
from spark_uplift.experiment.sample import Sample, draw_sample
from spark_uplift.experiment.scan import Experiment, scan
from spark_uplift.learners.fit import fit
from spark_uplift.settings import ForestSettings, Settings, TreeSettings, checked_value
from spark_uplift.tables.frames import as_table

METHODS = ("causal", "f", "lr", "kl", "ed", "chi2", "forest")
OPTIONS = {
    "causal": ("adjust_cols", "id_col", "weight_col", "propensity_col", "randomized", "adjust", "seed")
}
_DIVERGENCES = ("kl", "ed", "chi2")
_BALANCE_BINS, _IMBALANCE = 64, 1e-5
_MOST_SUM_BYTES = 256 << 20


def _cuts(values: pa.Array, copies: np.ndarray, n_bins: int, plain: bool) -> tuple[Any, ...]:
    """Cuts that depend on the order of the values alone. The divergences are defined on `plain` quantiles."""
    present = ~values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    distinct, ranks = np.unique(values.filter(pa.array(present)).to_numpy(), return_inverse=True)
    counts = np.bincount(ranks, copies[present])
    if plain and len(distinct) > n_bins:
        ends = np.cumsum(counts)
        reached = np.searchsorted(ends, (ends[-1] - 1) * np.arange(1, n_bins) // n_bins, "right")
        # A common greatest value keeps a bin of its own.
        return tuple(distinct[np.unique(reached.clip(max=len(distinct) - 2))].tolist())
    # A model's cuts would move to round numbers, so they are learned on the ranks.
    binner = learn_bins(
        [InputColumn("rank", "integer")], [pa.array(np.arange(len(distinct)))], counts, n_bins
    )
    return tuple(distinct[list(binner.features[0].cuts)].tolist())


class Filter:
    """A filter's steps, apart from where the rows are."""

    def __init__(self, method: str, n_bins: int, order: int, facts: Experiment) -> None:
        self._method, self._n_bins, self._order, self._facts = method, n_bins, order, facts
        self._columns = tuple(InputColumn(*column) for column in facts.columns)
        self.binned_columns = [
            i for i, column in enumerate(self._columns) if column.categorical or method != "f"
        ]

    def _features(
        self, column: InputColumn, values: pa.ChunkedArray, copies: np.ndarray
    ) -> Sequence[Feature]:
        if column.categorical:
            return learn_bins([column], [values], copies, min(self._n_bins + 1, N_BINS - 1)).features
        n_bins = N_BINS - 1 if self._method == "lr" else self._n_bins
        return [
            Feature(
                name,
                column.name,
                column.kind,
                False,
                _cuts(own, copies, n_bins, self._method in _DIVERGENCES),
            )
            for name, own in zip(column.feature_names, feature_values([column], [values]), strict=True)
        ]

    def summer(self, sample: Sample | None) -> Summer:
        """It needs a sample if there are `binned_columns`."""
        binned: dict[int, Feature] = {}
        starts = np.cumsum([0, *(column.width for column in self._columns)]).tolist()
        if sample is not None:
            for i in self.binned_columns:
                features = self._features(self._columns[i], sample.rows[i], sample.copies)
                binned |= dict(enumerate(features, starts[i]))
        facts = self._facts
        mean = float(facts.shares @ facts.mean_outcomes)
        centre = 0.0 if facts.binary else min(max(mean, facts.lowest), facts.highest)
        summer = Summer(self._columns, binned, len(facts.arms), centre, self._order, self._method == "lr")
        if 8 * prod(summer.bin_shape) > _MOST_SUM_BYTES:
            raise InputError(
                f"{len(binned):,} features with {len(facts.arms)} arms are too many for method="
                f"{self._method!r} at once. Rank them in several groups: the scores are the same."
            )
        return summer

    def _scores(self, summer: Summer, sums: Sums, names: list[str]) -> Iterator[Any]:
        cells, moments = iter(sums.by_bin), iter(sums.moments.sums)
        for position, name in enumerate(names):
            feature = summer.binned.get(position)
            own = next(moments if feature is None else cells)
            if not np.isfinite(own).all():
                raise InputError(
                    f"Column {name!r} is too large to take powers of. Rescale it, or use method='causal'."
                )
            if feature is None:
                yield filters.f_of_moments(own, sums.outcomes)
            elif self._method == "lr":
                yield filters.likelihood_ratio(own, None if feature.categorical else self._order)
            elif self._method in _DIVERGENCES:
                yield {"score": filters.divergence_gain(self._method, own)}
            else:
                yield filters.f_of_levels(own, sums.outcomes)

    def ranking(self, summer: Summer, sums: Sums | None) -> pd.DataFrame:
        names = [name for column in self._columns for name in column.feature_names]
        if sums is None or not sums.outcomes[:, 0].all():
            raise InputError(SOURCE_CHANGED)
        return _best_first(dict(zip(names, self._scores(summer, sums, names), strict=True)))


def _best_first(scores: Mapping[str, Any]) -> pd.DataFrame:
    table = pd.DataFrame(list(scores.values()))
    table.insert(0, "feature", list(scores))
    # Sums of floats depend on the order of the rows in their last digits, which must not break ties.
    keys = [-float(f"{score:.8g}") for score in table["score"]]
    return table.iloc[np.argsort(keys, kind="stable")].reset_index(drop=True)


def _require_balance(facts: Experiment, sample: Sample, method: str) -> None:
    """These filters compare the arms as they are, and would rank a confounder as if the effect varied with it."""
    intake, bins = Intake.learn(facts, sample, _BALANCE_BINS, 0)
    balance = balance_table(intake.binner.features, bins, sample, len(facts.arms))
    if uneven := balance.index[balance["p_value"] < _IMBALANCE].tolist():
        raise InputError(
            f"method={method!r} needs randomized arms, but they differ in {listing(uneven, 5)}. Use "
            "method='causal', which corrects for that, or set adjust to false to compare them as they are."
        )


def _by_filter(df: Any, settings: Settings, method: str, n_bins: int, order: int) -> pd.DataFrame:
    table = as_table(df, settings.column_roles)
    facts = scan(table, settings)
    if method in (*_DIVERGENCES, "lr") and not facts.binary:
        raise InputError(
            f"method={method!r} needs an outcome of 0 and 1, but column {settings.outcome_col!r} runs "
            f"from {facts.lowest:g} to {facts.highest:g}. Use 'causal', 'f' or 'forest'."
        )
    steps = Filter(method, n_bins, order, facts)
    sample = draw_sample(table, facts) if steps.binned_columns or settings.adjust else None
    if sample and settings.adjust:
        _require_balance(facts, sample, method)
    summer = steps.summer(sample)
    return steps.ranking(summer, table.reduce(facts.reads, summer, Sums.plus))


def checked_method(method: str, n_bins: int, order: int, options: dict[str, Any]) -> str:
    """The method's own name, once its options have been checked."""
    name = checked_value("method", method, str, (), None).lower()
    name = checked_value("method", name, str, METHODS, None)
    checked_value("n_bins", n_bins, int, (), (2, N_BINS - 1))
    checked_value("order", order, int, (), (1, 3))
    for option in options:
        if option not in (known := ForestSettings.__dataclass_fields__):
            hint = suggestion(option, ["method", "n_bins", "order", *known])
            raise InputError(f"rank_features has no parameter {option!r}. {hint}")
        if name != "forest" and option not in OPTIONS.get(name, ("adjust",)):
            other = "causal" if option in OPTIONS["causal"] else "forest"
            raise InputError(
                f"method={name!r} does not take {option}. Leave it out, or use method={other!r}."
            )
    return name


def rank_features(
    df: Any,
    feature_cols: list[str],
    treatment_col: str = Settings.treatment_col,
    outcome_col: str = Settings.outcome_col,
    control: Any = None,
    method: str = "causal",
    *,
    categorical_cols: list[str] | None = None,
    higher_is_better: bool = True,
    n_bins: int = 10,
    order: int = 1,
    **options: Any,
) -> pd.DataFrame:
    """The features with their `score`, those that the effect varies most with first.

    `causal` tests whether the effect differs between a feature's `n_bins` bins, for any outcome. `f` and `lr`
    test a polynomial of degree `order` in a linear and a logistic model. These three also give each test's
    degrees of `freedom` and its normal deviate `z`. `kl`, `ed` and `chi2` are gains in divergence over the
    bins. All six take one feature at a time.

    `causal` corrects for confounding as the estimators do, and takes their `adjust_cols`, `id_col`, `weight_col`,
    `propensity_col`, `randomized`, `adjust` and `seed`. The other five refuse arms that were clearly not
    randomized, unless `adjust` is false.

    `forest` gives the `feature_importances` of an `UpliftForest`, and takes that estimator's parameters.
    Only there can `higher_is_better` matter: an effect varies as much whichever way is good.
    """
    method = checked_method(method, n_bins, order, options)
    roles = {"treatment_col": treatment_col, "outcome_col": outcome_col, "control": control}
    roles |= {
        "feature_cols": feature_cols,
        "categorical_cols": categorical_cols,
        "higher_is_better": higher_is_better,
    }
    if method == "causal":
        settings = TreeSettings(**roles, **options)
        return _best_first(causal_tests(as_table(df, settings.column_roles), settings, int(n_bins)))
    if method != "forest":
        return _by_filter(df, Settings(**roles, **options), method, int(n_bins), int(order))
    return fit(df, ForestSettings(**roles, **options)).feature_importances.rename("score").reset_index()
