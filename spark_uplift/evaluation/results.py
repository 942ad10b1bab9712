"""What `check_experiment` and `evaluate` return: numbers and pandas frames that outlive the session."""

import math
import os
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from spark_uplift.errors import InputError
from spark_uplift.evaluation.delta_method import Estimate
from spark_uplift.report import advice, findings
from spark_uplift.settings import checked_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def whole_percent(k: Any) -> int:
    if not 0 < checked_number("k", k) <= 1 or abs(100 * k - round(100 * k)) > 1e-9:
        raise InputError(f"k must be a fraction in whole percents, such as 0.3, not {k!r}.")
    return round(100 * k)


class Ids(NamedTuple):
    distinct: int
    repeated: int
    in_several_arms: int


def plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        table = value.reset_index(drop=value.index.name is None).astype(object)
        return table.where(table.notna(), None).to_dict("records")
    if isinstance(value, ExperimentCheck):
        return value.to_dict()
    if isinstance(value, tuple):
        return value._asdict() if isinstance(value, Ids) else list(map(plain, value))
    return None if isinstance(value, float) and math.isnan(value) else value


@dataclass(frozen=True, repr=False, eq=False)
class ExperimentCheck:
    """`arms` has each arm's rows, events, mean and effect over the control, with an interval and a finding."""

    outcome: str
    binary: bool
    level: float
    arms: pd.DataFrame
    balance: pd.DataFrame | None
    ids: Ids | None
    adjusted: bool
    notes: list[str]
    higher_is_better: bool = True
    labels: dict[str, str] = field(default_factory=dict)

    @property
    def balanced(self) -> bool | None:
        """Whether no feature predicts the arm. None if no feature was given."""
        return None if self.balance is None else bool(self.balance["balanced"].all())

    def to_dict(self) -> dict[str, Any]:
        return {"balanced": self.balanced} | {f.name: plain(getattr(self, f.name)) for f in fields(self)}

    def __repr__(self) -> str:
        return findings.experiment_text(self)

    def _repr_html_(self) -> str:
        from spark_uplift.report.html import experiment_html

        return experiment_html(self)


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """How a score did. docs/evaluation.md describes each table."""

    recommendation: str  # target, treat_all, treat_none or undecided.
    best_blanket: str
    gain_over_blanket: float  # As the `profit` of `policies` with prices, and else as their `gain`.
    gain_interval: tuple[float, float]
    actions: dict[str, float]
    beats_random: bool
    doubt: str | None  # Why no verdict could be given.
    on_training_rows: bool
    from_holdout: bool
    experiment: ExperimentCheck
    score: str
    rival: str | None
    action_col: str | None
    currency: str
    metrics: pd.DataFrame
    curve: pd.DataFrame
    rival_curve: pd.DataFrame | None
    deciles: pd.DataFrame
    calibration: pd.DataFrame | None
    importances: dict[str, float]
    policies: pd.DataFrame
    segments: pd.DataFrame | None
    profit: pd.DataFrame | None
    comparison: pd.DataFrame | None
    true_error: dict[str, float] | None
    qini_error_bound: float
    notes: list[str]

    @property
    def verdict(self) -> str:
        return advice.verdict(self)

    @property
    def qini(self) -> float:
        """The Qini area: over the perfect ranking's for a binary outcome, else in the outcome's units."""
        return float(self.metrics.at["qini", "value"])

    @property
    def qini_interval(self) -> tuple[float, float]:
        return float(self.metrics.at["qini", "lower"]), float(self.metrics.at["qini", "upper"])

    @property
    def auuc(self) -> float:
        """The uplift curve's area, scaled as `qini` is."""
        return float(self.metrics.at["auuc", "value"])

    @property
    def autoc(self) -> float:
        return float(self.metrics.at["autoc", "value"])

    @property
    def criteo_auuc(self) -> float:
        return float(self.metrics.at["criteo_auuc", "value"])

    def uplift_at(self, k: float) -> Estimate:
        """The average effect among the top fraction `k` of the rows."""
        return Estimate(
            *self.curve.loc[whole_percent(k), ["effect", "effect_lower", "effect_upper"]].tolist()
        )

    def plot(self, kind: str = "uplift") -> "Figure":
        """A matplotlib figure: `uplift`, `qini`, `response`, `deciles`, `segments` or `profit`."""
        from spark_uplift.report.charts import plot_evaluation

        return plot_evaluation(self, kind)

    def to_html(
        self, path: str | os.PathLike[str] | None = None, title: str | None = None, model: Any = None
    ) -> str:
        """The report, as one page that needs no other file. It is also written to `path`, if given.

        A `model` that is one tree is drawn in it.
        """
        from spark_uplift.report.html import report_html
        from spark_uplift.tables.stores.documents import Document

        page = report_html(self, title, model)
        if path is not None:
            Document(path, "report").write(page)
        return page

    def to_dict(self) -> dict[str, Any]:
        """Everything, in types that JSON can hold."""
        headline = {"verdict": self.verdict, "qini": self.qini}
        return headline | {f.name: plain(getattr(self, f.name)) for f in fields(self)}

    def __repr__(self) -> str:
        return advice.evaluation_text(self)

    def _repr_html_(self) -> str:
        from spark_uplift.report.html import evaluation_html

        return evaluation_html(self)
