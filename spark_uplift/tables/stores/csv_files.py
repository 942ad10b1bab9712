"""CSV files as spreadsheets, R and warehouses save them.

The first lines give the layout. Spark then reads every cell as text, and `text_types` gives the types.
"""

import csv
import io
import re
import statistics
from collections import Counter
from dataclasses import dataclass
from functools import reduce
from operator import or_

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_uplift.cli.messages import note
from spark_uplift.errors import InputError, suggestion
from spark_uplift.tables.stores.location import Location, Needs
from spark_uplift.tables.stores.text_types import Notation, with_types

_SAMPLE_LINES = 200
_RAGGED = "_ragged"  # Spark puts the line here if it has too few or too many fields.
_ALIASES = {"delimiter": "sep", "charset": "encoding"}
_OURS = ("header", "rowNames", "mode", "decimal", "thousands", "dateFormat", "timestampFormat", "inferSchema")
_SPARKS = (
    *("sep", "encoding", "quote", "escape", "comment", "nullValue", "emptyValue", "multiLine", "lineSep"),
    *("ignoreLeadingWhiteSpace", "ignoreTrailingWhiteSpace", "charToEscapeQuoteEscaping", "maxColumns"),
    *("unescapedQuoteHandling", "maxCharsPerColumn", "pathGlobFilter", "recursiveFileLookup"),
    *("modifiedAfter", "modifiedBefore", "ignoreCorruptFiles", "ignoreMissingFiles"),
)


@dataclass(frozen=True)
class Layout:
    sep: str
    above: list[list[str]]  # Title rows.
    header: list[str]  # As in the file; empty where it has none.
    names: list[str]  # One for each field of a row.
    decimal: str


def read_csv(spark: SparkSession, location: Location, needs: Needs) -> DataFrame:
    given = {_ALIASES.get(key, key): value for key, value in location.options.items()}
    for key in given:  # Spark ignores a setting that it does not know.
        if key not in map(str.lower, _OURS + _SPARKS):
            raise InputError(f"CSV input has no setting {key!r}. {suggestion(key, _OURS + _SPARKS)}")
    lines = _lines(spark, location.name, given)
    sample = [row[0] or "" for row in lines.limit(_SAMPLE_LINES).collect()]
    layout = find_layout(sample, list(needs.by_name), given, location.name)
    n_unpaired = _survey(lines, layout.sep, given, location.name)
    options = {
        "sep": layout.sep,
        "escape": given.get("quote", '"'),
        "ignoreleadingwhitespace": "true",
        "ignoretrailingwhitespace": "true",
        # Unless a quoted value may hold a line break, Spark can split a file among tasks.
        "multiline": str(n_unpaired > 0 or _is_wide_encoding(given)),
        "columnnameofcorruptrecord": _RAGGED,
        "maxcolumns": str(max(20_480, 2 * len(layout.names))),
    } | {key: value for key, value in given.items() if key in map(str.lower, _SPARKS)}
    cells = [f"_cell{i}" for i in range(len(layout.names))]
    schema = T.StructType([T.StructField(name, T.StringType()) for name in [*cells, _RAGGED]])
    raw = spark.read.schema(schema).options(**options).csv(location.name)
    from_folders = raw.columns[len(schema) :]  # Such as day, from data/day=2024-01-31/part.csv.
    needs.check([*layout.names, *from_folders])

    if n_unpaired and "multiline" not in given:
        _refuse_swallowed_rows(raw, cells, layout.sep, given.get("quote", '"'), n_unpaired)
    if layout.header and len(raw.inputFiles()) > 1:
        _check_headers(raw, _is_row(cells, layout.header), location.name)
    rows = raw.filter(~reduce(or_, (_is_row(cells, row) for row in [[], layout.header, *layout.above])))
    ragged = F.col(_RAGGED) if given.get("mode", "").upper() != "PERMISSIVE" else F.lit(None).cast("string")
    notation = Notation(
        given.get("decimal", layout.decimal),
        given.get("thousands", ""),
        given.get("dateformat"),
        given.get("timestampformat"),
    )
    names = dict(zip(cells, layout.names, strict=True))
    return with_types(rows, names, ragged, needs, notation, also=from_folders)


def _lines(spark: SparkSession, name: str, given: dict[str, str]) -> DataFrame:
    """Every line as text, decoded and unzipped by Spark."""
    whole_lines = {"sep": "\x1f", "quote": "", "multiline": str(_is_wide_encoding(given))}
    about_files = ("encoding", "comment", "linesep", "pathglobfilter", "recursivefilelookup")
    shared = {key: value for key, value in given.items() if key in about_files}
    return spark.read.schema("line string").options(**whole_lines, **shared).csv(name).select("line")


def _is_wide_encoding(given: dict[str, str]) -> bool:
    return bool(re.match(r"(?i)utf-?(16|32)", given.get("encoding", "")))


def _occurrences(text: Column, part: str) -> Column:
    return (F.length(text) - F.length(F.replace(text, F.lit(part)))) / max(len(part), 1)


def _survey(lines: DataFrame, sep: str, given: dict[str, str], name: str) -> int:
    """Look at every line, and count those with an odd number of quotes."""
    line, quote = F.col("line"), given.get("quote", '"')
    [(n_unpaired, n_garbled, n_empty)] = lines.select(
        F.count_if(line.contains(quote) & (_occurrences(line, quote) % 2 == 1)),
        F.count_if(line.contains("\ufffd")),
        F.count_if(line.rlike(rf"\A[ {re.escape(sep + quote)}]+\z") & (line != quote)),
    ).collect()
    if n_garbled and "encoding" not in given:
        raise _not_utf8(name, "windows-1252")
    if n_empty:
        note(f"Rows of {name} with no value in any column were skipped: {n_empty:,}.")
    return int(n_unpaired)


def _refuse_swallowed_rows(raw: DataFrame, cells: list[str], sep: str, quote: str, n_unpaired: int) -> None:
    """A quote that is never closed takes the rows after it into its value, up to the end of the file or to
    some other quote. In the second case Spark leaves the opening quote in the value."""

    def holds_rows(cell: Column) -> Column:
        unclosed = cell.startswith(quote) | F.lit(n_unpaired % 2 == 1)
        return unclosed & cell.rlike("[\r\n]") & (_occurrences(cell, sep) >= len(cells) - 1)

    found = raw.select(F.explode(F.filter(F.array(*cells), holds_rows)).alias("cell"))
    if row := found.select(F.substring("cell", 1, 60)).head():
        raise InputError(
            f"The quote that opens {row[0]!r} is not closed, so the rows after it would be lost. Mend it, or add "
            "--input-options quote= if quotes in this file are plain text, or multiLine=true if it is one value."
        )


def _not_utf8(name: str, likely: str) -> InputError:
    return InputError(
        f"{name} is not UTF-8 text. Name its encoding, as in --input-options encoding={likely}."
    )


def _is_row(cells: list[str], row: list[str]) -> Column:
    """True where the fields are these, whatever the spaces around them. The first field settles most rows."""
    fields = [field.strip(" ") for field in row] or [""]
    first = F.trim(F.translate(F.coalesce(F.col(cells[0]), F.lit("")), "\ufeff", ""))
    rest = F.regexp_replace(F.concat_ws("", *cells[1:]), r"\s", "") if cells[1:] else F.lit("")
    return (first == fields[0]) & (rest == re.sub(r"(?a)\s", "", "".join(fields[1 : len(cells)])))


def _check_headers(raw: DataFrame, is_header: Column, name: str) -> None:
    files = raw.select(F.input_file_name().alias("file"), is_header.alias("header")).groupBy("file")
    if other := files.agg(F.max("header").alias("found")).filter(~F.col("found")).head():
        raise InputError(f"The files of {name} do not all have the same header: see {other['file']}.")


def find_layout(lines: list[str], wanted: list[str], given: dict[str, str], name: str) -> Layout:
    """The layout of a file that starts with these lines. Its header is the line that has the wanted names."""
    lines = [line.removeprefix("\ufeff") for line in lines]
    if any(line.count("\0") > len(line) / 3 for line in lines):
        raise _not_utf8(name, "UTF-16")
    if not any(line.strip() for line in lines):
        raise InputError(f"{name} is empty.")
    has_header = given.get("header", "true").lower() == "true"
    sep = given.get("sep", "").replace("\\t", "\t")
    start = _header_line(lines, wanted, sep) if has_header else 0
    sep = sep or _separator(lines[start:])

    def split(part: list[str]) -> list[list[str]]:
        text = io.StringIO("\n".join(part).replace(sep, "\x1f"))
        reader = csv.reader(
            text, delimiter="\x1f", quotechar=given.get("quote", '"') or None, skipinitialspace=True
        )
        return [[cell.replace("\x1f", sep) for cell in row] for row in reader if any(map(str.strip, row))]

    above, rows = split(lines[:start]), split(lines[start:])
    if not rows:
        raise InputError(f"{name} is empty.")
    header = rows.pop(0) if has_header else []
    if above:
        note(f"The header of {name} is below the title {lines[0].strip(sep)[:60]!r}, which was skipped.")
    # R quotes its row names, which count the rows unless they were set.
    from_r = len({row[0] for row in rows}) == len(rows) and bool(
        re.match(r'"\d+"', lines[min(start + 1, len(lines) - 1)])
    )
    has_row_names = given.get("rownames", str(from_r)).lower() == "true"
    names = _names(header or [""] * len(rows[0]), rows, name, has_row_names=has_row_names)
    return Layout(sep, above, header, names, _decimal_mark(rows, sep))


def _header_line(lines: list[str], wanted: list[str], sep: str) -> int:
    """The first line with all the wanted names, or else the first that is no title. `sep` may be unknown."""
    names, separator = {name.casefold() for name in wanted}, re.escape(sep) or r"[,;\t|]"
    rows = [[cell.strip(" \"'") for cell in re.split(separator, line.casefold())] for line in lines]
    best = max(range(len(rows)), key=lambda i: len(names.intersection(rows[i])))
    if names and names <= set(rows[best]):
        return best
    # A row's value may be one of the names, as "treatment" often is. A title is narrower than the table.
    filled = [sum(map(bool, re.split(separator, re.sub('".+?"', "x", line)))) for line in lines]
    is_wide = statistics.median_low(filled) >= 3
    least = filled[best] if names.intersection(rows[best]) else min(1 + is_wide, max(filled))
    return next(i for i, count in enumerate(filled) if count >= least)


def _separator(lines: list[str]) -> str:
    """Only one that the header has, which rules out decimal commas."""
    candidates = "".join(sep for sep in ",;\t|" if sep in lines[0]) or ","
    try:
        return csv.Sniffer().sniff("\n".join(line[:2000] for line in lines[:20]), candidates).delimiter
    except csv.Error:  # Ragged rows, which get their own message later.
        return max(candidates, key=lines[0].count)


def _names(header: list[str], rows: list[list[str]], name: str, *, has_row_names: bool) -> list[str]:
    """`has_row_names` is whether an extra field can be trusted to be the first."""
    names = [cell.strip() or f"_c{i}" for i, cell in enumerate(header)]
    longer = [row for row in rows if len(row) == len(names) + 1]
    if len(longer) > len(rows) / 2:
        if not any(row[-1].strip() for row in longer):
            names.append(f"_c{len(names)}")  # Each row ends with a separator.
        elif has_row_names:
            note(f"The header of {name} is one field short, so the first field is taken as R's row name.")
            names.insert(0, "row_name")
        else:
            raise InputError(
                f"The header of {name} is one field shorter than its rows. If they start with row names, add "
                "--input-options rowNames=true. Otherwise mend the header, or quote values with separators."
            )
    if repeated := [column for column, count in Counter(names).items() if count > 1]:
        raise InputError(f"The header of {name} has {repeated[0]!r} more than once. Rename all but one.")
    return names


def _decimal_mark(rows: list[list[str]], sep: str) -> str:
    """The mark that some number shows beyond doubt. 1,234 and 1.234 show nothing: each may be a thousand."""
    numbers = [cell for row in rows for cell in map(str.strip, row) if re.fullmatch(r"[+-]?\d*[.,]\d+", cell)]
    clear = [number for number in numbers if not re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", number)]
    if clear:
        return "." if any("." in number for number in clear) else ","
    # Semicolons come from places where a point groups thousands, so there 1.234 must be asked about.
    return "," if sep == ";" and any("." in number for number in numbers) else "."
