"""The name and the settings of a table to read or write."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from spark_uplift.errors import InputError, cause_of

# The reader's settings that can leave out files, rows or fields.
_SELECTIVE = {
    *("pathglobfilter", "modifiedafter", "modifiedbefore", "ignorecorruptfiles", "ignoremissingfiles"),
    *("comment", "versionasof", "timestampasof"),
}


@dataclass(frozen=True)
class Location:
    side: str  # Such as "input" or "output", for errors.
    name: str  # A path, table:NAME or a JDBC URL.
    format: str | None = None
    # Keys are in lower case, as Spark ignores their case.
    options: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def is_jdbc(self) -> bool:
        return self.name.startswith("jdbc:")

    @property
    def table(self) -> str | None:
        return self.name.removeprefix("table:") if self.name.startswith("table:") else None

    @property
    def is_path(self) -> bool:
        return not self.is_jdbc and self.table is None

    @property
    def is_query(self) -> bool:
        subquery = re.search(r"\bselect\b", self.options.get("dbtable", ""), re.IGNORECASE)
        return "query" in self.options or bool(subquery)

    @property
    def is_partial(self) -> bool:
        """Whether reading it may leave out some of what it holds."""
        lenient = self.options.get("mode", "FAILFAST").upper() != "FAILFAST"
        return self.is_query or lenient or not _SELECTIVE.isdisjoint(self.options)

    @contextmanager
    def refusals(self) -> Iterator[None]:
        """What Spark rejects while planning is the user's to mend."""
        from pyspark.errors import AnalysisException, IllegalArgumentException

        try:
            yield
        except (AnalysisException, IllegalArgumentException) as error:
            raise InputError(f"The {self.side} {self.name} cannot be used: {cause_of(error)}") from error
