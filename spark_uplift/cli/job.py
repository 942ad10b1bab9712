"""What a command reads and writes: paths, `table:NAME` and JDBC tables, with whichever engine they need."""

import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from spark_uplift.cli.locations import location_of, refuse_overlap
from spark_uplift.cli.session import session_for
from spark_uplift.errors import InputError, find_name
from spark_uplift.tables.stores.filesystems import LocalFiles, local_path, locate
from spark_uplift.tables.stores.places import relation
from spark_uplift.tables.stores.replacement import Output, check_together, replace

if TYPE_CHECKING:
    from spark_uplift.models.base import Model
    from spark_uplift.tables.table import Table
    from spark_uplift.tables.text.readings import Opened

_NUMERIC_ROLES = ("outcome_col", "weight_col", "propensity_col", "score_col")


class Job:
    """Making one chooses the engine, and refuses an output that cannot be written before any work is done.

    `outputs` are the options that name tables to write. One may replace the input only if it `holds_input`:
    every row and column that was read. A `model_output` is an option that names a folder for a model.
    """

    def __init__(
        self, args: Namespace, *outputs: str, holds_input: bool = False, model_output: str | None = None
    ) -> None:
        self.args = args
        self._opened: Opened | None = None
        self.spark = session_for(args, partial(_need_of_spark, args, outputs, model_output))
        self._outputs = [self._output(option, holds_input) for option in outputs]
        places = [location_of(args, option) for option in outputs]
        if len(places) == 2 and any(relation(*pair, self.spark) for pair in (places, places[::-1])):
            raise InputError("--output and --test-output must be two separate paths or tables.")
        check_together(self._outputs, getattr(args, "overwrite", False))
        if model_output:
            from spark_uplift.models.storage import model_output as folder_for

            refuse_overlap(location_of(args, model_output), args, self.spark)
            check_together([folder_for(getattr(args, model_output), self.spark)], args.overwrite)

    def _output(self, option: str, holds_input: bool) -> Output:
        from spark_uplift.tables.stores import catalog, jdbc, paths

        location = location_of(self.args, option)
        if refuse_overlap(location, self.args, self.spark, may_be_input=True):
            if self.args.where or location_of(self.args, "input").is_partial or not holds_input:
                raise InputError(
                    f"The output {location.name} is the input, and would lack some of its rows or columns. "
                    "Name another output."
                )
            if not self.args.overwrite:
                raise InputError(f"The output {location.name} is the input. Add --overwrite to replace it.")
        store = jdbc.DatabaseTable if location.is_jdbc else catalog.output if location.table else paths.output
        return store(self.spark, location)

    def model(self) -> "Model":
        """A folder on this machine is read directly. On a cluster, a path with no scheme may not be local."""
        from spark_uplift.models.archive import read_model

        files, place = locate(self.args.model, self.spark)
        is_here = isinstance(files, LocalFiles) and os.path.exists(place)
        return read_model(self.args.model, None if is_here else self.spark)[1]

    def read(self, kinds: Mapping[str, str] | None = None, *, copies: bool = True, **instead: Any) -> "Table":
        """The input's rows that meet --where. `instead` stands in for options, and `copies` says whether the
        outputs will hold the input's columns.

        Text files have no types. `kinds` gives those that are known, as a model's `column_kinds` does. The
        values decide the others, by the role that an option `*_col` or `*_cols` gives a column.
        """
        from spark_uplift.tables.stores import catalog, jdbc, paths

        location, condition = location_of(self.args, "input"), self.args.where
        roles, required = _roles(Namespace(**vars(self.args) | instead), kinds or {})
        if location.is_path:
            keep_text = copies and any(output.keeps_text for output in self._outputs)
            self._opened = paths.read(self.spark, location, roles, keep_text)
            table: Any = self._opened.table
        else:
            from spark_uplift.tables.spark.table import SparkTable

            table = SparkTable((jdbc if location.is_jdbc else catalog).read(self.spark, location))
        names = self.names(table)
        for name in sorted(set(required) - set(names), key=required.index):
            find_name(name, names)
        return self._where(table, condition) if condition else table

    def _where(self, table: Any, condition: str) -> "Table":
        if not table.remote:
            from spark_uplift.tables.stores.conditions import left_to_spark, where

            if not left_to_spark(condition):
                return where(table, condition)
        from spark_uplift.tables.spark.table import SparkTable
        from spark_uplift.tables.stores.dataframes import dataframe_of

        with location_of(self.args, "input").refusals():
            return SparkTable(dataframe_of(self.spark, table).filter(condition))

    def names(self, table: "Table") -> list[str]:
        """Without the spare columns that carry a CSV file's own text to a CSV output."""
        spares = set(self._opened.texts.values() if self._opened else ())
        return [name for name in table.names if name not in spares]

    def only(self, table: "Table", names: Sequence[str]) -> "Table":
        """These columns, and their spares."""
        texts = self._opened.texts if self._opened else {}
        return table.select([*names, *(texts[name] for name in names if name in texts)])

    def write(self, *tables: "Table") -> list[int]:
        """One table to each output, and their numbers of rows.

        The old outputs stay until the new ones are whole, so a table may read what it replaces.
        """
        from spark_uplift.tables.stores.dataframes import Rows

        contents, opened = {}, self._opened
        for output, table in zip(self._outputs, tables, strict=True):
            if opened and opened.texts:
                table = opened.as_written(table) if output.keeps_text else table.select(self.names(table))
            contents[output] = Rows(table, opened and opened.dialect)
        replace(contents, self.args.overwrite)
        return [output.n_rows for output in self._outputs]


def open_model(args: Namespace) -> "Model":
    """For a command that reads nothing else. A folder on this machine needs no Spark, even where there is one."""
    from spark_uplift.models.archive import read_model

    path = local_path(args.model)
    return read_model(args.model)[1] if path and path.exists() else Job(args).model()


def _need_of_spark(args: Namespace, outputs: Sequence[str], model_output: str | None) -> str | None:
    """What this process cannot do by itself."""
    for option in filter(None, ("model", model_output)):
        if (name := getattr(args, option, None)) and local_path(name) is None:
            return f"the {option} {name}"
    for option in ["input"] * ("input" in args) + list(outputs):
        from spark_uplift.tables.stores.paths import is_local

        if not is_local(location := location_of(args, option)):
            return f"the {location.side} {location.name}" + " with its settings" * bool(location.options)
    if getattr(args, "where", None):
        from spark_uplift.tables.stores.conditions import left_to_spark

        if part := left_to_spark(args.where):
            return f"{part} in --where"
    return None


def _roles(args: Namespace, kinds: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """What each column is for, and the columns that must be there."""
    given = {option: value for option, value in vars(args).items() if value}
    roles = dict.fromkeys(given.get("feature_cols", ()), "feature")
    roles |= {name: "label" for option, name in given.items() if option.endswith("_col")}
    roles |= dict.fromkeys(given.get("categorical_cols", ()), "label")
    roles |= {given[option]: "measure" for option in _NUMERIC_ROLES if option in given}
    roles |= {given[option]: "arm" for option in ("treatment_col", "action_col") if option in given}
    named = [given[option] for option in args.given if option.endswith("_col") and option in given]
    return roles | dict(kinds), [*kinds, *given.get("feature_cols", ()), *sorted(named)]
