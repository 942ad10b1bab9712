"""Running a function of some columns on the executors, with every other column left in the JVM."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_uplift.tables.spark.bundles import Bundling

if TYPE_CHECKING:
    import pandas as pd

# From one Arrow array for each input column to one numpy array for each output field.
RowFunction = Callable[[Sequence[pa.Array]], Sequence[np.ndarray]]

_PANDAS_TYPES = {"array<double>": pa.list_(pa.float64()), "string": pa.string()}
_STRUCT, _IDLE = "spark_uplift_struct", "spark_uplift_idle"


@dataclass(frozen=True)
class RowUdf:
    """One UDF that returns a struct. Its closures must not hold `self`, whose columns cannot be pickled."""

    inputs: list[Column]
    function: RowFunction
    schema: T.StructType
    exact: Container[int] | None = None  # The integer inputs that must keep every digit. None is all.

    def _through_arrow(self, df: DataFrame) -> Column:
        (bundling, sent), function, names = Bundling.of(df, self.inputs), self.function, self.schema.names

        def apply(*arrays: pa.Array) -> pa.Array:
            return pa.StructArray.from_arrays(list(map(pa.array, function(bundling.undo(arrays)))), names)

        return F.arrow_udf(apply, self.schema)(*sent)  # type: ignore[call-overload]

    def _through_pandas(self, df: DataFrame) -> Column:
        """For Spark before 4.1, which has no Arrow UDF."""
        function, names = self.function, self.schema.names
        # pandas makes floats of integers beside nulls, so those that would lose digits travel as text.
        types = [
            pa.int64()
            if kind == "bigint" and (self.exact is None or position in self.exact)
            else _PANDAS_TYPES.get(kind, pa.float64())
            for position, (_, kind) in enumerate(df.select(*self.inputs).dtypes)
        ]
        sent = [
            values.cast("string") if wanted == pa.int64() else values
            for values, wanted in zip(self.inputs, types, strict=True)
        ]

        def apply(*series: "pd.Series") -> "pd.DataFrame":
            import pandas as pd

            arrays = [
                pa.array(values, from_pandas=True).cast(wanted, safe=False)
                for values, wanted in zip(series, types, strict=True)
            ]
            return pd.DataFrame(dict(zip(names, function(arrays), strict=True)))

        apply.__annotations__ = {}  # pyspark would try to resolve them.
        return F.pandas_udf(apply, self.schema)(*sent)  # type: ignore[call-overload]

    def struct(self, df: DataFrame) -> Column:
        return self._through_arrow(df) if hasattr(F, "arrow_udf") else self._through_pandas(df)

    def added_to(self, df: DataFrame, unpack: Callable[[Column], list[Column]]) -> DataFrame:
        """`df` with the columns that `unpack` makes from the struct."""
        # Straight above a file scan, Spark 4.3 copies every other column from batches to rows and back,
        # which is slower than starting from rows. A projection in between makes rows, and the optimiser
        # keeps it if its one new column is used twice. That column crosses to Python once.
        df, function = df.select("*", self.inputs[0].isNull().alias(_IDLE)), self.function
        padded = replace(
            self, inputs=[*self.inputs, *[F.col(_IDLE)] * 2], function=lambda arrays: function(arrays[:-2])
        )
        with_struct = df.select("*", padded.struct(df).alias(_STRUCT))
        return with_struct.select("*", *unpack(F.col(_STRUCT))).drop(_STRUCT, _IDLE)
