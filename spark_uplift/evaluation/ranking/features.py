"""Ranking features by how much the effect varies with them."""

from collections.abc import Iterator, Sequence
from functools import reduce
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_uplift.bins.cuts import learn_bins
from spark_uplift.bins.features import Feature, InputColumn, feature_values
from spark_uplift.bins.layout import N_BINS
from spark_uplift.errors import SOURCE_CHANGED, InputError, require_frame, suggestion
from spark_uplift.evaluation.ranking import filters
from spark_uplift.evaluation.ranking.moments import Summer, Sums
from spark_uplift.settings import ForestSettings, Settings, checked_value

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from spark_uplift.bins.intake import Facts

METHODS = ("causal", "f", "lr", "kl", "ed", "chi2", "forest")
_DIVERGENCES = ("kl", "ed", "chi2")
_MOST_SUM_BYTES = 256 << 20
_MOST_DRIVER_BYTES = 512 << 20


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

    def __init__(
        self, method: str, n_bins: int, order: int, columns: list[InputColumn], facts: "Facts"
    ) -> None:
        self._method, self._n_bins, self._order = method, n_bins, order
        self._columns, self._facts = tuple(columns), facts
        self.binned_columns = [i for i, column in enumerate(columns) if column.categorical or method != "f"]

    def _features(
        self, column: InputColumn, values: pa.ChunkedArray, copies: np.ndarray
    ) -> Sequence[Feature]:
        if column.categorical:  # Only the default's score allows for the number of levels.
            most = N_BINS - 1 if self._method == "causal" else min(self._n_bins + 1, N_BINS - 1)
            return learn_bins([column], [values], copies, most).features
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

    def summer(self, sample: pa.Table | None) -> Summer:
        """The sample has a column `c{i}` for each of `binned_columns`, and may have one of `copies`."""
        binned: dict[int, Feature] = {}
        starts = np.cumsum([0, *(column.width for column in self._columns)]).tolist()
        for i in self.binned_columns:
            if not sample:
                raise InputError(SOURCE_CHANGED)
            copies = sample["copies"].to_numpy() if "copies" in sample.column_names else np.ones(len(sample))
            binned |= dict(enumerate(self._features(self._columns[i], sample[f"c{i}"], copies), starts[i]))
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
                yield (filters.f_of_levels if self._method == "f" else filters.causal)(own, sums.outcomes)

    def ranking(self, summer: Summer, parts: list[Sums]) -> pd.DataFrame:
        names = [name for column in self._columns for name in column.feature_names]
        if not parts or not (sums := reduce(Sums.plus, parts)).outcomes[:, 0].all():
            raise InputError(SOURCE_CHANGED)
        table = pd.DataFrame(self._scores(summer, sums, names))
        table.insert(0, "feature", names)
        # Sums of floats depend on the order of the rows in their last digits, which must not break ties.
        keys = [-float(f"{score:.8g}") for score in table["score"]]
        return table.iloc[np.argsort(keys, kind="stable")].reset_index(drop=True)


def _by_filter(df: "DataFrame", settings: Settings, method: str, n_bins: int, order: int) -> pd.DataFrame:
    from spark_uplift.spark.loading import scan
    from spark_uplift.spark.sampling import sample_rows
    from spark_uplift.spark.session import FitSession
    from spark_uplift.tables.spark.bundles import Bundling
    from spark_uplift.tables.spark.messages import collected

    with FitSession(df.sparkSession, "rank_features") as session:
        session.expect(3)
        session.report("checking the experiment")
        _, facts, columns, plain = scan(df, settings)
        if method in (*_DIVERGENCES, "lr") and not facts.binary:
            raise InputError(
                f"method={method!r} needs an outcome of 0 and 1, but column {settings.outcome_col!r} runs "
                f"from {facts.lowest:g} to {facts.highest:g}. Use 'causal', 'f' or 'forest'."
            )
        steps, sample = Filter(method, n_bins, order, columns, facts), None
        if binned := steps.binned_columns:
            session.report("learning the bins")
            wanted = [*(f"c{i}" for i in binned), "arm", "outcome"]
            narrow = df.select(*(plain[name].alias(name) for name in wanted))
            sample = sample_rows(narrow, facts.n_rows, sum(columns[i].width for i in binned))
        summer = steps.summer(sample and sample.table)
        if sample and sample.whole and len(binned) == len(columns):
            return steps.ranking(summer, list(summer(sample.table.to_batches())))
        session.report("summing the rows")
        n_tasks = min(4 * session.n_cores, _MOST_DRIVER_BYTES // (8 * prod(summer.bin_shape) + 1))
        (bundling, sent), names = Bundling.of(df, list(plain.values())), list(plain)

        def add_up(batches: Iterator[pa.RecordBatch]) -> Iterator[Sums]:
            return summer(pa.record_batch(bundling.undo(batch.columns), names) for batch in batches)

        few = df.select(*(column.alias(f"b{i}") for i, column in enumerate(sent))).coalesce(n_tasks)
        return steps.ranking(summer, collected(few, add_up))


def checked_method(method: str, n_bins: int, order: int, forest_options: dict[str, Any]) -> str:
    """The method's own name, once its options have been checked."""
    name = checked_value("method", method, str, (), None).lower()
    name = checked_value("method", name, str, METHODS, None)
    checked_value("n_bins", n_bins, int, (), (2, N_BINS - 1))
    checked_value("order", order, int, (), (1, 3))
    for option in forest_options:
        if option not in (known := ForestSettings.__dataclass_fields__):
            hint = suggestion(option, ["method", "n_bins", "order", *known])
            raise InputError(f"rank_features has no parameter {option!r}. {hint}")
        if name != "forest":
            raise InputError(f"The filters do not take {option}. Leave it out, or use method='forest'.")
    return name


def rank_features(
    df: "DataFrame",
    feature_cols: list[str],
    treatment_col: str = Settings.treatment_col,
    outcome_col: str = Settings.outcome_col,
    control: Any = None,
    method: str = "causal",
    *,
    categorical_cols: list[str] | None = None,
    n_bins: int = 10,
    order: int = 1,
    **forest_options: Any,
) -> pd.DataFrame:
    """The features with their `score`, those that the effect varies most with first.

    `causal` tests whether the effect differs between a feature's `n_bins` bins, for any outcome. `f` and `lr`
    test a polynomial of degree `order` in a linear and a logistic model. These three also give each test's
    degrees of `freedom` and its normal deviate `z`. `kl`, `ed` and `chi2` are gains in divergence over the
    bins. All six take one feature at a time and assume that the arms were randomized.

    `forest` gives the `feature_importances` of an `UpliftForest`, and takes that estimator's parameters.
    """
    method = checked_method(method, n_bins, order, forest_options)
    require_frame("rank_features", df)
    roles = {"treatment_col": treatment_col, "outcome_col": outcome_col, "control": control}
    roles |= {"feature_cols": feature_cols, "categorical_cols": categorical_cols}
    if method != "forest":
        return _by_filter(df, Settings(**roles), method, int(n_bins), int(order))
    from spark_uplift.estimators import UpliftForest

    return UpliftForest(**roles, **forest_options).fit(df).feature_importances.rename("score").reset_index()
