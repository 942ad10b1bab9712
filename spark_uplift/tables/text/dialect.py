"""How a CSV file is written: its settings, its encoding, and the marks that part its text into cells."""

import codecs
import csv
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain

from spark_uplift.errors import InputError, suggestion

READ_OPTIONS = (
    *("sep", "quote", "escape", "encoding", "lineSep", "comment", "header", "rowNames", "totalsRow", "mode"),
    *("decimal", "thousands", "dateFormat", "timestampFormat", "nullValue", "sheet", "recursiveFileLookup"),
    *("ignoreLeadingWhiteSpace", "ignoreTrailingWhiteSpace"),
    *("inferSchema", "multiLine", "maxColumns", "maxCharsPerColumn"),  # Spark's, and not needed here.
)
LISTING_OPTIONS = (
    *("recursiveFileLookup", "pathGlobFilter", "modifiedAfter", "modifiedBefore"),
    *("ignoreCorruptFiles", "ignoreMissingFiles"),
)
# In order of preference. Left to choose among all encodings, detectors take Köln for Chinese.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_LONGEST_CELL = 1 << 26
Samples = Iterable[tuple[str, bytes]]  # Files, each with some of its text that is not ASCII, if it has any.
Row = tuple[str, list[str]]  # Its first line, and its cells.


@dataclass(frozen=True)
class Dialect:
    sep: str = ","
    quote: str = '"'
    escape: str = ""  # Without one, a quote in a value is doubled.
    comment: str = ""
    encoding: str = "utf-8"
    bom: bool = False
    line_end: str = "\n"
    spaced: bool = False  # Whether a space follows each separator.
    quote_all: bool = False
    decimal: str = "."
    null: str = ""
    header: bool = True
    from_tsv: bool = False  # Whether the file's name is other than .csv, and tabs part its fields.
    unnamed: tuple[str, ...] = ()  # Columns with no name in the header.

    def with_options(self, options: Mapping[str, str]) -> "Dialect":
        quote, escape = options.get("quote", self.quote), options.get("escape", self.escape)
        if max(len(quote), len(escape)) > 1:
            raise InputError("The settings quote and escape must each be one character, or empty.")
        try:
            "a".encode(encoding := options.get("encoding", self.encoding))
        except LookupError:
            raise InputError(
                f"{encoding!r} is not an encoding. Name one such as UTF-8 or windows-1252."
            ) from None
        return replace(
            self,
            sep=options.get("sep", "").replace("\\t", "\t") or self.sep,
            quote=quote,
            escape="" if escape == quote else escape,
            comment=options.get("comment", ""),
            encoding=codecs.lookup(encoding).name.removesuffix("-sig"),
            line_end=options.get("linesep", "").replace("\\r", "\r").replace("\\n", "\n") or self.line_end,
            header=options.get("header", "true").lower() == "true",
        )

    def rows(self, lines: Iterator[str], more: Iterable[str] = (), strict: bool = True) -> Iterator[Row]:
        """Slow, but it takes rows of any width. `more` is drawn on only to finish the last row."""
        csv.field_size_limit(_LONGEST_CELL)
        sep, quote, escape = self.sep if len(self.sep) == 1 else "\x1f", self.quote, self.escape
        s, q, e = map(re.escape, (sep, quote, escape))
        marks = {"delimiter": sep, "quotechar": quote or None, "skipinitialspace": self.spaced}

        def standard(line: str) -> str:
            if escape:  # As in Spark, it is plain text before any other character.
                line = re.sub(f"{e}([{e}{q}])", lambda m: m[1].replace(quote, quote * 2), line)
            return line.replace(self.sep, sep)

        for line in lines:
            if self.comment and line.startswith(self.comment):
                continue
            first, rest = standard(line), map(standard, chain(lines, more))
            if quote and sep != " " and (f" {quote}" in first or f"{quote} " in first):
                first = re.sub(rf"(?<![^{s}]) *({q}(?:[^{q}]|{q}{q})*{q}?) *", r"\1", first)
            try:
                cells = next(csv.reader(chain([first], rest), strict=strict, **marks))  # type: ignore[arg-type]
            except csv.Error:
                raise InputError(
                    f"A quote in the row {line.strip()[:80]!r} is not closed at the end of a value, so rows or "
                    "text would be lost. Mend it, or add --input-options quote= if quotes in this file are plain "
                    r"text, or escape='\' if it writes them as \"."
                ) from None
            yield line, [cell.replace(sep, self.sep) for cell in cells]


def checked_options(
    options: Mapping[str, str] | None, known: Collection[str] = READ_OPTIONS
) -> dict[str, str]:
    """With keys in lower case. A misspelt setting would otherwise be ignored."""
    aliases = {"delimiter": "sep", "charset": "encoding"}
    given = {aliases.get(key.lower(), key.lower()): str(value) for key, value in (options or {}).items()}
    for key in given.keys() - map(str.lower, known):
        raise InputError(f"CSV files have no setting {key!r}. {suggestion(key, known)}")
    return given


def find_encodings(samples: Samples) -> dict[str, str]:
    encodings = {}
    for file, sample in filter(lambda pair: pair[1], samples):
        from charset_normalizer import from_bytes

        # UTF-16 and UTF-32 come in whole units, and a tiny sample draws a warning.
        matches = from_bytes(sample + bytes(32 + -len(sample) % 4), cp_isolation=_ENCODINGS, threshold=9)
        fitting = [name for match in matches for name in match.could_be_from_charset]
        encodings[file] = min(fitting, key=_ENCODINGS.index, default="utf_8").replace("_", "-")
    if guessed := [file for file, encoding in encodings.items() if encoding == "cp1252"]:
        warnings.warn(
            f"{guessed[0]} is not UTF-8, and was read as windows-1252. If it is not in a Western European "
            "language, name its encoding, as in --input-options encoding=windows-1251.",
            stacklevel=2,
        )
    return encodings
