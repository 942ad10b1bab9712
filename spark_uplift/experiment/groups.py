"""The groups of rows that share their values in some columns. A null or NaN is a value like any other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from spark_uplift.errors import SOURCE_CHANGED, InputError, listing
from spark_uplift.tables.expressions import Hash, Plain
from spark_uplift.tables.table import SCALAR_KINDS, Table

_TYPES = {"boolean": [pa.bool_()], "date": [pa.int32(), pa.date32()], "timestamp": [pa.timestamp("us")]}


@dataclass(frozen=True)
class Groups:
    key: Hash  # The read that tells a row's group.
    keys: np.ndarray  # Its values, ascending.
    sizes: np.ndarray
    values: dict[str, pa.Array]  # By column.

    @classmethod
    def of(cls, table: Table, columns: Sequence[str], parameter: str, most: int) -> Self:
        fields = list({field.name: field for field in map(table.field, columns)}.values())
        for field in fields:
            if field.kind not in (*SCALAR_KINDS, "null"):
                raise InputError(
                    f"Column {field.name!r} holds {field.type_name}, which cannot be in {parameter}. Use text, "
                    "numbers, booleans or dates."
                )
        # Each column is hashed apart, since a hash skips nulls and (null, 1) would equal (1, null).
        key = Hash((0, *(Hash((Plain(field.name),)) for field in fields)))
        reads = {f"c{i}": Plain(field.name) for i, field in enumerate(fields)}
        distinct = table.distinct({"key": key, **reads})
        found = distinct.collect({name: Plain(name) for name in distinct.names}, most + 1)
        if not len(found):
            raise InputError("The input has no rows. Check its path and filters.")
        if len(found) > most:
            raise InputError(
                f"{parameter} makes more than the limit of {most:,} groups from {listing(columns)}. Use fewer "
                "columns, or put their values in bands."
            )
        found, values = found.sort_by("key"), {}
        for name, field in zip(reads, fields, strict=True):
            values[field.name] = found[name].combine_chunks()
            for data_type in _TYPES.get(field.kind, ()):
                values[field.name] = values[field.name].cast(data_type)
        return cls(key, found["key"].to_numpy(), found["copies"].to_numpy(), values)

    def __len__(self) -> int:
        return len(self.keys)

    def index(self, keys: pa.Array) -> np.ndarray:
        """Each row's group, from its `key`."""
        found = np.searchsorted(self.keys, keys := keys.to_numpy())
        if (self.keys.take(found, mode="clip") != keys).any():
            raise InputError(SOURCE_CHANGED)
        return found

    def resized(self, table: Table, name: str) -> Self:
        """With their sizes in another table, whose column `name` holds the `key`."""
        found = table.totals(Plain(name), {}, len(self))
        return replace(self, sizes=np.array([found[key].n_rows for key in self.keys.tolist()]))
