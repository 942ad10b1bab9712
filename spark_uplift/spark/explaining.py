"""Adding each feature's contribution to every row, on the executors."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import types as T

from spark_uplift.errors import refuse_taken
from spark_uplift.models.base import Model
from spark_uplift.models.contributions import COLUMNS, Explainer, explainer_of
from spark_uplift.spark.scoring import map_by_name, model_udf


class _Task:
    """Only the model travels. Each task prepares its own explainer, once."""

    def __init__(self, model: Model) -> None:
        self._model = model

    @cached_property
    def _explainer(self) -> Explainer:
        return explainer_of(self._model)

    def __call__(self, arrays: Sequence[pa.Array]) -> list[np.ndarray]:
        base, contributions = self._explainer.explain(self._model.binner.bin(arrays))
        return [base, *contributions]


def explain(df: DataFrame, model: Model) -> DataFrame:
    refuse_taken(df.columns, COLUMNS)
    names = [feature.name for feature in model.features]
    parts = [f"part_{position}" for position in range(len(names))]
    schema = T.StructType([T.StructField(name, T.DoubleType()) for name in ["base", *parts]])

    def unpack(struct: Column) -> list[Column]:
        values = struct["base"], map_by_name(names, [struct[part] for part in parts])
        return [column.alias(name) for column, name in zip(values, COLUMNS, strict=True)]

    return model_udf(df, model, _Task(model), schema).added_to(df, unpack)
