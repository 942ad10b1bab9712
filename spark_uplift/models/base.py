"""What the three kinds of model share: from feature columns to the scored columns."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from spark_uplift.bins.features import Binner, Feature
from spark_uplift.errors import InputError
from spark_uplift.models.frames import frame_arrays
from spark_uplift.settings import checked_setting
from spark_uplift.trees.routing import Trees

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Training:
    """What a model was trained on. Arm 0 is the control."""

    settings: dict[str, Any]
    arms: tuple[str, ...]
    binary: bool
    rows: tuple[int, ...]
    mean_outcomes: tuple[float, ...]
    notes: tuple[str, ...]
    importances: tuple[float, ...] = ()


class Estimates(NamedTuple):
    control: np.ndarray  # [row]: the expected outcome without treatment
    effects: np.ndarray  # [row, treatment]
    margins: np.ndarray | None = None  # [row, treatment]: half an interval's width
    leaf: np.ndarray | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Model(ABC):
    kind: ClassVar[str]

    binner: Binner
    training: Training

    @abstractmethod
    def estimate(self, bins: np.ndarray, interval: float | None = None) -> Estimates:
        """From `bins[feature, row]`."""

    @property
    @abstractmethod
    def effect_trees(self) -> list[Trees]:
        """Every tree that bears on the effects."""

    @property
    def all_trees(self) -> list[Trees]:
        return self.effect_trees

    @property
    def arms(self) -> tuple[str, ...]:
        return self.training.arms

    @property
    def notes(self) -> tuple[str, ...]:
        """What training found about confounding and overlap."""
        return self.training.notes

    @property
    def features(self) -> tuple[Feature, ...]:
        return self.binner.features

    @property
    def column_kinds(self) -> dict[str, str]:
        return {column.name: column.kind for column in self.binner.columns}

    @property
    def interval(self) -> float | None:
        return self.training.settings.get("interval")

    def _checked_level(self, level: float) -> float:
        if "interval" not in self.training.settings:
            raise InputError(f"A {self.kind} model has no intervals. Fit a tree or a forest for those.")
        return checked_setting("interval", level)

    def with_interval(self, level: float | None) -> Self:
        if level == self.interval:
            return self
        settings = self.training.settings | {
            "interval": None if level is None else self._checked_level(level)
        }
        return replace(self, training=replace(self.training, settings=settings))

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
        """The columns that scoring adds."""
        bounds = ["uplift_lower", "uplift_upper"] if interval else []
        return ["uplift", "best_arm", "arm_uplift", "arm_outcome", *["leaf"] * (self.kind == "tree"), *bounds]

    def _possible(self, control: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """Keeps rates within 0 and 1 by moving the level rather than the effects, which are the better known."""
        if not self.training.binary:
            return control
        return np.minimum(
            np.maximum(control, -effects.min(axis=1, initial=0)), 1 - effects.max(axis=1, initial=0)
        )

    def score(self, arrays: Sequence[pa.Array], interval: float | None) -> dict[str, np.ndarray]:
        """Those columns, from one array for each input column. `best_arm` is an index into `arms`, and
        the two maps are matrices."""
        control, effects, margins, leaf = self.estimate(self.binner.bin(arrays), interval)
        rows, best = np.arange(len(control)), effects.argmax(axis=1)
        uplift = effects[rows, best]
        control = self._possible(control, effects)
        outcomes = np.column_stack([control, control[:, None] + effects])
        scores = {
            "uplift": uplift,
            "best_arm": np.where(uplift > 0, best + 1, 0).astype(np.int32),
            "arm_uplift": effects,
            "arm_outcome": outcomes.clip(0, 1) if self.training.binary else outcomes,
        }
        if leaf is not None:
            scores["leaf"] = leaf
        if margins is not None:
            scores |= {
                "uplift_lower": uplift - margins[rows, best],
                "uplift_upper": uplift + margins[rows, best],
            }
        return scores

    def predict(self, frame: "pd.DataFrame", interval: float | None = None) -> "pd.DataFrame":
        """The scored columns for a pandas frame, on its index. `interval` defaults to the trained level."""
        import pandas as pd

        scores: dict[str, Any] = self.score(
            frame_arrays(frame, self.binner.columns), self._asked_level(interval)
        )
        scores["best_arm"] = np.array(self.arms, object)[scores["best_arm"]]
        for name, arms in (("arm_uplift", self.arms[1:]), ("arm_outcome", self.arms)):
            scores[name] = _as_dicts(arms, scores[name])
        return pd.DataFrame(scores, index=frame.index, copy=False)

    def explain(self, frame: "pd.DataFrame") -> "pd.DataFrame":
        """A pandas frame with `uplift_base` and each feature's `contributions`, which sum to `uplift`."""
        from spark_uplift.models.contributions import explain_frame

        return explain_frame(self, frame)

    def to_sql(self, table: str, dialect: str = "spark", interval: float | None = None) -> str:
        """A SELECT that scores `table`, in spark, duckdb, postgres, bigquery or snowflake SQL."""
        from spark_uplift.models.sql.query import to_sql

        return to_sql(self, table, dialect, self._asked_level(interval))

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
        return f"Uplift {self.kind}: the effect on {outcome!r} against {self.arms[0]!r}, from {rows:,} rows"

    def __repr__(self) -> str:
        summary, leading = self.summary(), self.feature_importances.head(8)
        lines = [self._headline(), f"{summary['trees']:,} trees with {summary['leaves']:,} leaves"]
        if leading.any():
            lines.append("What the effect varies with:")
            lines += [f"  {share:6.1%}  {name}" for name, share in leading.items() if share >= 0.0005]
        else:
            lines.append("The effect was not found to vary with any feature.")
        return "\n".join([*lines, *self.notes])


def _as_dicts(keys: Sequence[str], matrix: np.ndarray) -> np.ndarray:
    """A dict for each row, filled a key at a time: several times quicker than `dict(zip(...))` by row."""
    first, *others = keys
    dicts = [{first: value} for value in matrix[:, 0].tolist()]
    for key, values in zip(others, matrix[:, 1:].T.tolist(), strict=True):
        for row, value in zip(dicts, values, strict=True):
            row[key] = value
    return np.fromiter(dicts, object, len(dicts))
