"""Training on pandas frames with no JVM, through the same intake and fitting code as Spark uses."""

import numpy as np
import pandas as pd
import pyarrow as pa

from spark_uplift.core.arms import arm_name, order_arms
from spark_uplift.core.features import InputColumn
from spark_uplift.core.settings import BoostingSettings, ForestSettings, TreeSettings
from spark_uplift.core.sources import LocalSource
from spark_uplift.models.frames import arrow_kind, frame_arrays
from spark_uplift.training.fitting import require_fitting_outcome, with_importances
from spark_uplift.training.forest import fit_forest
from spark_uplift.training.intake import Facts, Intake
from spark_uplift.training.tree import fit_tree


def prepare(frame, settings, batch_rows=None):
    """The source, the intake and some typical rows' bins."""
    values = order_arms(
        frame[settings.treatment_col].unique().tolist(), settings.control, settings.treatment_col
    )
    arm = frame[settings.treatment_col].map({value: i for i, value in enumerate(values)}).to_numpy(np.int32)
    outcome = frame[settings.outcome_col].to_numpy(float)
    columns = []
    for name in settings.feature_cols:
        kind = arrow_kind(pa.array(frame[name], from_pandas=True).type)
        categorical = kind == "string" or name in (settings.categorical_cols or ())
        columns.append(
            InputColumn(name, kind, categorical, len(frame[name].iloc[0]) if kind == "array" else 1)
        )
    arrays = {f"c{i}": array for i, array in enumerate(frame_arrays(frame, columns))}
    arrays |= {"arm": arm, "outcome": outcome}
    for role in ("weight", "propensity"):
        if name := getattr(settings, f"{role}_col"):
            arrays[role] = frame[name].to_numpy(float)
    if settings.id_col:
        arrays["id"] = pd.util.hash_array(frame[settings.id_col].to_numpy()).view(np.int64)
    rows = np.bincount(arm)
    facts = Facts(
        arms=tuple(map(arm_name, values)),
        rows=tuple(rows.tolist()),
        mean_outcomes=tuple(np.bincount(arm, outcome) / rows),
        binary=bool(np.isin(outcome, (0, 1)).all()),
        lowest=outcome.min(),
        highest=outcome.max(),
        largest_weight=arrays["weight"].max() if settings.weight_col else None,
        least_propensity=arrays["propensity"].min() if settings.propensity_col else None,
        propensities_complete=True,
    )
    require_fitting_outcome(settings, facts)
    table = pa.table(arrays)
    intake, typical = Intake.learn(facts, columns, table, settings, repetitive=False)
    blocks = list(intake.finished(intake.blocks(table.to_batches())))
    if batch_rows:
        starts = [(block, start) for block in blocks for start in range(0, len(block), batch_rows)]
        blocks = [
            block.take(np.arange(start, min(start + batch_rows, len(block)))) for block, start in starts
        ]
    return LocalSource(blocks, intake.profile, intake.target, len(values)), intake, typical


def _fit(fit, settings_class, frame, options):
    options.setdefault("feature_cols", [name for name in frame if name.startswith("x")])
    settings = settings_class(**options)
    source, intake, typical = prepare(frame, settings)
    return with_importances(fit(source, intake, settings), typical)


def tree(frame, **options):
    return _fit(fit_tree, TreeSettings, frame, options)


def forest(frame, **options):
    return _fit(fit_forest, ForestSettings, frame, options)


def boosting(frame, **options):
    from spark_uplift.training.boosting import fit_boosting

    return _fit(fit_boosting, BoostingSettings, frame, options)
