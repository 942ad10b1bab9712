"""Scoring every row with a model that has not seen it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from spark_uplift.errors import InputError, listing, refuse_taken
from spark_uplift.experiment.holdout import HELD_OUT, PLANNED, PROBABILITY
from spark_uplift.experiment.scan import scan
from spark_uplift.experiment.split import flagged, unit_hashes
from spark_uplift.models.base import Model
from spark_uplift.models.scoring import scoring
from spark_uplift.settings import checked_setting, checked_value
from spark_uplift.spark_ml import Estimator, Stage
from spark_uplift.tables.expressions import Plain
from spark_uplift.tables.frames import as_table, like
from spark_uplift.tables.table import Batch, NewColumn, Table

_MOST_FOLDS = 100

Scorer = tuple[Callable[[Batch], list[np.ndarray]], list[str]]  # With the names of what it gives.


def settings_of(estimator: Any) -> Any:
    if not (isinstance(estimator, Estimator) and isinstance(estimator, Stage)):
        raise InputError(
            f"Give an unfitted uplift estimator, such as UpliftForest(...), not {type(estimator).__name__}."
        )
    return estimator._settings()


def _folds(n_folds: int, batch: Batch) -> list[np.ndarray]:
    return [np.asarray(batch["unit"]) % n_folds]


def _flags(n_folds: int, batch: Batch) -> list[np.ndarray]:
    return [np.asarray(batch["fold"]) == fold for fold in range(n_folds)]


def _out_of_fold(scorers: Sequence[Scorer], added: Sequence[NewColumn], batch: Batch) -> list[np.ndarray]:
    folds = np.asarray(batch["fold"])
    # Ones, because a fold's model lacks `arm_tried` if all its rows had a chance of every treatment.
    columns: dict[str, np.ndarray] = {
        c.name: np.ones(
            (len(folds), len(c.keys)) if c.keys else len(folds), np.int32 if c.labels else c.dtype
        )
        for c in added
    }
    for fold in np.unique(folds):
        (score, names), rows = scorers[fold], np.flatnonzero(folds == fold)
        found = score({name: values.take(pa.array(rows)) for name, values in batch.items()})
        for name, values in zip(names, found, strict=True):
            if name in columns:
                columns[name][rows] = values
    return list(columns.values())


class Folds:
    """`table` has the column `name`, and a working column to drop, `copy`."""

    def __init__(self, table: Table, name: str, n_folds: int, id_col: str | None, seed: int) -> None:
        self.n_folds, self.name = checked_value("folds", n_folds, int, (), (2, _MOST_FOLDS)), name
        refuse_taken(table.names, [name])
        table, units, self.copy = unit_hashes(table, id_col, "cross_predict", checked_setting("seed", seed))
        self.table = table.with_columns(
            {"unit": units}, partial(_folds, n_folds), [NewColumn(name, np.int32)]
        )

    def only(self, names: Iterable[str]) -> Table:
        """These columns, the fold, and any that describe a holdout."""
        names = [*names, self.name, *filter(self.table.has, (HELD_OUT, PLANNED, PROBABILITY))]
        return self.table.select(list(dict.fromkeys(self.table.field(name).name for name in names)))

    def fitted(self, estimator: Any) -> list[Model]:
        """For each fold, the model of the other folds' rows."""
        settings, models = settings_of(estimator), []
        arms = scan(self.table, settings).arms  # Bad input is refused with the counts of the whole table.
        needed = self.only(settings.column_roles)
        flags = [NewColumn(needed.spare_name(f"in_fold{fold}"), np.int32) for fold in range(self.n_folds)]
        needed = needed.with_columns({"fold": Plain(self.name)}, partial(_flags, self.n_folds), flags)
        with needed.held() if needed.remote else nullcontext(needed) as rows:
            for flag in flags:
                try:
                    models.append(estimator.fit(rows.filter(flagged(flag.name), keep=False)).local)
                except InputError as error:
                    raise InputError(f"With one of {self.n_folds} folds left out: {error}") from None
                if lacking := [arm for arm in arms if arm not in models[-1].arms]:
                    raise InputError(
                        f"All the rows of {listing(lacking)} are in one fold. Leave out so small an arm."
                    )
        return models

    def scored(self, table: Table, models: Sequence[Model]) -> Table:
        """`table` holds this one's columns."""
        reads, scorers, added = dict[str, Any](fold=Plain(self.name)), [], dict[str, NewColumn]()
        for model in models:
            own_reads, score, own = scoring(table, model)
            reads |= own_reads
            scorers.append((score, [column.name for column in own]))
            for column in own:
                facts = {key: fact for key, fact in column.facts.items() if not key.startswith("training_")}
                added.setdefault(
                    column.name, replace(column, facts=facts and facts | {"fold_col": self.name})
                )
        added.pop(f"{models[0].prefix}leaf", None)  # Each fold's tree has leaves of its own.
        refuse_taken(table.names, added)
        return table.with_columns(reads, partial(_out_of_fold, scorers, [*added.values()]), [*added.values()])


def cross_predict(estimator: Any, df: Any, folds: int = 5, *, seed: int = 0) -> Any:
    """`df` with each row's `fold`, and scored by a model that was fitted on the other folds.

    `evaluate` can then use every row. The folds' models differ in level, each against its own fold's luck, so
    `evaluate` ranks rows within their fold: keep that column. Rows that share the estimator's `id_col` share a
    fold. On Spark the result is lazy: write it out before the source changes.
    """
    settings = settings_of(estimator)
    dealt = Folds(as_table(df, settings.column_roles), f"{settings.prefix}fold", folds, settings.id_col, seed)
    refuse_taken(dealt.table.names, [settings.prefix + ("action" if hasattr(settings, "cost") else "uplift")])
    return like(df, dealt.scored(dealt.table, dealt.fitted(estimator)).drop(dealt.copy))
