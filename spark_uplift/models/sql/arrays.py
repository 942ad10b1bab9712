"""Trees as constant arrays that one short expression walks.

Engines choke on thousands of branches: Spark and PostgreSQL compile them to machine code, and DuckDB gives
each a buffer. Here the model is data, so the expressions are the same size for any model.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from spark_uplift.bins.features import Feature
from spark_uplift.models.sql.cases import value_name
from spark_uplift.models.sql.dialects import Dialect
from spark_uplift.trees.routing import Ensemble, Trees


def _listed(values: np.ndarray) -> str:
    return ",".join(map(repr, values.tolist()))


class Walker(ABC):
    """A row has two slots for each used feature: its bin, and its bin less one, with missing as 255."""

    shift_right = "({} >> {})"

    def __init__(self, dialect: Dialect, features: Sequence[Feature], used: np.ndarray) -> None:
        self.dialect, self._features, self._used = dialect, features, used
        self._constants: dict[str, str] = {}

    def take_constants(self) -> dict[str, str]:
        """The columns that the expressions made since the last call need from the stage before theirs."""
        constants, self._constants = self._constants, {}
        return constants

    @abstractmethod
    def array(self, values: np.ndarray) -> str: ...

    @abstractmethod
    def _bin(self, x: str, cuts: str, categorical: bool) -> str:
        """The bin of a value that is not missing."""

    @abstractmethod
    def _slots(self, bins: str) -> str: ...

    @abstractmethod
    def leaves(self, trees: Trees, slots: str) -> str:
        """An array of the row's leaf numbers."""

    @abstractmethod
    def sums(self, ensemble: Ensemble, leaves: str) -> list[str]: ...

    def slots(self) -> str:
        bins = []
        for index in self._used:
            feature, x = self._features[index], value_name(index)
            cuts = ", ".join(map(self.dialect.literal, feature.keys))
            present = self._bin(x, cuts, feature.categorical) if cuts else "1"
            bins.append(f"CASE WHEN {x} IS NULL THEN 0 ELSE {present} END")
        return self._slots(",\n    ".join(bins or ["0"]))

    def item(self, values: np.ndarray, index: str = "node") -> str:
        """`values[index]`, counting from 0."""
        return f"{self.array(values)}[{index}{' + 1' * self.dialect.first_index}]"

    def _left(self, trees: Trees) -> str:
        """The left child of the node `node`. A leaf is its own."""
        return self.item(np.where(trees.is_leaf, np.arange(len(trees.nodes)), trees.left))

    def _goes_right(self, trees: Trees, slots: str) -> str:
        """1 or 0, at the node `node`."""
        nodes = trees.nodes
        slot = np.searchsorted(self._used, nodes["feature"]) + self.dialect.first_index
        shifted = self.item(slot + len(self._used) * nodes["shift"].astype(int))
        above = f"CAST({slots}[{shifted}] > {self.item(nodes['threshold'])} AS INTEGER)"
        if len(trees.level_sets) == 1:
            return above
        # A set of levels is eight words of 32 bits.
        sets, which = np.unique(trees.level_sets, axis=0, return_inverse=True)
        own_bin, first = f"{slots}[{self.item(slot)}]", self.item(which.ravel()[nodes["levels"]] * 8)
        word = self.item(sets.view("<i4").ravel(), f"{first} + {self.shift_right.format(own_bin, 5)}")
        return f"({above} | ({self.shift_right.format(word, f'({own_bin} & 31)')} & 1))"


class SparkWalker(Walker):
    shift_right = "shiftright({}, {})"

    def array(self, values: np.ndarray) -> str:
        # One string is far quicker to parse than a call with an argument for each value.
        kind = "DOUBLE" if values.dtype.kind == "f" else "INT"
        return f"CAST(split('{_listed(values)}', ',') AS ARRAY<{kind}>)"

    def _bin(self, x: str, cuts: str, categorical: bool) -> str:
        if categorical:  # array_position itself cannot compare a decimal with a bigint.
            return f"1 + int(array_position(transform(array({cuts}), cut -> cut = {x}), true))"
        return f"1 + size(filter(array({cuts}), cut -> cut < {x}))"

    def _slots(self, bins: str) -> str:
        return self._bound(f"array({bins})", "bins", "bins || transform(bins, bin -> (bin + 255) % 256)")

    @staticmethod
    def _bound(value: str, name: str, body: str) -> str:
        """`body` with `value` worked out once. Spark would move a column's expression into the loop."""
        return f"transform(array({value}), {name} -> {body})[0]"

    def leaves(self, trees: Trees, slots: str) -> str:
        step = f"(node, step) -> {self._left(trees)} + {self._goes_right(trees, 'slots')}"
        walk = f"aggregate(array_repeat(0, {self.array(trees.router.depth)}[tree]), root, {step})"
        leaf = f"{self.array(trees.leaf_number * trees.is_leaf)}[{walk}]"
        return self._bound(
            slots, "slots", f"transform({self.array(trees.start[:-1])}, (root, tree) -> {leaf})"
        )

    def sums(self, ensemble: Ensemble, leaves: str) -> list[str]:
        return [
            f"aggregate({leaves}, 0e0, (total, leaf) -> total + {self.item(values, 'leaf')})"
            for values in ensemble.values.T
        ]


class PostgresWalker(Walker):
    def array(self, values: np.ndarray) -> str:
        kind = "float8" if values.dtype.kind == "f" else "int"
        return f"('{{{_listed(values)}}}'::{kind}[])"

    def _bin(self, x: str, cuts: str, categorical: bool) -> str:
        if categorical:
            levels = f"unnest(ARRAY[{cuts}]) WITH ORDINALITY AS levels (level, place)"
            return f"1 + coalesce((SELECT place::int FROM {levels} WHERE level = {x}), 0)"
        return (
            f"1 + (SELECT count(*)::int FROM (SELECT unnest(ARRAY[{cuts}]) AS cut) AS cuts WHERE cut < {x})"
        )

    def _slots(self, bins: str) -> str:
        shifted = "ARRAY(SELECT (unnest(bins) + 255) % 256)"
        return f"(SELECT bins || {shifted} FROM (SELECT ARRAY[{bins}] AS bins OFFSET 0) AS binned)"

    def leaves(self, trees: Trees, slots: str) -> str:
        number = self.item(np.where(trees.is_leaf, trees.leaf_number.astype(int), -1))
        return (
            f"ARRAY(WITH RECURSIVE walk (node, leaf) AS (SELECT unnest({self.array(trees.start[:-1])}), -1"
            f" UNION ALL SELECT {self._left(trees)} + {self._goes_right(trees, slots)}, {number}"
            " FROM walk WHERE leaf < 0) SELECT leaf FROM walk WHERE leaf >= 0)"
        )

    def sums(self, ensemble: Ensemble, leaves: str) -> list[str]:
        return [
            f"(SELECT sum({self.item(values, 'leaf')}) FROM (SELECT unnest({leaves}) AS leaf) AS reached)"
            for values in ensemble.values.T
        ]


class DuckDBWalker(Walker):
    def __init__(self, dialect: Dialect, features: Sequence[Feature], used: np.ndarray) -> None:
        super().__init__(dialect, features, used)
        self._numbers = itertools.count()

    def array(self, values: np.ndarray) -> str:
        # DuckDB builds a literal list anew for each batch of values, but shares a subquery's.
        name, kind = (
            f"_uplift_array{next(self._numbers)}",
            "DOUBLE" if values.dtype.kind == "f" else "INTEGER",
        )
        self._constants[name] = f"(SELECT string_split('{_listed(values)}', ',')::{kind}[])"
        return name

    def _bin(self, x: str, cuts: str, categorical: bool) -> str:
        if categorical:
            return f"1 + coalesce(list_position([{cuts}], {x}), 0)"
        return f"1 + len(list_filter([{cuts}], lambda cut: cut < {x}))"

    def _slots(self, bins: str) -> str:
        both = "lambda bins: bins || list_transform(bins, lambda bin: (bin + 255) % 256)"
        return f"list_transform([[{bins}]::INTEGER[]], {both})[1]"

    def leaves(self, trees: Trees, slots: str) -> str:
        step = f"lambda node, step: {self._left(trees)} + {self._goes_right(trees, slots)}"
        # Every tree takes as many steps as the deepest: DuckDB 1.3 gets lists of unequal lengths wrong.
        walk = f"list_reduce(range({max(trees.router.depth.max(), 1)}), {step}, root::BIGINT)"
        leaf = self.item(trees.leaf_number * trees.is_leaf, walk)
        return f"list_transform({self.array(trees.start[:-1])}, lambda root: {leaf})"

    def sums(self, ensemble: Ensemble, leaves: str) -> list[str]:
        return [
            f"list_sum(list_transform({leaves}, lambda leaf: {self.item(values, 'leaf')}))"
            for values in ensemble.values.T
        ]


WALKERS: dict[str, type[Walker]] = {"spark": SparkWalker, "postgres": PostgresWalker, "duckdb": DuckDBWalker}
