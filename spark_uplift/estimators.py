"""The public Estimators and their models. Saved pipelines name this module, so it cannot move."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

from spark_uplift.errors import InputError
from spark_uplift.learners.fit import fit
from spark_uplift.models.archive import FORMAT_VERSION, opened, to_bytes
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

    def to_sql(self, table: str, dialect: str = "spark") -> str:
        """A SELECT that scores `table`, in spark, duckdb, postgres, bigquery or snowflake SQL."""
        return self.local.to_sql(table, dialect)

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

    def segments(self) -> "pd.DataFrame":
        """One row for each leaf: its rule, its rows in each arm, and each treatment's effect and interval."""
        return self.local.segments()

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


_MODEL_OF_KIND = {model.kind: model for model in (UpliftTreeModel, UpliftForestModel, UpliftBoostingModel)}


class _UpliftEstimator(Estimator, Stage):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)

    def _fit(self, dataset: Any) -> Any:
        local = fit(dataset, self._settings())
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
