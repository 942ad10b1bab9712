"""Sending a snapshot's columns to Python as few, since the JVM pays for each column of each row."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from spark_uplift.evaluation.passes import Block
from spark_uplift.tables.spark.bundles import Bundling

_WIDTHS = {"smallint": 2, "tinyint": 1}  # In bytes. The widest go first, so that none straddles two longs.


@dataclass(frozen=True)
class Packing:
    """Shorts and bytes share longs, in which a null becomes 0. The other columns are bundled."""

    kept: list[str]
    layout: np.dtype  # Of a row's longs, side by side.
    bundling: Bundling

    @classmethod
    def of(cls, rows: DataFrame) -> tuple[Self, DataFrame]:
        """Also returns the frame to send. `rows` has plain names, and at least one short or byte."""
        types = dict(rows.dtypes)
        small = {name: width for kind, width in _WIDTHS.items() for name in types if types[name] == kind}
        words: list[list[str]] = [[] for _ in range(0, sum(small.values()), 8)]
        offset = 0
        for name, width in small.items():
            words[offset // 8].append(f"shiftleft(coalesce({name}, 0L) & {256**width - 1}, {offset % 8 * 8})")
            offset += width
        formats = [f"<i{width}" for width in small.values()]
        layout = np.dtype({"names": list(small), "formats": formats, "itemsize": 8 * len(words)})
        kept = [name for name in types if name not in small]
        bundling, sent = Bundling.of_frame(
            rows.selectExpr(*kept, *(f"{' | '.join(word)} AS word{i}" for i, word in enumerate(words)))
        )
        return cls(kept, layout, bundling), sent

    def undo(self, table: pa.Table) -> Block:
        sent = self.bundling.undo(table.columns)
        arrays = [array.to_numpy(zero_copy_only=False) for array in sent]
        small = np.column_stack(arrays[len(self.kept) :]).view(self.layout)[:, 0]
        unpacked = {name: small[name].copy() for name in self.layout.names or ()}
        return dict(zip(self.kept, arrays, strict=False)) | unpacked
