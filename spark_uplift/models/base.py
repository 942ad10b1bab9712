"""What the three kinds of model share: from feature columns to the scored columns."""

import os
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from spark_uplift.bins.features import Binner, Feature
from spark_uplift.errors import InputError
from spark_uplift.models.calibration import Calibration
from spark_uplift.models.drift import Reference, drift
from spark_uplift.models.formula import (
    BINS,
    Column,
    Formula,
    Term,
    ensembles,
    evaluate,
    greatest,
    least,
    sums,
    total,
)
from spark_uplift.models.net_gains import best_by_net_gain, given_prices, price_in
from spark_uplift.models.schema import FORMAT_VERSION, Archive, Training, ensemble_arrays, packed
from spark_uplift.models.scoring import scoring, with_contributions, with_scores
from spark_uplift.models.storage import write_saved
from spark_uplift.settings import checked_setting
from spark_uplift.tables.arrow.table import ArrowTable
from spark_uplift.tables.frames import as_table, like
from spark_uplift.tables.stores.replacement import ADD_OVERWRITE
from spark_uplift.trees.routing import Ensemble, Trees

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Model(ABC):
    kind: ClassVar[str]
    intervals_in_sql: ClassVar[bool] = True

    binner: Binner
    training: Training
    calibration: Calibration | None = field(default=None, kw_only=True)  # None only in format version 1.
    # By treatment, 0 where a row had no chance of it in the experiment and else 1. None if every row had.
    tried: Ensemble | None = field(default=None, kw_only=True)
    reference: Reference | None = field(default=None, kw_only=True)  # None only in format version 1.

    @abstractmethod
    def formula(self, interval: float | None = None) -> Formula:
        """The scored columns, with intervals at this level if one is given."""

    @abstractmethod
    def _own_arrays(self) -> dict[str, Any]: ...

    @classmethod
    @abstractmethod
    def _read(cls, saved: Archive) -> Self: ...

    @property
    def arrays(self) -> dict[str, Any]:
        """What is saved beside the header, by name."""
        arrays = self._own_arrays() | (self.calibration.arrays() if self.calibration else {})
        arrays |= self.reference.arrays() if self.reference else {}
        return arrays | (ensemble_arrays("tried", self.tried) if self.tried else {})

    @classmethod
    def opened(cls, saved: Archive) -> Self:
        return replace(
            cls._read(saved),
            calibration=Calibration.read(saved) if saved.has("calibration.limits") else None,
            tried=saved.ensemble("tried", saved.n_arms - 1) if saved.has("tried.values") else None,
            reference=Reference.read(saved) if saved.has("reference.counts") else None,
        )

    @property
    def estimator(self) -> str:
        return f"Uplift{self.kind.title()}"

    @property
    def limits(self) -> tuple[float, float] | None:
        """Of the outcome."""
        return self.calibration.limits if self.calibration else (0, 1) if self.training.binary else None

    def _finished(
        self,
        control: Term,
        raw: Sequence[Term],
        interval: Callable[[int, Term], Sequence[Term]] | None = None,
        **others: Column,
    ) -> Formula:
        """From each treatment's raw effect. `interval` takes a treatment and its calibrated effect, and its
        ends stretch to hold that."""
        tried = sums(self.tried) if self.tried else []
        effects = self.calibration(raw, tried) if self.calibration else raw
        if self.calibration and self.calibration.averages is not None:
            # The mean over the arms stays as it was.
            shares = np.array(self.training.rows[1:]) / sum(self.training.rows)
            control = total(
                control,
                *(share * (old - new) for share, old, new in zip(shares.tolist(), raw, effects, strict=True)),
            )
        intervals = map(interval, range(len(effects)), effects) if interval else ()
        ends = [
            (least(low, own), greatest(high, own))
            for (low, high), own in zip(intervals, effects, strict=False)
        ]
        return Formula.of(
            self.arms, self.limits, control, effects, ends, tried, self.higher_is_better, **others
        )

    @property
    def effect_trees(self) -> list[Trees]:
        """Every tree that bears on the effects."""
        return [ensemble.trees for ensemble in ensembles(self.formula().effects).values()]

    @property
    def all_trees(self) -> list[Trees]:
        return [ensemble.trees for ensemble in ensembles(self.formula().results).values()]

    @property
    def arms(self) -> tuple[str, ...]:
        return self.training.arms

    @property
    def notes(self) -> tuple[str, ...]:
        """What training found about confounding, overlap and outliers."""
        return self.training.notes

    @property
    def features(self) -> tuple[Feature, ...]:
        return self.binner.features[: self.binner.n_own]

    @property
    def column_kinds(self) -> dict[str, str]:
        return {column.name: column.kind for column in self.binner.columns}

    @property
    def interval(self) -> float | None:
        return self.training.settings.get("interval")

    @property
    def higher_is_better(self) -> bool:
        return self.training.settings.get("higher_is_better", True)

    @property
    def prefix(self) -> str:
        return checked_setting("prefix", self.training.settings.get("prefix", ""))

    def _with_settings(self, **changed: Any) -> Self:
        return replace(self, training=replace(self.training, settings=self.training.settings | changed))

    def with_prefix(self, prefix: str | None) -> Self:
        """The same model, with this before the name of each column that it adds. None changes nothing."""
        return (
            self
            if prefix in (None, self.prefix)
            else self._with_settings(prefix=checked_setting("prefix", prefix))
        )

    def _checked_level(self, level: float) -> float:
        if "interval" not in self.training.settings:
            raise InputError(f"This {self.kind} model was saved without intervals. Fit it again to get them.")
        return checked_setting("interval", level)

    def with_interval(self, level: float | None) -> Self:
        if level == self.interval:
            return self
        return self._with_settings(interval=None if level is None else self._checked_level(level))

    def _asked_level(self, interval: float | None) -> float | None:
        """The level that a caller gave, or else the trained one."""
        return self.interval if interval is None else self._checked_level(interval)

    @property
    def feature_importances(self) -> "pd.Series":
        """Each feature's share in how much the predicted effect varies, largest first."""
        import pandas as pd

        names = pd.Index([feature.name for feature in self.features], name="feature")
        return pd.Series(self.training.importances, names, name="importance").sort_values(
            ascending=False, kind="stable"
        )

    def score_names(self, interval: float | None) -> list[str]:
        """The columns that scoring adds, without the prefix."""
        return list(self.formula(interval).columns)

    def score(self, arrays: Sequence[pa.Array], interval: float | None) -> dict[str, np.ndarray]:
        """Those columns, from one array for each input column. `best_arm` is an index into `arms`, and
        the two maps are matrices."""
        return self.formula(interval).score(self.binner.bin(arrays))

    def effects(self, bins: np.ndarray) -> np.ndarray:
        """Each treatment's effect [row, treatment], from `bins[feature, row]`."""
        effects = self.formula().effects
        values = evaluate(effects, {BINS: bins})
        return np.column_stack([values[effect] for effect in effects])

    def transform(self, df: Any, prefix: str | None = None) -> Any:
        """Any table, with the scored columns added."""
        table = as_table(df, self.column_kinds)
        return like(df, with_scores(table, self.with_prefix(prefix)))

    def predict(self, frame: Any, interval: float | None = None) -> Any:
        """Only the scored columns, for a local table. `interval` defaults to the trained level."""
        if not isinstance(table := as_table(frame, self.column_kinds), ArrowTable):
            raise InputError(
                "predict takes a local table, such as a pandas DataFrame. For Spark, use transform."
            )
        model = self.with_interval(self._asked_level(interval))
        return table.with_columns(*scoring(table, model)).last_columns(len(model.score_names(model.interval)))

    def explain(self, df: Any) -> Any:
        """Any table, with `uplift_base` and each feature's `contributions`, which sum to `uplift`."""
        return like(df, with_contributions(as_table(df, self.column_kinds), self))

    def drift(self, df: Any) -> "pd.DataFrame":
        """How far each feature of any table, and each treatment's score, has moved from the training rows."""
        return drift(as_table(df, self.column_kinds), self)

    def to_sql(
        self,
        table: str,
        dialect: str = "spark",
        interval: float | None = None,
        *,
        value: Any = None,
        cost: Any = None,
        conversion_cost: Any = None,
    ) -> str:
        """A SELECT that scores `table`, in spark, duckdb, postgres, bigquery or snowflake SQL.

        Given any price, as for `allocate`, `best_arm` is the best by net gain, and `best_net_gain` is added.
        """
        from spark_uplift.models.sql.query import to_sql

        level = self._asked_level(interval)
        formula = self.formula(level if self.intervals_in_sql else None)
        columns = dict(formula.columns)
        if prices := given_prices(value=value, cost=cost, conversion_cost=conversion_cost):
            benefits = [effect if self.higher_is_better else -effect for effect in formula.effects]
            outcomes, tried = columns["arm_outcome"].terms[1:], columns.get("arm_tried", Column([])).terms
            best, gain = best_by_net_gain(
                self.arms, benefits, outcomes, tried, prices, partial(Term, price_in)
            )
            columns |= {"best_arm": Column([best], labels=self.arms), "best_net_gain": Column([gain])}
        columns = {self.prefix + name: column for name, column in columns.items()}
        return to_sql(formula._replace(columns=columns), self.binner.features, table, dialect)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False, spark: Any = None) -> None:
        """To a local folder, or any that a `spark` session reaches. The Spark ML model's `load` opens it too."""
        metadata = {
            "class": f"spark_uplift.estimators.{self.estimator}Model",
            "timestamp": round(time.time() * 1000),
            "uid": f"{self.estimator}_{uuid.uuid4().hex[-12:]}",
            "paramMap": {name: value for name, value in self.training.settings.items() if value is not None},
            "defaultParamMap": {},
            "spark_uplift": {"format_version": FORMAT_VERSION},
        }
        data = packed(self.kind, self.binner, self.training, self.arrays)
        try:
            write_saved(path, metadata, data, overwrite, spark)
        except InputError as error:  # Its advice is for the Spark ML classes.
            raise InputError(
                str(error).replace(ADD_OVERWRITE, "To replace it, pass overwrite=True.")
            ) from None

    def summary(self) -> dict[str, Any]:
        """The main facts, fit for JSON."""
        return {
            "estimator": self.kind,
            "control": self.arms[0],
            "rows": dict(zip(self.arms, self.training.rows, strict=True)),
            "features": len(self.features),
            "trees": sum(map(len, self.effect_trees)),
            "leaves": sum(int(trees.is_leaf.sum()) for trees in self.effect_trees),
            "notes": list(self.notes),
        }

    def _headline(self) -> str:
        outcome, rows = self.training.settings["outcome_col"], sum(self.training.rows)
        aim = "" if self.higher_is_better else " (lower is better)"
        return (
            f"Uplift {self.kind}: the effect on {outcome!r}{aim} against {self.arms[0]!r}, from {rows:,} rows"
        )

    def __repr__(self) -> str:
        summary, leading = self.summary(), self.feature_importances.head(8)
        lines = [self._headline(), f"{summary['trees']:,} trees with {summary['leaves']:,} leaves"]
        if leading.any():
            lines.append("What the effect varies with:")
            lines += [f"  {share:6.1%}  {name}" for name, share in leading.items() if share >= 0.0005]
        else:
            lines.append("The effect was not found to vary with any feature.")
        return "\n".join([*lines, *self.notes])
