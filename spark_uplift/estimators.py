"""The public Estimators and their models. Saved pipelines name this module, so it cannot move."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

from spark_uplift.errors import InputError
from spark_uplift.learners.fit import fit
from spark_uplift.models.archive import FORMAT_VERSION, opened, to_bytes
from spark_uplift.policy.policy_tree import PolicySettings, fit_policy
from spark_uplift.settings import BoostingSettings, ForestSettings, TreeSettings
from spark_uplift.spark_ml import Estimator, Model, Stage, documented

if TYPE_CHECKING:
    import pandas as pd


class _UpliftModel(Model, Stage):
    """A thin shell over `local`."""

    kind: ClassVar[str]

    def __init__(self, local: Any) -> None:
        super().__init__()
        if local.kind != self.kind:
            wanted = _MODEL_OF_KIND[local.kind].__name__
            raise InputError(
                f"This is a {local.kind} model, not a {self.kind} one. Load it with {wanted}.load."
            )
        self._trained = local
        self._setDefault(prefix=local.prefix)
        if "interval" in self.get_params():
            self._setDefault(interval=local.interval)

    @property
    def local(self) -> Any:
        """The same model without Spark ML. `interval` and `prefix` are the parameters that act after fitting."""
        params = self.get_params()
        return self._trained.with_interval(params.get("interval")).with_prefix(params["prefix"])

    def _transform(self, dataset: Any) -> Any:
        return self.local.transform(dataset)

    def predict(self, frame: Any) -> Any:
        """Only the columns that `transform` adds, for a local table."""
        return self.local.predict(frame)

    def explain(self, df: Any) -> Any:
        """The table with `uplift_base` and each feature's `contributions`, which sum to `uplift`."""
        return self.local.explain(df)

    def to_sql(self, table: str, dialect: str = "spark", **prices: Any) -> str:
        """A SELECT that scores `table`, in spark, duckdb, postgres, bigquery or snowflake SQL.

        With `value`, `cost` or `conversion_cost`, `best_arm` is the arm with the greatest net gain.
        """
        return self.local.to_sql(table, dialect, **prices)

    def drift(self, df: Any) -> "pd.DataFrame":
        """How far each feature, and the score, has moved from the training rows."""
        return self.local.drift(df)

    @property
    def arms(self) -> tuple[str, ...]:
        """The control, and then the treatments."""
        return self.local.arms

    @property
    def notes(self) -> tuple[str, ...]:
        """What training found about confounding and overlap."""
        return self.local.notes

    @property
    def feature_importances(self) -> "pd.Series":
        """Each feature's share in how much the predicted effect varies, largest first."""
        return self.local.feature_importances

    def __repr__(self) -> str:
        return repr(self.local)

    def _saved(self) -> tuple[dict[str, Any], bytes]:
        return {"spark_uplift": {"format_version": FORMAT_VERSION}}, to_bytes(self.local)

    @classmethod
    def _from_saved(cls, path: str, metadata: dict[str, Any], data: bytes | None) -> Self:
        return cls(opened(path, metadata, data))


class UpliftTreeModel(_UpliftModel):
    kind = "tree"
    settings_class = TreeSettings

    def segments(self, **prices: Any) -> "pd.DataFrame":
        """One row for each leaf: its rule, its rows in each arm, and each treatment's effect and interval."""
        return self.local.segments(**prices)

    def plot(self) -> Any:
        """The tree as a matplotlib Figure."""
        return self.local.plot()

    def _repr_html_(self) -> str:
        return self.local._repr_html_()


class UpliftForestModel(_UpliftModel):
    kind = "forest"
    settings_class = ForestSettings


class UpliftBoostingModel(_UpliftModel):
    kind = "boosting"
    settings_class = BoostingSettings


def _of_local(name: str, doc: str) -> Any:
    return property(lambda model: getattr(model.local, name), doc=doc)


class PolicyTreeModel(_UpliftModel):
    """Its `transform` adds `action`. Its figures come from rows that did not choose the rules."""

    kind = "policy"
    settings_class = PolicySettings

    net_gain = _of_local("net_gain", "What the rules earn per row, over treating nobody.")
    net_gain_interval = _of_local("net_gain_interval", "The 95% interval of net_gain.")
    best_blanket = _of_local("best_blanket", "The best arm to give everyone. It may be the control.")
    gain_over_blanket = _of_local("gain_over_blanket", "What the rules earn per row beyond that.")
    gain_interval = _of_local("gain_interval", "The paired 95% interval of gain_over_blanket.")

    def rules(self) -> "pd.DataFrame":
        """One row for each rule: its action, its share of the rows, and its net gain with an interval."""
        return self.local.rules()

    def plot(self) -> Any:
        """The rules as a matplotlib Figure."""
        return self.local.plot()

    def to_sql(self, table: str | None = None, dialect: str = "spark", **prices: Any) -> str:
        """A SELECT that adds `action` to `table`, or without one the CASE expression alone."""
        return self.local.to_sql(table, dialect, **prices)

    def _repr_html_(self) -> str:
        return self.local._repr_html_()


_MODEL_OF_KIND = {model.kind: model for model in _UpliftModel.__subclasses__()}


class _UpliftEstimator(Estimator, Stage):
    _learn: ClassVar[Any] = staticmethod(fit)

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)

    def _fit(self, dataset: Any) -> Any:
        local = self._learn(dataset, self._settings())
        return _MODEL_OF_KIND[local.kind](local)._resetUid(self.uid).setParams(**self._given_params())


@documented
class UpliftTree(_UpliftEstimator):
    """One honest tree: a few readable segments, each with its effect and an interval."""

    settings_class = TreeSettings


@documented
class UpliftForest(_UpliftEstimator):
    """An honest forest: an effect for each row, with an interval if asked."""

    settings_class = ForestSettings


@documented
class UpliftBoosting(_UpliftEstimator):
    """Boosting on the R-loss: the most accurate effects, with nothing to tune."""

    settings_class = BoostingSettings


@documented
class PolicyTree(_UpliftEstimator):
    """The few rules that earn most, each with the arm to give."""

    settings_class = PolicySettings
    _learn = staticmethod(fit_policy)

    def __init__(self, feature_cols: Any = None, **settings: Any) -> None:
        super().__init__(**settings, **({} if feature_cols is None else {"feature_cols": feature_cols}))
