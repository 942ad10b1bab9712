"""The Spark ML Estimators and their models. Saved pipelines name this module, so it cannot move."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from pyspark.ml import Estimator, Model
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import DataFrame

from spark_uplift.errors import InputError, require_frame
from spark_uplift.learners.boosting.shards import fit_boosting
from spark_uplift.learners.common import with_importances
from spark_uplift.learners.forest import fit_forest
from spark_uplift.learners.tree import fit_tree
from spark_uplift.models import base
from spark_uplift.settings import BoostingSettings, ForestSettings, TreeSettings
from spark_uplift.spark.loading import load, scan
from spark_uplift.spark.params import SettingsParams, document
from spark_uplift.spark.persistence import Reader, Writer
from spark_uplift.spark.scoring import transform
from spark_uplift.spark.session import FitSession

if TYPE_CHECKING:
    import pandas as pd


class _UpliftModel(Model, SettingsParams, MLReadable, MLWritable):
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
        if self.hasParam("interval"):
            self._setDefault(interval=local.interval)

    @property
    def local(self) -> Any:
        """The same model without Spark. `interval` is the one parameter that still acts after fitting."""
        return self._trained.with_interval(
            self.getOrDefault("interval") if self.hasParam("interval") else None
        )

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return transform(dataset, self.local)

    def predict(self, frame: "pd.DataFrame") -> "pd.DataFrame":
        """The columns that `transform` adds, for a pandas frame, with no Spark session."""
        return self.local.predict(frame)

    def explain(self, df: Any) -> Any:
        """A Spark or pandas frame with `uplift_base` and each feature's `contributions`: they sum to `uplift`."""
        from spark_uplift.spark.explaining import explain

        return explain(df, self.local) if hasattr(df, "sparkSession") else self.local.explain(df)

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

    def write(self) -> Writer:
        return Writer(self, self.local)

    @classmethod
    def read(cls) -> Reader:
        return Reader(cls, with_model=True)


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


class _UpliftEstimator(Estimator, SettingsParams, MLReadable, MLWritable):
    _train: ClassVar[Callable[..., base.Model]]
    _usual_passes: ClassVar[int]  # Sizes the progress bar.

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)

    def _fit(self, dataset: DataFrame) -> Any:
        settings = self._settings()
        require_frame("fit", dataset)
        with FitSession(dataset.sparkSession, type(self).__name__) as session:
            session.expect(self._usual_passes)
            session.report("checking the experiment")
            source, intake, typical = load(session, dataset, scan(dataset, settings), settings)
            local = type(self)._train(source, intake, settings)
        model = _MODEL_OF_KIND[local.kind](with_importances(local, typical))
        return self._copyValues(model._resetUid(self.uid))

    def write(self) -> Writer:
        return Writer(self)

    @classmethod
    def read(cls) -> Reader:
        return Reader(lambda _: cls(), with_model=False)


@document
class UpliftTree(_UpliftEstimator):
    """One honest tree: a few readable segments, each with its effect and an interval."""

    settings_class = TreeSettings
    _train = fit_tree
    _usual_passes = 13


@document
class UpliftForest(_UpliftEstimator):
    """An honest forest: an effect for each row, with an interval if asked."""

    settings_class = ForestSettings
    _train = fit_forest
    _usual_passes = 16


@document
class UpliftBoosting(_UpliftEstimator):
    """Boosting on the R-loss: the most accurate effects, with nothing to tune."""

    settings_class = BoostingSettings
    _train = fit_boosting
    _usual_passes = 6
