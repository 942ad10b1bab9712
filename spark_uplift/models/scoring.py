"""A model's scores, or its features' contributions to them, as columns of a table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_uplift.errors import refuse_taken
from spark_uplift.experiment.scan import feature_field
from spark_uplift.models.contributions import explainer_of
from spark_uplift.numerics.threads import N_CORES, in_parallel
from spark_uplift.tables.expressions import Plain
from spark_uplift.tables.table import Batch, NewColumn, Reads, Table
from spark_uplift.trees.routing import used_features

_THREAD_ROWS = 2048


def _as_days(micros: pa.Array) -> pa.Array:
    return pc.floor_temporal(micros.cast(pa.timestamp("us")), unit="day").cast(pa.date32()).cast(pa.int32())


def _as_nulls(data_type: pa.DataType, values: pa.Array) -> pa.Array:
    return pa.nulls(len(values), data_type)


@dataclass(frozen=True)
class Inputs:
    """Reads a table's columns as a model's binner takes them. A column that no tree splits on is not read."""

    n_columns: int
    reads: dict[str, Plain]  # Named by their positions.
    casts: dict[str, Callable[[pa.Array], pa.Array]]

    @classmethod
    def of(cls, table: Table, model: Any, every_column: bool = False) -> "Inputs":
        used = {model.binner.features[feature].column for feature in used_features(model.all_trees)}
        reads, casts = {}, dict[str, Any]()
        for position, column in enumerate(model.binner.columns):
            field = feature_field(table, column.name)
            if field.kind == "null":
                casts[str(position)] = partial(
                    _as_nulls, pa.list_(pa.float64()) if column.kind == "array" else pa.float64()
                )
            elif (field.kind, column.kind) == ("timestamp", "date") and not table.remote:
                casts[str(position)] = _as_days  # pandas has no type of its own for dates.
            else:
                column.require_kind(field.kind)
            if every_column or column.name in used or column.kind == "array" or not (used or position):
                reads[str(position)] = Plain(field.name)
        return cls(len(model.binner.columns), reads, casts)

    def arrays(self, batch: Batch) -> list[Any]:
        any_bin = np.zeros(len(next(iter(batch.values()))), np.uint8)
        batch = {
            name: self.casts[name](values) if name in self.casts else values for name, values in batch.items()
        }
        return [batch.get(str(position), any_bin) for position in range(self.n_columns)]


def _model_facts(model: Any) -> dict[str, Any]:
    """Lets evaluation find the control and each column's role, and notice the training rows."""
    training = model.training
    facts = {
        "arms": training.arms,
        "training_rows": training.rows,
        "training_outcomes": training.mean_outcomes,
    }
    roles = {
        role: names for role, names in training.settings.items() if role.endswith(("_col", "_cols")) and names
    }
    leading = sorted(zip(training.importances, model.features, strict=False), key=lambda pair: -pair[0])[:10]
    importances = {feature.name: share for share, feature in leading if share}
    reading = {"higher_is_better": model.higher_is_better, "importances": importances}
    return roles | reading | {name: list(values) for name, values in facts.items()}


def _scores(model: Any, inputs: Inputs, names: Sequence[str], batch: Batch) -> list[np.ndarray]:
    scores = model.score(inputs.arrays(batch), model.interval)
    return [scores[name] for name in names]


def scoring(table: Table, model: Any) -> tuple[Reads, Callable[[Batch], list[np.ndarray]], list[NewColumn]]:
    """What `Table.with_columns` takes."""
    columns, facts = model.formula(model.interval).columns, _model_facts(model)
    added = [
        NewColumn(
            model.prefix + name,
            np.int32 if column.integer else np.float64,
            column.labels,
            column.keys,
            facts if "uplift" in name or name == "action" else {},
        )
        for name, column in columns.items()
    ]
    inputs = Inputs.of(table, model)
    return inputs.reads, partial(_scores, model, inputs, list(columns)), added


def with_scores(table: Table, model: Any) -> Table:
    refuse_taken(table.names, [model.prefix + name for name in model.score_names(model.interval)])
    return table.with_columns(*scoring(table, model))


@dataclass(frozen=True)
class _Contributions:
    """Only the model travels. Each task prepares its own explainer, once."""

    model: Any
    inputs: Inputs
    n_workers: int  # A small local table is one batch, and dear enough to share among the cores.

    @cached_property
    def _explainer(self) -> Any:
        return explainer_of(self.model)

    def __call__(self, batch: Batch) -> list[np.ndarray]:
        bins = self.model.binner.bin(self.inputs.arrays(batch))
        parts = np.array_split(bins, bins.shape[1] // _THREAD_ROWS + 1, axis=1)
        explained = in_parallel(self._explainer.explain, parts, self.n_workers)
        base, contributions = map(np.hstack, zip(*explained, strict=True))
        for page, owner in list(enumerate(self.model.binner.owners))[self.model.binner.n_own :]:
            contributions[owner] += contributions[page]
        return [base, contributions[: self.model.binner.n_own].T]


def with_contributions(table: Table, model: Any) -> Table:
    names = tuple(feature.name for feature in model.features)
    added = [NewColumn(f"{model.prefix}uplift_base"), NewColumn(f"{model.prefix}contributions", keys=names)]
    refuse_taken(table.names, [column.name for column in added])
    inputs = Inputs.of(table, model)
    return table.with_columns(
        inputs.reads, _Contributions(model, inputs, 1 if table.remote else N_CORES), added
    )
