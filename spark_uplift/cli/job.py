"""What a command reads and writes: paths, `table:NAME` and JDBC tables, with whichever engine they need."""

import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import permutations
from typing import Any

from spark_uplift.cli.locations import location_of, refuse_overlap
from spark_uplift.cli.session import session_for
from spark_uplift.errors import CARRIED, InputError, listing
from spark_uplift.models.archive import read_model
from spark_uplift.models.base import Model
from spark_uplift.models.storage import model_output
from spark_uplift.settings import column_roles
from spark_uplift.tables.frames import as_table
from spark_uplift.tables.stores import catalog, jdbc, paths, table_files
from spark_uplift.tables.stores.conditions import columns_of, left_to_spark, where
from spark_uplift.tables.stores.dataframes import Rows, dataframe_of
from spark_uplift.tables.stores.filesystems import LocalFiles, local_path, locate
from spark_uplift.tables.stores.places import relation
from spark_uplift.tables.stores.replacement import Output, check_together, replace
from spark_uplift.tables.table import Table
from spark_uplift.tables.text.readings import Opened

_POSITION = f"{CARRIED}_position"  # A row's place in a CSV file, since Spark's shuffles lose the order.


class Job:
    """Making one chooses the engine, and refuses an output that cannot be written before any work is done.

    `outputs` are the options that name what to write: tables, unless it `saves_model`. One may replace the
    input only if it `holds_input`: every row and column that was read.
    """

    def __init__(
        self, args: Namespace, *outputs: str, holds_input: bool = False, saves_model: bool = False
    ) -> None:
        self.args = args
        self._opened: Opened | None = None
        self.spark = session_for(args, partial(_need_of_spark, args, outputs, saves_model))
        places = [location_of(args, option) for option in outputs]
        if any(relation(one, other, self.spark) for one, other in permutations(places, 2)):
            raise InputError("--output and --test-output must be two separate paths or tables.")
        self._outputs = [self._output(option, holds_input, saves_model) for option in outputs]
        check_together(self._outputs, getattr(args, "overwrite", False))

    def _output(self, option: str, holds_input: bool, is_model: bool) -> Output:
        location = location_of(self.args, option)
        if refuse_overlap(location, self.args, self.spark, may_be_input=holds_input):
            if self.args.where or location_of(self.args, "input").is_partial:
                raise InputError(
                    f"The output {location.name} is the input, and would lack some of its rows. Name another output."
                )
            if not self.args.overwrite:
                raise InputError(f"The output {location.name} is the input. Add --overwrite to replace it.")
        if is_model:
            return model_output(location.name, self.spark)
        if location.is_jdbc:
            return jdbc.DatabaseTable(self.spark, location)
        return (catalog if location.table else table_files).output(self.spark, location)

    def model(self) -> Model:
        """A folder on this machine is read directly. On a cluster, a path with no scheme may not be local."""
        files, place = locate(self.args.model, self.spark)
        is_here = isinstance(files, LocalFiles) and os.path.exists(place)
        return read_model(self.args.model, None if is_here else self.spark)[1]

    def read(self, roles: Mapping[str, str] | None = None, *, copies: bool = True) -> Table:
        """The input's rows that meet --where. `copies` says whether the outputs will hold its columns.

        Text files have no types, so a column's role decides: that in `roles`, or else that of its option.
        """
        location, condition = location_of(self.args, "input"), self.args.where
        if location.is_path:
            keep_text = copies and any(output.keeps_text for output in self._outputs)
            compared = dict.fromkeys(columns_of(condition) if condition else (), "label")
            roles = {**compared, **self.roles(), **(roles or {})}
            self._opened = paths.read(self.spark, location, roles, keep_text)
            table: Any = self._opened.table
            if table.remote and self._opened.texts:
                table = as_table(table.df.selectExpr("*", f"monotonically_increasing_id() AS {_POSITION}"))
        else:
            table = as_table((jdbc if location.is_jdbc else catalog).read(self.spark, location))
        if not condition:
            return table
        if not table.remote and not left_to_spark(condition):
            return where(table, condition)
        with location.refusals():
            return as_table(dataframe_of(self.spark, table).filter(condition))

    def roles(self, settings: Mapping[str, Any] | None = None) -> dict[str, str]:
        """What each column is for, by the options, and where they are not set by a model's `settings`."""
        given = dict(settings or {}) | {option: value for option, value in vars(self.args).items() if value}
        roles = column_roles(given)
        if "treatment_col" in self.args:
            return roles
        return {name: role for name, role in roles.items() if role not in ("arm", "measure")}

    def only(self, table: Table, names: Sequence[str]) -> Table:
        """These columns, and those that carry their text and order."""
        texts = self._opened.texts if self._opened else {}
        left_out = {*own_names(table), *(spare for name, spare in texts.items() if name not in names)}
        return table.select([*names, *(name for name in table.names if name not in left_out)])

    def write(self, *tables: Any) -> list[int]:
        """One table to each output, and their numbers of rows.

        The old outputs stay until the new ones are whole, so a table may read what it replaces.
        """
        contents, opened = {}, self._opened
        for output, table in zip(self._outputs, tables, strict=True):
            if output.is_one_file and _POSITION in table.names:
                table = as_table(table.df.repartition(1).sortWithinPartitions(_POSITION))
            if opened and opened.texts:
                table = opened.as_written(table) if output.keeps_text else table
                table = table.select(own_names(table))
            contents[output] = Rows(table, opened.dialect if opened else None)
        replace(contents, self.args.overwrite)
        return [output.n_rows for output in self._outputs]


def own_names(table: Table) -> list[str]:
    return [name for name in table.names if not name.startswith(CARRIED)]


def open_model(args: Namespace) -> Model:
    """For a command that reads nothing else. A folder on this machine needs no Spark, even where there is one."""
    path = local_path(args.model)
    return read_model(args.model)[1] if path and path.exists() else Job(args).model()


def _need_of_spark(args: Namespace, outputs: Sequence[str], saves_model: bool) -> str | None:
    """What this process cannot do by itself."""
    for option in filter(lambda option: getattr(args, option, None), ("model", "input", *outputs)):
        location = location_of(args, option)
        is_here = paths.is_read_here if option == "input" else table_files.is_written_here
        is_table = option != "model" and not (saves_model and option in outputs)
        if local_path(location.name) is None or (is_table and not is_here(location)):
            settings = f" with the settings {listing(location.options)}" if location.options else ""
            return f"the {location.side} {location.name}{settings}"
    part = getattr(args, "where", None) and left_to_spark(args.where)
    return f"{part} in --where" if part else None
