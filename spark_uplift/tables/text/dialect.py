"""How a CSV file is written, and where its table starts, as its first bytes show."""

import codecs
import csv
import io
import re
import statistics
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice

import pyarrow as pa

from spark_uplift.errors import InputError, suggestion
from spark_uplift.tables.text.formulas import unguarded

READ_OPTIONS = (
    *("sep", "quote", "escape", "encoding", "lineSep", "comment", "header", "rowNames", "totalsRow", "mode"),
    *("decimal", "thousands", "dateFormat", "timestampFormat", "nullValue", "sheet", "recursiveFileLookup"),
    *("ignoreLeadingWhiteSpace", "ignoreTrailingWhiteSpace"),
    *(
        "inferSchema",
        "multiLine",
        "maxColumns",
        "maxCharsPerColumn",
    ),  # Spark needs these; they do nothing here.
)
LISTING_OPTIONS = (
    *("recursiveFileLookup", "pathGlobFilter", "modifiedAfter", "modifiedBefore"),
    *("ignoreCorruptFiles", "ignoreMissingFiles"),
)
# Left to choose among all encodings, detectors take Köln for Chinese.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


@dataclass(frozen=True)
class Dialect:
    sep: str = ","
    quote: str = '"'
    escape: str = ""  # Without one, a quote in a value is doubled.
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
            encoding = codecs.lookup(options.get("encoding", self.encoding)).name.removesuffix("-sig")
        except LookupError as error:
            raise InputError(f"There is an {error}. Name one such as UTF-8 or windows-1252.") from None
        sep = options.get("sep", "").replace("\\t", "\t") or self.sep
        return replace(
            self, sep=sep, quote=quote, escape="" if escape == quote else escape, encoding=encoding
        )

    def rows(self, text: str) -> Iterator[tuple[list[str], int]]:
        """Each row's cells, and where the row ends in the text. Slow, but it takes rows of any width."""
        csv.field_size_limit(2**31 - 1)
        sep, lines = self.sep if len(self.sep) == 1 else "\x1f", io.StringIO(text, newline="")
        marks = {"quotechar": self.quote or None, "escapechar": self.escape or None}
        one_character = (line.replace(self.sep, sep) for line in lines)
        for row in csv.reader(one_character, delimiter=sep, skipinitialspace=self.spaced, **marks):  # type: ignore[arg-type]
            yield [cell.replace(sep, self.sep) for cell in row], lines.tell()


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    options: Mapping[str, str]
    names: list[str]  # One for each field of a row.
    heading: list[str]  # The header's cells, trimmed. Empty where there is no header.
    n_above: int  # The rows above the first of the data.


def checked_options(
    options: Mapping[str, str] | None, known: Collection[str] = READ_OPTIONS
) -> dict[str, str]:
    """With keys in lower case. A misspelt setting would otherwise be ignored."""
    aliases = {"delimiter": "sep", "charset": "encoding"}
    given = {aliases.get(key.lower(), key.lower()): str(value) for key, value in (options or {}).items()}
    for key in given.keys() - map(str.lower, known):
        raise InputError(f"CSV files have no setting {key!r}. {suggestion(key, known)}")
    return given


def find_encoding(sample: bytes, name: str) -> str:
    """`sample` is whole lines: the first that are not ASCII."""
    from charset_normalizer import from_bytes

    even = (sample + b"\n")[: (len(sample) + 1) // 2 * 2]  # As UTF-16 must be.
    fitting = [
        e
        for match in from_bytes(even, cp_isolation=_ENCODINGS, threshold=9)
        for e in match.could_be_from_charset
    ]
    if (encoding := min(fitting, key=_ENCODINGS.index, default="utf_8")) == "cp1252":
        warnings.warn(
            f"{name} is not UTF-8, and was read as windows-1252. If it is not in a Western European language, "
            "name its encoding, as in --input-options encoding=windows-1251.",
            stacklevel=2,
        )
    return encoding


def find_layout(head: bytes, wanted: Collection[str], options: Mapping[str, str], name: str) -> Layout:
    """The layout of a file that starts with `head`. Its header is the row that has the wanted names."""
    base = Dialect(bom=head.startswith(codecs.BOM_UTF8)).with_options(options)
    text = (
        head.decode(base.encoding, "replace")
        .removeprefix("\ufeff")
        .replace(options.get("linesep") or "\n", "\n")
    )
    if text.count("\0") > len(text) / 4:
        raise InputError(
            f"{name} is not UTF-8 text. Name its encoding, as in --input-options encoding=UTF-16LE."
        )
    if comment := options.get("comment"):
        text = re.sub(rf"(?m)^{re.escape(comment)}.*\n", "", text)
    folded, has_header = {name.casefold() for name in wanted}, options.get("header", "true").lower() == "true"

    def tried(sep: str) -> tuple[tuple[float, ...], Dialect, list[tuple[list[str], int]], int]:
        dialect = replace(base, sep=sep)
        rows = list(islice(replace(dialect, spaced=sep != " ").rows(text), 200))
        start, n_wanted = _header_row([row for row, _ in rows], folded if has_header else None)
        width, below = len(rows[start][0]), [len(row) for row, _ in rows[start:] if len(row) > 1]
        n_fitting = sum(n - width in (0, 1) for n in below) if width > 1 else 0
        return (n_wanted, n_fitting, -start, width), dialect, rows, start

    if not text.strip():
        raise InputError(f"{name} is empty.")
    _, dialect, rows, start = max(map(tried, [base.sep] if "sep" in options else ",;\t|"), key=lambda t: t[0])
    if title := text[: rows[start - 1][1] if start else 0].strip(f"{dialect.sep} \r\n"):
        warnings.warn(
            f"The header of {name} is below the title {title[:60]!r}, which was skipped.", stacklevel=2
        )
    n_above, ends = start + has_header, [0, *(end for _, end in rows), len(text)]
    top, first = text[ends[start] : ends[start + 1]], text[ends[n_above] : ends[n_above + 1]]
    heading = [cell.strip() for cell in rows[start][0]] if has_header else []
    body = [row for row, _ in rows[n_above:] if "".join(row).strip()]
    # R quotes its row names, which count the rows unless they were set.
    from_r = bool(re.match(r'"\d+"', first)) and len({row[0] for row in body}) == len(body)
    has_row_names = options.get("rownames", str(from_r)).lower() == "true"
    names = _names(heading or [""] * len(rows[start][0]), body, name, has_row_names=has_row_names)
    dialect = replace(
        dialect,
        line_end=top[len(top.rstrip("\r\n")) :] or "\n",
        spaced=0 < len(names) - 1 <= top.count(dialect.sep + " ") == top.count(dialect.sep),
        quote_all=all(line.count('"') >= 2 * len(names) and line[0] == '"' for line in (top, first or top)),
        from_tsv=dialect.sep == "\t" and ".csv" not in name.lower(),
        unnamed=tuple(
            column for column in names if heading and re.fullmatch(r"_c\d+", column) and column not in heading
        ),
    )
    return Layout(dialect, options, names, heading, n_above)


def _header_row(rows: list[list[str]], wanted: set[str] | None) -> tuple[int, int]:
    """Its position, and how many of the wanted names it has. Without a header, `wanted` is None."""
    found = [len({cell.strip().casefold() for cell in row} & (wanted or set())) for row in rows]
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    # One name proves little, as "treatment" is often a value too. A title is narrower than its table.
    width, start = statistics.median_low([len(row) for row in rows if row]), found.index(max(found))
    if found[start] < 2:
        has_title = wanted is not None and (width > 2 or (found[start] > 0 and len(rows[0]) < width))
        start = next(i for i, n in enumerate(filled) if n >= min(1 + has_title, max(filled)))
    return start, found[start]


def _names(heading: list[str], rows: list[list[str]], name: str, *, has_row_names: bool) -> list[str]:
    """`has_row_names` is whether an extra field can be trusted to be the first."""
    names = [cell or f"_c{i}" for i, cell in enumerate(unguarded(pa.array(heading)).to_pylist())]
    longer = [row for row in rows if len(row) == len(names) + 1]
    if len(longer) > len(rows) / 2:
        if not any(row[-1].strip() for row in longer):
            names.append(f"_c{len(names)}")  # Each row ends with a separator.
        elif has_row_names:
            warnings.warn(
                f"The header of {name} is one field short: the first is taken as R's row name.", stacklevel=2
            )
            names.insert(0, "row_name")
        else:
            raise InputError(
                f"The header of {name} is one field shorter than its rows. If they start with row names, add "
                "--input-options rowNames=true. Otherwise mend the header, or quote values with separators."
            )
    if repeated := [column for column, count in Counter(names).items() if count > 1]:
        raise InputError(f"The header of {name} has {repeated[0]!r} more than once. Rename all but one.")
    return names
