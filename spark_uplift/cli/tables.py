"""A command's `--input` and `--output`: a path, `table:NAME` or a JDBC table."""

import re
from argparse import Namespace
from collections.abc import Mapping
from types import ModuleType

from pyspark.sql import DataFrame, SparkSession

from spark_uplift.cli.local_files import is_same
from spark_uplift.errors import InputError
from spark_uplift.tables.spark.messages import plain_errors
from spark_uplift.tables.stores import catalog, jdbc, paths
from spark_uplift.tables.stores.location import Location, Needs

_NUMERIC_ROLES = ("outcome_col", "weight_col", "propensity_col", "score_col")


def read_input(spark: SparkSession, args: Namespace, kinds: Mapping[str, str] | None = None) -> DataFrame:
    """The whole input of a command that has the INPUT options.

    CSV files have no types. `kinds` gives those that are known, as a model's `column_kinds` does. The values
    decide the others, and a column that an option `*_col` or `*_cols` names is refused if they are unclear.
    """
    location = Location.of(args, "input")
    needs = _needs(args, kinds or {})
    if location.is_jdbc:
        df = jdbc.read(spark, location)
    elif location.table:
        df = catalog.read(spark, location)
    else:
        df = paths.read(spark, location, needs)
    needs.check(df.columns)
    if args.where:
        with location.refusals():
            df = df.filter(args.where)
            _ = df.schema  # Under Spark Connect, nothing is resolved before this.
    return df


def _needs(args: Namespace, kinds: Mapping[str, str]) -> Needs:
    given = {option: value for option, value in vars(args).items() if value}
    roles = dict.fromkeys(given.get("feature_cols", ()), "feature")
    roles |= {name: "label" for option, name in given.items() if option.endswith("_col")}
    roles |= dict.fromkeys(given.get("categorical_cols", ()), "label")
    roles |= {given[option]: "measure" for option in _NUMERIC_ROLES if option in given}
    roles |= {given[option]: "arm" for option in ("treatment_col", "action_col") if option in given}
    named = [given[option] for option in args.given if option.endswith("_col") and option in given]
    return Needs(roles | dict(kinds), (*kinds, *given.get("feature_cols", ()), *sorted(named)))


def check_output(spark: SparkSession, args: Namespace, *, holds_input: bool = False) -> None:
    """Refuse an output before the work starts. It may replace the input only if it `holds_input`: every row
    and column that was read."""
    location = Location.of(args, "output")
    read = Location.of(args, "input") if "input" in args else None
    if read and is_same_place(spark, location, read) and (args.where or read.is_partial or not holds_input):
        raise InputError(
            f"The output {location.name} is the input, and would lack some of its rows or columns. "
            "Name another output."
        )
    _source(location).check_output(spark, location, args)


def _name_parts(name: str) -> list[str]:
    return re.sub(r'[`"\s]', "", name).casefold().split(".")


def is_same_place(spark: SparkSession, output: Location, other: Location) -> bool:
    """However a table's name is cased, quoted or qualified. Where a database leaves doubt, it is the same."""
    if output.table and other.table:
        current = [spark.catalog.currentCatalog().casefold(), spark.catalog.currentDatabase().casefold()]
        one, two = (
            [*current[: max(3 - len(parts), 0)], *parts]
            for parts in map(_name_parts, (output.table, other.table))
        )
        return one == two
    if not (same_name := is_same(output.name, other.name)) or not output.is_jdbc:
        return same_name
    written = _name_parts(output.options.get("dbtable", ""))
    read = other.options.get("dbtable") or other.options.get("query", "")
    if other.is_query:
        return written[-1] in re.findall(r"\w+", read.casefold())
    return all(map(str.__eq__, reversed(written), reversed(_name_parts(read))))


def write_output(spark: SparkSession, args: Namespace, df: DataFrame) -> int:
    """Write the output of a command that has the OUTPUT options, and count its rows.

    The old output stays until the new one is whole, so `df` may read what it replaces.
    """
    location = Location.of(args, "output")
    _source(location).check_output(spark, location, args)
    with plain_errors():
        return int(_source(location).write(spark, location, df, overwrite=args.overwrite))


def _source(location: Location) -> ModuleType:
    return jdbc if location.is_jdbc else catalog if location.table else paths
