"""The error that bad input raises, and the wording that its messages share."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

# Begins the name of a column that only carries a CSV file's text or order to an output. It is no part of a row.
CARRIED = "_uplift_carried"
INSTALL_SPARK = 'Install it from the project folder with: pip install ".[spark]"'
SOURCE_CHANGED = (
    "The input changed while it was being read: its source is not deterministic, or was written to meanwhile. "
    "Write it to a table or to Parquet first, and use that copy."
)

# When a process dies, the last thing that Spark reports is a broken connection to it.
_DEATHS = {
    r"Python worker (?:exited unexpectedly|failed to connect back|process terminated)"
    r"|SocketException: .*\n(?:\s+at java\..*\n)*\s+at org\.apache\.spark\.[\w.]*python\.": (
        "A Python worker was killed or crashed, most often for lack of memory. Raise "
        "spark.executor.memoryOverhead, or run fewer tasks at once"
    ),
    r"java\.lang\.OutOfMemoryError": "Spark ran out of memory. Raise spark.driver.memory or spark.executor.memory",
    r"ExecutorLostFailure": "Spark lost an executor too often, most often for lack of memory. See its log",
}


class InputError(ValueError):
    """The data, a parameter or a file cannot be used. The message names the cause and the mend."""


def listing(values: Iterable[object], most: int = 12) -> str:
    """Quote the first few values, and count the rest."""
    quoted = [repr(value) for value in values]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest known name, or with the known names where none is near."""
    by_folded = {candidate.casefold(): candidate for candidate in known if not candidate.startswith(CARRIED)}
    nearest = get_close_matches(name.casefold(), by_folded, n=1)
    return (
        f"Did you mean {by_folded[nearest[0]]!r}?"
        if nearest
        else f"Choose from {listing(by_folded.values())}."
    )


def find_name(name: str, columns: Iterable[str]) -> str:
    """The one column that `name` means. An exact match wins; otherwise letter case is ignored, as in Spark."""
    columns = list(columns)
    matches = [column for column in columns if column == name] or [
        column for column in columns if column.casefold() == name.casefold()
    ]
    if not matches:
        raise InputError(f"There is no column {name!r}. {suggestion(name, columns)}")
    if len(matches) > 1:
        raise InputError(f"{len(matches)} columns are called {name!r}. Rename or drop all but one.")
    return matches[0]


def refuse_taken(columns: Iterable[str], added: Iterable[str]) -> None:
    """Spark would silently replace these columns, whatever their letter case."""
    taken = {name.casefold() for name in added}
    for name in columns:
        if name.casefold() in taken:
            raise InputError(f"The input already has a column {name!r}. Drop or rename it first.")


def cause_of(error: BaseException | str) -> str:
    """What Spark, the JVM or a worker said, without the stack traces and query plans around it."""
    text = str(error)
    for pattern, sentence in _DEATHS.items():
        if re.search(pattern, text):
            return sentence
    for pattern in (r"^Caused by: (.+)", r"^[\w.]+(?:Error|Exception): (.+)", r"^: (.+)"):
        if causes := re.findall(pattern, text, re.MULTILINE):
            text = causes[-1]
            break
    first_line = text.strip().partition("\n")[0] or type(error).__name__
    return re.sub(r"^(?:[a-z]\w*\.)+\w+Exception: | SQLSTATE: .*", "", first_line)
