"""What the options say about an input or an output."""

import os
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from pyspark.errors import AnalysisException, IllegalArgumentException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_uplift.cli.messages import cause_of
from spark_uplift.cli.options import PASSWORD_ENV
from spark_uplift.errors import InputError, find_name
from spark_uplift.tables.rules import quoted

# The reader's settings that can leave out files, rows or fields.
_SELECTIVE = {
    *("pathglobfilter", "modifiedafter", "modifiedbefore", "ignorecorruptfiles", "ignoremissingfiles"),
    *("comment", "versionasof", "timestampasof"),
}


@dataclass(frozen=True)
class Location:
    side: str  # "input" or "output", for naming options in errors.
    name: str
    format: str | None
    options: dict[str, str] = field(repr=False)  # Keys are in lower case, as Spark ignores their case.

    @classmethod
    def of(cls, args: Namespace, side: str) -> "Location":
        name, variable = getattr(args, side), getattr(args, f"{side}_password_env")
        options = {key.lower(): value for key, value in getattr(args, f"{side}_options").items()}
        if name.startswith("jdbc:"):
            if variable in os.environ:
                options["password"] = os.environ[variable]
            elif variable != PASSWORD_ENV:
                raise InputError(f"--{side}-password-env names a variable that is not set.")
        return cls(side, name, getattr(args, f"{side}_format"), options)

    @property
    def is_jdbc(self) -> bool:
        return self.name.startswith("jdbc:")

    @property
    def is_query(self) -> bool:
        subquery = re.search(r"\bselect\b", self.options.get("dbtable", ""), re.IGNORECASE)
        return "query" in self.options or bool(subquery)

    @property
    def is_partial(self) -> bool:
        """Whether reading it may leave out some of what it holds."""
        lenient = self.options.get("mode", "FAILFAST").upper() != "FAILFAST"
        return self.is_query or lenient or not _SELECTIVE.isdisjoint(self.options)

    @property
    def table(self) -> str | None:
        return self.name.removeprefix("table:") if self.name.startswith("table:") else None

    @contextmanager
    def refusals(self) -> Iterator[None]:
        """What Spark rejects while planning is the user's to mend."""
        try:
            yield
        except (AnalysisException, IllegalArgumentException) as error:
            raise InputError(f"The {self.side} {self.name} cannot be used: {cause_of(error)}") from error


@dataclass(frozen=True)
class Needs:
    """What a command needs of the columns that it uses, by name.

    A need is a model's column kind, or a role: "feature", "measure" (numbers or booleans), "arm" or "label".
    """

    by_name: Mapping[str, str]
    required: tuple[str, ...]

    def check(self, columns: list[str]) -> None:
        for name in self.required:
            find_name(name, columns)

    def of(self, column: str) -> str | None:
        matches = (need for name, need in self.by_name.items() if name.casefold() == column.casefold())
        return self.by_name.get(column) or next(matches, None)


def with_nested_as_json(df: DataFrame) -> DataFrame:
    """For CSV files and databases, which hold no maps, arrays or vectors."""

    def flat(field: T.StructField) -> Column:
        column = F.col(quoted(field.name))
        if field.dataType.simpleString() == "vector":
            from pyspark.ml.functions import vector_to_array  # pyspark.ml is slow to import.

            column = F.when(column.isNotNull(), vector_to_array(column))
        elif not isinstance(field.dataType, T.MapType | T.ArrayType | T.StructType):
            return column
        return F.to_json(column).alias(field.name)

    return df.select([flat(field) for field in df.schema.fields])
