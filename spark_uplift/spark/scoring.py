"""A model's scores as columns of a Spark frame."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_uplift.errors import refuse_taken
from spark_uplift.models.base import Model
from spark_uplift.spark.inputs import scoring_columns
from spark_uplift.tables.spark.udfs import RowFunction, RowUdf
from spark_uplift.trees.routing import used_features


def model_udf(df: DataFrame, model: Model, function: RowFunction, schema: T.StructType) -> RowUdf:
    """`function` gets what the model's binner reads. A column that no tree splits on stays in the JVM."""
    columns, plain = model.binner.columns, scoring_columns(df, model.binner.columns)
    used = [model.features[feature] for feature in used_features(model.all_trees)]
    names = {feature.column for feature in used}
    sent = [i for i, column in enumerate(columns) if column.name in names or column.kind == "array"] or [0]
    huge = {f.column for f in used if f.kind == "integer" and any(abs(cut) > 2**52 for cut in f.cuts)}

    def with_unused(arrays: Sequence[pa.Array]) -> Sequence[np.ndarray]:
        by_position, any_bin = dict(zip(sent, arrays, strict=True)), np.zeros(len(arrays[0]), np.uint8)
        return function([by_position.get(i, any_bin) for i in range(len(columns))])

    exact = {position for position, i in enumerate(sent) if columns[i].name in huge}
    return RowUdf([plain[i] for i in sent], with_unused, schema, exact)


def map_by_name(names: Sequence[str], values: Sequence[Column]) -> Column:
    return F.map_from_arrays(F.array(*map(F.lit, names)), F.array(*values))


def _training_metadata(model: Model) -> dict[str, Any]:
    """Lets evaluation find the control and each column's role, and notice the training rows."""
    settings, training = model.training.settings, model.training
    facts = {
        "arms": training.arms,
        "training_rows": training.rows,
        "training_outcomes": training.mean_outcomes,
    }
    known = {role: names for role, names in settings.items() if role.endswith(("_col", "_cols")) and names}
    return {"spark_uplift": known | {name: list(values) for name, values in facts.items()}}


def transform(df: DataFrame, model: Model) -> DataFrame:
    names, arms, interval = model.score_names(model.interval), model.arms, model.interval
    refuse_taken(df.columns, names)
    # Each value crosses from Python once and flat: the JVM builds maps faster than Arrow can hand them over.
    effects, outcomes = (
        [f"effect_{k}" for k in range(1, len(arms))],
        [f"outcome_{k}" for k in range(len(arms))],
    )
    others = [name for name in names if name not in ("uplift", "arm_uplift", "arm_outcome")]
    types = {
        name: T.IntegerType() if name in ("best_arm", "leaf") else T.DoubleType()
        for name in effects + outcomes + others
    }

    def score(arrays: Sequence[pa.Array]) -> list[np.ndarray]:
        scores = model.score(arrays, interval)
        return [*scores["arm_uplift"].T, *scores["arm_outcome"].T, *(scores[name] for name in others)]

    def unpack(struct: Column) -> list[Column]:
        by_treatment, metadata = [struct[name] for name in effects], _training_metadata(model)
        uplift = F.greatest(*by_treatment) if len(effects) > 1 else by_treatment[0]
        return [
            uplift.alias("uplift", metadata=metadata),
            F.array(*map(F.lit, arms))[struct["best_arm"]].alias("best_arm"),
            map_by_name(arms[1:], by_treatment).alias("arm_uplift"),
            map_by_name(arms, [struct[name] for name in outcomes]).alias("arm_outcome"),
            *(struct[name].alias(name, metadata={} if name == "leaf" else metadata) for name in others[1:]),
        ]

    schema = T.StructType([T.StructField(name, data_type) for name, data_type in types.items()])
    return model_udf(df, model, score, schema).added_to(df, unpack)
